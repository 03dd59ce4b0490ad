import shutil

import numpy as np
import pytest
from support import new_encoder, save_image

import augwise
from augwise.embeddings.embedder import Embedder


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """A function that gives a folder's embeddings, how many of them the network made, and the notices."""
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    counts, clean = [], Embedder.clean
    monkeypatch.setattr(
        Embedder, "clean", lambda self, rows, *rest: counts.append(len(rows)) or clean(self, rows, *rest)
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
