"""Decoding in several processes, and embedding while it goes on."""

import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import psutil
import pytest
from PIL import Image
from support import noise_images, read, save_image, write_classes

import augwise
from augwise import AugwiseError
from augwise.data import parallel, scan
from augwise.device import Machine
from augwise.embeddings.extraction import Extractor
from augwise.sources import folders

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux decodes in processes")


@pytest.fixture(autouse=True)
def _small_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parallel, "WORKERS", 2)
    monkeypatch.setattr(scan, "_FEWEST_FOR_PROCESSES", 20)
    monkeypatch.setattr(scan, "_IMAGES_PER_PART", 30)


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data", count=30)


@pytest.fixture
def decoders(tmp_path, monkeypatch):
    """The ids of the processes that have decoded a file."""
    decode = folders.decode_file

    def noted(*arguments):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return decode(*arguments)

    monkeypatch.setattr(folders, "decode_file", noted)
    return lambda: {int(file.stem) for file in tmp_path.glob("*.pid")}


@needs_fork
def test_processes_give_pillows_pixels_and_name_the_damaged_file(data, decoders):
    (data / "reds/7.png").write_bytes(b"no picture")
    images = read(data)[0]
    assert decoders() - {os.getpid()}
    assert [(each.path, each.reason) for each in images.skipped] == [("reds/7.png", "not an image")]
    for index, name in enumerate(images.ids):
        np.testing.assert_array_equal(images.batch(np.array([index])).image(0), Image.open(data / name))


def test_an_open_archive_is_not_shared_among_processes(data, decoders, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for file in data.rglob("*.png"):
            archive.write(file, file.relative_to(data))
    assert len(read(tmp_path / "data.zip")[0]) == 90 and decoders() == {os.getpid()}


@needs_fork
def test_a_worker_that_dies_is_an_error():
    with pytest.raises(AugwiseError, match="has died"):
        list(parallel.in_processes(lambda job: os.kill(os.getpid(), signal.SIGKILL), [1, 2, 3]))


@needs_fork
def test_workers_end_when_their_parent_is_killed():
    program = (
        "import time; from augwise.data import parallel; parallel.WORKERS = 3;"
        "results = parallel.in_processes(abs, range(99)); print(next(results), flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 3
        parent.kill()
        assert parent.stdout.read() == b""  # the pipe ends with the last process that holds it


@pytest.mark.parametrize("deep", [False, True])
def test_an_accelerator_embeds_each_image_once_while_others_are_decoded(data, trained, tmp_path, monkeypatch, deep):
    save_image(data / "blues/gray.png", noise_images(1, 20, 24)[0, ..., 0])
    if deep:
        Image.fromarray(noise_images(1, 20, 24, dtype=np.uint16)[0, ..., 0]).save(data / "blues/deep.png")

    def embedded(name):
        monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / name))
        result = augwise.embed(trained.out, data, tmp_path / f"{name}.npz", device="cpu", quiet=True)
        return np.load(result.out)["embeddings"], result.notices

    expected, notices = embedded("in turn")
    counts, batches = [], Extractor.batches
    monkeypatch.setattr(Extractor, "batches", lambda own, views: counts.append(len(views)) or batches(own, views))
    monkeypatch.setattr(Machine, "accelerated", True)
    monkeypatch.setattr(Machine, "activation_budget", lambda _: 1 << 30)
    found, own_notices = embedded("at once")
    assert len(counts) >= 3 and sum(counts) == len(expected) and own_notices == notices
    np.testing.assert_allclose(found, expected, atol=1e-4)
