"""An exported classifier's size, speed and agreement: python benchmarks/export.py OUT MODEL DATA [--size PX]

DATA has a folder train, with a folder for each class in it. The classifier is fitted on a few of those
images. --int8 is calibrated and judged on --images others.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from common import hardware

import augwise

LABELS_PER_CLASS = 15


def copy_images(files, folder):
    for file in files:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.parent.name)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", type=int)
    parser.add_argument("--images", type=int, default=600)
    given = parser.parse_args()
    print(hardware())

    classes = [sorted(folder.iterdir()) for folder in sorted((given.data / "train").iterdir())]
    labelled = copy_images([file for files in classes for file in files[:LABELS_PER_CLASS]], given.out / "labelled")
    rest = np.random.default_rng(0).permutation([file for files in classes for file in files[LABELS_PER_CLASS:]])
    others = copy_images(rest[: given.images], given.out / "others")

    common = {"overwrite": True, "quiet": True}
    fitted = augwise.predict(given.model, labelled, given.out / "p.csv", size=given.size, robust="none", **common)
    for name, images in (("float32", None), ("int8", others)):
        out = given.out / f"{name}.onnx"
        try:
            result = augwise.export(given.model, out, classifier=fitted.classifier, int8=images, **common)
        except augwise.AugwiseError as error:
            print(f"{name}: {error}")
        else:
            print(f"{name}: {result.bytes / 1e6:.0f} MB, {result.milliseconds:.0f} ms an image", result.int8 or "")


if __name__ == "__main__":
    main()
