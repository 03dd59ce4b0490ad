"""A classifier of blood cells under shift: python benchmarks/other_labs.py MODEL DATA OUT

DATA has blood/ and other-labs/. `predict` fits a classifier on 300 random labels of blood/train, with its defaults. It
is scored by balanced accuracy on 320 test images, clean and changed, and on the other laboratories' cells. Classes with
under five images are left out of a mean.
"""

import argparse
import csv
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import augwise

LABELS = 300
TEST_IMAGES = 320
CHANGES = {
    "clean": lambda values: values,
    "cool": lambda values: values * [0.88, 0.97, 1.1],
    "dark": lambda values: 0.8 * values**1.3,
}


def some(folder, count):
    files = sorted(folder.glob("*/*"))
    return [files[index] for index in np.random.default_rng(0).permutation(len(files))[:count]]


def write_new_images(data, folder):
    """As CONDITION/CLASS/FILE."""
    for file in some(data / "blood/test", TEST_IMAGES):
        image = Image.open(file).convert("RGB")
        for name in (*CHANGES, "JPEG"):
            (folder / name / file.parent.name).mkdir(parents=True, exist_ok=True)
        image.save(folder / "JPEG" / file.parent.name / f"{file.stem}.jpg", quality=20)
        for name, change in CHANGES.items():
            pixels = np.rint(255 * change(np.asarray(image) / 255).clip(0, 1)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / file.parent.name / f"{file.stem}.png")
    for lab in ("bccd", "jtsc"):
        shutil.copytree(data / "other-labs" / lab, folder / lab, dirs_exist_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    model, data, out = arguments.model, arguments.data, arguments.out

    write_new_images(data, out / "new")
    rows = [f"{file.parent.name}/{file.name},{file.parent.name}" for file in some(data / "blood/train", LABELS)]
    (out / "labels.csv").write_text("\n".join(["path,label", *rows]))
    fitted = augwise.predict(model, data / "blood/train", out / "fitted.csv", fit=out / "labels.csv", overwrite=True)
    new = augwise.predict(model, out / "new", out / "new.csv", fit=fitted.classifier, labels="none", overwrite=True)

    right = defaultdict(lambda: defaultdict(list))
    with Path(new.out).open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            condition, truth, _ = row["path"].split("/")
            right[condition][truth].append(row["label"] == truth)
    for condition, classes in right.items():
        print(f"{condition:<8}{100 * np.mean([np.mean(each) for each in classes.values() if len(each) >= 5]):.1f}")


if __name__ == "__main__":
    main()
