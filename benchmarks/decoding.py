"""Decoding alone, of small and of large JPEGs: python benchmarks/decoding.py DATA/blood/train DATA/flowers

augwise starts with an empty cache, and writes it. The peer is Pillow in torch's DataLoader with a worker for each core,
and shrinks to the same size.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from common import hardware, interleaved, show
from large_jpegs import write_enlarged
from PIL import Image
from torch.utils.data import DataLoader

from augwise.data.decode.planes import stored_shape
from augwise.data.loading import load_images
from augwise.progress import Progress
from augwise.sources import open_catalog

SIDE = 256


def by_augwise(folder, may_fork=True):
    with tempfile.TemporaryDirectory() as cache, mock.patch("augwise.data.scan.can_fork", return_value=may_fork):
        os.environ["AUGWISE_CACHE"] = cache
        return len(load_images(open_catalog(folder, "none"), SIDE, Progress(quiet=True)))


def decode(files):
    pictures = (Image.open(file).convert("RGB") for file in files)
    return [np.asarray(each.resize(stored_shape(each.size, SIDE), Image.Resampling.BILINEAR)) for each in pictures]


def by_a_data_loader(folder):
    return sum(map(len, DataLoader(sorted(folder.rglob("*.jpg")), 32, num_workers=os.cpu_count(), collate_fn=decode)))


def images_per_second(work, folder):
    started = time.perf_counter()
    return work(folder) / (time.perf_counter() - started)


if __name__ == "__main__":
    print(hardware())
    contenders = {
        "augwise": by_augwise,
        "augwise, in threads alone": partial(by_augwise, may_fork=False),
        "Pillow in a DataLoader": by_a_data_loader,
    }
    with tempfile.TemporaryDirectory() as large:
        write_enlarged(Path(sys.argv[2]), Path(large))
        for title, folder in (("small files", Path(sys.argv[1])), ("1280 x 960", Path(large))):
            measures = {name: partial(images_per_second, work, folder) for name, work in contenders.items()}
            show(f"Images a second, {title}", interleaved(measures, rounds=5))
