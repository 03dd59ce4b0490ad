import struct
import urllib.error

import numpy as np
import pytest
import torch
import torchvision
from filelock import FileLock, Timeout
from PIL import Image
from support import cli_json, noise_images, read, refusal, save_image

from augwise import InputError
from augwise.views.render import render_clean

IMAGES = noise_images(6, 12, 12)


@pytest.mark.parametrize(
    "dataset",
    [
        [(Image.fromarray(image), index % 2) for index, image in enumerate(IMAGES)],
        [{"image": image, "label": str(index % 2)} for index, image in enumerate(IMAGES)],
        torch.utils.data.TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255, torch.arange(6) % 2),
    ],
    ids=["pictures", "dicts", "tensors"],
)
def test_a_map_style_data_set_gives_its_images_and_labels(dataset):
    images, _ = read(dataset)
    np.testing.assert_allclose(render_clean(images.batch(np.arange(6)), 12).movedim(1, 3), IMAGES / 255, atol=1e-4)
    assert images.target.codes.tolist() == [0, 1] * 3


def test_data_sets_by_split_keep_their_class_names(folder):
    dataset = torchvision.datasets.ImageFolder(folder)
    images, _ = read({"train": dataset, "unlabeled": list(IMAGES)})
    assert images.target.classes == ("blues", "greens", "reds") and images.split_counts()["unlabeled"] == 6
    with pytest.raises(InputError, match=r"Item 0 of .* holds a str"):
        read(["a.png"])


def test_a_named_set_is_refused_offline_and_read_from_where_the_refusal_says(tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", offline)
    assert f"put MNIST/raw/ with the four idx files in {tmp_path / 'downloads'}" in refusal("inspect", "mnist")
    for prefix, part in {"train": IMAGES[:4, ..., 0], "t10k": IMAGES[4:, ..., 0]}.items():
        raw = tmp_path / "downloads/MNIST/raw"
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *part.shape) + part.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(part)) + bytes(range(len(part))))
    found = cli_json("inspect", "mnist")
    assert (found["splits"], found["classes"][0], found["channels"]) == ({"train": 4, "test": 2}, "0 - zero", 1)


def test_a_named_set_is_fetched_under_a_lock_and_keeps_its_class_names(tmp_path, monkeypatch):
    def download(dataset):
        with pytest.raises(Timeout):
            FileLock(tmp_path / "downloads/.caltech101.lock", timeout=0).acquire()
        for name in ("BACKGROUND_Google", "ant", "bass"):
            save_image(tmp_path / "downloads/caltech101/101_ObjectCategories" / name / "image_0001.jpg")

    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.Caltech101, "download", download)
    assert read("caltech101")[0].target.classes == ("ant", "bass")
