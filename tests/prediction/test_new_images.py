"""A saved classifier on later images: drift, and the update."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scenes import CLASSES, darker, pictures, rolled
from support import cli, new_encoder, refusal, save_image

import augwise
from augwise.models.registry import save_encoder


def write(folder, images, classes=None):
    for number, image in enumerate(images):
        subfolder = "" if classes is None else CLASSES[classes[number]]
        save_image(folder / subfolder / f"{number:03}.png", image.mul(255).round().byte().permute(1, 2, 0).numpy())
    return folder


def write_labels(path, classes):
    path.write_text("path,label\n" + "".join(f"{row:03}.png,{CLASSES[code]}\n" for row, code in enumerate(classes)))
    return path


def accuracy(result, classes):
    rows = list(csv.DictReader(Path(result.out).read_text(encoding="utf-8-sig").splitlines()))
    return np.mean([row["label"] == CLASSES[classes[int(Path(row["path"]).stem)]] for row in rows])


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A model, and the result of fitting it, with the old folder."""
    root = tmp_path_factory.mktemp("line")
    torch.manual_seed(0)
    save_encoder(new_encoder(size=32), root / "encoder.safetensors")
    old = write(root / "old", *pictures(90))
    model = root / "encoder.safetensors"
    return model, augwise.predict(model, old, root / "old.csv", robust="none", threshold="left=0.45", quiet=True), old


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    images, classes = pictures(80, (5, 2, 1), seed=1)
    return write(tmp_path_factory.mktemp("site"), darker(rolled(images), 0.5)), classes


def test_drift_withdraws_the_promise_names_the_cause_and_shows_both_folders(line, site, tmp_path):
    model, fitted, old = line
    arguments = ("predict", model, site[0], "--fit", fitted.classifier, "--out", tmp_path / "p.csv")
    finished = cli(*arguments, "--fail-on-drift", "--json")
    result = json.loads(finished.stdout)
    assert finished.exit_code == 3
    assert result["drift"]["detected"] and "half as bright" in result["drift"]["causes"][0]
    assert "expected" not in result
    page = Path(result["report"]).read_text()
    assert "What changed" in page and "left/0" in page and "Expect about" not in page
    assert str(old).encode() not in Path(fitted.classifier).read_bytes()


def test_an_update_moves_to_a_new_site_and_says_what_to_expect_there(line, site, tmp_path):
    model, fitted, _ = line
    folder, classes = site
    saved = shutil.copy(fitted.classifier, tmp_path / "old.classifier.safetensors")
    labels = write_labels(tmp_path / "few.csv", classes[:20])
    options = {"fit": saved, "quiet": True}
    moved = augwise.predict(model, folder, tmp_path / "new.csv", update=True, labels=labels, robust="none", **options)
    assert moved.update.new_site and moved.update.drift.detected and moved.expected_here
    assert moved.thresholds == {"left": 0.45}
    before = augwise.predict(model, folder, tmp_path / "before.csv", **options)
    assert accuracy(moved, classes) > accuracy(before, classes)
    assert moved.expected.low < accuracy(moved, classes) < moved.expected.high
    assert Path(saved).read_bytes() == Path(fitted.classifier).read_bytes()

    images, later_classes = pictures(40, (5, 2, 1), seed=2)
    later = write(tmp_path / "later", darker(rolled(images), 0.5))
    again = augwise.predict(model, later, tmp_path / "later.csv", fit=moved.classifier, quiet=True)
    assert not again.drift.detected
    assert again.expected.low <= accuracy(again, later_classes)


def test_an_update_without_labels_promises_nothing(line, site, tmp_path):
    model, fitted, _ = line
    shown = cli("predict", model, site[0], "--fit", fitted.classifier, "--update", "--out", tmp_path / "p.csv").stdout
    assert "moved to these images" in shown and "too few labels" in shown and "Expect about" not in shown
    assert (tmp_path / "p.classifier.safetensors").exists()


def test_a_folder_of_missed_images_is_no_new_site(line, tmp_path):
    model, fitted, _ = line
    missed = write(tmp_path / "missed", rolled(rolled(pictures(32, (1, 0, 0), seed=3)[0])), [0] * 32)
    result = augwise.predict(model, missed, tmp_path / "a.csv", fit=fitted.classifier, update=True, quiet=True)
    assert (result.update.new_site, result.update.validated, result.counts["left"]) == (False, False, 32)

    images, classes = pictures(40, seed=4)
    usual = augwise.predict(model, write(tmp_path / "usual", images), tmp_path / "b.csv", fit=result.classifier)
    assert not usual.drift.detected
    assert accuracy(usual, classes) > 0.85


def test_suggest_starts_from_a_saved_classifier(line, site, tmp_path):
    model, fitted, _ = line
    labels = write_labels(tmp_path / "few.csv", site[1][:16])
    options = {"fit": fitted.classifier, "count": 10, "quiet": True}
    first = augwise.suggest(model, site[0], tmp_path / "first.csv", **options)
    more = augwise.suggest(model, site[0], tmp_path / "more.csv", labels=labels, **options)
    assert len(first.suggested) == len(more.suggested) == 10
    assert "uncertain" in more.chosen_by and min(more.suggested) > "015.png"


def test_a_classifier_of_the_second_release_is_updated_and_one_of_the_first_says_why_not(tmp_path):
    def update(version):
        with tarfile.open(Path(__file__).parents[1] / "stored" / f"{version}.tar.xz") as archive:
            archive.extractall(home := tmp_path / version, filter="data")
        options = {"fit": home / "predictions.classifier.safetensors", "labels": home / "labels.csv", "robust": "none"}
        return augwise.predict(home / "finished", home / "images", home / "new.csv", update=True, **options)

    result = update("v2")
    assert not result.update.drift.checked
    assert result.expected is not None
    assert "examples" not in load_file(result.classifier)
    with pytest.raises(augwise.InputError, match="first release"):
        update("v1")


def test_an_update_needs_a_saved_classifier_and_labels_of_its_kind(line, site, tmp_path):
    model, fitted, old = line
    assert "starts from a saved classifier" in refusal("predict", model, old, "--update", "--out", tmp_path / "a.csv")
    (tmp_path / "both.csv").write_text("path,left,right\n000.png,1,1\n001.png,0,1\n002.png,1,0\n")
    arguments = ("--fit", fitted.classifier, "--update", "--labels", tmp_path / "both.csv", "--out", tmp_path / "b.csv")
    assert "are findings" in refusal("predict", model, site[0], *arguments)
