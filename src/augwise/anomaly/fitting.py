"""Learn what good patches look like, and how high a good image scores when it was not learnt from."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from augwise.anomaly.detector import Detector, DetectorInfo, embeddings_of, image_scores, spec_under
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.drift.reference import Reference
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings.embedder import images_for
from augwise.embeddings.patch_clusters import fit_distances
from augwise.embeddings.patches import PatchExtractor
from augwise.errors import InputError, listing
from augwise.progress import Progress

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
_IMAGES_AT_ONCE = 8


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


def fit_detector(sample: Sample, extractor: PatchExtractor, false_alarms: float, mixed: bool) -> Detector:
    """From good images, or from a `mixed` folder in which most are good."""
    groups = sample.images.group_ids_of(sample.indices)
    fold_of = _folds([sample.images.ids[index] for index in sample.indices], groups, extractor.progress)
    good = np.ones(len(sample.indices), bool)
    for centres in _SIFTING_CENTRES if mixed else ():
        scores = _left_out_scores(sample.patches, good, fold_of, centres)
        good = scores <= np.quantile(scores, _PRESUMED_GOOD)
    scores = _left_out_scores(sample.patches, good, fold_of, _MOST_CENTRES)
    usual = np.ones(len(scores), bool)
    if mixed:
        good = scores <= np.quantile(scores, _PRESUMED_GOOD)
        usual = ~_clearly_faulty(scores)
    else:
        _name_odd_ones(sample, scores, extractor.progress)

    unit = max(float(np.median(scores[usual])), _TINY)
    reference = Reference.fit(
        embeddings_of(sample.patches)[usual], sample.statistics[usual], groups=None if groups is None else groups[usual]
    )
    info = DetectorInfo(
        encoder=extractor.encoder.fingerprint(),
        layout=extractor.layout,
        value_range=sample.images.value_range,
        reading=sample.images.reading,
        good_images=int(good.sum()),
        presumed_good=mixed,
        unit=unit,
        left_out_scores=np.sort(scores[usual] / unit).tolist(),
        false_alarms=false_alarms,
        reference=reference.info,
    )
    return Detector(info, fit_distances(sample.patches, np.flatnonzero(good), _MOST_CENTRES), reference)


def _left_out_scores(patches: Tensor, good: np.ndarray, fold_of: np.ndarray, centres: int) -> np.ndarray:
    """Each image's score, by the good images of the other folds."""
    scores = np.zeros(len(patches))
    for fold in np.unique(fold_of):
        others = fold_of != fold
        learnt = others & good if (others & good).any() else others
        distances = fit_distances(patches, np.flatnonzero(learnt), centres)
        for rows in torch.from_numpy(np.flatnonzero(~others)).split(_IMAGES_AT_ONCE):
            scores[rows.numpy()] = image_scores(distances(patches[rows])).numpy()
    return scores


def _folds(ids: list[str], groups: np.ndarray | None, progress: Progress) -> np.ndarray:
    """[image]: a fold, with whole groups and a run of each folder's files.

    Files whose names follow each other often show one part or one hour, whether or not a group says so.
    """
    if groups is not None and len(np.unique(groups)) < 2:
        progress.notice("The good images are all of one group, so others may raise more false alarms than asked for.")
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
            f"These good images are unlike the others, and raise the threshold: {listing(names)}. "
            "If they have a fault, take them out."
        )


def _clearly_faulty(scores: np.ndarray) -> np.ndarray:
    logs = np.log(scores + _TINY)
    above = logs - np.median(logs)
    return above > _CLEARLY_FAULTY * _MAD_TO_DEVIATION * np.median(np.abs(above))
