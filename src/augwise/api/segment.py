from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from augwise.classifiers.changes import RobustOption, parse_robust
from augwise.data.catalog import Catalog
from augwise.data.choices import ReadOption
from augwise.data.parts import grids_of
from augwise.data.reading import Reading
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.drift.detection import detect_drift
from augwise.drift.examples import fitted_examples, remember_examples
from augwise.drift.reference import Reference
from augwise.embeddings.embedder import images_for
from augwise.embeddings.patches import spec_under
from augwise.errors import InputError, require_within, unknown
from augwise.models.registry import ModelLike, as_encoder, model_name
from augwise.prediction.scene_maps import reserve_scene_maps
from augwise.progress import Progress
from augwise.report.drift import side_by_side
from augwise.report.maps import reserve_maps
from augwise.report.segmentation import write_segmentation
from augwise.result import Result
from augwise.runs.own_data import stored_reading
from augwise.segmentation.features import TILE_SIDE, FeatureExtractor, Features, layout_for
from augwise.segmentation.fitting import fit_segmenter, require_unmoving
from augwise.segmentation.marks import Marks, tile_of, without_masks_in
from augwise.segmentation.measuring import Measurement, require_bounded_scenes
from augwise.segmentation.results import Segmentation
from augwise.segmentation.scores import scores_of
from augwise.segmentation.segmenter import SUFFIX, ImageSegmenter
from augwise.sources import Data, LabelsOption, open_catalog
from augwise.sources.ignored import IgnoreOption, with_ignored
from augwise.storage.outputs import Outputs
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE


class SegmentResult(Result, Segmentation):
    out: str
    objects: str
    report: str
    segmenter: str
    maps: str | None = None
    scene_maps: list[str]


