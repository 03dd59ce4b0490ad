"""Fit a segmenter on the marked images and on changed views of them, and score it on images that are left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from augwise.classifiers.targets import taking_turns
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.region import Region
from augwise.errors import InputError, listing
from augwise.progress import Progress
from augwise.segmentation.counting import SPECK, Counting, are_clumped
from augwise.segmentation.features import FeatureExtractor, Features
from augwise.segmentation.head import Head, mask_of
from augwise.segmentation.learning import Example, fit_head
from augwise.segmentation.marks import Marks
from augwise.segmentation.masks import UNMARKED
from augwise.segmentation.scores import Comparison, Scores, scores_of
from augwise.segmentation.segmenter import Segmenter, SegmenterInfo
from augwise.views.draw import Draw
from augwise.views.policy import Policy, for_channels, suited
from augwise.views.renderers.torch import finish
from augwise.views.renderers.torch.pixel_ops import PIXEL_OPS

# Their features are held in memory. Further masks check the result instead.
_MOST_IMAGES = 80
_MOST_VIEWS = 20
_FOLDS = 5
_IMAGES_FOR_SHAPES = 8
_EVERYDAY_CHANGES = "jitter(brightness=0.3,contrast=0.3,saturation=0.3,hue=0.03,p=1)+gain(strength=0.1)+blur(p=0.3)"


class Fitted(NamedTuple):
    segmenter: Segmenter
    features: dict[int, Features]  # of the images that it learnt from


def require_unmoving(policy: Policy | None) -> None:
    if moving := [op.name for op in (policy.ops if policy else ()) if op.name not in PIXEL_OPS]:
        raise InputError(f"--robust cannot use {listing(moving)} with masks. Choose from: {listing(PIXEL_OPS, 20)}.")


def fit_segmenter(
    images: ImageSet,
    marks: Marks,
    extractor: FeatureExtractor,
    policy: Policy | None = None,
    smallest: int | None = None,
    separate: Sequence[int] | None = None,
) -> Fitted:
    """The views follow the `policy`, or without one the everyday changes of light and focus.

    What is not given of `smallest` and `separate` for its `Counting` is chosen.
    """
    progress = extractor.progress
    names = marks.legend.names
    indices = _to_learn_from(images, marks, progress)
    if policy is None:
        policy = suited(Policy.parse(_EVERYDAY_CHANGES), images.channels)
    policy = for_channels(policy, images.channels, progress)

    ignore = images.reading.ignore
    features = {}
    examples: dict[int, list[Example]] = {}
    viewed = evenly_spaced(indices, _MOST_VIEWS if policy.ops else 0)
    with progress.task("Learning", len(indices) + len(viewed)) as advance:
        for index, mask in marks.of(images, indices.tolist()):
            features[index] = extractor.of_image(images, index)
            examples[index] = [Example.of(features[index], mask, ignore)]
            for seed in np.flatnonzero(viewed == index).tolist():
                examples[index].append(_changed_example(features[index], mask, ignore, policy, seed, extractor))
            advance(len(examples[index]))

    head = fit_head([example for own in examples.values() for example in own], len(names))
    patches = features[indices[0]].tokens[0, 0].numel()
    if smallest is None:
        smallest = round(SPECK * np.median(images.native_shapes[indices].prod(axis=1)) / patches)
    if separate is None:
        separate = _clumped_classes(head, [features[index] for index in evenly_spaced(indices, _IMAGES_FOR_SHAPES)])
        if separate:
            progress.notice(
                "objects-separated",
                f"The objects of the class {listing(names[number] for number in separate)} are alike in size, so those "
                "that touch are counted apart. To count a clump as one, give --separate none.",
            )
    counting = Counting(smallest=smallest, separate=separate)
    info = SegmenterInfo(
        encoder=extractor.encoder.fingerprint(),
        layout=extractor.layout,
        value_range=images.value_range,
        reading=images.reading,
        legend=marks.legend,
        counting=counting,
        marked_images=len(indices),
        expected=_left_out_scores(images, marks, features, examples, counting, progress),
    )
    return Fitted(Segmenter(info, head), features)


def _to_learn_from(images: ImageSet, marks: Marks, progress: Progress) -> np.ndarray:
    """A bounded number of the marked images, outside of the test split. Those with a rare class come first."""
    names = marks.legend.names
    present = {}
    for index, mask in marks.of(images, range(len(images))):
        if (mask != UNMARKED).any() and (images.held_out or images.splits[index] != "test"):
            present[index] = np.bincount(mask.ravel(), minlength=len(names))[: len(names)] > 0
    if not present:
        raise InputError(
            f"Nothing is marked in a readable image of {images.name}, outside of its test split. Mark a few others."
        )
    table = np.stack(list(present.values()))
    images_of = table.sum(axis=0)
    if np.count_nonzero(images_of) < 2:
        raise InputError(
            f"The masks mark only the class {names[images_of.argmax()]}. Mark some background too. "
            "If that is what is transparent or 255, give --unmarked none."
        )
    for code, count, text in (
        ("unmarked-class", 0, "No image to learn from has {}, so that is never found."),
        ("rare-class", 1, "Only one image has {}, so no overlap can be expected for that. Mark it in another."),
    ):
        if len(present) > count and (few := [names[number] for number in np.flatnonzero(images_of == count)]):
            progress.notice(code, text.format(f"the class {listing(few)}"))
    if len(present) > _MOST_IMAGES:
        progress.notice("many-masks", f"It learns from {_MOST_IMAGES} of the {len(present):,} marked images.")
    order = np.random.default_rng(0).permutation(len(present))
    rarest = np.where(table, images_of, np.inf).argmin(axis=1)
    return np.sort(np.array(list(present))[order[taking_turns(rarest[order])[:_MOST_IMAGES]]])


def _changed_example(
    features: Features, mask: np.ndarray, ignore: Region | None, policy: Policy, seed: int, extractor: FeatureExtractor
) -> Example:
    """It is mirrored too, which also moves the patches' borders. Every other one is mirrored from top to bottom."""
    plan = policy.sample(Draw(seed, 0, np.array([features.view.shape[2:]])), 1)
    axis = -1 - seed % 2
    view = finish(features.view.flip(axis), plan, [op.name for op in policy.ops])[:, 0]
    return Example.of(extractor.of_view(view), np.flip(mask, axis), ignore and Region.of(np.flip(ignore.ignored, axis)))


