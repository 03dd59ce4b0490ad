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
    assert "What changed" in page and "verdict alarm" in page and "left/0" in page and "Expect about" not in page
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


def test_an_update_does_not_move_to_a_frozen_camera(line, tmp_path):
    model, fitted, _ = line
    black = write(tmp_path / "black", torch.zeros(40, 3, 32, 32))
    result = augwise.predict(model, black, tmp_path / "a.csv", fit=fitted.classifier, update=True, quiet=True)
    assert "frozen" in result.update.drift.codes and not result.update.new_site


def test_a_folder_of_missed_images_is_no_new_site(line, tmp_path):
    model, fitted, _ = line
    missed = write(tmp_path / "missed", rolled(rolled(pictures(32, (1, 0, 0), seed=3)[0])), [0] * 32)
    result = augwise.predict(model, missed, tmp_path / "a.csv", fit=fitted.classifier, update=True, quiet=True)
    assert (result.update.new_site, result.update.validated, result.counts["left"]) == (False, False, 32)

    images, classes = pictures(40, seed=4)
    usual = augwise.predict(model, write(tmp_path / "usual", images), tmp_path / "b.csv", fit=result.classifier)
    assert not usual.drift.detected
    assert accuracy(usual, classes) > 0.85


def write_stripes(folder, count, seed):
    """A class that the line's classifier has never seen."""
    images = pictures(count, seed=seed)[0]
    images[:, :, 16::4] += 0.3
    return write(folder, images.clamp(0, 1))


@pytest.mark.parametrize("with_old", [0, 2])
def test_a_new_class_is_learnt_beside_the_old_ones_and_is_no_new_site(line, tmp_path, with_old):
    model, fitted, _ = line
    write_stripes(tmp_path / "new/striped", 30, seed=5)
    write(tmp_path / "new", pictures(2, (1, 0, 0), seed=6)[0][:with_old], [0, 0])
    grown = augwise.predict(model, tmp_path / "new", tmp_path / "a.csv", fit=fitted.classifier, update=True, quiet=True)
    assert (grown.update.added, grown.update.new_site) == (["striped"], False)

    later = write(tmp_path / "later", *pictures(45, seed=7))
    write_stripes(later / "striped", 15, seed=8)
    result = augwise.predict(model, later, tmp_path / "b.csv", fit=grown.classifier, quiet=True)
    assert not result.drift.detected and len(result.test.recall) == 4 and min(result.test.recall.values()) >= 0.7
    assert len(augwise.suggest(model, later, tmp_path / "c.csv", fit=grown.classifier, count=5).suggested) == 5
    assert not augwise.load(model, classifier=grown.classifier).drift(pictures(40, seed=9)[0]).detected


def test_another_spelling_is_the_same_class_and_a_batchs_folder_is_none(line, tmp_path):
    model, fitted, _ = line
    images = pictures(6, (1, 0, 0), seed=5)[0]
    for name, labels in (("LEFT", 6), ("Monday", 0), ("batch 7", 0)):
        data = write(tmp_path / f"data{len(name)}" / name, images).parent
        result = augwise.predict(model, data, tmp_path / f"{name}.csv", fit=fitted.classifier, update=True)
        assert (set(result.counts), result.update.labels) == (set(CLASSES), labels)
    assert "not learnt as classes: batch 7" in result.notices[0]


def test_what_cannot_be_vouched_for_after_an_update_is_unsure(line, site, tmp_path):
    model, fitted, old = line
    sure = augwise.predict(model, old, tmp_path / "a.csv", fit=fitted.classifier, min_accuracy=0.7, quiet=True)
    moved = augwise.predict(model, site[0], tmp_path / "b.csv", fit=sure.classifier, update=True, quiet=True)
    assert sure.unsure < sure.images / 2 and (moved.min_accuracy, moved.unsure) == (0.7, moved.images)
    assert augwise.load(model, classifier=moved.classifier).outputs(pictures(3)[0])["unsure"].all()


def test_labels_that_are_no_fair_sample_are_counted_and_not_scored(line, tmp_path):
    model, fitted, _ = line
    images, classes = pictures(10, seed=5)
    ways = ["random"] * 3 + ["uncertain"] * 7
    lines = [f"{row:03}.png,{CLASSES[code]},{ways[row]}" for row, code in enumerate(classes)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["path,label,chosen_by", *lines]))
    arguments = (write(tmp_path / "new", images), "--fit", fitted.classifier, "--labels", labels)
    shown = " ".join(cli("predict", model, *arguments, "--out", tmp_path / "a.csv").stdout.split())
    assert "Of the 3 labelled" in shown and "no fair sample (--update learns from them): 7." in shown


@pytest.mark.parametrize("apart", [False, True])
def test_flipped_copies_of_training_images_are_not_scored(line, tmp_path, apart):
    images, classes = pictures(40, seed=5)
    data = write(tmp_path / "data/train", images[:30], classes[:30]).parent
    write(data / "test", torch.cat([images[:8].flip(2), images[30:]]), torch.cat([classes[:8], classes[30:]]))
    options = {"data": data / "test", "fit": data / "train"} if apart else {"data": data}
    result = augwise.predict(line[0], out=tmp_path / "a.csv", robust="none", quiet=True, **options)
    assert (result.test.test_images, result.left_out.copies) == (10, 8)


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


@pytest.mark.slow
def test_real_cells_of_another_laboratory_are_drift_and_an_update_mends_that(real_model, real_data, tmp_path):
    def link(source, folder, names, part):
        for name in names:
            (tmp_path / folder / name).mkdir(parents=True)
            for file in sorted((real_data / source / name).iterdir())[part]:
                (tmp_path / folder / name / file.name).symlink_to(file)
        return tmp_path / folder

    def predict(data, name, **options):
        return augwise.predict(real_model, data, tmp_path / f"{name}.csv", size=98, quiet=True, **options)

    names = ["eosinophil", "lymphocyte", "monocyte", "neutrophil"]
    fitted = predict(link("blood/train", "old", names, slice(30)), "old", robust="none")
    usual = predict(link("blood/test", "usual", names, slice(25)), "usual", fit=fitted.classifier)
    assert not usual.drift.detected and usual.test.high >= usual.expected.low

    other = link("other-labs/jtsc", "other", names, slice(1, None, 2))
    before = predict(other, "before", fit=fitted.classifier)
    assert before.drift.detected and before.expected is None

    few = link("other-labs/jtsc", "few", names, slice(0, 20, 2))
    moved = predict(few, "moved", fit=fitted.classifier, update=True, robust="none")
    after = predict(other, "after", fit=moved.classifier)
    assert moved.update.new_site and not after.drift.detected
    assert after.test.balanced_accuracy > before.test.balanced_accuracy + 0.1
    assert after.test.accuracy >= moved.expected.low
