"""`segment` beside a random forest on scikit-image's multiscale features, which is ilastik's recipe.

    python benchmarks/segmentation.py MODEL FOLDER [--split test] [--marked 10]

FOLDER has train/ and test/, each with images/ and masks/, whose values are 0, 1, 2 and so on. Both learn from the first
training images: from their whole masks, and from simulated strokes. `--split train` scores the other training images.
The error of the share is that of the last class among all but the first, such as lesions on a leaf, and that of
the area is of the last class in the whole image. Times are CPU times.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import hardware
from PIL import Image, ImageDraw
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import augwise
from augwise.segmentation.features import FeatureExtractor

UNMARKED = 255
FOREST_PIXELS = 5000  # of each marked image
FOREST_STEP = 7  # to save time, it is scored on one pixel in so many


def strokes_of(mask, seed):
    """For each class three dashes, 40 px long and 3 px wide, which are cut off where they leave it."""
    random, strokes = np.random.default_rng(seed), np.full(mask.shape, UNMARKED, np.uint8)
    for value in np.unique(mask):
        dashes = Image.new("1", mask.shape[::-1])
        for y, x in random.choice(np.argwhere(mask == value), 3):
            angle = random.uniform(0, np.pi)
            across, down = 20 * np.cos(angle), 20 * np.sin(angle)
            ImageDraw.Draw(dashes).line([x - across, y - down, x + across, y + down], fill=1, width=3)
        strokes[np.asarray(dashes) & (mask == value)] = value
    return strokes


def read(path):
    return np.asarray(Image.open(path))


def mask_beside(image):
    return read(image.parents[1] / "masks" / f"{image.stem}.png")


def scores(truths, masks):
    count = max(int(truth.max()) for truth in truths) + 1
    pairs = zip(truths, masks, strict=True)
    tables = np.array([np.bincount(count * a.ravel().astype(int) + b.ravel(), minlength=count**2) for a, b in pairs])
    tables = tables.reshape(-1, count, count)
    pooled = tables.sum(axis=0)
    ious = 100 * pooled.diagonal() / (pooled.sum(axis=0) + pooled.sum(axis=1) - pooled.diagonal())
    true, found = (areas[:, -1] / areas[:, 1:].sum(axis=1).clip(min=1) for areas in (tables.sum(2), tables.sum(1)))
    share_error = 100 * np.abs(true - found).mean()
    area_error = 100 * np.abs(tables[:, -1].sum(1) - tables[..., -1].sum(1)).mean() / truths[0].size
    return (
        f"mean IoU {ious.mean():.1f} {ious.round(1)}; points of error: share {share_error:.2f}, area {area_error:.2f}"
    )


def remember_features():
    """Features do not depend on the masks, so the second kind of mask reuses those of the first."""
    compute, known = FeatureExtractor.of_view, {}

    def of_view(self, view):
        key = hash(view.numpy().tobytes())
        if key not in known:
            known[key] = compute(self, view)
        return known[key]

    FeatureExtractor.of_view = of_view


def by_augwise(model, marked, marks, scored, root):
    for folder, images in (("marked", marked), ("scored", scored)):
        (root / folder).mkdir()
        for image in images:
            (root / folder / image.name).write_bytes(image.read_bytes())
    (root / "masks").mkdir()
    for image, mask in zip(marked, marks, strict=True):
        Image.fromarray(mask).save(root / "masks" / f"{image.stem}.png")
    started = time.process_time()
    fitted = augwise.segment(model, root / "marked", root / "fit.csv", masks=root / "masks", quiet=True)
    middle = time.process_time()
    new = augwise.segment(
        model, root / "scored", root / "new.csv", fit=fitted.segmenter, maps=root / "maps", quiet=True
    )
    seconds = middle - started, (time.process_time() - middle) / len(scored)
    return [read(root / "maps" / f"{image.stem}.png") for image in scored], fitted, new, seconds


def onnx_agreement(model, segmenter, images, masks, root):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(augwise.export(model, root / "a.onnx", classifier=segmenter).out, options)
    pairs = zip(images, masks, strict=False)
    return min((session.run(["mask"], {"pixels": read(image)[None]})[0][0] == mask).mean() for image, mask in pairs)


def by_forests(marked, marks_by_kind, scored):
    """With the settings of scikit-image's example of trainable segmentation, and its edge features too."""

    def features_of(image):
        features = multiscale_basic_features(read(image), sigma_min=1, sigma_max=16, channel_axis=-1)
        return features.reshape(-1, features.shape[-1])

    random, samples = np.random.default_rng(0), {kind: [] for kind in marks_by_kind}
    for place, image in enumerate(marked):
        features = features_of(image)
        for kind, marks in marks_by_kind.items():
            pixels = random.permutation(np.flatnonzero(marks[place] != UNMARKED))[:FOREST_PIXELS]
            samples[kind].append((features[pixels], marks[place].ravel()[pixels]))
    forests = {
        kind: RandomForestClassifier(50, max_depth=10, random_state=0).fit(*map(np.concatenate, zip(*own, strict=True)))
        for kind, own in samples.items()
    }
    masks = {kind: [] for kind in forests}
    for image in scored:
        features = features_of(image)[::FOREST_STEP]
        for kind, forest in forests.items():
            masks[kind].append(forest.predict(features))
    started = time.process_time()
    forests["strokes"].predict(features_of(scored[0]))
    return masks, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--marked", type=int, default=10)
    parser.add_argument("--onnx", type=int, default=0, help="compare the exported file's masks on so many images")
    options = parser.parse_args()
    marked = sorted((options.folder / "train/images").iterdir())[: options.marked]
    scored = [image for image in sorted((options.folder / options.split / "images").iterdir()) if image not in marked]
    truths = list(map(mask_beside, scored))
    whole = list(map(mask_beside, marked))
    marks_by_kind = {"strokes": [strokes_of(mask, seed) for seed, mask in enumerate(whole)], "whole masks": whole}
    print(f"{hardware()}\n{len(marked)} marked images, and {len(scored)} to score", flush=True)

    remember_features()
    for number, (kind, marks) in enumerate(marks_by_kind.items()):
        with tempfile.TemporaryDirectory() as name:
            masks, fitted, new, seconds = by_augwise(options.model, marked, marks, scored, Path(name))
            print(
                f"{kind}, augwise: {scores(truths, masks)}\n  expected: {fitted.expected}\n  drift: {new.drift.codes}"
            )
            if number == 0:
                print("  {:.0f} s to fit, and {:.2f} s an image".format(*seconds), flush=True)
            elif options.onnx:
                least = onnx_agreement(options.model, fitted.segmenter, scored[: options.onnx], masks, Path(name))
                print(f"  ONNX agrees on at least {least:.3%} of an image's pixels", flush=True)
    masks, seconds = by_forests(marked, marks_by_kind, scored)
    for kind in marks_by_kind:
        print(f"{kind}, forest: {scores([truth.ravel()[::FOREST_STEP] for truth in truths], masks[kind])}")
    print(f"  {seconds:.2f} s for a whole image")


if __name__ == "__main__":
    main()
