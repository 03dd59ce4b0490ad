from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace

import numpy as np

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.targets import labels_of, own_test
from augwise.data.catalog import sampled
from augwise.data.choices import ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, images_for
from augwise.embeddings.whole_groups import features_of
from augwise.errors import InputError, require_within
from augwise.labels.table import LabelTable
from augwise.models.registry import Heads, ModelLike, deferred_encoder
from augwise.prediction import fitting
from augwise.prediction.fitting import Embedded
from augwise.prediction.framing import framed_for_images
from augwise.prediction.paths import labelled_for
from augwise.prediction.selection import choose
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.own_data import open_data_for, task_for
from augwise.sources import Data, LabelsOption, label_files
from augwise.sources.whole_groups import WholeGroups, as_whole_groups
from augwise.storage.outputs import Outputs


class SuggestResult(Result):
    out: str
    images: int
    suggested: list[str]  # paths, in the order of the new rows
    chosen_by: dict[str, int]  # how many of them were chosen in each way
    whole_groups: bool = False  # then `images` and `suggested` are of groups


@documented
def suggest(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    count: int = 50,
    whole_groups: bool = False,
    task: str = "auto",
    fit: str | os.PathLike[str] | None = None,
    sample: int | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> SuggestResult:
    """Choose the images most worth labelling, from no labels at all or from those so far.

    Parameters
    ----------
    out : str or path
        The CSV file to fill in: the rows of `labels`, then the new ones with an empty `label`. Its column
        `chosen_by` says how each image was chosen, which `predict` needs for an honest figure.
    count : int
        How many images to add.
    whole_groups : bool
        Ask for one label of each patient, clip or volume, and count those. A table of patients implies it.
    fit : str or path, optional
        A saved classifier to start from, for `predict` with `update` afterwards.
    sample : int, optional
        Choose among so many random images, so that not all of a large set must be embedded.

    Returns
    -------
    SuggestResult
        `suggested` has the paths of the new rows, and `chosen_by` counts them by how they were chosen.

    Examples
    --------
    >>> result = augwise.suggest("runs/first", "images/", "to-label.csv", count=10, labels="none", overwrite=True)
    >>> print(result.suggested)
    """
    machine = Machine.choose(device)
    progress = Progress(quiet)
    require_within("count", count, 1, 100_000)
    outputs = Outputs(model, data, fit, labels, overwrite=overwrite)
    path = outputs.file(out, "--out", ".csv")
    asked = task_for(task, fit)
    catalog = open_data_for(model, data, labels, target, group, strict, read, progress, fit=fit, task=asked)
    if not label_files(labels) and all(next(iter(catalog.columns.values()), [None])):
        progress.notice(
            "labels-ignored", f"Every image in {catalog.name} has a label already, so those labels are ignored."
        )
        catalog = replace(catalog, columns={}, findings=None)
    if whole_groups or any(notice.code == "labels-of-groups" for notice in catalog.notices):
        if fit is not None:
            raise InputError("A saved classifier cannot guide the labelling of whole groups. Leave out --fit.")
        catalog, labels = as_whole_groups(catalog), None
    if fit is None:
        shipped = None
        encoder = deferred_encoder(model, heads, size, frame, catalog, progress)
    else:
        shipped = ImageClassifier.load(model, fit, heads, size, frame, progress, deferred=True)
        catalog = labelled_for(catalog, shipped.classes, progress, learning=True)
    table = LabelTable.copy_of(catalog, labels, path)
    catalog = sampled(catalog, sample, seed, progress, keep_labelled=True)

    if shipped is None:
        encoder, images = framed_for_images(encoder, catalog, frame, progress)
        embedder = Embedder.of(encoder, images, machine, progress)
        features = features_of(embedder, catalog, encoder.spec)
        known, fitted = labels_of(images), None
    else:
        images = images_for(shipped.spec, catalog, progress)
        embedder = Embedder.of(shipped.encoder, images, machine, progress)
        features, known = embedder.features, shipped.info.target.labels_of(images)
        fitted = fitting.fit(Embedded.of(embedder), known, shipped.classifier.cpu(), chosen_by=images.chosen_by)
    choices = choose(
        features,
        known,
        np.setdiff1d(np.arange(len(images)), own_test(images)),
        count,
        chosen_by=images.chosen_by,
        group_ids=images.group_ids,
        metric=None if fitted or isinstance(catalog, WholeGroups) else NeighbourMetric.of_images(embedder),
        classifier=fitted.fit if fitted else None,
        test=own_test(images),
        seed=seed,
    )
    if not choices:
        raise InputError(
            f"Every image of {images.name} outside its test split is labelled or suggested already. "
            "Add images, or go on to augwise predict."
        )
    if len(choices) < count:
        progress.notice("few-left", f"Only {len(choices):,} images are left to label.")
    table.ask({images.ids[choice.image]: choice.chosen_by for choice in choices})
    return SuggestResult(
        out=str(path),
        images=len(images),
        suggested=[images.ids[choice.image] for choice in choices],
        chosen_by=Counter(choice.chosen_by for choice in choices),
        whole_groups=isinstance(catalog, WholeGroups),
        notices=progress.notices,
    )
