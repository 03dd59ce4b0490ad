"""Every verb knows the copies that `explore` finds."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from support import new_encoder, read, save_image

import augwise
from augwise.data import copies
from augwise.data.loading import load_images
from augwise.data.splits import folds
from augwise.progress import Progress
from augwise.sources import open_catalog


def photograph(seed):
    random = np.random.default_rng(seed)
    layers = [sigma * gaussian_filter(random.normal(size=(96, 96, 1)), (sigma, sigma, 0)) for sigma in (0.7, 2, 6)]
    return (random.uniform(90, 160, 3) + 60 * sum(layers)).clip(0, 255).astype(np.uint8)


@pytest.fixture
def leaky(tmp_path):
    data = tmp_path / "data"
    for number in range(24):
        save_image(data / f"{'train' if number < 16 else 'test'}/{'ab'[number % 2]}/{number}.png", photograph(number))
    save_image(data / "test/a/same.bmp", photograph(0))
    save_image(data / "test/b/compressed.jpg", photograph(1), quality=50)
    Image.fromarray(photograph(2)).resize((64, 64)).save(data / "test/a/small.png")
    save_image(data / "test/b/turned.jpg", np.rot90(photograph(3)))
    save_image(data / "train/a/flipped.jpg", photograph(4)[::-1])
    return data


@pytest.mark.parametrize("side", [8, 64])
def test_what_explore_finds_is_not_scored_at_any_size(leaky, tmp_path, side):
    explored = augwise.explore(new_encoder(), leaky, tmp_path / "page.html", quiet=True)
    leaked = {path for group in explored.duplicates_across_splits for path in group if path.startswith("test")}
    assert leaked == {"test/a/same.bmp", "test/b/compressed.jpg", "test/a/small.png", "test/b/turned.jpg"}
    progress = Progress(quiet=True)
    images = load_images(open_catalog(leaky), side, progress)
    scored = {images.ids[index] for index in images.scored_indices}
    assert scored == {path for path in images.ids if path.startswith("test")} - leaked
    assert "copies-not-scored" in [notice.code for notice in progress.notices]


def test_copies_share_a_fold(leaky):
    images, _ = read(leaky)
    pair = [images.ids.index(path) for path in ("train/a/4.png", "train/a/flipped.jpg")]
    assert len(set(images.group_ids)) == 24
    assert all(len(set(folds(images.target.codes, images.group_ids, 5, seed)[pair])) == 1 for seed in range(5))


def test_the_search_is_cached_until_a_file_changes(leaky, monkeypatch):
    searches, search = [], copies.find_copies
    monkeypatch.setattr(copies, "find_copies", lambda *given: searches.append(1) or search(*given))
    assert [read(leaky)[0].leaked.sum() for _ in range(2)] == [4, 4] and len(searches) == 1
    save_image(leaky / "test/a/16.png", photograph(6)[:, ::-1])
    assert read(leaky)[0].leaked.sum() == 5


def test_parts_under_a_fixed_camera_can_still_be_scored(tmp_path):
    random = np.random.default_rng(0)
    for number in range(20):
        pixels = (photograph(number % 2) + random.normal(0, 2, (96, 96, 3))).clip(0, 255).astype(np.uint8)
        save_image(tmp_path / f"data/{'train' if number < 14 else 'test'}/{'ab'[number % 2]}/{number}.png", pixels)
    progress = Progress(quiet=True)
    images = load_images(open_catalog(tmp_path / "data"), 32, progress)
    assert len(images.scored_indices) == 6 and images.group_ids is None
    assert "fixed-scene" in [notice.code for notice in progress.notices]


def test_copies_of_another_folder_are_found(leaky):
    (new, _), (old, _) = read(leaky / "test"), read(leaky / "train", side=16)
    found = copies.copies_of(new, np.arange(len(new)), old, np.arange(len(old)))
    expected = ["a/same.bmp", "a/small.png", "b/compressed.jpg", "b/turned.jpg"]
    assert [new.ids[row] for row in np.flatnonzero(found)] == expected
