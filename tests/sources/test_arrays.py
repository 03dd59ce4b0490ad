import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from support import noise_images, read, refusal

from augwise.views.render import render_clean

IMAGES = noise_images(6, 12, 12)


@pytest.mark.parametrize(
    "array",
    [IMAGES, IMAGES.transpose(0, 3, 1, 2), IMAGES / 255, IMAGES.astype(np.int64), torch.from_numpy(IMAGES)],
    ids=["last", "first", "float", "int64", "tensor"],
)
def test_any_layout_and_type_gives_the_same_images(array):
    found = render_clean(read(array)[0].batch(np.arange(6)), 12).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, IMAGES / 255, atol=1e-4)


def test_an_npz_brings_its_splits_and_class_names(tmp_path):
    splits = {"train_images": IMAGES[:4, ..., 0], "test_images": IMAGES[4:, ..., 0]}
    np.savez(tmp_path / "a.npz", **splits, train_labels=[1, 0, -1, 1], test_labels=[0, 1], classes=["z", "y"])
    images, _ = read(tmp_path / "a.npz")
    assert (images.channels, images.split_counts()) == (1, {"train": 4, "test": 2})
    assert [images.target.name(i) for i in range(6)] == ["y", "z", None, "y", "z", "y"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}], object)}, "Python objects"),
        ({"pictures": IMAGES}, "its arrays: pictures"),
        ({"images": IMAGES, "labels": [0, 1]}, "one label for each of 6"),
        ({"images": np.zeros((6, 784))}, "[N,H,W]"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    assert message in refusal("inspect", tmp_path / "a.npz")


def test_the_built_in_set_says_it_is_generated_and_its_factors_are_independent():
    images, notices = read("shapes")
    assert "generated" in notices
    assert list(images.columns) == ["shape", "colour", "orientation"]
    counts = Counter(zip(*(labels.codes for labels in images.columns.values()), strict=True))
    assert set(counts) == set(itertools.product(range(6), range(4), range(4)))
    assert len(set(counts.values())) == 1

    colour = images.columns["colour"]
    means = render_clean(images.batch(np.arange(960)), 32).mean(dim=(2, 3))
    for channel, name in enumerate(("red", "green", "blue")):
        assert means[colour.codes[:960] == colour.classes.index(name)].mean(dim=0).argmax() == channel


def test_an_npz_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", images=IMAGES)
    monkeypatch.setattr("augwise.sources.arrays._MOST_UNPACKED_BYTES", 1000)
    assert "Save the images as .npy" in refusal("inspect", tmp_path / "a.npz")


@pytest.mark.parametrize("images", [IMAGES, np.asfortranarray(IMAGES)])
def test_a_large_npz_is_mapped_to_the_same_images(tmp_path, monkeypatch, images):
    np.savez_compressed(tmp_path / "a.npz", images=images)
    monkeypatch.setattr("augwise.sources.arrays._LARGEST_IN_MEMORY", 0)
    np.testing.assert_array_equal(read(tmp_path / "a.npz")[0].batch(np.arange(6)).buffer, IMAGES.ravel())
