"""The cost of augmented distance and of a diagnosis: python benchmarks/diagnosis.py cifar10.npz RUN"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import hardware, interleaved, show

from augwise import Policy, theory

IMAGES, VIEWS = 2000, 8


def tiled_cdist(views, tile):
    tiles = views.flatten(2).split(tile)

    def least(rows, columns):
        distances = torch.cdist(rows.flatten(0, 1), columns.flatten(0, 1))
        return distances.view(len(rows), VIEWS, -1).amin(dim=1).view(len(rows), -1, VIEWS).amin(dim=2)

    return torch.cat([torch.cat([least(rows, columns) for columns in tiles], dim=1) for rows in tiles])


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def distance(images):
    views = Policy.parse("standard").views(images[:IMAGES], VIEWS)
    before = peak_megabytes()
    theory.augmented_distance(views)
    print(f"Augmented distance raises the peak memory by {peak_megabytes() - before:.0f} MB.")
    contenders = {"augwise": partial(seconds, theory.augmented_distance, views)}
    contenders |= {
        f"torch.cdist, tiles of {tile} images": partial(seconds, tiled_cdist, views, tile) for tile in (250, 500)
    }
    medians = show(f"Seconds for {IMAGES:,} images x {VIEWS} views", interleaved(contenders, rounds=3), digits=2)
    ours = medians.pop("augwise")
    print(f"  {min(medians.values()) / ours:.2f}x the faster tiling")


def diagnosis(data, arrays, run):
    with tempfile.TemporaryDirectory() as folder:
        copy, larger = shutil.copytree(run, Path(folder, "run")), Path(folder, "larger.npz")
        np.savez(larger, **{key: array if key == "classes" else array.repeat(10, 0) for key, array in arrays.items()})
        command = [sys.executable, "-m", "augwise", "diagnose", copy, "--quiet"]
        call = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        sets = {"the data": data, "each image ten times": larger}
        contenders = {name: partial(seconds, call, [*command, path]) for name, path in sets.items()}
        show("Seconds for augwise diagnose, start to end", interleaved(contenders, rounds=1), digits=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("run")
    arguments = parser.parse_args()
    print(hardware())
    arrays = dict(np.load(arguments.data))
    distance(arrays["train_images"])
    diagnosis(arguments.data, arrays, arguments.run)


if __name__ == "__main__":
    main()
