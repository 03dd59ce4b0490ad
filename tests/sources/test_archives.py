"""Zip, tar, WebDataset and Parquet give the images and labels that were put into them."""

import io
import json
import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from imagecodecs import png_encode
from support import noise_images, read, refusal

import augwise

IMAGES = noise_images(4, 6, 6)
PNGS = [png_encode(image) for image in IMAGES]


def pixels(images):
    return [images.batch(np.array([index])).image(0) for index in range(len(images))]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder(folder, tmp_path, kind, monkeypatch):
    archive = shutil.make_archive(tmp_path / "a", kind, folder)
    assert read(archive)[0].fingerprint() == read(archive)[0].fingerprint() == read(folder)[0].fingerprint()
    monkeypatch.setenv("AUGWISE_CACHE_GB", "0")
    assert read(archive)[0].fingerprint() == read(folder)[0].fingerprint()


def test_a_zip_with_a_wrapper_clutter_and_a_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("set/é.png", "set/1.png", "__MACOSX/set/._1.png"):
            archive.writestr(name, PNGS[0])
        archive.writestr("set/metadata.csv", "file_name,label\né.png,a\n1.png,b\n")
    images, _ = read(tmp_path / "a.zip")
    assert (images.ids, images.target.codes.tolist()) == (["set/1.png", "set/é.png"], [1, 0])


@pytest.mark.parametrize(("suffix", "label"), [("cls", b"%d\n"), ("json", b'{"label": %d}')])
def test_webdataset_shards_bring_their_labels_and_splits(tmp_path, suffix, label):
    for name, rows in {"set-test-0000": [0], "set-train-0000": [1, 2], "set-train-0001": [3]}.items():
        members = {f"{i}.png": PNGS[i] for i in rows} | {f"{i}.{suffix}": label % (i % 2) for i in rows}
        write_tar(tmp_path / f"{name}.tar", members)
    images, _ = read(tmp_path)
    np.testing.assert_array_equal(pixels(images), IMAGES)
    assert (images.target.codes.tolist(), images.split_counts()) == ([0, 1, 0, 1], {"train": 3, "test": 1})


def test_shards_are_no_classes(tmp_path):
    for index in range(2):
        write_tar(tmp_path / f"cells-{index}.tar", {"0.png": PNGS[index], "0.txt": b"a caption"})
    assert augwise.inspect(tmp_path).task == "none"


def test_an_archive_that_is_damaged_or_past_a_limit_is_refused(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar.gz", {"0.png": PNGS[0], "1.png": bytes(10**6)}, "w:gz")
    for name in ("cut.tar.gz", "cut.zip"):
        (tmp_path / name).write_bytes(path.read_bytes()[:-300])
        assert "download it again" in refusal("inspect", tmp_path / name)
    for limit, message in {"_ANY_RATIO_BYTES": "unpacks to over", "_MOST_ENTRIES": "over 1 entries"}.items():
        with monkeypatch.context() as patch:
            patch.setattr(f"augwise.sources.files.{limit}", 1)
            assert message in refusal("inspect", path)


def write_parquet(path, rows, labels, feature):
    images = [{"bytes": PNGS[row], "path": f"{row}.png"} for row in rows]
    metadata = {"huggingface": json.dumps({"info": {"features": {"kind": feature}}})}
    pq.write_table(pa.table({"id": rows, "image": images, "kind": labels}, metadata=metadata), path, row_group_size=2)
    return path


def test_parquet_brings_its_splits_and_class_names(tmp_path, monkeypatch):
    feature = {"names": ["z", "y"], "_type": "ClassLabel"}
    write_parquet(tmp_path / "test-00000-of-00001.parquet", [0], [1], feature)
    write_parquet(tmp_path / "train-00000-of-00001.parquet", [1, 2, 3], [0, -1, 1], feature)
    images, _ = read(tmp_path)
    np.testing.assert_array_equal(pixels(images), IMAGES)
    assert [images.target.name(i) for i in range(4)] == ["y", "z", None, "y"] and images.splits[0] == "test"
    several = write_parquet(tmp_path / "a.parquet", [0, 1, 2], [[0, 1], [], [1]], {"feature": feature})
    assert [read(several)[0].findings.names(i) for i in range(3)] == [("y", "z"), (), ("y",)]
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "augwise[parquet]" in refusal("inspect", several)


def test_a_tar_whose_second_half_is_zeros_is_said_to_be_cut_short(folder, tmp_path):
    with tarfile.open(archive := tmp_path / "half.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(folder, "set")
    content = archive.read_bytes()
    archive.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert "cut short" in read(archive)[1]
    assert "cut short" in refusal("inspect", archive, "--strict")
