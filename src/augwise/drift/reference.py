"""A small description of the images that were fitted on. It holds means and spreads, and nothing of any one image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.data.imageset import evenly_spaced
from augwise.drift.clusters import TINY, Whitening, clusters_of, off_centre
from augwise.drift.unfamiliar import Allowance, Sample, Unfamiliar, fit_unfamiliar, within

# A change that costs no more accuracy than this is withstood. It leaves room for the error of that measurement.
HARMLESS_COST = 0.04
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
# Runs that differ more than this hold other kinds of image, which the components already allow for.
_MOST_RUN_CORRELATION = 0.1


@dataclass(frozen=True)
class KnownChange:
    """A change that was tried on copies of some fitted images."""

    name: str  # as in "a quarter darker"
    rows: np.ndarray  # of the images that were copied
    embeddings: Tensor  # of the changed copies
    statistics: Tensor
    cost: float  # the balanced accuracy that it lost, from 0 to 1


class ChangeInfo(BaseModel):
    name: str
    cost: float


class ReferenceInfo(BaseModel):
    """What is stored beside the tensors."""

    images: int
    classes: list[str] = []
    changes: list[ChangeInfo] = []
    # How alike the images of one patient or part are, from 0 to 1, and how many of them come together.
    group_correlation: float = 0.0
    group_size: float = 1.0
    # The same for runs of consecutive files, by their length.
    run_correlations: dict[int, float] = {}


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
    component_shares: Tensor  # [component, class]: its mean probabilities
    shares: Tensor  # [class]: the mean probabilities of all images
    predicted_shares: Tensor  # [class]: the share of images that were given each class

    def __init__(self, info: ReferenceInfo, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` is the `state_dict` of one that was fitted. A KeyError says that one is missing."""
        super().__init__()
        self.info = info
        self.unfamiliar = Unfamiliar(within(tensors, "unfamiliar"))
        self.whitening = Whitening(**within(tensors, "whitening"))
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
    ) -> Reference:
        """From each image's embedding and `pixel_statistics`, and its probabilities if there are classes.

        `labelled` are the rows that a person has looked at; by default all. `groups` number the patients or parts.
        """
        everything = np.arange(len(embeddings))
        groups = everything if groups is None else groups
        labelled = everything if labelled is None else np.asarray(labelled)
        probabilities = torch.zeros(len(embeddings), 0) if probabilities is None else probabilities.float()
        changes = [change for change in changes if len(change.rows) >= _FEWEST_PER_MEAN]
        rows = _rows_to_learn_from(embeddings, labelled)
        sample = Sample(embeddings[rows].float(), statistics[rows], groups[rows])

        # How far each change moved its images.
        moved = [normalize(change.embeddings) - normalize(embeddings[change.rows]) for change in changes]
        shifts = _stacked([change.statistics - statistics[change.rows] for change in changes], statistics.shape[1])
        harmless = [place for place, change in enumerate(changes) if change.cost <= HARMLESS_COST]
        allowance = Allowance(
            embeddings=torch.cat([sample.embeddings[:0], *(moved[place] for place in harmless)]),
            groups=np.concatenate([groups[:0], *(groups[changes[place].rows] for place in harmless)]),
            statistics=shifts[harmless],
        )
        unfamiliar, flagged = fit_unfamiliar(sample, np.isin(rows, labelled), allowance)

        unit = normalize(sample.embeddings)
        clusters = clusters_of(unit, min(_MOST_CLUSTERS, len(unit) // _IMAGES_PER_CLUSTER))
        class_weights = _class_weights(probabilities[rows])
        components = torch.cat([clusters, class_weights])
        cluster_limits = _CLUSTER_GROWTH * (clusters > 0).float().mean(dim=1)
        whitening = Whitening.fit(off_centre(unit, clusters))
        white = whitening(unit)
        scale = (white.var(dim=0, correction=0).sum() + TINY).sqrt()
        points = (white - white.mean(dim=0)) / scale
        moves = [whitening(each) / scale for each in moved]

        flagged_if_changed = [unfamiliar(change.embeddings, change.statistics).float().mean() for change in changes]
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
            "change_unfamiliar": torch.tensor(flagged_if_changed),
            "component_shares": components @ probabilities[rows],
            "shares": probabilities[rows].mean(dim=0),
            "predicted_shares": predicted_shares(probabilities),
        }
        residuals = _without_classes(points, probabilities[rows])
        info = ReferenceInfo(
            images=len(rows),
            classes=list(classes),
            changes=[ChangeInfo(name=change.name, cost=change.cost) for change in changes],
            group_correlation=_group_correlation(residuals, sample.groups),
            group_size=group_size(sample.groups),
            run_correlations=_run_correlations(residuals, rows),
        )
        modules = unfamiliar.state_dict(prefix="unfamiliar.") | whitening.state_dict(prefix="whitening.")
        return cls(info, tensors | modules)

    def points(self, embeddings: Tensor) -> Tensor:
        """Embeddings in the space of the components, where a fitted image has a length of about 1."""
        return self.whitening(normalize(embeddings.float())) / self.scale - self.mean


def distinct_rows(embeddings: Tensor, rows: np.ndarray) -> np.ndarray:
    """One of the rows for each embedding. Copies of an image say no more than it does."""
    return rows[np.sort(np.unique(embeddings[rows].numpy().round(5), axis=0, return_index=True)[1])]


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


def _rows_to_learn_from(embeddings: Tensor, labelled: np.ndarray) -> np.ndarray:
    """A bounded sample, in which the labelled images come first."""
    others = np.setdiff1d(np.arange(len(embeddings)), labelled)
    first = evenly_spaced(labelled, max(MOST_IMAGES // 2, MOST_IMAGES - len(others)))
    return distinct_rows(embeddings, np.concatenate([first, evenly_spaced(others, MOST_IMAGES - len(first))]))


def _class_weights(probabilities: Tensor) -> Tensor:
    """[component, image]: weights that average each class, and reach beyond it."""
    if probabilities.shape[1] and not _one_class_each(probabilities):
        no_finding = (1 - probabilities).prod(dim=1, keepdim=True)
        probabilities = torch.cat([probabilities, no_finding], dim=1)
    commonest = probabilities.sum(dim=0).argsort(descending=True)[:_MOST_CLASSES]
    # Squared, or the many images that are unlikely to be of a rare class would outweigh the few that are.
    weights = normalize(probabilities[:, commonest].T.square(), p=1, dim=1, eps=1e-30)
    weights = weights[(weights.amax(dim=1) > 0) & (weights.amax(dim=1) <= 1 / _FEWEST_PER_MEAN + 0.05)]
    return _CLASS_REACH * weights - (_CLASS_REACH - 1) / len(probabilities)


def _stacked(differences: Sequence[Tensor], width: int) -> Tensor:
    """[change, column]: the mean of each."""
    return torch.cat([torch.zeros(0, width), *(each.mean(dim=0, keepdim=True) for each in differences)])


def _without_classes(points: Tensor, probabilities: Tensor) -> Tensor:
    """What is left of the points beyond what their classes explain."""
    if not probabilities.shape[1]:
        return points
    return points - probabilities @ (torch.linalg.pinv(probabilities) @ points)


def _run_correlations(points: Tensor, rows: np.ndarray) -> dict[int, float]:
    ranks = rows.argsort().argsort()
    return {length: min(_group_correlation(points, ranks // length), _MOST_RUN_CORRELATION) for length in _RUN_LENGTHS}


def _group_correlation(points: Tensor, groups: np.ndarray) -> float:
    """The intraclass correlation of the points."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    pairs = int((sizes * (sizes - 1)).sum())
    if pairs == 0:
        return 0.0
    sums = torch.zeros(len(sizes), points.shape[1]).index_add_(0, torch.from_numpy(group_of), points)
    shared = (sums.square().sum() - points.square().sum()) / pairs
    return float((shared / (points.square().sum(dim=1).mean() + TINY)).clamp(0, 1))
