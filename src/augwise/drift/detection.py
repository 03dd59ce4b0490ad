"""Has a folder or a batch drifted from the images that were fitted on?

The mixture of the reference's components that lies nearest to the new images is what they would be like if only the
class shares had changed. Drift is whatever remains, beyond a tolerance and beyond chance. If it goes once the known
changes are mixed in too, and those cost little, the classifier withstands it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Binomial

from augwise.data.imageset import evenly_spaced
from augwise.drift import causes
from augwise.drift.clusters import TINY
from augwise.drift.least_squares import bounded_least_squares
from augwise.drift.reference import HARMLESS_COST, MOST_IMAGES, Reference, distinct_rows, group_size, predicted_shares
from augwise.drift.results import Drift
from augwise.drift.statistics import Statistic, channel_columns
from augwise.drift.unfamiliar import FEWEST_IMAGES, FLAGGED_ANYWAY

# A difference must exceed its tolerance by this many standard errors.
_STANDARD_ERRORS = 2.5
# The squared distance of the mean embedding that is let pass, as a share of the variance between images.
_EMBEDDING_TOLERANCE = 0.004
# Components and changes are rough, so this share of the squared distance that they explain is let pass as well.
_UNEXPLAINED_BY_SHARES = 0.1
_UNEXPLAINED_BY_CHANGES = 0.15
# The components of few images are rougher still: this over their number is added to the first share.
_ROUGH_IMAGES = 30
# The same for a statistic, whose distance is not squared.
_UNEXPLAINED_STATISTIC = 0.4
# A statistic may move by this share of its spread between images, and further by what a person would hardly see.
_SPREAD_TOLERANCE = 0.12
_HARDLY_SEEN: dict[int, float] = {
    Statistic.BRIGHTNESS: 0.08,
    Statistic.CONTRAST: 0.15,
    Statistic.SHARPNESS: 0.04,
    Statistic.GRAIN: 0.08,
    Statistic.DIRECTION: 0.08,
    Statistic.EDGE_LIGHT: 0.04,
    Statistic.LEFT_LIGHT: 0.06,
    Statistic.TOP_LIGHT: 0.06,
    Statistic.SATURATION: 0.2,
}
_HARDLY_SEEN_CAST = 0.04
_HARDLY_SEEN_TEXTURE = 0.12
# This share of the images may be unfamiliar, beyond the share among fitted images of the same classes.
_UNFAMILIAR_TOLERANCE = 0.05
# Under a known change this share more may be, since the copies that it was measured on were also learnt from.
_UNFAMILIAR_IF_CHANGED = 0.2
# More are drift if chance would give as many this rarely.
_UNFAMILIAR_CHANCE = 0.002
# The mean probability of a class may differ by this much from what the embeddings lead one to expect.
_SHARE_TOLERANCE = 0.25
# A known change speaks for one that is up to this many times as strong.
_STRONGEST_KNOWN = 1.35
# Changes were tried one at a time. Each counts as costing at least this, so that only a few add up to no harm.
_LEAST_COST = 0.015
# Under this share of unfamiliar images, it may be that only they have changed.
_MOST_OF_A_FOLDER = 0.6
# A ridge on the changes' strengths. Without it, one that hardly moves an image is used to explain chance.
_STRENGTH_PENALTY = 0.7
# The weight of the row that makes a mixture's weights sum to 1.
_SUM_WEIGHT = 100.0


@dataclass(frozen=True)
class _Folder:
    """The new images."""

    points: Tensor  # [image, feature], in the reference's space
    statistics: Tensor
    probabilities: Tensor
    unfamiliar: Tensor
    independent: float  # as many unrelated images would say as much

    @property
    def unfamiliar_share(self) -> float:
        return float(self.unfamiliar.float().mean())

    def unfamiliar_part(self) -> _Folder:
        rows = self.unfamiliar
        independent = self.independent * self.unfamiliar_share
        return _Folder(self.points[rows], self.statistics[rows], self.probabilities[rows], rows[rows], independent)


@dataclass(frozen=True)
class _Mixture:
    weights: Tensor  # [component], which sum to 1
    strengths: Tensor  # [change]: 1 is as strong as it was tried


@dataclass(frozen=True)
class _Remainder:
    """What a mixture leaves unexplained. Each number is a multiple of what is let pass."""

    embeddings: float
    statistics: Tensor  # [statistic], signed
    shares: float
    too_many_unfamiliar: bool

    @property
    def is_drift(self) -> bool:
        return max(self.embeddings, float(self.statistics.abs().max()), self.shares) > 1 or self.too_many_unfamiliar


def detect_drift(
    reference: Reference,
    embeddings: Tensor,
    statistics: Tensor,
    probabilities: Tensor | None = None,
    groups: np.ndarray | None = None,
) -> Drift:
    """From the new images' embeddings, `pixel_statistics` and probabilities. All are on the CPU."""
    if reference.info.images < FEWEST_IMAGES:
        return Drift(checked=False, notes=[causes.too_few_fitted(FEWEST_IMAGES)])
    folder = _folder_of(reference, embeddings, statistics, probabilities, groups)
    if len(folder.points) < FEWEST_IMAGES:
        if _too_many_unfamiliar(reference, folder, FLAGGED_ANYWAY):
            return Drift(detected=True, causes=[causes.unfamiliar_share(folder.unfamiliar_share)])
        return Drift(checked=False, notes=[causes.too_few_new(FEWEST_IMAGES)])

    by_shares = _nearest_mixture(reference, folder)
    other_shares = []
    if probabilities is not None and reference.info.classes:
        shares = predicted_shares(probabilities)
        other_shares = causes.class_shares(reference.info.classes, reference.predicted_shares, shares, len(embeddings))
    if not _remainder(reference, folder, by_shares).is_drift:
        return Drift(notes=[f"{sentence} That alone is no drift." for sentence in other_shares])

    with_changes = _nearest_mixture_with_changes(reference, folder)
    if _is_withstood(reference, folder, with_changes):
        looks = _changed_looks(reference, folder, by_shares)
        return Drift(notes=[causes.withstood(looks, reference.info.changes, with_changes.strengths)])
    return Drift(detected=True, causes=_causes(reference, folder, by_shares, with_changes) + other_shares)


