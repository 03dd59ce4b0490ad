"""Find the good images, learn what their patches look like, and how high one scores when it was not learnt from."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from augwise.anomaly.detector import (
    IMAGES_AT_ONCE,
    Detector,
    DetectorInfo,
    backgrounds_of,
    embeddings_of,
    fault_factors,
    ignored_patches,
    image_scores,
)
from augwise.anomaly.marks import Marked, fit_likeness, with_false_alarms_as_usual
from augwise.classifiers.targets import means_good
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.drift.reference import Reference
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings.embedder import images_for
from augwise.embeddings.patches import PatchExtractor, fit_distances, spec_under
from augwise.errors import InputError, listing
from augwise.models.patches import PatchDistances
from augwise.progress import Progress
from augwise.sources import Data

# With fewer labelled good images among unlabelled ones, the whole folder teaches more.
_ENOUGH_LABELLED = 16
# More good images than this are not even decoded, so they cost neither time nor memory.
_MOST_IMAGES = 256
# The patches of the good images are held in memory, so fewer large images are taken.
_MOST_PATCH_BYTES = 256 << 20
# That limit leaves at least this many, since the threshold rests on them.
_FEWEST_KEPT = 32
# The threshold needs some images to leave out.
_FEWEST_GOOD = 4
# A mixed folder must also show what is usual.
_FEWEST_MIXED = 10
_FOLDS = 4
_MOST_CENTRES = 512
# Keeps a division finite where all good patches are the same.
_TINY = 1e-6
# A mixed folder is sifted with this many centres in turn. Few come first, or a common fault would get its own.
_SIFTING_CENTRES = (1, 32)
# After each round, this share of it is presumed good.
_PRESUMED_GOOD = 0.7
# Its images that score this many robust standard deviations above the median have no say in the threshold.
_CLEARLY_FAULTY = 3.0
# A good image that would be set aside so is named, if it also scores this many times the median.
_ODD_SCORE = 1.3
_MAD_TO_DEVIATION = 1.4826
# A network's padding shows in this many patches from the edge of what it is given.
_EDGE_PATCHES = 4
# Rows and columns of patches are compared by this quantile of their distances, since only high ones raise alarms.
_EDGE_QUANTILE = 0.9


@dataclass(frozen=True)
class GoodImages:
    """What a detector is to learn from."""

    catalog: Catalog
    within_data: bool  # they are some of the images to score
    mixed: bool = False  # most of them are good, and nobody has said which
    named: str | None = None  # their class, if the user has named it


def good_images(
    catalog: Catalog, good: Data | None, open_data: Callable[[Data], Catalog], progress: Progress
) -> GoodImages:
    """`catalog` is of the images to score, and `good` is the user's option."""
    is_path = isinstance(good, str | os.PathLike)
    if isinstance(good, str) and not Path(good).expanduser().exists() and good in _classes(catalog):
        return GoodImages(_only(catalog, _labelled_good(catalog, good), progress), within_data=True, named=good)
    if good is not None:
        other = open_data(good)
        if other.held_out:  # nothing is scored on these, so none need be held out
            other = replace(other, splits=["train"] * len(other.ids), held_out=False)
        if rows := _labelled_good(other):
            other = _only(other, rows, progress)
        elif len(classes := _classes(other)) > 1:
            progress.notice(
                "all-taken-as-good", f"All the classes of {other.name} are taken to be good: {listing(classes)}."
            )
        return GoodImages(other, within_data=False, named=Path(str(good)).name if is_path else None)

    rows = _labelled_good(catalog)
    all_labelled = all(next(iter(catalog.columns.values()), [None]))
    if len(rows) >= _ENOUGH_LABELLED or (rows and all_labelled):
        return GoodImages(_only(catalog, rows, progress), within_data=True)
    progress.notice(
        "most-taken-as-good",
        f"Nothing says which images of {catalog.name} are good, so most are taken to be. If you know, give --good "
        "their folder or their class: the threshold is then more exact.",
    )
    return GoodImages(catalog, within_data=True, mixed=True)


def _only(catalog: Catalog, rows: list[int], progress: Progress) -> Catalog:
    if not rows:
        raise InputError(f"The good images of {catalog.name} are all in its test split. Give --good some others.")
    if len(rows) < len(catalog.ids):
        progress.say(f"{len(rows):,} images of {catalog.name} are labelled as good, and not kept for testing.")
    return catalog.subset(rows, labelled=True)


def _classes(catalog: Catalog) -> list[str]:
    if catalog.findings is not None:
        return sorted({name for findings in catalog.findings for name in findings or ()})
    return sorted(set(filter(None, next(iter(catalog.columns.values()), []))))


def good_classes(classes: Sequence[str], named: str | None = None) -> set[str]:
    if named in classes:
        return {str(named)}
    return {name for name in classes if means_good(name)}


