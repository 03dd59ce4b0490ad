"""SimCLR on a folder of large JPEGs, from the cache and with lightly: python benchmarks/large_jpegs.py DATA/flowers"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import hardware, interleaved, show
from lightly.data import LightlyDataset
from peers import lightly_transform
from PIL import Image
from torch.utils.data import Dataset
from training import SIZE, augwise_contenders, lightly_rate

from augwise.device import Machine, keep_freed_memory

COUNT, SHAPE = 512, (1280, 960)


def write_enlarged(source, folder):
    """With a little grain, so that the files are about as large as a camera's."""
    grain = np.random.default_rng(0).integers(-6, 7, (*SHAPE[::-1], 1))
    for index, file in enumerate(sorted(source.rglob("*.jpg"))[:COUNT]):
        pixels = np.asarray(Image.open(file).convert("RGB").resize(SHAPE)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=85)


class Files(Dataset):
    def __init__(self, folder):
        self.dataset = LightlyDataset(str(folder), transform=lightly_transform(SIZE))

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index][0]


if __name__ == "__main__":
    keep_freed_memory()
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        write_enlarged(Path(sys.argv[1]), Path(name))
        machine = Machine.choose()
        contenders = {"augwise": augwise_contenders(name, machine)["augwise"]}
        contenders["lightly, 2 workers, 1 thread"] = partial(lightly_rate, Files(name), machine, 2, 1, seconds=12)
        ours, theirs = show("SimCLR images a second", interleaved(contenders, rounds=2)).values()
        print(f"  {ours / theirs:.1f}x lightly")