def _folder_of(
    reference: Reference,
    embeddings: Tensor,
    statistics: Tensor,
    probabilities: Tensor | None,
    groups: np.ndarray | None,
) -> _Folder:
    rows = distinct_rows(embeddings, evenly_spaced(np.arange(len(embeddings)), MOST_IMAGES))
    together = min(reference.info.group_size, len(rows)) if groups is None else group_size(groups[rows])
    return _Folder(
        points=reference.points(embeddings[rows]),
        statistics=statistics[rows],
        probabilities=torch.zeros(len(rows), 0) if probabilities is None else probabilities[rows].float(),
        unfamiliar=reference.unfamiliar(embeddings[rows].float(), statistics[rows]),
        independent=len(rows) / _design_effect(reference, len(rows), together),
    )


def _design_effect(reference: Reference, count: int, together: float) -> float:
    """How many times the variance of `count` images' mean grows, since they come in runs or in groups (Kish)."""
    info = reference.info
    by_runs = [(min(length, count) - 1) * correlation for length, correlation in info.run_correlations.items()]
    return 1 + max(0, (together - 1) * info.group_correlation, *by_runs)


def _nearest_mixture(reference: Reference, folder: _Folder) -> _Mixture:
    """By the embeddings alone, or a darker folder would pass for one with more of the dark classes."""
    no_changes = reference.change_embeddings[:0]
    weights, _ = _mix(reference.component_embeddings, reference.component_limits, no_changes, folder.points.mean(dim=0))
    return _Mixture(weights, torch.zeros(len(reference.info.changes)))


def _nearest_mixture_with_changes(reference: Reference, folder: _Folder) -> _Mixture:
    """By the statistics too, since an encoder may hardly see a change. Each column counts by what is let pass."""
    embedding_unit = math.sqrt(_EMBEDDING_TOLERANCE + 1 / len(folder.points))
    statistic_units = _statistic_tolerances(reference)

    def joined(points: Tensor, statistics: Tensor) -> Tensor:
        return torch.cat([points / embedding_unit, statistics / statistic_units], dim=-1)

    weights, strengths = _mix(
        joined(reference.component_embeddings, reference.component_statistics - reference.statistic_means),
        reference.component_limits,
        joined(reference.change_embeddings, reference.change_statistics),
        joined(folder.points.mean(dim=0), folder.statistics.mean(dim=0) - reference.statistic_means),
    )
    return _Mixture(weights, strengths)


