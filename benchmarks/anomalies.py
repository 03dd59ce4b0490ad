"""Find KolektorSDD's cracks from good images alone, and compare with anomalib's PatchCore.

    python benchmarks/anomalies.py DATA MASKS [--good 32] [--model MODEL] [--mixed] [--patchcore BACKBONE]
    python benchmarks/anomalies.py DATA MASKS --draws 100 [--good 32] [--model MODEL]

DATA has train/good, test/good and a test folder for each kind of fault. MASKS has a mask for each faulty image, by its
name. The good images are spread evenly over train/good. `--mixed` also scores the test images with no labels and no
good images. `--patchcore` needs anomalib, and runs it with its defaults on the same images. Times are CPU seconds,
without loading the model.

`--draws` checks the threshold instead, on train/good alone. Each draw fits on a run of files, which show a few parts,
and counts the false alarms on the other parts. A part is what a file's name has before its dash.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import augwise
from augwise.anomaly.detector import image_scores
from augwise.anomaly.fitting import Sample, fit_detector
from augwise.device import Machine
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings.embedder import images_for
from augwise.embeddings.patches import PatchExtractor, choose_layout, spec_under
from augwise.progress import Progress
from augwise.sources import open_catalog

REACH = 48  # pixels from the mask
CORESET_SHARE = 0.1  # PatchCore's default


def points_at_mask(x, y, mask):
    with Image.open(mask) as picture:
        rows, columns = np.nonzero(np.asarray(picture.convert("L")))
    return np.hypot(rows - y, columns - x).min() <= REACH


def report(name, tests, masks, answers, seconds):
    """`answers` has each test image's score, x, y and flag, which may be None."""
    faulty = np.array([file.parent.name != "good" for file in tests])
    scores, xs, ys, flags = map(np.array, zip(*answers, strict=True))
    pointed = sum(points_at_mask(xs[i], ys[i], masks / f"{tests[i].stem}.png") for i in np.flatnonzero(faulty))
    line = f"{name}: AUROC {roc_auc_score(faulty, scores):.3f}, pointed {pointed} of {faulty.sum()}"
    heights = np.array([Image.open(file).height for file in tests])
    line += f", at the top or bottom edge {(np.minimum(ys, heights - ys) <= REACH).sum()} of {len(tests)}"
    if flags[0] is not None:
        line += f", caught {flags[faulty].sum()}, false alarms {flags[~faulty].sum()} of {(~faulty).sum()}"
    print(f"{line}, {seconds:.0f} s", flush=True)


def by_augwise(encoder, folder, tests, out, **options):
    started = time.process_time()
    result = augwise.anomalies(encoder, folder, out, quiet=True, **options)
    seconds = time.process_time() - started
    with Path(result.out).open(newline="") as file:
        rows = {folder / row["path"]: row for row in csv.DictReader(file)}
    if result.drift and result.drift.detected:
        print("Drift:", *result.drift.causes)
    chosen = [rows[file] for file in tests]
    return [(float(row["score"]), int(row["x"]), int(row["y"]), row["flagged"] == "yes") for row in chosen], seconds


@torch.no_grad()
def by_patchcore(backbone, good, tests):
    from anomalib.models import Patchcore
    from torchvision.transforms.v2.functional import to_dtype, to_image

    patchcore = Patchcore(backbone=backbone)
    model = patchcore.model

    def run(file):
        with Image.open(file) as picture:
            image = to_dtype(to_image(picture.convert("RGB")), scale=True)
        return model(patchcore.pre_processor.transform(image)[None]), image.shape[1:]

    started = time.process_time()
    model.train()
    for file in good:
        run(file)
    model.subsample_embedding(CORESET_SHARE)
    model.eval()
    answers = []
    for file in tests:
        found, (height, width) = run(file)
        heat = found.anomaly_map[0, 0]
        row, column = np.unravel_index(int(heat.argmax()), heat.shape)
        answers.append((float(found.pred_score), column * width / heat.shape[1], row * height / heat.shape[0], None))
    return answers, time.process_time() - started


def check_threshold(encoder, folder, count, draws):
    catalog = open_catalog(folder, "none")
    extractor = PatchExtractor.of(encoder, choose_layout(encoder, catalog), Machine.choose("cpu"), Progress(quiet=True))
    images = images_for(spec_under(extractor.layout, encoder), catalog, extractor.progress)
    everything = np.arange(len(images))
    batches = [(batch.patches, pixel_statistics(batch.views)) for batch in extractor.batches(images, everything, "")]
    patches, statistics = map(torch.cat, zip(*batches, strict=True))
    parts = np.array([name.partition("-")[0] for name in images.ids])
    shares = []
    for first in np.linspace(0, len(images), draws, endpoint=False).astype(int):
        rows = np.sort(np.roll(everything, -first)[:count])
        detector = fit_detector(Sample(images, rows, patches[rows], statistics[rows]), extractor, 0.05, mixed=False)
        others = patches[~np.isin(parts, parts[rows])].split(8)
        scores = torch.cat([image_scores(detector(some)) for some in others])
        shares.append(float((scores > detector.threshold).float().mean()))
    held = sum(share <= 0.05 for share in shares)
    print(f"At most 5% false alarms in {held} of {draws}; median {np.median(shares):.1%}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--good", type=int, default=32)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    parser.add_argument("--mixed", action="store_true")
    parser.add_argument("--patchcore", metavar="BACKBONE")
    parser.add_argument("--draws", type=int)
    given = parser.parse_args()
    files = sorted((given.data / "train/good").iterdir())
    good = [files[index] for index in np.linspace(0, len(files) - 1, given.good).astype(int)]
    folder = given.data / "test"
    tests = sorted(folder.glob("*/*"))
    encoder = augwise.load(given.model)
    if given.draws:
        check_threshold(encoder, given.data / "train/good", given.good, given.draws)
        return

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["AUGWISE_CACHE"] = str(scratch / "cache")  # so that decoding is timed too
        (scratch / "good").mkdir()
        for file in good:
            (scratch / "good" / file.name).symlink_to(file.resolve())
        found = by_augwise(encoder, folder, tests, scratch / "a.csv", good=scratch / "good", labels="none")
        report(f"{given.good} good images", tests, given.masks, *found)
        if given.mixed:
            found = by_augwise(encoder, folder, tests, scratch / "b.csv", labels="none")
            report("the mixed folder", tests, given.masks, *found)
    if given.patchcore:
        report(f"PatchCore on {given.patchcore}", tests, given.masks, *by_patchcore(given.patchcore, good, tests))


if __name__ == "__main__":
    main()
