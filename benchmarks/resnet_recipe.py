"""Muon's recipe beside the papers' SGD, for a ResNet from scratch: python benchmarks/resnet_recipe.py cifar10.npz OUT

Both train for the same epochs on 4,000 training images, and are scored on 2,000 other training images.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from common import hardware, remembered

import augwise

RECIPES = {
    "sgd": {"optimizer": "sgd"},
    "muon": {"optimizer": "muon", "temperature": 0.2, "view_sizes": (10, 12, 16)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10")
    parser.add_argument("out", type=Path)
    parser.add_argument("--backbone", default="resnet10t")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with np.load(arguments.cifar10) as file:
        rows = np.random.default_rng(0).permutation(len(file["train_labels"]))[:6000]
        images, labels = file["train_images"][rows], file["train_labels"][rows]
    data = {"train_images": images[:4000], "train_labels": labels[:4000]}
    data |= {"test_images": images[4000:], "test_labels": labels[4000:]}
    common = {"backbone": arguments.backbone, "size": 16, "batch_size": 128, "policy": "standard", "quiet": True}

    def scores(name):
        started = time.process_time()
        out = arguments.out / name
        result = augwise.train(data, out, epochs=arguments.epochs, overwrite=True, **common, **RECIPES[name])
        return {"knn": result.knn, "linear": result.linear, "cpu seconds": time.process_time() - started}

    print(hardware())
    for name in RECIPES:
        print(name, remembered(arguments.out / f"{name}.json", lambda name=name: scores(name)), flush=True)


if __name__ == "__main__":
    main()
