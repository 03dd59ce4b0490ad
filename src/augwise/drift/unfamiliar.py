"""Is one image unlike those that were fitted on? It is judged by its embedding and by its pixel statistics.

Neither is enough alone. An encoder puts a blank image near the middle of many data sets, and a foreign photograph may
have ordinary pixels.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.data.splits import folds
from augwise.drift.clusters import TINY, Whitening, clusters_of, off_centre
from augwise.drift.statistics import is_blank, roughness

# This share of ordinary images is flagged.
FLAGGED_ANYWAY = 0.02
# Fewer images than this say too little of what is ordinary. Only blank and noise images are flagged then.
FEWEST_IMAGES = 10
# The limit is set on images that were left out, this share at a time.
FOLDS = 5
# A cluster of embeddings needs only a mean.
_IMAGES_PER_CENTRE = 10
_MOST_CENTRES = 32
# A cluster of pixel statistics needs a covariance as well.
_IMAGES_PER_GAUSSIAN = 40
_MOST_GAUSSIANS = 8
# A cluster's own spread is blended with that of all images, which counts as this many members.
_PRIOR_IMAGES = 5
# No statistic is taken to be steadier than this, so that a change of a few percent flags nothing.
STEADIEST = 0.02
# Nor is any combination of statistics taken to be steadier than this share of their variances.
_SHRINKAGE = 0.03
# The Gaussians are widened until a harmless change is a move of at most this many standard deviations.
_ALLOWED_DEVIATIONS = 2
# A distance is scored from its median, in steps of the way from there to this quantile.
_STEP_QUANTILE = 0.9
# That step is at least this long in the logarithm, however alike a few images are by chance.
_SHORTEST_STEP = 0.1
# The two scores are added, since a foreign picture is often a little odd in both. The pixels' counts for less.
_PIXEL_WEIGHT = 0.5
# Or the pixels' stands alone with this weight, since an encoder may find a flat, foreign picture very ordinary.
_PIXEL_WEIGHT_ALONE = 0.75
# The limit on the score stays between these, so that neither chance nor a few foreign pictures can move it far.
_LOWEST_LIMIT = 1.5
_HIGHEST_LIMIT = 5.0
# A tail is judged by the top quarter of the scores, but by at least this many.
_SHORTEST_TAIL = 3
# The scores' own scale is unsure with few images, so the limit is raised by this over their number.
_UNSURE_IMAGES = 9
# An image without a label is not learnt from if its score is this many times the labelled images' limit.
_DISTRUSTED = 1.25
# An image is noise from this roughness on, if it is also this many times as rough as nearly all the fitted ones.
_NOISE_ROUGHNESS = 1.35
_ROUGHER = 1.15


@dataclass(frozen=True)
class Sample:
    """Images to learn from."""

    embeddings: Tensor
    statistics: Tensor
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, rows: np.ndarray) -> Sample:
        return Sample(self.embeddings[rows], self.statistics[rows], self.groups[rows])


@dataclass(frozen=True)
class Allowance:
    """How far the changes that do no harm move an image. Nothing is flagged for such a move."""

    embeddings: Tensor  # [changed image, feature], between embeddings of unit length
    groups: np.ndarray  # [changed image]
    statistics: Tensor  # [change, statistic]

    def without(self, groups: np.ndarray) -> Allowance:
        kept = ~np.isin(self.groups, groups)
        return Allowance(self.embeddings[torch.from_numpy(kept)], self.groups[kept], self.statistics)


class Distances(nn.Module):
    """[N, 2]: the log of an image's Mahalanobis distance to the nearest cluster, by embedding and by pixels."""

    centres: Tensor  # [cluster, feature], whitened
    radii: Tensor  # [cluster]
    means: Tensor  # [gaussian, statistic]
    precisions: Tensor  # [gaussian, statistic, statistic]
    offsets: Tensor  # [gaussian]: a wide one is less likely everywhere

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.whitening = Whitening(**within(tensors, "whitening"))
        for name in ("centres", "radii", "means", "precisions", "offsets"):
            self.register_buffer(name, tensors[name])

    @classmethod
    def fit(cls, sample: Sample, allowance: Allowance) -> Distances:
        by_embedding = _fit_centres(normalize(sample.embeddings), allowance.embeddings)
        by_pixels = _fit_gaussians(sample.statistics, allowance.statistics)
        return cls(by_embedding | by_pixels)

    def extended(self, embeddings: Tensor, statistics: Tensor) -> Distances:
        """With one more cluster of each kind, for images of a new class. The whitening stays."""
        points = self.whitening(normalize(embeddings))
        # A new member differs from the mean of a few by that mean's error too.
        reach = 1 + 1 / len(points)
        radius = (reach * points.var(dim=0).sum()).sqrt().clamp(min=self.radii.min())
        # Few images cannot show a covariance, so those of the other clusters count as one image for each statistic.
        covariances = self.precisions.double().inverse()
        deviations = (statistics - statistics.mean(dim=0)).double()
        prior = statistics.shape[1]
        covariance = reach * (deviations.T @ deviations + prior * covariances.mean(dim=0)) / (len(points) - 1 + prior)
        offset = (self.offsets[0] + covariance.logdet() - covariances[0].logdet()).clamp(min=self.offsets.min())
        added = {
            "centres": points.mean(dim=0),
            "radii": radius,
            "means": statistics.mean(dim=0),
            "precisions": covariance.inverse().float(),
            "offsets": offset.float(),
        }
        return Distances(appended(self.state_dict(), added))

    def forward(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        # Measured from the middle of the centres, or rounding would swamp the distances in a crowded data set.
        middle = self.centres.mean(dim=0)
        points = self.whitening(normalize(embeddings)) - middle
        centres = self.centres - middle
        squares = points.square().sum(dim=1, keepdim=True) - 2 * points @ centres.T + centres.square().sum(dim=1)
        by_embedding = (squares.clamp(min=TINY) / self.radii.square()).amin(dim=1)

        deviations = statistics[None] - self.means[:, None]
        by_pixels = (((deviations @ self.precisions) * deviations).sum(dim=2) + self.offsets[:, None]).amin(dim=0)
        return torch.stack([by_embedding, by_pixels], dim=1).log()


class Unfamiliar(nn.Module):
    """From embeddings [N,dim] and their images' `pixel_statistics` to booleans [N]. It exports to ONNX."""

    medians: Tensor  # [2], of the distances of images that were left out
    steps: Tensor  # [2]
    limit: Tensor
    blank_is_foreign: Tensor  # it is, unless the fitted images include blank ones
    roughest: Tensor  # [3]: an image with more `roughness` is noise

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.distances = Distances(within(tensors, "distances"))
        for name in ("medians", "steps", "limit", "blank_is_foreign", "roughest"):
            self.register_buffer(name, tensors[name])

    def forward(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        return self._flags(self.distances(embeddings, statistics), statistics)

    def _flags(self, distances: Tensor, statistics: Tensor) -> Tensor:
        far = _scores(distances, self.medians, self.steps) > self.limit
        blank = is_blank(statistics) & self.blank_is_foreign
        noise = (roughness(statistics) - self.roughest).amax(dim=1) > 0
        return far | blank | noise


def fit_unfamiliar(
    sample: Sample, labelled: np.ndarray, allowance: Allowance, changed: Sample
) -> tuple[Unfamiliar, Tensor, Tensor]:
    """The module, and whether each image and each `changed` copy is flagged when its group is left out.

    `labelled` is a mask. Nobody has looked at an image without a label, so it is learnt from only if it is like those.
    """
    trusted = np.ones(len(sample), bool)
    if FEWEST_IMAGES <= labelled.sum() < len(sample):
        by_labelled, _, _ = _fit_on(sample[labelled], allowance, changed[np.arange(0)])
        by_labelled.limit *= _DISTRUSTED
        trusted = labelled | ~by_labelled(sample.embeddings, sample.statistics).numpy()
    unfamiliar, flagged_if_left_out, flagged_if_changed = _fit_on(sample[trusted], allowance, changed)
    flagged = unfamiliar(sample.embeddings, sample.statistics)
    flagged[trusted] = flagged_if_left_out
    return unfamiliar, flagged, flagged_if_changed


def conformal_limit(scores: Tensor, chance: float) -> float:
    """The score that a new image exceeds with this chance, from those of at least two images that were left out."""
    highest = scores.sort(descending=True).values
    exceeding = chance * (len(scores) + 1)
    if exceeding >= 1:
        return float(highest[min(int(exceeding), len(scores)) - 1])
    # Too few images reach that far, so the tail of the highest is continued as an exponential one.
    tail = min(len(scores) - 1, max(_SHORTEST_TAIL, len(scores) // 4))
    return float(highest[0] - (highest[:tail] - highest[tail]).mean() * math.log(exceeding))


def within(tensors: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """A submodule's part of a state dict."""
    prefix = f"{module}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def appended(tensors: Mapping[str, Tensor], rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict in which some tensors have one more row."""
    return dict(tensors) | {name: torch.cat([tensors[name], row[None]]) for name, row in rows.items()}


def _fit_on(sample: Sample, allowance: Allowance, changed: Sample) -> tuple[Unfamiliar, Tensor, Tensor]:
    distances = Distances.fit(sample, allowance)
    enough = len(sample) >= FEWEST_IMAGES
    left_out = distances(sample.embeddings, sample.statistics)
    if_changed = distances(changed.embeddings, changed.statistics)
    for groups in _left_out_groups(sample.groups) if enough else []:
        # How an image moves under a change gives away much of the image itself.
        without = Distances.fit(sample[~np.isin(sample.groups, groups)], allowance.without(groups))
        for images, found in ((sample, left_out), (changed, if_changed)):
            held = torch.from_numpy(np.isin(images.groups, groups))
            found[held] = without(images.embeddings[held], images.statistics[held])
    medians = left_out.median(dim=0).values
    steps = (left_out.quantile(_STEP_QUANTILE, dim=0) - medians).clamp(min=_SHORTEST_STEP)
    limit = _limit(_scores(left_out, medians, steps)) if enough else torch.finfo(torch.float32).max
    usual_roughness = roughness(sample.statistics).quantile(1 - FLAGGED_ANYWAY, dim=0)
    tensors = distances.state_dict(prefix="distances.") | {
        "medians": medians,
        "steps": steps,
        "limit": torch.tensor(limit),
        "blank_is_foreign": is_blank(sample.statistics).float().mean() <= FLAGGED_ANYWAY,
        "roughest": (_ROUGHER * usual_roughness).clamp(min=_NOISE_ROUGHNESS),
    }
    unfamiliar = Unfamiliar(tensors)
    return unfamiliar, unfamiliar._flags(left_out, sample.statistics), unfamiliar._flags(if_changed, changed.statistics)


def _left_out_groups(groups: np.ndarray) -> list[np.ndarray]:
    """Those of each fold, unless a fold would leave nothing to learn from."""
    fold_of = folds(np.zeros(len(groups), np.int64), groups, FOLDS)
    return [np.unique(groups[fold_of == fold]) for fold in np.unique(fold_of) if (fold_of != fold).any()]


def _scores(distances: Tensor, medians: Tensor, steps: Tensor) -> Tensor:
    scores = (distances - medians) / steps
    by_embedding = scores[:, 0]
    by_pixels = scores[:, 1]
    return torch.maximum(by_embedding + _PIXEL_WEIGHT * by_pixels, _PIXEL_WEIGHT_ALONE * by_pixels)


def _limit(scores: Tensor) -> float:
    limit = np.clip(conformal_limit(scores, FLAGGED_ANYWAY), _LOWEST_LIMIT, _HIGHEST_LIMIT)
    return float(limit) * (1 + _UNSURE_IMAGES / len(scores))


def _fit_centres(unit: Tensor, allowed: Tensor) -> dict[str, Tensor]:
    clusters = clusters_of(unit, min(_MOST_CENTRES, len(unit) // _IMAGES_PER_CENTRE))
    deviations = off_centre(unit, clusters)
    whitening = Whitening.fit(torch.cat([deviations, allowed]))
    squares = whitening(deviations).square().sum(dim=1)
    sizes = (clusters > 0).sum(dim=1)
    variances = (sizes * (clusters @ squares) + _PRIOR_IMAGES * squares.mean()) / (sizes + _PRIOR_IMAGES)
    return whitening.state_dict(prefix="whitening.") | {
        "centres": whitening(clusters @ unit),
        "radii": (variances + TINY).sqrt(),
    }


def _fit_gaussians(statistics: Tensor, allowed: Tensor) -> dict[str, Tensor]:
    overall = statistics.T.cov(correction=0)
    standardised = statistics / (overall.diag().sqrt() + STEADIEST)
    clusters = clusters_of(standardised, min(_MOST_GAUSSIANS, len(statistics) // _IMAGES_PER_GAUSSIAN))
    covariances = []
    for members in clusters > 0:
        deviations = statistics[members] - statistics[members].mean(dim=0)
        covariance = (deviations.T @ deviations + _PRIOR_IMAGES * overall) / (len(deviations) + _PRIOR_IMAGES)
        floor = _SHRINKAGE * covariance.diag() + STEADIEST**2
        covariances.append(covariance + floor.diag() + allowed.T @ allowed / _ALLOWED_DEVIATIONS**2)
    stacked = torch.stack(covariances).double()
    volumes = stacked.logdet()
    return {
        "means": clusters @ statistics,
        "precisions": stacked.inverse().float(),
        # Above nothing, so that the logarithm of a distance is steady at a cluster's very mean.
        "offsets": (volumes - volumes.min() + statistics.shape[1] / 2).float(),
    }
