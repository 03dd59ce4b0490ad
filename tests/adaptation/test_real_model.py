"""The product's main claim, with the real DINOv2 on real blood cells and on drawn ones. It takes some minutes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import augwise

pytestmark = pytest.mark.slow
COOL = torch.tensor([0.88, 0.97, 1.1])[:, None, None]


@pytest.fixture(scope="module")
def cells(real_data, tmp_path_factory):
    """Sixty training images and thirty test images of each of the eight classes."""
    root = tmp_path_factory.mktemp("cells")
    for split, count in (("train", 60), ("test", 30)):
        for source in sorted((real_data / "blood" / split).iterdir()):
            (root / split / source.name).mkdir(parents=True)
            for file in sorted(source.iterdir())[:count]:
                shutil.copy(file, root / split / source.name)
    return root


@pytest.fixture(scope="module")
def adapted(cells, real_model, tmp_path_factory):
    return augwise.adapt(cells, tmp_path_factory.mktemp("run"), from_=real_model, minutes=2.5, quiet=True)


def test_it_trains_the_model_and_beats_the_frozen_one_from_few_labels(adapted):
    assert (adapted.method, adapted.size, adapted.parts[0].name) == ("simclr", 154, "trained")
    assert adapted.few_labels["50"] > adapted.frozen.few_labels["50"] + 0.05
    assert adapted.linear > adapted.frozen.linear  # with all the labels


def drawn_cell(random, lobes, granular):
    """A stained cell among paler ones. Its class is the lobes of its nucleus, and whether it has granules."""
    rows, columns = np.mgrid[:64, :64]

    def disc(centre, radius):
        return np.clip(radius - np.hypot(rows - centre[0], columns - centre[1]), 0, 1)[..., None]

    pixels = np.full((64, 64, 3), (240.0, 220, 205))
    for _ in range(5):
        pixels += disc(random.uniform(0, 64, 2), 9) * ((205, 160, 160) - pixels)
    centre, turn = random.uniform(27, 37, 2), random.uniform(0, 2 * np.pi)
    plasma = random.normal(0, 14 if granular else 5, (64, 64, 1)) + np.array([190, 160, 200])
    pixels += disc(centre, random.uniform(15, 20)) * (plasma - pixels)
    for angle in turn + np.arange(lobes) * 2 * np.pi / lobes:
        place = centre + 7 * (lobes > 1) * np.array([np.sin(angle), np.cos(angle)])
        pixels += disc(place, random.uniform(8, 10) / lobes**0.5) * ((90, 40, 130) - pixels)
    return (pixels * random.uniform(0.85, 1.05, 3) + random.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)


def test_it_beats_the_frozen_model_on_drawn_cells_too(real_model, tmp_path):
    """This one needs no data."""
    random, data = np.random.default_rng(0), {}
    for split, count in (("train", 300), ("test", 150)):
        data[f"{split}_labels"] = labels = np.arange(count) % 6
        data[f"{split}_images"] = np.stack([drawn_cell(random, 1 + label // 2, label % 2) for label in labels])
    adapted = augwise.adapt(data, tmp_path, from_=real_model, minutes=1, quiet=True)
    assert adapted.method == "simclr"
    assert adapted.few_labels["50"] > adapted.frozen.few_labels["50"] + 0.05


def test_a_colour_cast_costs_a_plain_probe_little(adapted, cells):
    encoder = augwise.load(adapted.out)

    @torch.no_grad()
    def embedded(split, gains=1):
        files = sorted((cells / split).glob("*/*"))
        pixels = np.stack([Image.open(file).convert("RGB").resize((154, 154), Image.BICUBIC) for file in files])
        images = (torch.from_numpy(pixels).movedim(-1, 1) / 255 * gains).clamp(max=1)
        return normalize(torch.cat([encoder(part) for part in images.split(32)])), [file.parent.name for file in files]

    probe = LogisticRegression(C=30, max_iter=1000).fit(*embedded("train"))
    clean, cool = probe.score(*embedded("test")), probe.score(*embedded("test", COOL))
    assert clean > 0.85 and cool > clean - 0.1


def test_the_exported_classifier_agrees_with_predict(adapted, cells, tmp_path):
    predicted = augwise.predict(adapted.out, cells, tmp_path / "p.csv", robust="none", quiet=True)
    exported = augwise.export(adapted.out, tmp_path / "c.onnx", classifier=predicted.classifier)
    session = onnxruntime.InferenceSession(exported.out)
    with Path(predicted.out).open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["path"].startswith("test/")][::10]
    assert len(rows) == 24
    for row in rows:
        pixels = np.asarray(Image.open(cells / row["path"]).convert("RGB"))[None]
        (found,) = session.run(["probabilities"], {"pixels": pixels})[0]
        np.testing.assert_allclose(found, [float(row[f"p_{name}"]) for name in exported.classes], atol=0.01)
