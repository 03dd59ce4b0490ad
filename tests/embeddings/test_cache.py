import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import new_encoder, noise_images, read, save_image

import augwise
from augwise.device import Machine
from augwise.embeddings.cache import EmbeddingCache
from augwise.embeddings.embedder import Embedder
from augwise.progress import Progress


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """A function that gives a folder's embeddings, how many of them the network made, and the notices."""
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    counts, batches = [], Embedder._batches
    monkeypatch.setattr(
        Embedder,
        "_batches",
        lambda self, rows, *rest, **more: counts.append(len(rows)) or batches(self, rows, *rest, **more),
    )

    def embed(encoder, data, **options):
        counts.clear()
        result = augwise.embed(encoder, data, tmp_path / "out.npz", **options)
        with np.load(result.out) as file:
            return dict(zip(file["paths"], file["embeddings"], strict=True)), sum(counts), " ".join(result.notices)

    return embed


def test_only_new_content_is_embedded_wherever_it_lies(embedded, folder, tmp_path):
    first, made, _ = embedded(new_encoder(), folder)
    assert made == 60
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "reds/0.png").rename(copy / "blues/renamed.png")
    for name in ("reds/1.png", "reds/new.png"):
        save_image(copy / name)
    second, made, _ = embedded(new_encoder(), copy)
    assert made == 2 and not np.allclose(second["reds/1.png"], first["reds/1.png"])
    assert np.array_equal(second["blues/renamed.png"], first["reds/0.png"])
    assert all(np.array_equal(second[path], first[path]) for path in first if path.startswith("greens"))


def test_another_model_or_preprocessing_is_embedded_anew(embedded, folder):
    embedded(new_encoder(), folder)
    assert [embedded(new_encoder(seed=1), folder)[1], embedded(new_encoder(), folder, frame="whole")[1]] == [60, 60]
    assert [model.images for model in augwise.cache().embeddings] == [60, 60, 60]
    assert augwise.cache(clear=True).freed > 3 * 60 * 512 * 4 and embedded(new_encoder(), folder)[1] == 60


def test_damage_is_noticed_and_mended(embedded, folder, tmp_path):
    first = embedded(new_encoder(), folder)[0]
    (shard,) = (tmp_path / "cache/embeddings").glob("*/*.npz")
    content = shard.read_bytes()
    shard.write_bytes(content[:5000] + bytes(5000) + content[10_000:])
    second, made, notices = embedded(new_encoder(), folder)
    assert made == 60 and "damaged" in notices and all(np.allclose(second[path], first[path]) for path in first)


def test_the_cache_can_be_turned_off(embedded, folder, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE_GB", "0")
    assert [embedded(new_encoder(), folder)[1] for _ in range(2)] == [60, 60]


def embedder_of(data, **options):
    images = read(data, 16)[0]
    return Embedder.of(new_encoder(), images, Machine.choose("cpu"), Progress(quiet=True), **options)


def test_an_images_views_are_cached_and_the_same_in_any_company(embedded, folder, monkeypatch):
    policy = augwise.Policy.parse("crop+jitter")
    embedder = embedder_of(folder)
    views = embedder.augmented(np.arange(6), policy, 2)
    assert views.shape[:2] == (6, 2) and not torch.allclose(views[:, 0], views[:, 1])
    torch.testing.assert_close(embedder_of(folder, cached=False).augmented(np.array([4, 1]), policy, 2), views[[4, 1]])
    assert not torch.allclose(embedder.augmented(np.arange(6), policy, 2, seed=1), views)
    monkeypatch.setattr(Embedder, "_batches", None)
    assert torch.equal(embedder_of(folder).augmented(np.array([5, 0, 5]), policy, 2), views[[5, 0, 5]])


def test_changes_runtimes_and_other_networks_are_kept_apart(embedded, folder):
    some = np.arange(4)
    embedder = embedder_of(folder)
    clean = embedder.features_of(some)
    dark = embedder.changed(some, "dark", lambda images: images / 2)
    assert not torch.allclose(dark, clean) and torch.equal(embedder.changed(some, "dark", None), dark)

    def means(images):
        return images.mean(dim=(2, 3))

    keys = embedder.images.keys[some]
    found = [EmbeddingCache.of(new_encoder(), runtime, embedder.progress) for runtime in ("torch on cpu", "other")]
    assert [len(list(cache.read(keys))) for cache in found] == [1, 0]
    assert replace(embedder, network=means).features_of(np.arange(8)).shape == (8, 3)
    assert embedder.features_of(np.arange(8)).shape == (8, clean.shape[1])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("earlier", [None, "embeddings", "another program's"])
def test_the_cache_is_closed_to_other_users(earlier, tmp_path, monkeypatch):
    home = tmp_path / "cache"
    monkeypatch.setenv("AUGWISE_CACHE", str(home))
    if earlier:
        (home / earlier).mkdir(parents=True)
        for folder in (home, home / earlier):
            folder.chmod(0o755)
    augwise.embed(new_encoder(), noise_images(2), tmp_path / "e.npz", quiet=True)
    assert (home / "embeddings").stat().st_mode & 0o777 == 0o700
    assert home.stat().st_mode & 0o777 == (0o755 if earlier == "another program's" else 0o700)
