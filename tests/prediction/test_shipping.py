"""What a saved classifier holds, and that it answers alike wherever it is asked."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import cli, new_encoder, refusal, save_image, write_classes
from torch.nn.functional import normalize

import augwise
from augwise.models.registry import save_encoder
from augwise.storage.tensors import read_tensors, write_tensors


def rows_of(path):
    return {row["path"]: row for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())}


def probabilities_of(row):
    return [float(cell) for title, cell in row.items() if title.startswith("p_")]


def write_levels(root, count, white, seed):
    """Gray images in which the class is the brightness, and the classes overlap."""
    random = np.random.RandomState(seed)
    for index in range(count):
        level = 0.3 + 0.2 * (index % 2) + 0.07 * random.randn()
        pixels = white * (level + 0.05 * random.rand(16, 16)).clip(0, 1)
        name = ("dim", "bright")[index % 2]
        save_image(root / name / f"image{index}.png", pixels.astype(np.uint8 if white == 255 else np.uint16))
    return root


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "encoder.safetensors"
    save_encoder(new_encoder(channels=1), path)
    return path


@pytest.fixture(scope="module")
def fitted(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    return augwise.predict(model, write_levels(root / "data", 120, 255, seed=0), root / "p.csv", quiet=True)


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_an_image_gets_the_same_answer_alone_as_in_any_folder_and_from_the_module(white, model, tmp_path):
    old = write_levels(tmp_path / "old", 40, white, seed=0)
    saved = augwise.predict(model, old, tmp_path / "old.csv", robust="none", threshold="dim=0.3", quiet=True).classifier
    new = write_levels(tmp_path / "new", 8, white, seed=1)
    extremes = np.tile(np.array([0, 255 if white == 255 else 65535], np.uint8 if white == 255 else np.uint16), (16, 8))
    save_image(new / "dim/extremes.png", extremes)
    whole = rows_of(augwise.predict(model, new, tmp_path / "whole.csv", fit=saved, quiet=True).out)

    random = np.random.RandomState(white)
    module = augwise.load(model, classifier=saved)
    for size in (1, 2, 5):
        for name in random.permutation(list(whole))[:size]:
            (tmp_path / str(size) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(new / name, tmp_path / str(size) / name)
        part = augwise.predict(model, tmp_path / str(size), tmp_path / f"{size}.csv", fit=saved, quiet=True)
        for name, row in rows_of(part.out).items():
            assert probabilities_of(row) == pytest.approx(probabilities_of(whole[name]), abs=1e-3)
            assert (row["label"], row["unfamiliar"]) == (whole[name]["label"], whole[name]["unfamiliar"])

    limits = module.spec.value_range
    low, high = (limits.low[0], limits.high[0]) if limits else (0, 255)
    pixels = np.stack([np.asarray(Image.open(new / name), np.float32) for name in whole])
    outputs = module.outputs(torch.from_numpy((pixels - low) / (high - low)).clamp(0, 1)[:, None])
    np.testing.assert_allclose(
        outputs["probabilities"].detach(), list(map(probabilities_of, whole.values())), atol=2e-3
    )
    assert [module.classes[place] for place in outputs["label"]] == [row["label"] for row in whole.values()]
    assert outputs["unfamiliar"].tolist() == [row["unfamiliar"] == "yes" for row in whole.values()]


def test_the_file_holds_no_images_embedding_or_name(model, fitted, tmp_path):
    data = Path(fitted.out).parent / "data"
    embeddings = torch.from_numpy(np.load(augwise.embed(model, data, tmp_path / "e.npz", quiet=True).out)["embeddings"])
    tensors = load_file(fitted.classifier)
    dim = embeddings.shape[1]
    rows = torch.cat([each.reshape(-1, dim).float() for each in tensors.values() if each.shape[-1:] == (dim,)])
    for own in (embeddings, normalize(embeddings), normalize(embeddings - tensors["mean"])):
        nearest_other = torch.cdist(own.double(), own.double()).fill_diagonal_(torch.inf).amin(dim=1)
        assert (torch.cdist(own.double(), rows.double()).amin(dim=1) > 0.1 * nearest_other).all()
    content = Path(fitted.classifier).read_bytes()
    assert b"image1" not in content and str(data).encode() not in content


def test_where_the_class_is_a_brightness_views_do_no_harm_and_darkness_is_said_to_cost(model, fitted, tmp_path):
    new = write_levels(tmp_path / "new", 200, 255, seed=5)
    plain = augwise.predict(model, new, tmp_path / "a.csv", fit=Path(fitted.out).parent / "data", robust="none")
    robust = augwise.predict(model, new, tmp_path / "b.csv", fit=fitted.classifier)
    assert robust.test.accuracy > plain.test.accuracy - 0.025
    assert fitted.robustness["a quarter darker"] < fitted.expected.accuracy - 0.15
    assert fitted.changes["upside down"].learnt and "bluer" not in fitted.robustness
    assert "would cost accuracy: a quarter darker" in Path(fitted.report).read_text()


def test_a_policy_names_the_changes_and_none_has_none(model, fitted, tmp_path):
    data = Path(fitted.out).parent / "data"
    result = augwise.predict(model, data, tmp_path / "a.csv", robust="flip+blur(p=0.1)", quiet=True)
    assert list(result.robustness) == ["flip", "blur"]
    assert "robustness" not in augwise.predict(model, data, tmp_path / "b.csv", robust="none", quiet=True).to_dict()
    assert "Did you mean" in refusal("predict", model, data, "--robust", "blurr", "--out", tmp_path / "c.csv")


def test_a_threshold_and_an_accuracy_are_obeyed_and_kept(model, fitted, tmp_path):
    new = write_levels(tmp_path / "new", 60, 255, seed=2)
    options = {"threshold": "dim=0.1", "min_accuracy": 0.8, "quiet": True}
    first = augwise.predict(model, new, tmp_path / "a.csv", fit=fitted.classifier, **options)
    later = augwise.predict(model, new, tmp_path / "b.csv", fit=first.classifier, quiet=True)
    rows = rows_of(later.out)
    assert rows == rows_of(first.out) and later.thresholds == {"dim": 0.1}
    assert all((row["label"] == "dim") == (float(row["p_dim"]) >= 0.1) for row in rows.values())
    assert any(row["label"] == "dim" and float(row["p_dim"]) < 0.5 for row in rows.values())
    assert later.expected.recall["dim"] > fitted.expected.recall["dim"]
    assert later.expected.accuracy < fitted.expected.accuracy
    kept = [row["label"] == row["given_label"] for row in rows.values() if not row["unsure"]]
    assert 0 < later.unsure == 60 - len(kept) < 60 and np.mean(kept) >= 0.8
    assert later.test.accuracy == np.mean([row["label"] == row["given_label"] for row in rows.values()])

    for flag, value, cause in (
        ("--threshold", "dimm=0.1", "Did you mean 'dim'"),
        ("--threshold", "dim=20", "between 0 and 1"),
        ("--threshold", "0.2", "CLASS=P"),
        ("--min-accuracy", "98", "between 0 and 1"),
    ):
        assert cause in refusal("predict", model, new, flag, value, "--out", tmp_path / "c.csv")


def test_every_figure_is_of_the_thresholded_answers_whenever_the_threshold_is_set(model, fitted, tmp_path):
    data = Path(fitted.out).parent / "data"
    at_once = augwise.predict(model, data, tmp_path / "a.csv", threshold="dim=0.05", quiet=True)
    assert np.sum(at_once.cross_validation.confusion, axis=0).tolist() == list(at_once.counts.values())
    assert at_once.counts["dim"] > fitted.counts["dim"] and at_once.changes != fitted.changes

    for count in (2, 20):
        other = write_levels(tmp_path / str(count), count, 255, seed=count)
        later = augwise.predict(model, other, f"{other}.csv", fit=fitted.classifier, threshold="dim=0.05", quiet=True)
        assert Path(later.classifier).read_bytes() == Path(at_once.classifier).read_bytes()
    undone = augwise.predict(model, other, tmp_path / "b.csv", fit=later.classifier, threshold="none", quiet=True)
    assert Path(undone.classifier).read_bytes() == Path(fitted.classifier).read_bytes()


def test_no_new_file_holds_a_groups_name_even_if_an_old_one_did(model, tmp_path):
    data = write_levels(tmp_path / "data", 36, 255, seed=6)
    names = ["Abbott", "Baker", "Clark"]
    lines = [f"{path.relative_to(data)},{path.parent.name},{names[n % 3]}" for n, path in enumerate(data.glob("*/*"))]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["path,label,PatientID", *lines]))
    first = augwise.predict(model, data, tmp_path / "a.csv", labels=labels, robust="none", quiet=True)
    assert list(first.sites.accuracy) == names

    tensors, stored = read_tensors(Path(first.classifier), "classifier")
    del stored["evidence"]
    stored["sites"] = first.sites.model_dump()
    write_tensors(old := tmp_path / "old.classifier.safetensors", "classifier", tensors, stored)
    files = [first.classifier]
    for name, options in (("b", {"min_accuracy": 0.6}), ("c", {"update": True, "labels": labels})):
        files.append(augwise.predict(model, data, tmp_path / f"{name}.csv", fit=old, quiet=True, **options).classifier)
    for file in files:
        assert not [
            name for name in (*names, tmp_path.name, model.parent.name) if name.encode() in Path(file).read_bytes()
        ]


def test_the_refusal_of_another_model_names_the_right_one(model, fitted, tmp_path, monkeypatch):
    wrong = new_encoder(channels=1, seed=1)
    with pytest.raises(augwise.InputError, match=re.escape(f"own MODEL is {model}, at 16 px")):
        augwise.load(wrong, classifier=fitted.classifier)
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path))  # as on another machine
    with pytest.raises(augwise.InputError, match="own MODEL is tiny"):
        augwise.load(wrong, classifier=fitted.classifier)


def test_images_of_one_pixel_are_classified(model, tmp_path):
    for level in range(12):
        save_image(
            tmp_path / f"data/{'ab'[level // 6]}/{level}.png", np.full((1, 1), level + level // 6 * 200, np.uint8)
        )
    assert augwise.predict(model, tmp_path / "data", tmp_path / "a.csv", quiet=True).counts == {"a": 6, "b": 6}


def test_every_file_has_a_row_and_a_correction_is_learnt(model, tmp_path):
    data = write_levels(tmp_path / "data", 30, 255, seed=3)
    (data / "dim/broken.png").write_bytes(b"no image")
    labels = tmp_path / "labels.csv"
    labels.write_text(
        "path,label\n" + "".join(f"dim/image{2 * i}.png,a\nbright/image{2 * i + 1}.png,b\n" for i in range(6))
    )
    result = augwise.predict(model, data, tmp_path / "a.csv", fit=labels, robust="none", quiet=True)
    rows = rows_of(result.out)
    assert (result.images, result.skipped, len(rows)) == (30, 1, 31)
    assert rows["dim/broken.png"]["skipped"] and not rows["dim/broken.png"]["label"]

    rows["dim/image20.png"]["label"] = "c"
    with Path(result.out).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows["dim/image20.png"])
        writer.writeheader()
        writer.writerows(rows.values())
    again = augwise.predict(model, data, tmp_path / "b.csv", fit=result.out, robust="none", quiet=True)
    assert again.expected.labels == {"a": 6, "b": 6, "c": 1}


def test_a_refusal_names_its_own_cause(model, fitted, tmp_path):
    out = ("--out", tmp_path / "a.csv")
    colour = write_classes(tmp_path / "colour", count=2)
    assert "channels" in refusal("predict", model, colour, "--fit", fitted.classifier, *out)
    labels = tmp_path / "labels.csv"
    labels.write_text("path,label\nreds/0.png,good\nreds/1.png,good\n")
    assert "one class, good" in refusal("predict", model, colour, "--fit", labels, *out)
    with pytest.raises(augwise.InputError, match=r"no classifier. Give .*p\.classifier\.safetensors"):
        augwise.load(model, classifier=fitted.out)


def test_drift_withdraws_the_promises_and_can_fail_a_script(model, fitted, tmp_path):
    darker = write_levels(tmp_path / "darker", 60, 255, seed=4)

    for path in darker.rglob("*.png"):
        save_image(path, np.asarray(Image.open(path)) // 3)
    shown = cli("predict", model, darker, "--fit", fitted.classifier, "--out", tmp_path / "a.csv", "--fail-on-drift")
    assert shown.exit_code == 3 and "darker" in shown.stdout and "Expect about" not in shown.stdout
    assert len(rows_of(tmp_path / "a.csv")) == 60
