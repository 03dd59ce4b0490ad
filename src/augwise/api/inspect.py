from __future__ import annotations

from typing import Literal

import numpy as np

from augwise.data.checks import concerns
from augwise.data.choices import ReadOption
from augwise.data.imageset import Skipped
from augwise.data.loading import load_images
from augwise.data.pixels import PixelRange
from augwise.data.scale import Numbers
from augwise.docstrings import documented
from augwise.labels.numbers import Asked
from augwise.progress import Progress
from augwise.result import Result
from augwise.sources import Data, LabelsOption, open_catalog

_SIDE = 32  # every file is decoded, but no pixels are shown


class InspectResult(Result):
    layout: str  # how the data was understood, in words
    images: int
    channels: int
    task: Literal["none", "multiclass", "multilabel", "number", "grade"]
    classes: list[str]  # of a multi-label task, the findings. A number has none
    class_counts: dict[str, int]
    numbers: dict[str, float] | None = None  # min, median, max
    unit: str = ""  # of those
    columns: list[str]  # the target first
    unlabelled: int
    group: str | None  # the column of patients, slides or scenes
    groups: int
    splits: dict[str, int]
    held_out: bool  # augwise chose the test split
    short_side: dict[str, int]  # min, median, max
    value_range: PixelRange | None
    skipped: list[Skipped]


@documented
def inspect(
    data: Data,
    *,
    labels: LabelsOption = None,
    task: str = "auto",
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    quiet: bool = False,
) -> InspectResult:
    """Read every image of `data` as training would, and say what was found.

    Returns
    -------
    InspectResult
        The layout, the task, the classes and splits with their counts, the `group`, and the files that were skipped.

    Examples
    --------
    >>> found = augwise.inspect("images/", labels="labels.csv")
    >>> print(found.task, found.class_counts)
    """
    progress = Progress(quiet)
    catalog = open_catalog(data, labels, target, group, strict, read, task=Asked.parse(task), progress=progress)
    images = load_images(catalog, _SIDE, progress)
    progress.pass_on(concerns(images))
    counts, numbers, scale = {}, None, catalog.scale
    if isinstance(images.target, Numbers) and not images.target.scale.grades:
        numbers = _spread(images.target.values)
    elif images.findings is not None:
        counts = dict(zip(images.findings.classes, images.findings.present.sum(axis=0).tolist(), strict=True))
    elif images.target is not None:
        counts = {name: int((images.target.codes == code).sum()) for code, name in enumerate(images.target.classes)}
        if scale:
            counts = {name: counts[name] for name in sorted(counts, key=scale.value_of)}
    labelled = len(images.target.among(np.arange(len(images)))) if images.target else 0
    return InspectResult(
        layout=catalog.layout,
        images=len(images),
        channels=images.channels,
        task=scale.task if scale else "multilabel" if images.findings else "multiclass" if counts else "none",
        classes=list(counts),
        class_counts=counts,
        numbers=numbers,
        unit=scale.unit if scale else "",
        columns=list(images.columns),
        unlabelled=len(images) - labelled,
        group=images.group_name,
        groups=len(images.groups.classes) if images.groups else 0,
        splits=images.split_counts(),
        held_out=images.held_out,
        short_side={name: int(side) for name, side in _spread(images.native_shapes.min(axis=1)).items()},
        value_range=images.value_range,
        skipped=images.skipped,
        notices=progress.notices,
    )


def _spread(values: np.ndarray) -> dict[str, float]:
    return dict(zip(("min", "median", "max"), np.nanquantile(values, [0, 0.5, 1]).tolist(), strict=True))
