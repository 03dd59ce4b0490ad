"""Long images, whose class is a speck that is lost when they are squeezed to a square."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import refusal, save_image

import augwise
from augwise.models.framing import join_squares, split_squares, squares_for

HEIGHT, WIDTH = 28, 392


def speck_of(index):
    """x and y."""
    return np.random.default_rng(index).integers(4, (WIDTH - 4, HEIGHT - 4))


def strip(index, flawed):
    random = np.random.default_rng(1000 + index)
    pixels = (random.integers(110, 150, 3) + random.integers(0, 30, (HEIGHT, WIDTH, 1))).astype(np.uint8)
    if flawed:
        x, y = speck_of(index)
        pixels[y - 3 : y + 3, x - 3 : x + 3] = 0
    return pixels


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    """Each new strip is there with its flaw and without it, lying and standing."""
    root = tmp_path_factory.mktemp("strips")
    for index in range(40):
        save_image(root / "fit" / ("defect" if index % 2 else "good") / f"{index}.png", strip(index, index % 2))
    for index in range(40, 46):
        for name in ("defect", "good"):
            pixels = strip(index, name == "defect")
            save_image(root / "new" / name / f"{index}-wide.png", pixels)
            save_image(root / "new" / name / f"{index}-tall.png", pixels.swapaxes(0, 1))
    return root


@pytest.fixture(scope="module")
def fitted(teacher, strips):
    return augwise.predict(teacher, strips / "fit", strips / "fit.csv", robust="none", quiet=True)


@pytest.fixture(scope="module")
def answers(fitted, teacher, strips):
    augwise.predict(teacher, strips / "new", strips / "new.csv", fit=fitted.classifier, maps=strips / "m", quiet=True)
    with (strips / "new.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_the_flaw_decides_the_answer_and_the_map_points_at_it(fitted, answers):
    assert "squares" in Path(fitted.report).read_text()
    assert [row["label"] for row in answers] == [row["path"].split("/")[0] for row in answers]
    for row in (row for row in answers if row["label"] == "defect"):
        index, _, lie = Path(row["path"]).stem.partition("-")
        along = int(row["x" if lie == "wide" else "y"])
        assert abs(along - speck_of(int(index))[0]) <= HEIGHT


@pytest.mark.slow
def test_predict_the_module_and_onnx_agree(fitted, answers, teacher, strips, tmp_path):
    module = augwise.load(teacher, classifier=fitted.classifier)
    exported = augwise.export(teacher, tmp_path / "c.onnx", classifier=fitted.classifier, quiet=True)
    session = onnxruntime.InferenceSession(exported.out)
    for row in answers:
        pixels = np.array(Image.open(strips / "new" / row["path"]))[None]
        expected = [float(row[f"p_{name}"]) for name in module.classes]
        with torch.no_grad():
            np.testing.assert_allclose(module(torch.from_numpy(pixels).movedim(3, 1) / 255)[0], expected, atol=0.01)
        np.testing.assert_allclose(session.run(["probabilities"], {"pixels": pixels})[0][0], expected, atol=0.01)


@pytest.mark.slow
def test_a_stored_classifier_keeps_its_framing(fitted, teacher, strips, tmp_path):
    whole = augwise.predict(teacher, strips / "fit", tmp_path / "w.csv", frame="whole", robust="none", quiet=True)
    assert whole.expected.accuracy < fitted.expected.accuracy
    assert augwise.load(teacher, classifier=whole.classifier).spec.squares == (1, 1)
    arguments = ("--fit", fitted.classifier, "--frame", "whole", "--out", tmp_path / "p.csv")
    assert "another --frame" in refusal("predict", teacher, strips / "new", *arguments)


@pytest.mark.parametrize(
    ("shape", "squares"),
    [
        ((256, 3584), (1, 14)),
        ((3584, 256), (14, 1)),
        ((3000, 4000), (1, 1)),
        ((1260, 500), (1, 1)),
        ((20, 120), (1, 1)),  # it fits into one square as it is
        ((10, 400), (1, 4)),
        ((100, 100_000), (1, 64)),
    ],
)
def test_only_a_strip_that_would_lose_detail_gets_several_squares(shape, squares):
    assert squares_for(np.array([shape] * 3 + [(50, 50)]), 96) == squares


@pytest.mark.parametrize(("squares", "axis"), [((1, 3), -1), ((3, 1), -2)])
def test_squares_are_cut_in_order_and_joined_again(squares, axis):
    images = torch.rand(2, 5, 3, 4 * squares[0], 4 * squares[1])
    pieces = split_squares(images, squares)
    assert torch.equal(pieces, torch.stack([piece for image in images for piece in image.chunk(3, axis)]))
    assert torch.equal(join_squares(pieces, squares), images)
