from __future__ import annotations

import csv
import itertools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from augwise.advice.preparation import advice_for
from augwise.api.export import ExportResult, export
from augwise.api.predict import PredictResult, predict
from augwise.api.suggest import suggest
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.progress import Progress
from augwise.runs.job import Request, TrainResult, finish_encoder, open_run, score_and_report
from augwise.sources import open_catalog
from augwise.sources.named import SHAPES, SHAPES_SIDE, catalog_shapes
from augwise.storage.run import RunFolder
from augwise.storage.tables import write_csv
from augwise.training.options import read_options

_LABELS = 100
_LATER_IMAGES = 200
# How next week's images differ: a weaker lamp, and a lens out of focus.
_LATER_BRIGHTNESS = 0.5
_LATER_BLUR = 1.5


class DemoResult(TrainResult):
    prediction: PredictResult
    later: PredictResult  # of the darker and blurred images
    export: ExportResult


@documented
def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    minutes: float = 1.0,
    device: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> DemoResult:
    """Go from a folder of generated shapes to a classifier in one file, and try that on images that have changed.

    It needs no data and downloads nothing. So it trains a small encoder where you would adapt a pretrained one.

    Parameters
    ----------
    out : str or path, optional
        The folder to write. By default it is the first unused one of runs/demo, runs/demo-2 and so on.
    minutes : float
        Train for about this long.

    Returns
    -------
    DemoResult
        What `train` returns, with the results of `predict` on the shapes as `prediction` and on the changed ones as
        `later`, and that of `export`.

    Examples
    --------
    >>> result = augwise.demo(minutes=1)
    >>> print(result.prediction.expected.accuracy, result.export.out)
    """
    if out is None:
        names = ("demo" if number == 1 else f"demo-{number}" for number in itertools.count(1))
        out = next(path for name in names if not (path := Path("runs", name)).exists() or overwrite)
    progress = Progress(quiet)
    trained = _train(RunFolder(out), minutes, device, overwrite, progress)

    run = Path(trained.out)
    images = run / "images"
    later_images = run / "next-week"
    labels = run / "labels.csv"
    shape_of = _write_images(images, later_images)

    progress.say(f"\n2. Label {_LABELS} of the images in {images}. The demo knows their shapes, and answers for you.")
    progress.say(f"   You would run: augwise label {run} {images} --labels {labels}")
    suggest(run, images, labels, count=_LABELS, overwrite=True, device=device, quiet=True)
    _fill_in(labels, shape_of)

    table = run / "predictions.csv"
    progress.say(f"\n3. Label the rest: augwise predict {run} {images} --labels {labels} --out {table}")
    prediction = predict(run, images, table, labels=labels, overwrite=True, device=device, quiet=True)

    classifier = prediction.classifier
    shipped = run / "classifier.onnx"
    progress.say(f"\n4. Ship it: augwise export {run} --classifier {classifier} --out {shipped}")
    exported = export(run, shipped, classifier=classifier, overwrite=True, quiet=True)

    table = run / "next-week.csv"
    progress.say("\n5. Next week the images are darker and out of focus. Does the classifier notice?")
    progress.say(f"   augwise predict {run} {later_images} --fit {classifier} --out {table}\n")
    later = predict(run, later_images, table, fit=classifier, overwrite=True, device=device, quiet=True)
    return DemoResult(**dict(trained), prediction=prediction, later=later, export=exported)


def _train(folder: RunFolder, minutes: float, device: str | None, overwrite: bool, progress: Progress) -> TrainResult:
    """With the augmentations and the method that the advisor recommends."""
    options = read_options(None, {"backbone": "tiny", "minutes": minutes, "device": device})
    Machine.for_training(options)  # refuses before the advisor's work
    folder.check_usable(False, overwrite)
    progress.say("1. Get an encoder. You would run augwise adapt, which downloads a pretrained model.")
    progress.say("   To stay offline, the demo trains a small one on generated shapes.")
    advice, _ = advice_for(replace(open_catalog(SHAPES), notices=[]), {}, progress, options.seed)
    if heads := advice.recommended.heads:
        options = options.model_copy(update={"method": advice.recommended.method, "heads": tuple(heads)})
    request = Request(SHAPES, folder, options, overwrite=overwrite, quiet=progress.quiet, advice=advice)
    with open_run(request) as run:
        position = run.fit()
        return score_and_report(finish_encoder(run.trainer, folder), run, position)


def _write_images(folder: Path, later_folder: Path) -> dict[str, str]:
    """Two folders without labels, of shapes that training never saw. It returns each file's true shape."""
    catalog = catalog_shapes()
    unseen = np.random.default_rng(0).permutation(np.flatnonzero(np.array(catalog.splits) == "test"))
    later = unseen[: min(_LATER_IMAGES, len(unseen) // 4)]
    folder.mkdir(exist_ok=True)
    later_folder.mkdir(exist_ok=True)
    shape_of = {}
    for number, index in enumerate(unseen.tolist()):
        name = f"{number:04}.png"
        picture = Image.fromarray(catalog.decode(index, SHAPES_SIDE).pixels)
        if index in later:
            picture = ImageEnhance.Brightness(picture).enhance(_LATER_BRIGHTNESS)
            picture.filter(ImageFilter.GaussianBlur(_LATER_BLUR)).save(later_folder / name)
        else:
            picture.save(folder / name)
        shape_of[name] = str(catalog.columns["shape"][index])
    return shape_of


def _fill_in(table: Path, shape_of: dict[str, str]) -> None:
    """As a person would, in a spreadsheet."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"label": shape_of[row["path"]]} for row in csv.DictReader(file)]
    write_csv(table, list(rows[0]), (list(row.values()) for row in rows))
