"""Does a small cell in a large field get its class as often as the same cell cut out?

    python benchmarks/small_things.py BLOOD WORK [--train 280] [--test 210] [--adapt MINUTES] [--only NAME ...]

BLOOD has train and test folders of blood cells by class. Each field is a mosaic of the platelet images, so it is full
of red cells and of platelets that stain as a nucleus does. One white cell is blended in at a random place, and gives
the field its label. The fields and the cells are written to WORK. `predict` learns from the training images, with
its defaults but for `--robust none`, and is scored on the test images: from all the labels, and from ten draws of 50.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import augwise
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.data.imageset import Labels
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.progress import Progress
from augwise.sources import open_catalog

BACKGROUND = "platelet"
SIDE = 128  # of a cell's image
FIELD = (512, 640)
OVERLAP = 16  # neighbouring images fade into each other over this many pixels
FEW_LABELS = 50
DRAWS = 10


def read(file):
    with Image.open(file) as picture:
        return np.asarray(picture.convert("RGB"), np.float32)[:SIDE, :SIDE]


def blend(field, image, top, left):
    ramp = (np.minimum(np.arange(SIDE), np.arange(SIDE)[::-1]) / OVERLAP).clip(max=1)
    opacity = np.outer(ramp, ramp)[..., None]
    region = field[top : top + SIDE, left : left + SIDE]
    region += opacity * (image - region)


def field_with(cell, backgrounds, random):
    height, width = FIELD
    field = np.zeros((height + 3 * SIDE, width + 3 * SIDE, 3), np.float32)
    for top in range(0, height + 2 * SIDE, SIDE - 2 * OVERLAP):
        for left in range(0, width + 2 * SIDE, SIDE - 2 * OVERLAP):
            blend(field, np.rot90(backgrounds[random.integers(len(backgrounds))], random.integers(4)), top, left)
    top, left = random.integers(OVERLAP, SIDE, 2)
    field = field[top : top + height, left : left + width]
    blend(field, cell, random.integers(height - SIDE), random.integers(width - SIDE))
    return field


def build(blood, work, split, count):
    random = np.random.default_rng(0)
    backgrounds = [read(file) for file in sorted((blood / split / BACKGROUND).iterdir())]
    classes = [folder for folder in sorted((blood / split).iterdir()) if folder.name != BACKGROUND]
    for folder in classes:
        for file in sorted(folder.iterdir())[: count // len(classes)]:
            cell = read(file)
            for name, image in (("cells", cell), ("fields", field_with(cell, backgrounds, random))):
                path = work / name / split / folder.name / f"{file.stem}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image.round().astype(np.uint8)).save(path, compress_level=1)


def from_few_labels(model, classifier, data):
    """The embeddings are in the cache by now."""
    quiet = Progress(quiet=True)
    shipped = ImageClassifier.load(model, classifier, None, None, None)
    images = images_for(shipped.spec, open_catalog(data), quiet)
    embedder = Embedder.of(shipped.encoder, images, Machine.choose("cpu"), quiet)
    metric = NeighbourMetric.of_images(embedder)
    codes = images.target.codes
    test = np.setdiff1d(np.arange(len(images)), images.training_indices)
    scores = []
    for draw in range(DRAWS):
        known = np.random.default_rng(draw).choice(images.training_indices, FEW_LABELS, replace=False)
        labels = Labels(images.target.classes, np.where(np.isin(np.arange(len(images)), known), codes, -1))
        fit = fit_labels(embedder.features, labels, metric=metric, classes=labels.classes, repeats=1)
        scores.append(np.mean(fit.answers(embedder.features[test]).numpy() == codes[test]))
    return np.mean(scores)


def measure(name, data, frame, work, minutes):
    started = time.process_time()
    model = "hf:facebook/dinov2-small"
    name = name if minutes is None else f"{name}-adapted"
    if minutes is not None:
        model = work / name
        augwise.adapt(data / "train", model, minutes=minutes, frame=frame, labels="none", resume=model.exists())
    result = augwise.predict(model, data, work / f"{name}.csv", frame=frame, robust="none", overwrite=True, quiet=True)
    seconds = time.process_time() - started
    few = from_few_labels(model, result.classifier, data)
    print(
        f"{name}: {few:.1%} from {FEW_LABELS} labels, {result.test.accuracy:.1%} from all, {seconds:.0f} s", flush=True
    )


def main():
    cases = {"cut-out": ("cells", None), "squeezed": ("fields", "whole"), "default": ("fields", None)}
    parser = argparse.ArgumentParser()
    parser.add_argument("blood", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--train", type=int, default=280)
    parser.add_argument("--test", type=int, default=210)
    parser.add_argument("--adapt", type=float, metavar="MINUTES")
    parser.add_argument("--only", nargs="*", choices=cases, default=list(cases))
    given = parser.parse_args()
    if not (given.work / "fields").exists():
        build(given.blood, given.work, "train", given.train)
        build(given.blood, given.work, "test", given.test)
    for name in given.only:
        folder, frame = cases[name]
        measure(name, given.work / folder, frame, given.work, given.adapt)


if __name__ == "__main__":
    main()