@documented
def segment(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    masks: str | os.PathLike[str] | None = None,
    fit: str | os.PathLike[str] | None = None,
    maps: str | os.PathLike[str] | None = None,
    unmarked: str | None = None,
    min_area: int | None = None,
    separate: str | Sequence[str] | None = None,
    robust: RobustOption = "auto",
    report: str | os.PathLike[str] | None = None,
    size: int | None = None,
    labels: LabelsOption = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    ignore: IgnoreOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> SegmentResult:
    """Learn from a few masks or brush strokes, and measure the areas and objects in every image.

    Parameters
    ----------
    out : str or path
        The CSV file for each image's `area_CLASS`, as a share, and `count_CLASS`. A table of the objects and the
        segmenter are saved beside it.
    masks : str or path, optional
        A folder of masks that are named after their images, or the outlines of COCO, CVAT or LabelMe. Each value or
        colour is a class. With `fit` they are not learnt from, and check the result.
    fit : str or path, optional
        A segmenter that an earlier call saved.
    maps : str or path, optional
        A folder for each image's predicted mask, in the values of the given masks.
    unmarked : str, optional
        The value, the colour (as ff00ff) or the class that stands for "not marked", beside transparency. By default
        it is 255, and "none" makes every pixel a class.
    min_area : int, optional
        The fewest pixels of an object. A smaller speck adds to its class's area, but is not counted. By default it is
        a sixteenth of one of the model's patches.
    separate : str or list of str, optional
        The classes of round things, such as cells, in which those that touch are counted apart, or "none". By default
        they are the classes whose objects are alike in size.
    robust : str, path or Policy
        The changes of the images that it should learn to ignore: "auto" for everyday ones of light and focus, "none",
        or the ops of a policy.
    report : str or path, optional
        The HTML page. By default it is named after `out`.
    size : int, optional
        The short side in pixels that the model sees. A higher one finds smaller things, and takes longer.
    labels : str, path or a list of them, optional
        Tables of paths with their groups or splits.

    Returns
    -------
    SegmentResult
        The `classes`, with their mean `areas` and total `counts`. `expected` has the `mean_iou` on marked images that
        were left out, and each class's `iou`, `area_error` and `count_error`. `check` has the same for masks that were
        not learnt from. With `fit`, `drift` says whether the images differ from the fitted ones, and if they do there
        is no `expected`. `out`, `objects`, `report`, `segmenter` and `scene_maps` name the files.

    Examples
    --------
    >>> result = augwise.segment("runs/first", "images/", "areas.csv", masks="masks/", overwrite=True)
    >>> print(result.areas, result.counts)
    """
    machine = Machine.choose(device)
    progress = Progress(quiet)
    policy = parse_robust(robust)
    require_unmoving(policy)
    settings = {"unmarked": unmarked, "min-area": min_area, "separate": separate, "robust": policy, "size": size}
    _check_options(masks, fit, maps, settings)
    if size is not None:
        require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
    require_within("min_area", min_area or 0, 0)
    outputs = Outputs(model, data, masks, fit, labels, overwrite=overwrite)
    table = outputs.file(out, "--out", ".csv")
    objects = outputs.file(table.with_suffix(".objects.csv"), "--out", ".csv")
    page = outputs.file(report or table.with_suffix(".html"), "--report", ".html")
    saved = Path(fit).expanduser() if fit else outputs.file(table.with_suffix(SUFFIX), "--out", ".safetensors")

    like = stored_reading(model, fit)
    if fit is None:
        like = (like or Reading()).model_copy(update={"side": TILE_SIDE})
    catalog = open_catalog(data, labels, None, group, strict, read, like=like, progress=progress)
    if masks is not None:
        catalog = without_masks_in(catalog, data, masks)
    require_bounded_scenes(catalog)
    map_paths = _reserve_maps(catalog, maps, table, outputs)

    learnt: dict[int, Features] = {}
    marks: Marks | None
    if fit is None:
        assert masks is not None
        marks = Marks.find(masks, catalog, progress, unmarked)
        parted = _class_numbers(separate, marks.legend.names)
        catalog = with_ignored(catalog, ignore, progress)
        encoder = as_encoder(model, catalog=catalog, progress=progress)
        extractor = FeatureExtractor.of(encoder, layout_for(encoder, catalog, size), machine, progress)
        images = images_for(spec_under(extractor.layout, encoder), catalog, progress)
        segmenter, learnt = fit_segmenter(images, marks, extractor, policy, min_area, parted)
    else:
        loaded = ImageSegmenter.load(model, fit, progress)
        encoder, segmenter = loaded.encoder, loaded.segmenter.cpu()
        with_ignored(catalog, ignore, progress, saved=segmenter.info.reading)
        marks = None if masks is None else Marks.find(masks, catalog, progress, legend=segmenter.info.legend)
        extractor = FeatureExtractor.of(encoder, segmenter.info.layout, machine, progress)
        images = images_for(loaded.spec, catalog, progress)
        if marks:
            marks.require_sizes(images)

    measured = Measurement(images, segmenter, extractor, learnt, marks, map_paths)
    measured.run(objects)
    drift = None
    if segmenter.reference is None:
        reference = Reference.fit(measured.embeddings, measured.statistics, groups=images.group_ids)
        segmenter = segmenter.with_reference(reference)
        remember_examples(reference, data, images)
    else:
        reference = segmenter.reference
        drift = detect_drift(reference, measured.embeddings, measured.statistics, groups=images.group_ids)
    drifted = drift is not None and drift.detected
    unfamiliar = measured.unfamiliar(reference)

    classes = segmenter.info.legend.names
    found = Segmentation(
        images=len(measured.rows),
        skipped=len(images.skipped),
        marked_images=segmenter.info.marked_images,
        classes=classes,
        areas=dict(zip(classes, np.mean([row.areas for row in measured.rows], axis=0), strict=True)),
        counts=dict(zip(classes, np.sum([row.counts for row in measured.rows], axis=0).tolist(), strict=True)),
        min_area=segmenter.info.counting.smallest,
        separate=[classes[number] for number in segmenter.info.counting.separate],
        expected=None if drifted else segmenter.info.expected,
        check=scores_of(measured.comparisons, classes) if measured.comparisons else None,
        drift=drift,
    )
    old_images = fitted_examples(reference, ImageSegmenter(encoder, segmenter).spec, read) if drifted else None
    compared = side_by_side(old_images, images, unfamiliar) if drifted else None
    write_segmentation(found, measured, compared, model_name(model), progress.notices, page)
    measured.write(table, unfamiliar)
    if fit is None:  # last, so that a stopped command can simply be given again
        segmenter.save(saved)
    return SegmentResult(
        **dict(found),
        out=str(table),
        objects=str(objects),
        report=str(page),
        segmenter=str(saved),
        maps=None if maps is None else str(maps),
        scene_maps=[str(map_paths[grid.name]) for grid in grids_of(images.parts)],
        notices=progress.notices,
    )


def _check_options(
    masks: str | os.PathLike[str] | None,
    fit: object,
    maps: str | os.PathLike[str] | None,
    settings: Mapping[str, object],
) -> None:
    if masks is None and fit is None:
        raise InputError("Give --masks a folder with the masks of a few images, or --fit a saved segmenter.")
    for option, value in settings.items():
        if fit is not None and value is not None:
            raise InputError(f"A saved segmenter has its own --{option}. Leave that out, or --fit.")
    if masks is not None and maps is not None:
        given, predicted = (Path(each).expanduser().resolve() for each in (masks, maps))
        if predicted.is_relative_to(given):
            raise InputError(f"--maps {maps} lies within --masks, and would be learnt from. Choose another folder.")


def _class_numbers(separate: str | Sequence[str] | None, classes: list[str]) -> list[int] | None:
    if separate is None:
        return None
    names = [name for name in ([separate] if isinstance(separate, str) else map(str, separate)) if name != "none"]
    for name in set(names) - set(classes):
        raise unknown("class", name, classes)
    return [classes.index(name) for name in names]


def _reserve_maps(
    catalog: Catalog, folder: str | os.PathLike[str] | None, table: Path, outputs: Outputs
) -> dict[str, Path]:
    """By image or scene. They lie side by side in the folder, unless two have the same name."""
    if folder is None:
        return {grid.name: path for grid, path in reserve_scene_maps(catalog.parts, table, outputs).items()}
    scenes = [grid.name for grid in grids_of(catalog.parts)]
    wholes = scenes + [path for index, path in enumerate(catalog.ids) if not tile_of(catalog, index)]
    names = {path: PurePosixPath(path).name for path in wholes}
    if len({PurePosixPath(path).stem.casefold() for path in wholes}) < len(wholes):
        names = {path: path for path in wholes}
    paths = reserve_maps(folder, [names[path] for path in scenes], outputs, ".tif")
    paths |= reserve_maps(folder, [names[path] for path in wholes[len(scenes) :]], outputs)
    return {path: paths[name] for path, name in names.items()}
