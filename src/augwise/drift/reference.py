"""A small description of the images that were fitted on. It holds means and spreads, and nothing of any one image."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, model_validator
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.data.imageset import evenly_spaced
from augwise.drift.clusters import TINY, Whitening, clusters_of, off_centre
from augwise.drift.unfamiliar import (
    FLAGGED_ANYWAY,
    FOLDS,
    STEADIEST,
    Allowance,
    Sample,
    Unfamiliar,
    appended,
    fit_unfamiliar,
    within,
)
from augwise.numerics import ridge, ridge_from_moments

# Changes that come together may cost this much accuracy. Release 0.2 took any change that did for withstood.
HARMLESS_COST = 0.04
# A class's mean or a tested change only resembles what a folder holds, so it may be off by this share of its length.
ROUGHNESS = 0.4
# More images than this make the summaries no better.
MOST_IMAGES = 3000
_IMAGES_PER_CLUSTER = 15
_MOST_CLUSTERS = 32
# The rarer classes of a larger task are left to the clusters.
_MOST_CLASSES = 100
# The mean of fewer images would be nearly one image's own embedding.
_FEWEST_PER_MEAN = 3
# A classifier's mistakes pull a class's mean towards the middle, so a point this many times as far out is allowed too.
_CLASS_REACH = 2.0
# A cluster may become this many times as common. With no bound, a cast could pass for more of a rare, tinted kind.
_CLUSTER_GROWTH = 6.0
# Files that follow one another often show one part or one batch, though no group says so. Runs this long are compared.
_RUN_LENGTHS = (8, 32)
# So many groups or runs are left out, one at a time.
_MOST_LEFT_OUT = 64
_MIXTURE_RIDGE = 0.1  # of an image's squared distance from the mean
# Closer statistics than this differ by rounding alone.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class KnownChange:
    """A change that was tried on copies of some fitted images."""

    name: str  # as in "a quarter darker"
    rows: np.ndarray  # of the images that were copied
    embeddings: Tensor  # of the changed copies
    statistics: Tensor
    cost: float  # the balanced accuracy that it lost, from 0 to 1
    withstood: bool  # by every class


class ChangeInfo(BaseModel):
    name: str
    cost: float
    withstood: bool


class Grouping(BaseModel):
    """Images that come together: those of a patient or a part, or a run of files."""

    size: float
    # How far left-out ones lay from the rest, as intraclass correlations: of the embeddings, then of each statistic.
    correlations: list[float]


class ReferenceInfo(BaseModel):
    """What is stored beside the tensors."""

    images: int
    classes: list[str] = []
    changes: list[ChangeInfo] = []
    groups: Grouping
    runs: list[Grouping]
    same_frame: float  # images whose statistics lie this close show the same frame
    repeated: float  # the share of the fitted images that repeat another

    @model_validator(mode="before")
    @classmethod
    def _from_release_0_2(cls, stored: Any) -> Any:
        """It had one correlation for all columns, judged a change by its cost, and did not measure repeats."""
        if not isinstance(stored, dict) or "run_correlations" not in stored:
            return stored
        return stored | {
            "changes": [change | {"withstood": change["cost"] <= HARMLESS_COST} for change in stored["changes"]],
            "groups": {"size": stored["group_size"], "correlations": [stored["group_correlation"]]},
            "runs": [{"size": size, "correlations": [each]} for size, each in stored["run_correlations"].items()],
            "same_frame": _ROUNDING,
            "repeated": 0,
        }

    def design_effects(self, count: int, together: float = 1) -> Tensor:
        """How many times the variance of `count` images' mean grows, since they come in groups or runs (Kish).

        Unless they are known to come `together` in groups of some size, those are taken to be as large as before.
        """
        groups = self.groups if together < 2 else self.groups.model_copy(update={"size": together})
        growths = [(min(each.size, count) - 1) * torch.tensor(each.correlations) for each in (groups, *self.runs)]
        return 1 + torch.stack(growths).amax(dim=0)


class Reference(nn.Module):
    """What new images are compared with.

    The fitted images are summarised as components: the mean of each cluster, and of each class. A folder with other
    class shares is still a mixture of those, and a folder that has drifted is not.
    """

    mean: Tensor  # [feature], whitened. This and the next three are in units of an image's usual distance from it.
    component_embeddings: Tensor  # [component, feature], less the mean
    change_embeddings: Tensor  # [change, feature]: how far each known change moves an image
    change_errors: Tensor  # [change]: the squared error of that
    scale: Tensor  # that unit
    component_limits: Tensor  # [component]: the most that it may weigh in a mixture
    component_overlaps: Tensor  # [component, component]: the covariance of their errors, in variances of one image
    component_statistics: Tensor  # [component, statistic]
    change_statistics: Tensor  # [change, statistic]
    statistic_means: Tensor  # [statistic]
    statistic_spreads: Tensor
    component_unfamiliar: Tensor  # [component]: the share of its images that is flagged
    change_unfamiliar: Tensor  # [change]
    gauges: Tensor  # [change, statistic]: they read how strong a change is in one image, 1 being as it was tested
    gauge_limits: Tensor  # [change]: a higher reading is stronger than was tested
    component_over_limits: Tensor  # [component, change]: the share of its images that read higher
    predicted_shares: Tensor  # [class]: the share of images that were given each class

    def __init__(self, info: ReferenceInfo, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` is the `state_dict` of one that was fitted. A KeyError says that one is missing."""
        super().__init__()
        self.info = info
        self.unfamiliar = Unfamiliar(within(tensors, "unfamiliar"))
        self.whitening = Whitening(**within(tensors, "whitening"))
        if "gauges" not in tensors:
            tensors = {**tensors, **_gauges_for_release_0_2(info, tensors)}
        for name in Reference.__annotations__:
            self.register_buffer(name, tensors[name])

    @classmethod
    def fit(
        cls,
        embeddings: Tensor,
        statistics: Tensor,
        probabilities: Tensor | None = None,
        classes: Sequence[str] = (),
        labelled: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        changes: Sequence[KnownChange] = (),
        untested: Sequence[Tensor] = (),
    ) -> Reference:
        """From each image's embedding and `pixel_statistics`, and its probabilities if there are classes.

        `labelled` are the rows that a person has looked at; by default all. `groups` number the patients or parts.
        `untested` are how further changes moved some images' statistics, by which those are seen in part of a folder.
        """
        everything = np.arange(len(embeddings))
        groups = everything if groups is None else groups
        labelled = everything if labelled is None else np.asarray(labelled)
        probabilities = torch.zeros(len(embeddings), 0) if probabilities is None else probabilities.float()
        changes = [change for change in changes if len(change.rows) >= _FEWEST_PER_MEAN]
        rows = _rows_to_learn_from(len(embeddings), labelled)
        same_frame, repeated = _repeats(statistics[rows])
        rows = rows[distinct_rows(embeddings[rows])]
        # With fewer groups than folds, too little would be left to set the limit for unfamiliar images by.
        units = groups if len(np.unique(groups[rows])) >= FOLDS else everything
        sample = Sample(embeddings[rows].float(), statistics[rows], units[rows])

        # How far each change moved its images.
        moved = [normalize(change.embeddings) - normalize(embeddings[change.rows]) for change in changes]
        shifts = _stacked([change.statistics - statistics[change.rows] for change in changes], statistics.shape[1])
        harmless = [place for place, change in enumerate(changes) if change.withstood]
        allowance = Allowance(
            embeddings=torch.cat([sample.embeddings[:0], *(moved[place] for place in harmless)]),
            groups=np.concatenate([units[:0], *(units[changes[place].rows] for place in harmless)]),
            statistics=shifts[harmless],
        )
        changed = Sample(
            embeddings=torch.cat([sample.embeddings[:0], *(change.embeddings for change in changes)]),
            statistics=torch.cat([sample.statistics[:0], *(change.statistics for change in changes)]),
            groups=np.concatenate([units[:0], *(units[change.rows] for change in changes)]),
        )
        unfamiliar, flagged, flagged_if_changed = fit_unfamiliar(sample, np.isin(rows, labelled), allowance, changed)
        by_change = flagged_if_changed.float().split([len(change.rows) for change in changes])

        unit = normalize(sample.embeddings)
        clusters = clusters_of(unit, min(_MOST_CLUSTERS, len(unit) // _IMAGES_PER_CLUSTER))
        class_weights = _class_weights(probabilities[rows])
        components = torch.cat([clusters, _CLASS_REACH * class_weights - (_CLASS_REACH - 1) / len(rows)])
        cluster_limits = _CLUSTER_GROWTH * (clusters > 0).float().mean(dim=1)
        whitening = Whitening.fit(off_centre(unit, clusters))
        white = whitening(unit)
        scale = (white.var(dim=0, correction=0).sum() + TINY).sqrt()
        points = (white - white.mean(dim=0)) / scale
        moves = [whitening(each) / scale for each in moved]

        gauged = torch.cat([shifts, _stacked(untested, statistics.shape[1])])
        gauges = _gauges(sample.statistics.T.cov(correction=0), gauged)
        readings = (sample.statistics - sample.statistics.mean(dim=0)) @ gauges.T
        highest = readings.sort(dim=0).values[int((1 - FLAGGED_ANYWAY) * len(rows))]
        gauge_limits = _gauge_limits(gauges, highest, shifts[harmless])
        tensors = {
            "mean": white.mean(dim=0) / scale,
            "component_embeddings": components @ points,
            "change_embeddings": _stacked(moves, points.shape[1]),
            "change_errors": torch.tensor([float(each.var(dim=0).sum()) / len(each) for each in moves]),
            "scale": scale,
            "component_limits": torch.cat([cluster_limits, torch.ones(len(class_weights))]),
            "component_overlaps": components @ components.T,
            "component_statistics": components @ sample.statistics,
            "change_statistics": shifts,
            "statistic_means": sample.statistics.mean(dim=0),
            "statistic_spreads": sample.statistics.std(dim=0, correction=0),
            "component_unfamiliar": components @ flagged.float(),
            "change_unfamiliar": torch.tensor([float(each.mean()) for each in by_change]),
            "gauges": gauges,
            "gauge_limits": gauge_limits,
            "component_over_limits": components @ (readings > gauge_limits).float(),
            "predicted_shares": predicted_shares(probabilities),
        }

        def grouping(members: np.ndarray) -> Grouping:
            means = torch.cat([clusters, class_weights])
            return Grouping(size=group_size(members), correlations=_left_out(points, sample.statistics, means, members))

        info = ReferenceInfo(
            images=len(rows),
            classes=list(classes),
            changes=[ChangeInfo(name=each.name, cost=each.cost, withstood=each.withstood) for each in changes],
            groups=grouping(groups[rows]),
            runs=[grouping(rows.argsort().argsort() // length) for length in _RUN_LENGTHS],
            same_frame=same_frame,
            repeated=repeated,
        )
        modules = unfamiliar.state_dict(prefix="unfamiliar.") | whitening.state_dict(prefix="whitening.")
        return cls(info, tensors | modules)

    def withstanding_only(self, names: Collection[str]) -> Reference:
        changes = [
            each.model_copy(update={"withstood": each.withstood and each.name in names}) for each in self.info.changes
        ]
        return Reference(self.info.model_copy(update={"changes": changes}), self.state_dict())

    def with_classes(self, embeddings: Tensor, statistics: Tensor, marks: np.ndarray) -> Reference:
        """A reference that also knows these images, whose `marks` [image, class] say which new classes they have.

        A class of too few images stays unknown, since its mean would give one away.
        """
        reference = self
        for members in marks.T:
            rows = np.flatnonzero(members)
            rows = rows[distinct_rows(embeddings[rows])]
            if len(rows) >= _FEWEST_PER_MEAN:
                reference = reference._with_component(embeddings[rows].float(), statistics[rows])
        # Nothing says how common the new classes are, so there are no shares to compare with any more.
        info = self.info.model_copy(update={"classes": []})
        return Reference(info, reference.state_dict() | {"predicted_shares": torch.zeros(0)})

    def _with_component(self, embeddings: Tensor, statistics: Tensor) -> Reference:
        added = {
            "component_embeddings": self.points(embeddings).mean(dim=0),
            "component_limits": torch.tensor(1.0),
            "component_statistics": statistics.mean(dim=0),
            "component_unfamiliar": torch.tensor(FLAGGED_ANYWAY),
            "component_over_limits": self.over_limits(statistics).float().mean(dim=0),
        }
        distances = self.unfamiliar.distances.extended(embeddings, statistics)
        tensors = appended(self.state_dict(), added) | distances.state_dict(prefix="unfamiliar.distances.")
        tensors["component_overlaps"] = torch.block_diag(self.component_overlaps, torch.tensor(1 / len(embeddings)))
        return Reference(self.info, tensors)

    def over_limits(self, statistics: Tensor) -> Tensor:
        """[image, change] bool: the image shows that change, and more strongly than it was tested."""
        return (statistics - self.statistic_means) @ self.gauges.T > self.gauge_limits

    def points(self, embeddings: Tensor) -> Tensor:
        """Embeddings in the space of the components, where a fitted image has a length of about 1."""
        return self.whitening(normalize(embeddings.float())) / self.scale - self.mean


def distinct_rows(embeddings: Tensor) -> np.ndarray:
    """The first row of each embedding. Copies of an image say no more than it does."""
    rounded = np.ascontiguousarray(embeddings.numpy().round(5) + 0.0)  # which makes a negative zero positive
    return np.sort(np.unique(rounded.view(f"V{rounded.itemsize * rounded.shape[1]}"), return_index=True)[1])


def group_size(groups: np.ndarray) -> float:
    """The size of the group that an image is in, on average."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(np.square(sizes).sum() / sizes.sum())


def predicted_shares(probabilities: Tensor) -> Tensor:
    """[class]: the share of images that are given the class, or the finding."""
    if _one_class_each(probabilities):
        return probabilities.argmax(dim=1).bincount(minlength=probabilities.shape[1]) / len(probabilities)
    return (probabilities > 0.5).float().mean(dim=0)


def _one_class_each(probabilities: Tensor) -> bool:
    return bool(((probabilities.sum(dim=1) - 1).abs() < 1e-3).all())


def _rows_to_learn_from(count: int, labelled: np.ndarray) -> np.ndarray:
    """A bounded sample, in which the labelled images come first."""
    others = np.setdiff1d(np.arange(count), labelled)
    first = evenly_spaced(labelled, max(MOST_IMAGES // 2, MOST_IMAGES - len(others)))
    return np.concatenate([first, evenly_spaced(others, MOST_IMAGES - len(first))])


def _class_weights(probabilities: Tensor) -> Tensor:
    """[component, image]: weights that average each class."""
    if probabilities.shape[1] and not _one_class_each(probabilities):
        no_finding = (1 - probabilities).prod(dim=1, keepdim=True)
        probabilities = torch.cat([probabilities, no_finding], dim=1)
    commonest = probabilities.sum(dim=0).argsort(descending=True)[:_MOST_CLASSES]
    # Squared, or the many images that are unlikely to be of a rare class would outweigh the few that are.
    weights = normalize(probabilities[:, commonest].T.square(), p=1, dim=1, eps=1e-30)
    return weights[(weights.amax(dim=1) > 0) & (weights.amax(dim=1) <= 1 / _FEWEST_PER_MEAN + 0.05)]


def _stacked(differences: Sequence[Tensor], width: int) -> Tensor:
    """[change, column]: the mean of each."""
    return torch.cat([torch.zeros(0, width), *(each.mean(dim=0, keepdim=True) for each in differences)])


def _gauges(covariance: Tensor, shifts: Tensor) -> Tensor:
    """Fisher's discriminant for each change's shift of the statistics, scaled so that the shift itself reads 1."""
    directions = ridge_from_moments(covariance, shifts.T, STEADIEST**2).T
    # A change that hardly moves the statistics, such as paler colours on gray images, reads about nothing.
    return directions / (directions * shifts).sum(dim=1, keepdim=True).clamp(min=1)


def _gauge_limits(gauges: Tensor, highest: Tensor, withstood_shifts: Tensor) -> Tensor:
    """From the `highest` readings of unchanged images. A withstood change may also move the gauges of others."""
    tested = torch.cat([torch.ones(1, len(gauges)), withstood_shifts @ gauges.T]).amax(dim=0)
    return tested + torch.maximum(highest, ROUGHNESS * tested)


def _gauges_for_release_0_2(info: ReferenceInfo, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """It stored none, but its Gaussians show how the statistics vary."""
    gaussians = within(tensors, "unfamiliar.distances")
    covariance = gaussians["precisions"].inverse().mean(dim=0) + gaussians["means"].T.cov(correction=0)
    shifts = tensors["change_statistics"]
    gauges = _gauges(covariance, shifts)
    highest = 3 * ((gauges @ covariance) * gauges).sum(dim=1).sqrt()
    withstood = [place for place, change in enumerate(info.changes) if change.withstood]
    return {
        "gauges": gauges,
        "gauge_limits": _gauge_limits(gauges, highest, shifts[withstood]),
        "component_over_limits": torch.zeros(len(tensors["component_limits"]), len(gauges)),
    }


def _repeats(statistics: Tensor) -> tuple[float, float]:
    """Half the distance at which different images come closest, and the share of images that have one closer."""
    gaps = torch.cdist(statistics.double(), statistics.double()).fill_diagonal_(torch.inf).amin(dim=1)
    apart = gaps[(gaps > _ROUNDING) & gaps.isfinite()]
    same_frame = max(_ROUNDING, float(apart.quantile(FLAGGED_ANYWAY)) / 2) if len(apart) else _ROUNDING
    return same_frame, float((gaps <= same_frame).float().mean())


def _left_out(points: Tensor, statistics: Tensor, means: Tensor, groups: np.ndarray) -> list[float]:
    """`Grouping.correlations`: what the images of a group share that no mixture of the other images explains.

    `means` [component, image] average the components.
    """
    values = torch.cat([points, statistics - statistics.mean(dim=0)], dim=1)
    width = points.shape[1]
    sums = means @ values
    shared = torch.zeros(values.shape[1])
    pairs = 0
    squares = []
    names, sizes = np.unique(groups, return_counts=True)
    for name in evenly_spaced(names[(sizes > 1) & (sizes < len(groups))], _MOST_LEFT_OUT):
        own = np.flatnonzero(groups == name)
        rest = -values[own].sum(dim=0) / (len(values) - len(own))  # their mean, as that of all is zero
        left = 1 - means[:, own].sum(dim=1, keepdim=True)
        components = ((sums - means[:, own] @ values[own]) / left - rest)[left[:, 0] > 1e-3]
        # The test bounds the weights. A ridge stands in for that, so that each image has a remainder of its own.
        weights = ridge(components[:, :width].T, (values[own] - rest)[:, :width].T, _MIXTURE_RIDGE)
        remainders = values[own] - rest - weights.T @ components
        shared += remainders.sum(dim=0).square() - remainders.square().sum(dim=0)
        squares.append(remainders[:, :width].square().sum(dim=1))
        pairs += len(own) * (len(own) - 1)
    if not pairs:
        return [0.0] * (1 + statistics.shape[1])
    # As in the test, the embeddings' variance is what a mixture leaves, and a statistic's is all of it.
    by_embeddings = shared[:width].sum() / (torch.cat(squares).mean() + TINY)
    by_statistics = shared[width:] / (statistics.var(dim=0, correction=0) + TINY)
    return (torch.cat([by_embeddings[None], by_statistics]) / pairs).clamp(min=0).tolist()
