from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from augwise.anomaly.detector import ImageDetector
from augwise.anomaly.fitting import Sample, fit_detector, good_images
from augwise.anomaly.marks import Marked
from augwise.anomaly.results import Anomalies, Check, check_scores
from augwise.anomaly.scoring import Scored
from augwise.data.catalog import Catalog
from augwise.data.choices import ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.drift.examples import fitted_examples, remember_examples
from augwise.embeddings.embedder import images_for
from augwise.embeddings.patches import PatchExtractor, choose_layout
from augwise.errors import InputError, listing, require_within
from augwise.labels.table import LabelRow, LabelTable, label_files
from augwise.models.encoder import Encoder
from augwise.models.registry import ModelLike, as_encoder, model_name
from augwise.prediction.scene_maps import reserve_scene_maps, write_scene_maps
from augwise.progress import Progress
from augwise.report.anomalies import heat_of, write_anomalies
from augwise.report.maps import reserve_maps, write_maps
from augwise.result import Result
from augwise.runs.own_data import stored_reading
from augwise.segmentation.marks import Marks, without_masks_in
from augwise.segmentation.objects import write_objects
from augwise.sources import Data, LabelsOption, open_catalog, reading_like
from augwise.sources.ignored import IgnoreOption, with_ignored
from augwise.sources.masks import mask_files, masks_of
from augwise.storage.outputs import Outputs
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE

_FALSE_ALARMS = 0.05
_BEST_MODEL = "hf:facebook/dinov2-small"


class AnomaliesResult(Result, Anomalies):
    out: str
    objects: str
    report: str
    detector: str
    maps: str | None = None
    scene_maps: list[str]
    to_label: str | None = None