def _labelled_good(catalog: Catalog, named: str | None = None) -> list[int]:
    """The images whose labels call them good, or give them no finding, outside of the test split."""
    good = good_classes(_classes(catalog), named)
    if catalog.findings is not None:
        is_good = [findings is not None and set(findings) <= good for findings in catalog.findings]
    else:
        is_good = [label in good for label in next(iter(catalog.columns.values()), [])]
    return [index for index, yes in enumerate(is_good) if yes and catalog.splits[index] != "test"]


@dataclass(frozen=True)
class Sample:
    """The images to learn from."""

    images: ImageSet
    indices: np.ndarray
    patches: Tensor  # [image, rows, columns, feature]
    statistics: Tensor

    @classmethod
    def of(cls, catalog: Catalog, extractor: PatchExtractor, mixed: bool) -> Sample:
        """A bounded number of the catalogue's images, no two of them identical."""
        rows = evenly_spaced(np.arange(len(catalog.ids)), _MOST_IMAGES)
        some = replace(catalog.subset(rows.tolist(), labelled=True), splits=["train"] * len(rows))
        images = images_for(spec_under(extractor.layout, extractor.encoder), some, extractor.progress, embedding=False)
        indices = np.sort(np.unique(images.digests, return_index=True)[1])
        fewest = _FEWEST_MIXED if mixed else _FEWEST_GOOD
        if len(indices) < fewest:
            raise InputError(
                f"{images.name} has {len(indices)} different {'' if mixed else 'good '}images, and it takes {fewest} "
                "to set a threshold. Give --good a folder of good images, best 30 or more."
            )
        (trial,) = replace(extractor, progress=Progress(quiet=True)).batches(images, indices[:1], "")
        first = trial.patches[0]
        indices = evenly_spaced(indices, max(_FEWEST_KEPT, _MOST_PATCH_BYTES // first.nbytes))
        patches = torch.empty(len(indices), *first.shape)
        statistics = []
        for batch in extractor.batches(images, indices, "Learning"):
            patches[batch.rows] = batch.patches
            statistics.append(pixel_statistics(batch.views))
        return cls(images, indices, patches, torch.cat(statistics))

    def without(self, keys: np.ndarray) -> Sample:
        """Less the images that have these keys."""
        kept = np.flatnonzero(~np.isin(self.images.keys[self.indices], keys))
        if len(kept) < _FEWEST_GOOD:
            raise InputError(f"Nearly all of {self.images.name} has a marked fault. Give --good some good images.")
        return Sample(self.images, self.indices[kept], self.patches[kept], self.statistics[kept])


def fit_detector(
    sample: Sample, extractor: PatchExtractor, false_alarms: float, mixed: bool, marked: Marked | None = None
) -> Detector:
    """From good images, or from a `mixed` folder in which most are good."""
    groups = sample.images.group_ids_of(sample.indices)
    fold_of = _folds([sample.images.ids[index] for index in sample.indices], groups, extractor.progress)
    good = np.ones(len(sample.indices), bool)
    ignored = ignored_patches(sample.images.reading, sample.patches.shape[1:3])
    if ignored.all():
        raise InputError("--ignore leaves less than a patch of the images. Ignore less, or give a higher --size.")
    for centres in (*(_SIFTING_CENTRES if mixed else ()), _MOST_CENTRES):
        maps = _left_out_maps(sample.patches, good, fold_of, centres).masked_fill(torch.tensor(ignored), 0)
        edges = _edge_levels(maps[good].numpy(), ignored, extractor.layout.tiles)
        scores = image_scores(maps / edges).double().numpy()
        if mixed:
            good = scores <= np.quantile(scores, _PRESUMED_GOOD)
    if not mixed:
        _name_odd_ones(sample, scores, extractor.progress)
    distances = fit_distances(sample.patches, np.flatnonzero(good), _MOST_CENTRES)
    likeness = None
    if marked is not None:
        marked_maps = distances(marked.patches) / edges / max(float(np.median(scores)), _TINY)
        harmless, owners = marked.false_alarms(marked_maps)
        if len(np.unique(owners)) > 1:  # the threshold is set without these centres, which only lower a score
            distances = with_false_alarms_as_usual(distances, harmless, owners)
        elif not marked.faulty.any():
            extractor.progress.notice(
                "marks-unused", "The marks change nothing. Mark a fault, or false alarms in two images or more."
            )
        if marked.faulty.any():
            faults = marked.patches[marked.faulty]
            maps *= _left_out_factors(sample.patches, good, fold_of, faults, distances)
            scores = image_scores(maps / edges).double().numpy()
            likeness = fit_likeness(faults, sample.patches[good].flatten(0, 2), harmless, distances)
    usual = np.flatnonzero(~_clearly_faulty(scores) if mixed else good)

    reference = Reference.fit(
        embeddings_of(sample.patches)[usual], sample.statistics[usual], groups=None if groups is None else groups[usual]
    )
    unit = max(float(np.median(scores[usual])), _TINY)
    ascending = usual[np.argsort(scores[usual])]
    # Where most images have no group to speak of, the runs of files in the folds stand in for parts and batches.
    batches = groups if groups is not None and 1 < len(np.unique(groups)) <= len(groups) / 2 else fold_of
    info = DetectorInfo(
        encoder=extractor.encoder.fingerprint(),
        layout=extractor.layout,
        value_range=sample.images.value_range,
        reading=sample.images.reading,
        good_images=int(good.sum()),
        presumed_good=mixed,
        unit=unit,
        background=max(float(backgrounds_of(maps[usual] / edges, int(ignored.sum())).median()), _TINY) / unit,
        left_out_scores=(scores[ascending] / unit).tolist(),
        left_out_groups=np.unique(batches[ascending], return_inverse=True)[1].tolist(),
        false_alarms=false_alarms,
        reference=reference.info,
        marked_images=len(marked.ids) if marked else 0,
    )
    return Detector(info, distances, edges, reference, likeness).with_false_alarms(false_alarms)


def _left_out_maps(patches: Tensor, good: np.ndarray, fold_of: np.ndarray, centres: int) -> Tensor:
    """Each image's distances, by the good images of the other folds."""
    maps = torch.zeros(patches.shape[:3])
    for learnt, left_out in _splits(good, fold_of):
        distances = fit_distances(patches, learnt, centres)
        for rows in torch.from_numpy(left_out).split(IMAGES_AT_ONCE):
            maps[rows] = distances(patches[rows])
    return maps


def _left_out_factors(
    patches: Tensor, good: np.ndarray, fold_of: np.ndarray, faults: Tensor, distances: PatchDistances
) -> Tensor:
    """Each image's `fault_factors`, by the good images of the other folds."""
    factors = torch.ones(patches.shape[:3])
    for learnt, left_out in _splits(good, fold_of):
        likeness = fit_likeness(faults, patches[learnt].flatten(0, 2), faults[:0], distances)
        factors[left_out] = fault_factors(patches[left_out], likeness)
    return factors


def _splits(good: np.ndarray, fold_of: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the rows to learn from and its own."""
    for fold in np.unique(fold_of):
        others = fold_of != fold
        yield np.flatnonzero(others & good if (others & good).any() else others), np.flatnonzero(~others)


def _edge_levels(maps: np.ndarray, ignored: np.ndarray, tiles: tuple[int, int]) -> Tensor:
    """[rows, columns]: how many times higher the maps of good images run at the borders and at the tiles' seams.

    Patches there are few and unlike the rest, so their centres fit them badly, and they would outscore real faults.
    """
    maps = np.where(ignored, np.nan, maps)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a whole line may be ignored
        down = _line_levels(np.nanquantile(maps, _EDGE_QUANTILE, axis=(0, 2)), tiles[0])
        across = _line_levels(np.nanquantile(maps, _EDGE_QUANTILE, axis=(0, 1)), tiles[1])
    return torch.from_numpy(np.outer(down, across)).float()


def _line_levels(heights: np.ndarray, tiles: int) -> np.ndarray:
    """Of the rows or the columns: 1, but for those near a tile's edge that are higher than the median one."""
    tile = len(heights) / tiles
    within_tile = (np.arange(len(heights)) + 0.5) % tile
    near_edge = np.minimum(within_tile, tile - within_tile) < _EDGE_PATCHES
    return np.fmax(np.where(near_edge, heights / (np.nanmedian(heights) + _TINY), 1), 1)


def _folds(ids: list[str], groups: np.ndarray | None, progress: Progress) -> np.ndarray:
    """[image]: a fold, with whole groups and a run of each folder's files.

    Files whose names follow each other often show one part or one hour, whether or not a group says so.
    """
    if groups is not None and len(np.unique(groups)) < 2:
        progress.notice(
            "one-group", "The good images are all of one group, so others may raise more false alarms than asked for."
        )
        groups = None
    groups = np.arange(len(ids)) if groups is None else groups
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    by_folder = defaultdict(list)
    for group in firsts.argsort():
        by_folder[ids[firsts[group]].rpartition("/")[0]].append(group)
    fold_of = np.zeros(len(firsts), np.int64)
    # The folds take turns at coming first, or a folder for each part would fill the first alone.
    for turn, members in enumerate(by_folder.values()):
        fold_of[members] = (turn + np.arange(len(members)) * _FOLDS // len(members)) % _FOLDS
    return fold_of[group_of]


def _name_odd_ones(sample: Sample, scores: np.ndarray, progress: Progress) -> None:
    odd = np.flatnonzero(_clearly_faulty(scores) & (scores > _ODD_SCORE * np.median(scores)))
    if len(odd):
        names = [sample.images.ids[sample.indices[row]] for row in odd[np.argsort(-scores[odd])]]
        progress.notice(
            "odd-good-images",
            f"These good images are unlike the others, and raise the threshold: {listing(names)}. "
            "If they have a fault, take them out.",
        )


def _clearly_faulty(scores: np.ndarray) -> np.ndarray:
    logs = np.log(scores + _TINY)
    above = logs - np.median(logs)
    return above > _CLEARLY_FAULTY * _MAD_TO_DEVIATION * np.median(np.abs(above))
