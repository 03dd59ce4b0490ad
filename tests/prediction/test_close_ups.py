"""Small things in large images: a spot whose class is its colour, on a field whose own tint varies far more."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import refusal, save_image
from torch.nn.functional import interpolate

import augwise
from augwise.embeddings.close_ups import find_object
from augwise.models.close_up import CloseUp, CloseUpInfo
from augwise.models.patches import Layout

HEIGHT, WIDTH = 300, 480
RADIUS = 16
COLOURS = {"orange": (250, 110, 0), "pink": (250, 0, 110)}


def spot_of(index):
    """x and y."""
    return np.random.default_rng(index).integers(40, (WIDTH - 40, HEIGHT - 40))


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    root = tmp_path_factory.mktemp("fields")
    for index in range(40):
        random = np.random.default_rng(1000 + index)
        pixels = (random.integers(110, 135, 3) + random.integers(0, 6, (HEIGHT, WIDTH, 1))).astype(np.uint8)
        name = list(COLOURS)[index % 2]
        x, y = spot_of(index)
        pixels[y - RADIUS : y + RADIUS, x - RADIUS : x + RADIUS] = COLOURS[name]
        save_image(root / ("train" if index < 28 else "test") / name / f"{index}.png", pixels, compress_level=1)
    return root


@pytest.fixture(scope="module")
def fitted(teacher, fields, tmp_path_factory):
    return augwise.predict(teacher, fields, tmp_path_factory.mktemp("fitted") / "p.csv", robust="none", quiet=True)


def rows_of(result):
    with Path(result.out).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def as_floats(file):
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255


def test_the_labels_choose_a_close_up_where_the_whole_image_fails(fitted, teacher, fields, tmp_path):
    whole = augwise.predict(teacher, fields, tmp_path / "p.csv", frame="whole", robust="none", quiet=True)
    assert whole.close_up is None and whole.test.accuracy < 0.85
    assert fitted.close_up and fitted.test.accuracy == 1
    assert "close-up" in Path(fitted.report).read_text()


@pytest.mark.slow
def test_a_student_learns_from_the_close_ups_and_stands_beside_the_teacher_that_finds_them(
    teacher, fields, tmp_path, monkeypatch
):
    monkeypatch.setattr("augwise.finetuning.lesson._FEWEST_IMAGES", 20)
    run = augwise.finetune(teacher, fields, tmp_path / "run", minutes=0.002, ship="both", quiet=True)
    assert run.close_up and run.test.accuracy == 1 and run.candidates.keys() == {"teacher", "both"}
    later = augwise.predict(run.out, fields / "test", tmp_path / "p.csv", fit=run.classifier, quiet=True)
    assert later.close_up and later.test.accuracy == 1
    with pytest.raises(augwise.InputError, match="cannot find close-ups"):
        augwise.finetune(teacher, fields, tmp_path / "small", student="test_resnet", quiet=True)


def test_the_whole_image_stays_where_it_is_the_class(teacher, fields, tmp_path):
    files = sorted((fields / "train").rglob("*.png"))
    for index, file in enumerate(files):
        pixels = np.array(Image.open(file))
        pixels[:, : WIDTH // 3] //= 1 + index % 2
        save_image(tmp_path / "images" / ("shaded" if index % 2 else "even") / file.name, pixels, compress_level=1)
    result = augwise.predict(teacher, tmp_path / "images", tmp_path / "p.csv", robust="none", quiet=True)
    assert result.close_up is None


@pytest.mark.slow
def test_predict_the_module_and_onnx_agree_and_the_hottest_point_is_in_the_close_up(fitted, teacher, fields, tmp_path):
    new = fields / "test"
    result = augwise.predict(teacher, new, tmp_path / "p.csv", fit=fitted.classifier, maps=tmp_path / "m", quiet=True)
    module = augwise.load(teacher, classifier=fitted.classifier)
    exported = augwise.export(teacher, tmp_path / "c.onnx", classifier=fitted.classifier, quiet=True)
    session = onnxruntime.InferenceSession(exported.out)
    for row in rows_of(result):
        file = new / row["path"]
        expected = [float(row[f"p_{name}"]) for name in COLOURS]
        with torch.no_grad():
            np.testing.assert_allclose(module(as_floats(file))[0], expected, atol=0.01)
        (found,) = session.run(["probabilities"], {"pixels": np.array(Image.open(file))[None]})
        np.testing.assert_allclose(found[0], expected, atol=0.01)
        # A random network's map says little within the close-up, which is 112 px wide.
        assert np.abs([int(row["x"]), int(row["y"])] - spot_of(int(file.stem))).max() <= 56 + RADIUS


def test_a_saved_classifier_refuses_another_frame(fitted, teacher, fields, tmp_path):
    out = tmp_path / "p.csv"
    assert "another --frame" in refusal(
        "predict", teacher, fields, "--fit", fitted.classifier, "--frame", "whole", "--out", out
    )
    assert "has not learnt" in refusal("embed", teacher, fields, "--frame", "close-up", "--out", out)


@pytest.mark.slow
def test_an_adapted_encoder_keeps_its_close_up(teacher, fields, tmp_path):
    options = {"from_": teacher, "labels": "none", "minutes": 0.01, "method": "simclr", "quiet": True}
    run = augwise.adapt(fields / "train", tmp_path / "run", frame="close-up", **options)
    assert "times as long" in run.reason
    embedded = np.load(augwise.embed(run.out, fields / "test", tmp_path / "e.npz", quiet=True).out)
    encoder = augwise.load(run.out)
    images = torch.cat([as_floats(fields / "test" / path) for path in embedded["paths"]])
    with torch.no_grad():
        np.testing.assert_allclose(encoder(encoder.framed(images)), embedded["embeddings"], atol=0.01)
    assert augwise.load(run.out, frame="whole").close_up is None
    assert augwise.predict(run.out, fields, tmp_path / "p.csv", quiet=True).test.accuracy == 1
    assert augwise.evaluate(run.out, fields, quiet=True).knn > 0.9


@pytest.mark.parametrize("size", [10, 20, 48])
def test_a_window_is_resized_as_torch_resizes_its_pixels(size):
    layout = Layout(layer=0, tile=(50, 70), tiles=(1, 1))
    close_up = CloseUp(CloseUpInfo(finds="fault", layout=layout, window=20), {})
    images = 0.25 + torch.rand(1, 3, 50, 70) / 2
    found = close_up.cut(images, torch.tensor([[12.0, 31.0]]), size)
    expected = interpolate(images[..., 12:32, 31:51], size, mode="bicubic", antialias=True)
    inner = slice(size // 5, -size // 5)  # at its edge a window also reads the pixels beyond
    torch.testing.assert_close(found[..., inner, inner], expected[..., inner, inner], atol=1e-4, rtol=0)


def test_an_object_is_found_only_if_the_images_have_one():
    noise = torch.randn(24, 16, 16, 32)
    starts = torch.randn(16, 32)
    assert find_object(noise, torch.eye(32), starts) is None

    planted = torch.nn.functional.normalize(torch.randn(32), dim=0)
    for patches, (row, column) in zip(noise, torch.randint(13, (24, 2)), strict=True):
        patches[row : row + 3, column : column + 3] += 8 * planted
    direction, area = find_object(noise, torch.eye(32), starts)
    assert direction @ planted > 0.95 and 8 <= area <= 12
