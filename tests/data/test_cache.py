import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import QUICK, cli, cli_json, noise_images, read, save_image, write_classes

import augwise
from augwise.data import cache as pixel_cache
from augwise.sources import folders
from augwise.storage.scratch import cache_home


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data", count=40)


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded."""
    paths, decode = set(), folders.decode_file
    monkeypatch.setattr(folders, "decode_file", lambda path, *rest: paths.add(path) or decode(path, *rest))
    return paths


def pixels(images):
    return np.stack([images.batch(np.array([index])).image(0) for index in range(len(images))])


def test_a_second_start_decodes_only_what_changed(data, decoded):
    first = read(data)[0]
    before = pixels(first)
    decoded.clear()
    np.testing.assert_array_equal(pixels(read(data)[0]), before)
    assert not decoded
    changed, status = data / "blues/0.png", (data / "blues/0.png").stat()
    save_image(changed, new := noise_images(1, 20, 24, seed=9)[0])
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    (data / "reds/9.png").unlink()
    np.testing.assert_array_equal(pixels(read(data)[0]), [new, *before[1:-1]])
    assert decoded == {changed}
    np.testing.assert_array_equal(pixels(first), before)


def test_an_interrupted_build_goes_on_past_a_torn_record(data, decoded, home, monkeypatch):
    put = pixel_cache.DiskCache.put

    def put_once(cache, *arguments):
        put(cache, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pixel_cache.DiskCache, "put", put_once)
        read(data)
    for name in ("records", "pixels"):
        with next(home.rglob(name)).open("ab") as file:
            file.write(b"tor")
    decoded.clear()
    resumed = pixels(read(data)[0])
    assert len(decoded) == 120 - 8  # all but the first job
    monkeypatch.setenv("AUGWISE_CACHE_GB", "0")
    np.testing.assert_array_equal(resumed, pixels(read(data)[0]))


def test_readers_share_one_copy_and_a_damaged_one_is_made_again(data, home):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: pixels(read(data)[0]), range(3)))
    file = next(home.rglob("pixels"))
    assert file.stat().st_size == found[0].nbytes
    file.write_bytes(b"short")
    for each in found:
        np.testing.assert_array_equal(pixels(read(data)[0]), each)


@pytest.mark.slow
def test_without_room_images_are_decoded_for_each_batch_to_the_same_weights(data, tmp_path, monkeypatch, home):
    cached = augwise.train(data, tmp_path / "cached", **QUICK)
    shutil.rmtree(home)
    monkeypatch.setenv("AUGWISE_CACHE_GB", "1e-6")
    monkeypatch.setattr(pixel_cache, "_MEMORY_BYTES", 1000)
    streamed = augwise.train(data, tmp_path / "streamed", **QUICK)
    assert "decoded again for each batch" in " ".join(streamed.notices) and streamed.knn == cached.knn
    assert len({(tmp_path / run / "encoder.safetensors").read_bytes() for run in ("cached", "streamed")}) == 1
    assert next(home.rglob("pixels")).stat().st_size == 0


def test_a_cache_that_cannot_be_written_costs_a_notice(data, home):
    home.write_text("a file")
    images, notices = read(data)
    assert len(images) == 120 and "AUGWISE_CACHE" in notices


def test_the_command_says_where_and_how_large_and_clears(data, home):
    images = read(data)[0]
    (home / "mine.txt").write_text("mine")
    (entry,) = cli_json("cache")["entries"]
    assert entry["source"] == str(data) and entry["bytes"] > 120 * 20 * 24 * 3 and str(home) in cli("cache").stdout
    assert cli_json("cache", "--clear")["freed"] == entry["bytes"] and not list(home.rglob("pixels"))
    assert pixels(images).any() and (home / "mine.txt").exists()


@pytest.mark.parametrize(("name", "sealed"), [("pixels", False), ("records", False), ("pixels", True)])
def test_damage_within_the_cache_is_noticed_and_mended(data, home, monkeypatch, name, sealed):
    if sealed:  # as when the disk fails
        monkeypatch.setattr(pixel_cache.DiskCache, "_seal", lambda cache: b"whole")
    else:
        monkeypatch.setattr(pixel_cache, "_SPOT_CHECK_IMAGES", 0)
    before = pixels(read(data)[0])
    with next(home.rglob(name)).open("r+b") as file:
        file.seek(1000)
        file.write(b"\1\2\3")
    images, notices = read(data)
    np.testing.assert_array_equal(pixels(images), before)
    assert "was damaged" in notices and not read(data)[1]


def test_a_mapped_file_that_cannot_be_deleted_as_on_windows(data, home, monkeypatch):
    before = pixels(read(data)[0])
    unlink = Path.unlink

    def refuse(path, **options):
        if path.name == "pixels":
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    with next(home.rglob("records")).open("r+b") as file:
        file.write(b"\1\2\3")
    np.testing.assert_array_equal(pixels(read(data)[0]), before)
    shutil.rmtree(data / "reds")
    np.testing.assert_array_equal(pixels(read(data)[0]), before[:80])
    assert len(augwise.cache(clear=True).entries) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own place")
def test_the_default_place_is_the_released_one(tmp_path, monkeypatch):
    monkeypatch.delenv("AUGWISE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_home() == tmp_path / "augwise"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_home() == Path.home() / ".cache/augwise"