def _clumped_classes(head: Head, features: Sequence[Features]) -> list[int]:
    """By the predicted masks, since strokes show no shapes."""
    masks = [mask_of(head(each), each.view.shape[2:]) for each in features]
    smallest = round(SPECK * masks[0].size / features[0].tokens[0, 0].numel())
    return [n for n in range(len(head.class_bias)) if are_clumped([mask == n for mask in masks], smallest)]


def _left_out_scores(
    images: ImageSet,
    marks: Marks,
    features: dict[int, Features],
    examples: dict[int, list[Example]],
    counting: Counting,
    progress: Progress,
) -> Scores | None:
    indices = np.array(list(examples))
    if len(indices) < 2:
        return None
    groups = _groups(images, indices, progress)
    fold_of = groups % _FOLDS
    names = marks.legend.names
    heads = {}
    with progress.task("Checking", len(np.unique(fold_of))) as advance:
        for fold in np.unique(fold_of):
            heads[fold] = fit_head([each for index in indices[fold_of != fold] for each in examples[index]], len(names))
            advance()
    comparisons = []
    for (index, given), fold in zip(marks.of(images, indices.tolist()), fold_of, strict=True):
        predicted = mask_of(heads[fold](features[index]), given.shape, images.reading.ignore)
        comparisons.append(Comparison.of(given, predicted, len(names), counting))
    return scores_of(comparisons, names, groups)


def _groups(images: ImageSet, indices: np.ndarray, progress: Progress) -> np.ndarray:
    """[image]: numbers from 0, of at least two groups."""
    groups = images.group_ids_of(indices)
    if groups is not None and len(np.unique(groups)) < 2:
        progress.notice("one-group", "The marked images are all of one group, so others may do worse than expected.")
        groups = None
    return np.unique(indices if groups is None else groups, return_inverse=True)[1]
