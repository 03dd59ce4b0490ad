"""Cut the two sets that no tuning has seen: python benchmarks/held_out_data.py FASHION_MNIST CIFAR_100 DATA

FASHION_MNIST holds the four idx files; CIFAR_100 holds train/CLASS/ and test/CLASS/.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

_COUNTS = {"train": 20_000, "test": 5_000}


def fashion(folder):
    arrays = {}
    for (split, count), prefix in zip(_COUNTS.items(), ("train", "t10k"), strict=True):
        images, labels = (
            np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
            for name, header in (("images-idx3", 16), ("labels-idx1", 8))
        )
        arrays |= {f"{split}_images": images.reshape(-1, 28, 28)[:count], f"{split}_labels": labels[:count]}
    return arrays


def cifar100(folder):
    arrays = {}
    for split, count in _COUNTS.items():
        files = [file for each in sorted((folder / split).iterdir()) for file in sorted(each.iterdir())[: count // 100]]
        arrays[f"{split}_images"] = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        arrays[f"{split}_labels"] = np.array([file.parent.name for file in files])
    return arrays


if __name__ == "__main__":
    fashion_folder, cifar_folder, out = map(Path, sys.argv[1:])
    np.savez(out / "fashion.npz", **fashion(fashion_folder))
    np.savez(out / "cifar100.npz", **cifar100(cifar_folder))
