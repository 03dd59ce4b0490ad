"""Time and memory as classes and images grow: python benchmarks/growth.py DATA/cifar10.npz EMPTY_FOLDER

The images are CIFAR-10's, shifted so that no two are alike. The 1,000 classes split each of its ten at random.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from common import hardware, measured_command, remembered

TRAINING = ("--policy", "standard", "--epochs", 1, "--overwrite")


def write_images(source, path, count, classes):
    rows = np.arange(count) % len(source["train_images"])
    images = source["train_images"][rows]
    for start in range(0, count, len(source["train_images"])):
        images[start:] = np.roll(images[start:], 1, axis=2)
    labels = source["train_labels"][rows].ravel() + 10 * np.random.default_rng(0).integers(classes // 10, size=count)
    np.savez(path, train_images=images, train_labels=labels)
    return labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, source = arguments.folder, dict(np.load(arguments.data))
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["AUGWISE_CACHE"] = str(folder / "cache")
    small, many, large, run = (folder / name for name in ("small.npz", "classes.npz", "large.npz", "run"))
    labels = write_images(source, small, 10_000, 10)
    write_images(source, many, 10_000, 1000)
    write_images(source, large, 100_000, 10)
    (few := folder / "few.csv").write_text(
        "path,label\n" + "".join(f"train_images/{row},{labels[row]}\n" for row in range(300))
    )
    out = ("--out", folder / "out.csv", "--overwrite")
    commands = {
        "train, 10,000 images": ("train", small, "--out", run, *TRAINING),
        "predict, 10,000 images": ("predict", run, small, *out),
        "predict again, from 300 labels": ("predict", run, small, "--labels", few, *out),
        "suggest 50 more": ("suggest", run, small, "--labels", few, "--count", 50, *out),
        "predict, 1,000 classes": ("predict", run, many, *out),
        "train, 100,000 images": ("train", large, "--out", folder / "large", *TRAINING),
        "predict, 100,000 images": ("predict", run, large, *out),
    }
    print(hardware())
    for name, command in commands.items():
        seconds, peak = remembered(folder / f"{name}.json", lambda command=command: measured_command(*command)[1:])
        print(f"{name:<32}{seconds:6.1f} s {peak / 1e9:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
