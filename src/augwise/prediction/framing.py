"""How a new classifier is shown its images: whole, in squares along a strip, or in a close-up."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.classifiers.regression import PENALTIES, clear_gain, left_out_losses
from augwise.classifiers.targets import (
    classes_among,
    labelled_rows,
    labels_of,
    own_test,
    taking_turns,
    target_for,
)
from augwise.classifiers.training_set import TrainingSet
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.embeddings.close_ups import cut_outs, may_hold_small_things, search_close_ups
from augwise.embeddings.embedder import Embedder, images_for
from augwise.models.encoder import Encoder
from augwise.models.framing import squares_for
from augwise.models.spec import CLOSE_UP
from augwise.prediction.fitting import checked_labels
from augwise.progress import Progress

_MOST_TRIED = 120  # labelled images
_STANDARD_ERRORS = 1.0  # by which another framing must beat the model's own. Few labels could seldom show more
_LEAST_GAIN = 0.03  # in the squared error of an image. Less changes few answers, and is not worth a second pass


def framed_for_images(
    encoder: Encoder, catalog: Catalog, frame: str | None, progress: Progress
) -> tuple[Encoder, ImageSet]:
    """The encoder under the framing that suits the images' shapes, unless `frame` settles it, and the images for it."""
    images = images_for(encoder.spec, catalog, progress)
    if frame is not None or encoder.describe_framing():
        return encoder if frame == CLOSE_UP else suited_to_target(encoder, catalog), images
    framed = encoder.in_squares(squares_for(images.native_shapes, encoder.spec.size))
    if framed is encoder:
        return suited_to_target(encoder, catalog), images
    return framed, images_for(framed.spec, catalog, progress)


def suited_to_target(encoder: Encoder, catalog: Catalog) -> Encoder:
    """A published model's embedding says what an image shows, and a number or a grade asks how much."""
    is_published = encoder.spec.fixed_statistics and encoder.spec.reading is None
    if catalog.scale and is_published and encoder.num_layers and not encoder.describe_framing():
        return encoder.for_measuring()
    return encoder


def framed_for_labels(
    encoder: Encoder, catalog: Catalog, frame: str | None, machine: Machine, progress: Progress
) -> tuple[Encoder, ImageSet]:
    """As `framed_for_images`, unless cross-validation on the labels clearly prefers another framing."""
    own, images = framed_for_images(encoder, catalog, frame, progress)
    if own.measures:  # a close-up would leave out some of what is measured
        return own, images
    forced = frame == CLOSE_UP
    searches = forced or (frame is None and (own.close_up or may_hold_small_things(own, images)))
    if not searches and own is encoder:
        return own, images

    def part(rows: np.ndarray) -> Catalog:
        place_of = {path: place for place, path in enumerate(catalog.ids)}
        return replace(catalog.subset([place_of[images.ids[row]] for row in rows], labelled=True), notices=[])

    def load(side: int) -> ImageSet:
        return load_images(tried, side, Progress(quiet=True), like=images.conversion)

    tried = part(_rows_to_try(images))
    whole = encoder.with_close_up(None)
    candidates = [] if forced else [(each, load(each.spec.stored_side)) for each in {own, whole} if not each.close_up]
    if searches:
        learnt_from = part(np.setdiff1d(np.arange(len(images)), own_test(images)))
        close_ups = search_close_ups(whole, learnt_from, images.conversion, machine, progress)
        if first := own.close_up:
            others = (each for each in close_ups if each.info.finds != first.info.finds and each.layout == first.layout)
            close_ups = [first, *others]
        cut = cut_outs(whole, close_ups, load(close_ups[0].layout.stored_side), machine, progress)
        candidates += zip(map(own.with_close_up, close_ups), cut, strict=True)

    candidates.sort(key=lambda candidate: candidate[0] is not own)  # the others must beat the first
    chosen = candidates[_best([Embedder.of(*each, machine, progress) for each in candidates])][0]
    return chosen, images if chosen is own else images_for(chosen.spec, catalog, progress)


def _rows_to_try(images: ImageSet) -> np.ndarray:
    """The classes take turns, so that a rare fault is among them."""
    labels = checked_labels(images)
    rows = labelled_rows(labels, without=own_test(images))
    rows = rows[images.digests[rows].argsort()]
    target = target_for(labels)
    classes = target.strata(target.truth(labels, rows, classes_among(labels, rows)))
    return np.sort(rows[taking_turns(classes)[:_MOST_TRIED]])


def _best(embedders: list[Embedder]) -> int:
    """The first, unless another's embeddings predict labels that are left out better."""
    images = embedders[0].images
    labels = labels_of(images)
    assert labels is not None
    rows = np.arange(len(images))

    def losses(features: Tensor) -> Tensor:
        unit = normalize(features - features.mean(dim=0))
        training = TrainingSet.of(unit, labels, rows, images.group_ids)
        by_penalty = left_out_losses(training, unit, PENALTIES)
        return by_penalty[by_penalty.sum(dim=1).argmin()]

    found = torch.stack([losses(each.features) for each in embedders])
    groups = rows if images.group_ids is None else np.unique(images.group_ids, return_inverse=True)[1]
    gains = [clear_gain(found[0] - each, groups, _STANDARD_ERRORS) for each in found]
    return int(np.argmax(gains)) if max(gains) >= _LEAST_GAIN else 0
