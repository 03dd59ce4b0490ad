"""A map for each prediction, on images whose class is the colour of one spot."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import new_encoder, save_image

import augwise
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.models.backbones.base import Intermediate
from augwise.models.backbones.joined import _pooled
from augwise.prediction import maps
from augwise.report.maps import reserve_maps
from augwise.storage.files import write_bytes
from augwise.storage.outputs import Outputs

HEIGHT, WIDTH = 64, 96


def spot_of(index):
    """x and y, within the central square."""
    return np.random.default_rng(index).integers((26, 10), (70, 54))


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    for index in range(24):
        pixels = np.random.default_rng(index).integers(110, 130, (HEIGHT, WIDTH, 3), np.uint8)
        x, y = spot_of(index)
        pixels[y - 6 : y + 6, x - 6 : x + 6] = (255, 0, 0) if index % 2 else (0, 0, 255)
        save_image(root / ("red" if index % 2 else "blue") / f"{index}.png", pixels)
    return root


def mean_colour(images):
    return images.mean(dim=(2, 3))


@pytest.mark.parametrize("frame", ["whole", "center"])
def test_the_point_is_on_the_spot_in_the_files_own_pixels(spots, tmp_path, frame):
    options = {"robust": "none", "size": 32, "frame": frame, "quiet": True}
    result = augwise.predict(mean_colour, spots, tmp_path / "a.csv", maps=tmp_path / "maps", **options)
    with Path(result.out).open(newline="") as file:
        rows = list(csv.DictReader(file))
    errors = [np.array([int(row["x"]), int(row["y"])]) - spot_of(int(Path(row["path"]).stem)) for row in rows]
    assert len(rows) == 24 and np.abs(errors).max() <= 7
    with Image.open(tmp_path / "maps/red/1.png") as picture:
        assert picture.width / picture.height == pytest.approx(WIDTH / HEIGHT, rel=0.01)
    assert "hottest point" in Path(result.report).read_text()


def test_a_map_never_replaces_its_image_and_is_never_read_as_one(spots, tmp_path):
    data = shutil.copytree(spots, tmp_path / "data")
    options = {"robust": "none", "size": 32, "overwrite": True, "quiet": True}
    with pytest.raises(augwise.InputError, match="inputs"):
        augwise.predict(mean_colour, data, tmp_path / "a.csv", maps=data, **options)
    augwise.predict(mean_colour, data, tmp_path / "a.csv", maps=data / "maps", **options)
    assert augwise.predict(mean_colour, data, tmp_path / "a.csv", **options).counts == {"blue": 12, "red": 12}


def test_the_longest_names_each_get_a_map(tmp_path):
    names = ["x" * 240 + ".png", "é" * 125 + ".tiff", "é" * 125 + ".tif"]
    paths = reserve_maps(tmp_path / "maps", names, Outputs())
    for path in paths.values():
        write_bytes(path, b"")
    assert len(list((tmp_path / "maps").iterdir())) == 3 and paths[names[0]].name == names[0]


def test_the_pages_maps_come_from_the_cache_once_they_are_made(spots, tmp_path, monkeypatch):
    encoder = new_encoder()
    first = augwise.predict(encoder, spots, tmp_path / "a.csv", robust="none", quiet=True)
    monkeypatch.setattr(maps, "class_maps", None)
    again = augwise.predict(encoder, spots, tmp_path / "b.csv", robust="none", quiet=True)
    assert "Where it looks" in Path(first.report).read_text() == Path(again.report).read_text()


def test_a_convolutional_network_gets_its_class_activation_map():
    encoder = new_encoder("test_resnet", size=96)
    weight = torch.randn(encoder.dim, 2)
    classifier = Classifier(ClassifierInfo.model_construct(classes=["a", "b"]), weight, torch.zeros(2))
    views = torch.rand(2, 3, 96, 96)
    with torch.no_grad():
        features = encoder.backbone.forward_features(encoder.normalise(views))
    expected = (features * (weight[:, 0] - weight[:, 1])[:, None, None]).sum(dim=1)
    expected[1] *= -1
    found = maps.class_maps(encoder, classifier, views, torch.tensor([0, 1]))
    torch.testing.assert_close(found, maps._resampled(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("are_tokens", [True, False])
def test_a_patchs_evidence_is_what_the_pooled_features_lose_without_it(are_tokens):
    patches = torch.randn(1, 6, 40, 40, dtype=torch.float64)
    weights = torch.randn(1, 12, dtype=torch.float64)

    def value(kept):
        return (_pooled(Intermediate(patches.flatten(2)[..., kept, None]), are_tokens) * weights).sum()

    everything = torch.arange(1600)
    losses = torch.stack([value(everything) - value(everything != place) for place in range(20)]) * 1600
    evidence = maps._pooled_evidence(Intermediate(patches), are_tokens, *weights.chunk(2, dim=1)).flatten()
    torch.testing.assert_close((evidence - evidence.mean())[:20], losses, atol=0.03, rtol=0.01)


@pytest.mark.slow
def test_an_adapted_model_points_at_real_cracks(real_model, real_data, tmp_path):
    train = real_data / "kolektor/train"
    cracks = sorted((train / "crack").iterdir())
    folders = {"fit/good": sorted((train / "good").iterdir())[:92:2], "fit/crack": cracks[:13], "new": cracks[13:]}
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True)
        for file in files:
            (tmp_path / folder / file.name).symlink_to(file)
    run = augwise.adapt(tmp_path / "fit", tmp_path / "run", from_=real_model, method="none", labels="none", quiet=True)
    options = {"fit": tmp_path / "fit", "maps": tmp_path / "maps", "robust": "none", "quiet": True}
    result = augwise.predict(run.out, tmp_path / "new", tmp_path / "a.csv", **options)
    pointed = 0
    with Path(result.out).open(newline="") as file:
        for row in csv.DictReader(file):
            with Image.open(real_data / "kolektor-masks" / Path(row["path"]).with_suffix(".png")) as mask:
                ys, xs = np.nonzero(np.asarray(mask.convert("L")))
            pointed += np.hypot(xs - int(row["x"]), ys - int(row["y"])).min() <= 48
    assert pointed >= 16
