"""What marks on a few cracks, or on false alarms, add to a detector of KolektorSDD's cracks.

    python benchmarks/marks.py DATA MASKS [--cracks 3] [--draws 5] [--good 32] [--model MODEL]

DATA and MASKS are as for anomalies.py, and so are the good images. The marks are simulated, on training images: one
stroke along the middle half of a crack, and the whole of the five highest-scoring of 60 further good images. The test
split is scored. Each image passes through the model once, however many detectors see it.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from anomalies import by_augwise, report
from PIL import Image
from sklearn.metrics import average_precision_score

import augwise
from augwise.models.patches import Layout
from augwise.segmentation.masks import UNMARKED, Legend, write_mask

LEGEND = Legend.named(["good", "crack"])


def remember_patches():
    compute, known = Layout.patches, {}

    def patches(layout, encoder, images):
        keys = [hash(image.numpy().tobytes()) for image in images]
        for key, image in zip(keys, images, strict=True):
            if key not in known:
                known[key] = compute(layout, encoder, image[None])
        return torch.cat([known[key] for key in keys])

    Layout.patches = patches


def read(mask):
    return np.asarray(Image.open(mask).convert("L")) > 0


def stroke_along(crack):
    stroke = np.full(crack.shape, UNMARKED, np.uint8)
    columns = np.flatnonzero(crack.any(axis=0))
    for column in columns[len(columns) // 4 : 3 * len(columns) // 4]:
        row = int(np.median(np.flatnonzero(crack[:, column])))
        stroke[max(0, row - 3) : row + 4, column] = 1
    return stroke


def linked(folder, files):
    folder.mkdir()
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    return [folder / file.name for file in files]


def report_objects(table, tests, masks):
    """Each flagged crack's largest object, against its mask."""
    with table.open(encoding="utf-8-sig") as file:
        largest = {
            Path(row["path"]).stem: row for row in sorted(csv.DictReader(file), key=lambda row: int(row["area"]))
        }
    ratios = []
    for file in tests:
        if file.parent.name != "good" and (row := largest.get(file.stem)):
            crack = read(masks / f"{file.stem}.png")
            ratios.append((int(row["width"]) / crack.any(axis=0).sum(), int(row["area"]) / crack.sum()))
    width, area = np.median(ratios, axis=0)
    print(f"  an object has {width:.2f} times its crack's width along the image, and {area:.1f} times its area")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--cracks", type=int, default=3)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--good", type=int, default=32)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    given = parser.parse_args()
    remember_patches()
    encoder = augwise.load(given.model)
    random = np.random.default_rng(0)
    files = sorted((given.data / "train/good").iterdir())
    good = [files[index] for index in np.linspace(0, len(files) - 1, given.good).astype(int)]
    further = random.permutation([file for file in files if file not in good])[:60]
    cracks = random.permutation(sorted((given.data / "train/crack").iterdir()))
    tests = sorted(given.data.glob("test/*/*"))

    def scored(files, marks):
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            linked(root / "good", good)
            links = linked(root / "new", [*files, *marks])[: len(files)]
            for file, mask in marks.items():
                write_mask(root / "marks" / f"{file.stem}.png", mask, LEGEND)
                (root / "marks/classes.txt").write_text("\n".join(LEGEND.names))
            options = {"good": root / "good", "marks": root / "marks" if marks else None}
            found = by_augwise(encoder, root / "new", links, root / "a.csv", **options)
            if files is tests:
                report_objects(root / "a.objects.csv", tests, given.masks)
            return found

    highest = np.argsort([-score for score, *_ in scored(further, {})[0]])[:5]
    runs = {"no marks": {}}
    runs["false alarms"] = {file: np.zeros(Image.open(file).size[::-1], np.uint8) for file in further[highest]}
    for draw in range(given.draws):
        drawn = cracks[draw * given.cracks : (draw + 1) * given.cracks]
        runs[f"cracks, draw {draw}"] = {file: stroke_along(read(given.masks / f"{file.stem}.png")) for file in drawn}
    for name, marks in runs.items():
        answers, seconds = scored(tests, marks)
        report(name, tests, given.masks, answers, seconds)
        precision = average_precision_score(
            [file.parent.name != "good" for file in tests], [each[0] for each in answers]
        )
        print(f"  average precision {precision:.3f}\n")


if __name__ == "__main__":
    main()