def _mix(components: Tensor, limits: Tensor, changes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the components and the strengths of the changes that come nearest to the target."""
    sums = torch.cat([torch.full((len(components), 1), _SUM_WEIGHT), torch.zeros(len(changes), 1)])
    matrix = torch.cat([torch.cat([components, changes]), sums], dim=1).T.double().numpy()
    upper = np.append(limits.numpy(), np.full(len(changes), np.inf))
    sparing = _STRENGTH_PENALTY * np.eye(len(upper))[len(components) :]
    aims = np.concatenate([target.numpy(), [_SUM_WEIGHT], np.zeros(len(changes))])
    solution = bounded_least_squares(np.vstack([matrix, sparing]), aims, upper)
    weights, strengths = torch.from_numpy(solution.round(6)).float().split([len(components), len(changes)])
    return weights / weights.sum(), strengths


def _remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> _Remainder:
    usual = float(mixture.weights @ reference.component_unfamiliar)
    if_changed = float(mixture.strengths.clamp(max=1) @ (reference.change_unfamiliar + _UNFAMILIAR_IF_CHANGED))
    return _Remainder(
        embeddings=_embedding_remainder(reference, folder, mixture),
        statistics=_statistic_remainder(reference, folder, mixture),
        shares=_share_remainder(reference, folder, mixture),
        too_many_unfamiliar=_too_many_unfamiliar(reference, folder, max(usual, FLAGGED_ANYWAY) + if_changed),
    )


def _error_share(reference: Reference, folder: _Folder, mixture: _Mixture) -> float:
    """The variance of the difference between the folder's mean and the mixture, in variances of one image."""
    of_reference = float(mixture.weights @ reference.component_overlaps @ mixture.weights)
    design_effect = _design_effect(reference, reference.info.images, reference.info.group_size)
    return 1 / folder.independent + of_reference * design_effect


def _embedding_remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> float:
    """The two-sample test of Chen and Qin (2010) for means in many dimensions, against the mixture."""
    by_shares = mixture.weights @ reference.component_embeddings
    by_changes = mixture.strengths @ reference.change_embeddings
    distance = float((folder.points.mean(dim=0) - by_shares - by_changes).square().sum())

    # Chance moves the mean in every direction, but the mixture has followed it in some.
    at_limit = torch.isclose(mixture.weights, reference.component_limits, rtol=1e-3)
    used = reference.component_embeddings[(mixture.weights > 0) & ~at_limit]
    followed = torch.cat([used[1:] - used[:1], reference.change_embeddings[mixture.strengths > 0]])
    deviations = folder.points - folder.points.mean(dim=0)
    deviations = deviations - (deviations @ torch.linalg.pinv(followed)) @ followed

    count = len(deviations)
    squares = deviations.square().sum(dim=1)
    variance = float(squares.sum()) / (count - 1)
    # The mean squared product of two different images estimates the trace of the squared covariance.
    products = deviations @ deviations.T if count < deviations.shape[1] else deviations.T @ deviations
    squared_covariance = float(products.square().sum() - squares.square().sum()) / (count * (count - 1))

    share = _error_share(reference, folder, mixture)
    by_chance = share * variance + float(mixture.strengths.square() @ reference.change_errors)
    error = share * math.sqrt(2 * max(0, squared_covariance))
    tolerance = (
        _EMBEDDING_TOLERANCE
        + (_UNEXPLAINED_BY_SHARES + _ROUGH_IMAGES / reference.info.images) * float(by_shares.square().sum())
        + _UNEXPLAINED_BY_CHANGES * float(by_changes.square().sum())
    )
    return (distance - by_chance) / (tolerance + _STANDARD_ERRORS * error)


def _statistic_tolerances(reference: Reference) -> Tensor:
    columns = range(len(reference.statistic_spreads))
    hardly_seen = torch.tensor([_HARDLY_SEEN.get(column, _HARDLY_SEEN_TEXTURE) for column in columns])
    hardly_seen[channel_columns(hardly_seen)[0]] = _HARDLY_SEEN_CAST
    return hardly_seen + _SPREAD_TOLERANCE * reference.statistic_spreads


def _statistic_remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> Tensor:
    by_shares = mixture.weights @ reference.component_statistics - reference.statistic_means
    by_changes = mixture.strengths @ reference.change_statistics
    difference = folder.statistics.mean(dim=0) - reference.statistic_means - by_shares - by_changes
    spreads = torch.maximum(reference.statistic_spreads, folder.statistics.std(dim=0))
    error = spreads * math.sqrt(_error_share(reference, folder, mixture))
    tolerance = _statistic_tolerances(reference) + _UNEXPLAINED_STATISTIC * (by_shares.abs() + by_changes.abs())
    return difference / (tolerance + _STANDARD_ERRORS * error)


def _share_remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> float:
    """Where class shares really change, the predictions move with the embeddings. Under drift they may move alone."""
    if not folder.probabilities.shape[1] or not len(reference.shares):
        return 0.0
    expected = (mixture.weights @ reference.component_shares).clamp(0, 1)
    difference = (folder.probabilities.mean(dim=0) - expected).abs()
    error = folder.probabilities.std(dim=0) * math.sqrt(_error_share(reference, folder, mixture))
    tolerance = _SHARE_TOLERANCE + _UNEXPLAINED_STATISTIC * (expected - reference.shares).abs()
    return float((difference / (tolerance + _STANDARD_ERRORS * error)).max())


def _too_many_unfamiliar(reference: Reference, folder: _Folder, usual: float) -> bool:
    """This sees a change to a part of the folder, which moves the means little."""
    count = max(1, round(folder.independent))
    flagged = round(count * float(folder.unfamiliar.sum()) / max(1, len(folder.unfamiliar)))
    # By the rule of three, a share of up to 3/n can go unseen among n fitted images.
    allowed = min(1.0, usual + _UNFAMILIAR_TOLERANCE + 3 / reference.info.images)
    by_chance = Binomial(count, torch.tensor(allowed, dtype=torch.float64))
    return bool(by_chance.log_prob(torch.arange(flagged, count + 1).double()).exp().sum() < _UNFAMILIAR_CHANCE)


def _is_withstood(reference: Reference, folder: _Folder, mixture: _Mixture) -> bool:
    if not mixture.strengths.any() or mixture.strengths.max() > _STRONGEST_KNOWN:
        return False
    costs = torch.tensor([max(change.cost, _LEAST_COST) for change in reference.info.changes])
    cost = float(mixture.strengths.clamp(max=1) @ costs)
    return cost <= HARMLESS_COST + _LEAST_COST and not _remainder(reference, folder, mixture).is_drift


def _causes(reference: Reference, folder: _Folder, by_shares: _Mixture, with_changes: _Mixture) -> list[str]:
    many_unfamiliar = _remainder(reference, folder, by_shares).too_many_unfamiliar
    looks = _changed_looks(reference, folder, by_shares)
    if many_unfamiliar and not looks and folder.unfamiliar_share < _MOST_OF_A_FOLDER:
        looks = _changed_looks(reference, folder.unfamiliar_part(), by_shares)
        return [causes.unfamiliar_share(folder.unfamiliar_share), causes.looks_sentence(looks, "Those")]

    likeness = _likeness(reference, folder, with_changes)
    found = []
    if looks or likeness is None:
        found.append(causes.looks_sentence(looks))
    if likeness is not None:
        found.append(causes.like_known_change(reference.info.changes[likeness]))
    if many_unfamiliar:
        found.append(causes.unfamiliar_share(folder.unfamiliar_share))
    return found


def _changed_looks(reference: Reference, folder: _Folder, by_shares: _Mixture) -> list[str]:
    differences = folder.statistics.mean(dim=0) - reference.statistic_means
    remainder = _statistic_remainder(reference, folder, by_shares)
    # Under drift the nearest mixture may be far off. So only what differs from the fitted images too is named.
    agreed = differences * remainder > 0
    visible = differences.abs() > _statistic_tolerances(reference) / 2
    return causes.looks_of(differences, remainder.abs() * (agreed & visible))


def _likeness(reference: Reference, folder: _Folder, with_changes: _Mixture) -> int | None:
    """The known change that accounts for most of how the embeddings moved, if one does."""
    if not with_changes.strengths.any():
        return None
    moves = with_changes.strengths[:, None] * reference.change_embeddings
    place = int(moves.norm(dim=1).argmax())
    moved = folder.points.mean(dim=0) - with_changes.weights @ reference.component_embeddings
    left = (moved - moves[place]).square().sum() / (moved.square().sum() + TINY)
    return place if left < 0.5 and reference.info.changes[place].cost > HARMLESS_COST else None