@documented
def anomalies(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    good: Data | None = None,
    marks: str | os.PathLike[str] | None = None,
    fit: str | os.PathLike[str] | None = None,
    false_alarms: float | None = None,
    maps: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    to_label: str | os.PathLike[str] | None = None,
    count: int = 50,
    report: str | os.PathLike[str] | None = None,
    size: int | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    ignore: IgnoreOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> AnomaliesResult:
    """Find the images that differ from good ones, and the place where they do.

    Parameters
    ----------
    out : str or path
        The CSV file for each image's `score`, whether it is `flagged`, and its hottest point `x`, `y`. A table of
        the flagged images' objects and the detector are saved beside it.
    good : str, path, array or data set, optional
        Images without faults, or the name of their class in `data`. By default they are the class of `data` that is
        called good, ok, normal or the like. Without one, most images of `data` are taken to be good.
    marks : str or path, optional
        Masks or strokes on a few images of `data` to learn from, as `segment` takes them. A class called good or
        background marks false alarms, and any other marks faults.
    fit : str or path, optional
        A detector that an earlier call saved, to use in place of `good`.
    false_alarms : float, optional
        The largest share of new good images to flag, which holds in nine fits of ten. By default it is 0.05, or a
        saved detector's own.
    maps : str or path, optional
        A folder for a picture of each image under its map.
    masks : str or path, optional
        A folder with a mask for each faulty image, by its name, to check the points against. Those in `data` are found.
    to_label : str or path, optional
        A CSV file of images to label, which `label` and `suggest` take: the highest scores, and a few at random.
    count : int
        How many images go into `to_label`.
    report : str or path, optional
        The HTML page. By default it is named after `out`.
    size : int, optional
        The short side in pixels that the model sees. The long side follows from the images' aspect ratio.

    Returns
    -------
    AnomaliesResult
        How many `images` there are, how many are `flagged`, and the `threshold` with its
        `expected_false_alarms`. `check` compares the scores with labels or masks, and `drift` the images with the good
        ones. `out`, `objects`, `report` and `detector` name the files.

    Examples
    --------
    >>> result = augwise.anomalies("runs/first", "images/", "scores.csv", overwrite=True)
    >>> print(result.flagged, result.threshold)
    """
    machine = Machine.choose(device)
    progress = Progress(quiet)
    _check_options(good, marks, fit, false_alarms, count, size)
    outputs = Outputs(model, data, good, marks, fit, masks, labels, overwrite=overwrite)
    table = outputs.file(out, "--out", ".csv")
    objects = outputs.file(table.with_suffix(".objects.csv"), "--out", ".csv")
    page = outputs.file(report or table.with_suffix(".html"), "--report", ".html")
    saved = None
    if fit is None or false_alarms is not None:
        saved = outputs.file(table.with_suffix(".detector.safetensors"), "--out", ".safetensors")
    asked = None if to_label is None else outputs.file(to_label, "--to-label", ".csv")
    like = stored_reading(model, fit)
    if isinstance(good, str | os.PathLike) and Path(good).expanduser().exists():
        like = reading_like(open_catalog(good, "none", read=read, like=like, progress=progress))
    catalog = _open(data, labels, target, group, strict, read, like=like, progress=progress)
    if marks is not None:
        catalog = without_masks_in(catalog, data, marks)
    given_marks = None if marks is None else Marks.find(marks, catalog, progress)
    scene_maps = reserve_scene_maps(catalog.parts, table, outputs)
    pictures = None if maps is None else reserve_maps(maps, catalog.ids, outputs)
    found_masks = mask_files(data, masks, catalog.ids)

    sample = marked = None
    good_class = None
    if fit is None:
        source = good_images(catalog, good, partial(_open, strict=strict, read=read, like=like), progress)
        source = replace(source, catalog=with_ignored(source.catalog, ignore, progress))
        good_class = source.named
        encoder = as_encoder(model, catalog=source.catalog, progress=progress)
        extractor = PatchExtractor.of(encoder, choose_layout(encoder, source.catalog, size), machine, progress)
        sample = Sample.of(source.catalog, extractor, source.mixed)
        if given_marks is not None:
            marked = Marked.of(given_marks, catalog, sample.images.conversion, extractor)
            sample = sample.without(marked.faulty_keys)
        detector = fit_detector(sample, extractor, false_alarms or _FALSE_ALARMS, source.mixed, marked)
        remember_examples(detector.reference, data if good is None or source.within_data else good, sample.images)
    else:
        loaded = ImageDetector.load(model, fit, progress)
        with_ignored(catalog, ignore, progress, saved=loaded.detector.info.reading)
        encoder = loaded.encoder
        detector = loaded.detector.cpu()
        if false_alarms is not None:
            detector = detector.with_false_alarms(false_alarms)
        extractor = PatchExtractor.of(encoder, detector.info.layout, machine, progress)

    spec = ImageDetector(encoder, detector).spec
    scored = Scored.of(images_for(spec, catalog, progress), detector, extractor, sample)
    learnt = scored.learnt & (not detector.info.presumed_good) | np.isin(
        scored.images.ids, marked.ids if marked else []
    )
    check = check_scores(scored, learnt, good_class, masks_of(scored.images.ids, found_masks), progress)
    if check and check.missed:
        _advise_on_misses(check, encoder, min(detector.info.layout.shape), progress)
    drift = None if fit is None and detector.info.presumed_good else scored.drift(detector)
    found = Anomalies.of(scored, detector, check, drift)

    old_images = fitted_examples(detector.reference, spec, read) if drift and drift.detected else None
    write_anomalies(found, scored, detector, old_images, model_name(model), progress.notices, page)
    if pictures is not None:
        write_maps(pictures, scored.images, partial(heat_of, scored, detector), progress)
    written_maps = write_scene_maps(scene_maps, scored.images.parts, scored.scores, ["score"])
    write_objects(objects, scored.objects(detector.threshold), ["anomaly"])
    scored.write(table)
    # These two come last, so that a stopped command can simply be given again.
    if asked is not None:
        _ask_for_labels(scored, catalog, labels, count, asked)
    if saved is not None:
        detector.save(saved)
    return AnomaliesResult(
        **dict(found),
        out=str(table),
        objects=str(objects),
        report=str(page),
        detector=str(saved or fit),
        maps=None if maps is None else str(maps),
        scene_maps=written_maps,
        to_label=None if asked is None else str(asked),
        notices=progress.notices,
    )


def _open(data: Data, *options: Any, **named_options: Any) -> Catalog:
    """Without the notice that recommends this very command."""
    catalog = open_catalog(data, *options, **named_options)
    return replace(catalog, notices=[notice for notice in catalog.notices if notice.code != "good-images-only"])


def _advise_on_misses(check: Check, encoder: Encoder, side: int, progress: Progress) -> None:
    remedy = (
        f"--marks on a few faults, more good images, a higher --false-alarms, or for small faults a --size above {side}"
    )
    if "dinov2" not in encoder.spec.model_dump_json():
        remedy = f"the model {_BEST_MODEL}, which finds faint faults far more often. Or give {remedy}"
    progress.notice("faults-missed", f"It missed {listing(check.missed, 3)}. To catch more, fit with {remedy}.")


def _ask_for_labels(scored: Scored, catalog: Catalog, labels: LabelsOption, count: int, path: Path) -> None:
    """The rows of the user's table come first, as in `suggest`. Class folders are not copied."""
    if not label_files(labels):
        catalog = replace(catalog, columns={}, findings=None)
    table = LabelTable.copy_of(catalog, labels, path)
    listed = [name for name, row in table.entries.items() if row != LabelRow()]
    table.ask(scored.to_label(count, listed))


def _check_options(
    good: Data | None, marks: object, fit: object, false_alarms: float | None, count: int, size: int | None
) -> None:
    if fit is not None and marks is not None:
        raise InputError("Marks change the threshold, which needs the good images. Give --good in place of --fit.")
    if fit is not None and (good is not None or size is not None):
        raise InputError("A saved detector has its own good images and size. Leave out --good and --size, or --fit.")
    if false_alarms is not None and not 0 < false_alarms <= 0.5:
        raise InputError(f"--false-alarms cannot be {false_alarms}. Give a share over 0 and up to 0.5, such as 0.05.")
    require_within("count", count, 1, 100_000)
    if size is not None:
        require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
