"""Are the maps of `predict --maps` faithful, and do they point at the faults?

    python benchmarks/maps.py MODEL CLASSIFIER DATA [--masks FOLDER] [--images 40]

A square of a quarter of the side is painted in the image's mean colour, at the hottest point and at a random place that
does not overlap it. The first should lower the label's probability more. With masks, which have their images' names, it
also counts the hottest points that are within 48 px of one.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import augwise
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.models.framing import render_whole
from augwise.prediction.maps import ClassMaps
from augwise.progress import Progress
from augwise.sources import open_catalog, sample_catalog

REACH = 48
SHARE = 0.25


def covered(views, centres):
    """`centres` [image, (x, y)] are from 0 to 1."""
    size = np.array([views.shape[3], views.shape[2]])
    width, height = sides = np.rint(SHARE * size).astype(int)
    views = views.clone()
    for view, centre in zip(views, centres, strict=True):
        left, top = np.rint(centre * size - sides / 2).clip(0, size - sides).astype(int)
        view[:, top : top + height, left : left + width] = view.mean(dim=(1, 2), keepdim=True)
    return views


def elsewhere(centre, random):
    places = random.uniform(SHARE / 2, 1 - SHARE / 2, (100, 2))
    return places[np.abs(places - centre.clip(SHARE / 2, 1 - SHARE / 2)).max(axis=1) > SHARE][0]


@torch.no_grad()
def measure(model, classifier, data, masks=None, count=40):
    shipped = augwise.load(model, classifier=classifier)
    quiet = Progress(quiet=True)
    images = images_for(shipped.spec, sample_catalog(open_catalog(data, "none"), count), quiet)
    rows = np.arange(len(images))
    close_up = shipped.encoder.close_up
    views = render_whole(images.batch(rows), close_up.layout.shape if close_up else [shipped.spec.size] * 2)
    sure, classes = shipped(views).max(dim=1)
    embedder = Embedder.of(shipped.encoder, images, Machine.choose("cpu"), quiet)
    points = ClassMaps.of(embedder, shipped.classifier, rows, classes).points

    hottest = points / images.native_shapes[:, ::-1]
    random = np.random.default_rng(0)
    others = np.array([elsewhere(centre, random) for centre in hottest])
    hot, other = (sure - shipped(covered(views, each)).gather(1, classes[:, None])[:, 0] for each in (hottest, others))
    print(
        f"Covering lowers the probability by {hot.mean():.3f} at the hottest point and {other.mean():.3f} elsewhere, "
        f"and by more there in {int((hot > other).sum())} of {len(images)} images."
    )
    if masks:
        pointed = 0
        for path, (x, y) in zip(images.ids, points, strict=True):
            with Image.open(Path(masks, f"{Path(path).stem}.png")) as mask:
                rows, columns = np.nonzero(np.asarray(mask.convert("L")))
            pointed += np.hypot(rows - y, columns - x).min() <= REACH
        print(f"Pointed at {pointed} of {len(images)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "classifier", "data", "--masks"):
        parser.add_argument(name)
    parser.add_argument("--images", type=int, default=40)
    given = parser.parse_args()
    measure(given.model, given.classifier, given.data, given.masks, given.images)
