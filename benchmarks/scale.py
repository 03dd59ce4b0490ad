"""Time and memory as the images grow tenfold: python benchmarks/scale.py EMPTY_FOLDER"""

import argparse
import io
import os
from pathlib import Path

import numpy as np
from common import hardware, measured_command, remembered
from PIL import Image

from augwise.sources.named import catalog_shapes

COUNTS = (50_000, 500_000)
# At this size training stores images as `inspect` does, so the two share one cache.
TRAINING = ("--policy", "standard", "--size", 14, "--epochs", 1, "--overwrite")


def write_images(root, count):
    """The built-in shapes over and over, as JPEG files of 32 px."""
    catalog = catalog_shapes()
    for index, label in enumerate(catalog.columns["shape"]):
        Image.fromarray(catalog.decode(index, 32).pixels).save(buffer := io.BytesIO(), "JPEG")
        (root / label).mkdir(parents=True, exist_ok=True)
        for number in np.arange(index, count, len(catalog.ids)):
            (root / label / f"{number}.jpg").write_bytes(buffer.getvalue())
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write-only", action="store_true", help="make the images, and time nothing")
    arguments = parser.parse_args()
    os.environ["AUGWISE_CACHE"] = str(arguments.folder / "cache")
    print(hardware())
    for count in COUNTS:
        home = arguments.folder / str(count)
        data, run = home / "images", home / "run"
        remembered(home / "written.json", lambda data=data, count=count: write_images(data, count))
        commands = {
            "first start": ("inspect", data),
            "second start": ("inspect", data),
            "advise": ("advise", data),
            "train": ("train", data, "--out", run, *TRAINING),
            "embed": ("embed", run, data, "--out", home / "embeddings.npz"),
        }
        for name, command in {} if arguments.write_only else commands.items():
            _, seconds, peak = remembered(home / f"{name}.json", lambda command=command: measured_command(*command))
            print(f"{count:>8,} {name:<13}{seconds:6.1f} s {peak / 1e9:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
