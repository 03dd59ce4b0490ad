"""Has a folder or a batch drifted from the images that were fitted on?

The mixture of the reference's components that lies nearest to the new images is what they would be like if only the
class shares had changed. Drift is whatever remains, beyond what chance gives and what left-out groups of the fitted
images showed. If it goes once the withstood changes are mixed in too, there is no alarm.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from augwise.data.imageset import evenly_spaced
from augwise.drift import causes
from augwise.drift.clusters import TINY
from augwise.drift.reference import HARMLESS_COST, MOST_IMAGES, ROUGHNESS, Reference, distinct_rows, group_size
from augwise.drift.results import Drift
from augwise.drift.unfamiliar import FEWEST_IMAGES, FLAGGED_ANYWAY
from augwise.progress import Notice

# Every test's limit lies this many standard errors beyond what is expected.
_STANDARD_ERRORS = 3.0
# A person would hardly see a change of this share. Without it, every large folder from a real camera would drift.
_HARDLY_SEEN = 0.05
# The weight of the row that makes a mixture's weights sum to 1.
_SUM_WEIGHT = 100.0


@dataclass(frozen=True)
class _Folder:
    """The new images."""

    points: Tensor  # [image, feature], in the reference's space
    statistics: Tensor  # less the fitted images' means
    unfamiliar: Tensor
    over_limits: Tensor  # [image, change]
    design_effects: Tensor  # as from `ReferenceInfo.design_effects`

    def __len__(self) -> int:
        return len(self.points)

    def part(self, rows: Tensor) -> _Folder:
        return _Folder(
            self.points[rows], self.statistics[rows], self.unfamiliar[rows], self.over_limits[rows], self.design_effects
        )


@dataclass(frozen=True)
class _Mixture:
    weights: Tensor  # [component], which sum to 1. All are 0 for the fitted images as they were.
    strengths: Tensor  # [change]: 1 is as strong as it was tested


@dataclass(frozen=True)
class _Remainder:
    """What a mixture leaves unexplained. Each number is a multiple of its limit."""

    embeddings: float
    statistics: Tensor  # [statistic], signed
    too_many_unfamiliar: bool
    too_strong: list[int]  # the changes that too many images show more strongly than was tested

    @property
    def is_drift(self) -> bool:
        in_the_means = max(self.embeddings, float(self.statistics.abs().max())) > 1
        return in_the_means or self.too_many_unfamiliar or bool(self.too_strong)


def detect_drift(
    reference: Reference,
    embeddings: Tensor,
    statistics: Tensor,
    probabilities: Tensor | None = None,
    groups: np.ndarray | None = None,
) -> Drift:
    """From the new images' embeddings and `pixel_statistics`, on the CPU. `probabilities` only add a note on shares."""
    rows = evenly_spaced(np.arange(len(embeddings)), MOST_IMAGES)
    if frozen := frozen_camera(reference, statistics):
        return frozen
    unfamiliar = reference.unfamiliar(embeddings[rows].float(), statistics[rows])
    share = float(unfamiliar.float().mean())
    mostly_unfamiliar = share > 0.5
    distinct = distinct_rows(embeddings[rows])
    rows = rows[distinct]
    if min(len(rows), reference.info.images) < FEWEST_IMAGES:
        if mostly_unfamiliar:
            return Drift.because([causes.unfamiliar_share(share)])
        too_few = causes.too_few_fitted if reference.info.images < FEWEST_IMAGES else causes.too_few_new
        return Drift(checked=False, notes=[too_few(FEWEST_IMAGES)])

    design_effects = reference.info.design_effects(len(rows), 1 if groups is None else group_size(groups[rows]))
    folder = _Folder(
        points=reference.points(embeddings[rows]),
        statistics=statistics[rows] - reference.statistic_means,
        unfamiliar=unfamiliar[distinct],
        over_limits=reference.over_limits(statistics[rows]),
        design_effects=design_effects.expand(1 + statistics.shape[1]),
    )
    other_shares = [] if probabilities is None else causes.class_shares(reference, probabilities)
    no_drift = Drift(notes=[f"{sentence} That alone is no drift." for sentence in other_shares])
    # Most folders pass as they are, and are spared the solver's import.
    as_fitted = _Mixture(torch.zeros(len(reference.component_limits)), torch.zeros(len(reference.info.changes)))
    if not _remainder(reference, folder, as_fitted).is_drift and not mostly_unfamiliar:
        return no_drift
    by_shares = _nearest_mixture(reference, folder)
    if not _remainder(reference, folder, by_shares).is_drift and not mostly_unfamiliar:
        return no_drift

    with_changes = _nearest_with_changes(reference, folder)
    if _is_withstood(reference, folder, with_changes) and not mostly_unfamiliar:
        looks = _changed_looks(reference, folder, by_shares)
        return Drift(notes=[causes.withstood(looks, reference.info.changes, with_changes.strengths)])
    return Drift.because(_causes(reference, folder, by_shares, with_changes, share) + other_shares)


def frozen_camera(reference: Reference, statistics: Tensor) -> Drift | None:
    """Drift if one frame is repeated more often than the fitted images explain. Noise hardly moves its statistics."""
    statistics = statistics[evenly_spaced(np.arange(len(statistics)), MOST_IMAGES)].double()
    count = int((torch.cdist(statistics, statistics) <= reference.info.same_frame).sum(dim=1).max())
    usual = reference.info.repeated + FLAGGED_ANYWAY / 2
    if not _beyond_chance((count - 1) / len(statistics), usual, len(statistics)):
        return None
    return Drift.because([causes.frozen(count / len(statistics))])


def _beyond_chance(share: float, usual: float, count: float) -> bool:
    """The likelihood-ratio test of a share of `count` images."""
    if share <= usual:
        return False
    divergence = share * math.log(share / usual) + (1 - share) * math.log((1 - share + TINY) / (1 - usual))
    return 2 * count * divergence > _STANDARD_ERRORS**2


def _nearest_mixture(reference: Reference, folder: _Folder) -> _Mixture:
    """By the embeddings alone, or a darker folder would pass for one with more of the dark classes."""
    no_changes = reference.change_embeddings[:0]
    weights, _ = _mix(reference.component_embeddings, reference.component_limits, no_changes, folder.points.mean(dim=0))
    return _Mixture(weights, torch.zeros(len(reference.info.changes)))


def _nearest_with_changes(reference: Reference, folder: _Folder) -> _Mixture:
    """By the statistics too, since an encoder may hardly see a change. Each column counts by its own error."""
    errors = (folder.design_effects / len(folder) + 1 / reference.info.images).sqrt()
    statistic_units = _HARDLY_SEEN + errors[1:] * reference.statistic_spreads

    def joined(points: Tensor, statistics: Tensor) -> Tensor:
        return torch.cat([points / errors[0], statistics / statistic_units], dim=-1)

    weights, strengths = _mix(
        joined(reference.component_embeddings, reference.component_statistics - reference.statistic_means),
        reference.component_limits,
        joined(reference.change_embeddings, reference.change_statistics),
        joined(folder.points.mean(dim=0), folder.statistics.mean(dim=0)),
    )
    return _Mixture(weights, strengths)


def _mix(components: Tensor, limits: Tensor, changes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the components and the strengths of the changes that come nearest to the target."""
    from scipy.linalg import qr  # slow to import, and a fit does not need them
    from scipy.optimize import lsq_linear

    sums = torch.cat([torch.full((len(components), 1), _SUM_WEIGHT), torch.zeros(len(changes), 1)])
    matrix = torch.cat([torch.cat([components, changes]), sums], dim=1).T.double().numpy()
    upper = np.append(limits.numpy(), np.full(len(changes), np.inf))
    # The triangle of a QR decomposition poses the same problem in as many rows as there are unknowns.
    triangle = qr(np.column_stack([matrix, np.append(target.numpy(), _SUM_WEIGHT)]), mode="raw")[1]
    solution = lsq_linear(triangle[:, :-1], triangle[:, -1], bounds=(0, upper), method="bvls").x
    weights, strengths = torch.from_numpy(solution.round(6)).float().split([len(components), len(changes)])
    return weights / weights.sum(), strengths


def _remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> _Remainder:
    usual = max(FLAGGED_ANYWAY, float(mixture.weights @ reference.component_unfamiliar))
    usual += float(mixture.strengths.clamp(max=1) @ reference.change_unfamiliar)
    independent = 1 / float(_error_shares(reference, folder, mixture)[0])
    usually_over = (mixture.weights @ reference.component_over_limits).clamp(min=FLAGGED_ANYWAY)
    over = zip(folder.over_limits.float().mean(dim=0).tolist(), usually_over.tolist(), strict=True)
    return _Remainder(
        embeddings=_embedding_remainder(reference, folder, mixture),
        statistics=_statistic_remainder(reference, folder, mixture),
        # These two see a change to a part of the folder, which moves the means little.
        too_many_unfamiliar=_beyond_chance(float(folder.unfamiliar.float().mean()), usual, independent),
        too_strong=[place for place, (now, before) in enumerate(over) if _beyond_chance(now, before, independent)],
    )


def _error_shares(reference: Reference, folder: _Folder, mixture: _Mixture) -> Tensor:
    """[1 + statistic]: the variance of the folder's mean about the mixture, in variances of one image."""
    overlap = float(mixture.weights @ reference.component_overlaps @ mixture.weights)
    of_reference = max(overlap, 1 / reference.info.images)
    return folder.design_effects / len(folder) + of_reference * reference.info.design_effects(reference.info.images)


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

    share = float(_error_shares(reference, folder, mixture)[0])
    by_chance = share * variance + float(mixture.strengths.square() @ reference.change_errors)
    error = share * math.sqrt(2 * max(0, squared_covariance))
    rough = ROUGHNESS**2 * float(by_shares.square().sum() + by_changes.square().sum())
    return (distance - by_chance) / (rough + math.hypot(_HARDLY_SEEN**2, _STANDARD_ERRORS * error))


def _statistic_remainder(reference: Reference, folder: _Folder, mixture: _Mixture) -> Tensor:
    by_shares = mixture.weights @ (reference.component_statistics - reference.statistic_means)
    by_changes = mixture.strengths @ reference.change_statistics
    difference = folder.statistics.mean(dim=0) - by_shares - by_changes
    spreads = torch.maximum(reference.statistic_spreads, folder.statistics.std(dim=0))
    error = spreads * _error_shares(reference, folder, mixture)[1:].sqrt()
    rough = ROUGHNESS * (by_shares.abs() + by_changes.abs())
    return difference / (rough + (_STANDARD_ERRORS * error).hypot(torch.tensor(_HARDLY_SEEN)))


def _is_withstood(reference: Reference, folder: _Folder, mixture: _Mixture) -> bool:
    changes = reference.info.changes
    if not mixture.strengths.any() or not changes[int(mixture.strengths.argmax())].withstood:
        return False
    strongest = torch.tensor([change.withstood + ROUGHNESS for change in changes])
    # Changes were tested one at a time, so together they may cost no more than one alone.
    cost = mixture.strengths @ torch.tensor([max(0.0, change.cost) for change in changes])
    as_tested = (mixture.strengths <= strongest).all() and cost <= (1 + ROUGHNESS) * HARMLESS_COST
    return bool(as_tested) and not _remainder(reference, folder, mixture).is_drift


def _causes(
    reference: Reference, folder: _Folder, by_shares: _Mixture, with_changes: _Mixture, unfamiliar_share: float
) -> list[Notice]:
    remainder = _remainder(reference, folder, by_shares)
    many_unfamiliar = unfamiliar_share > 0.5 or remainder.too_many_unfamiliar
    odd = folder.over_limits[:, remainder.too_strong].any(dim=1) | (folder.unfamiliar & many_unfamiliar)
    looks = _changed_looks(reference, folder, by_shares)
    if 1 < odd.sum() <= len(folder) / 2:
        rest = folder.part(~odd)
        their_looks = _changed_looks(reference, folder.part(odd), by_shares)
        if (their_looks and not looks) or not _remainder(reference, rest, _nearest_mixture(reference, rest)).is_drift:
            stronger = causes.stronger_than_tested(float(odd.float().mean()))
            how_many = causes.unfamiliar_share(unfamiliar_share) if many_unfamiliar else stronger
            return [how_many, causes.looks_sentence(their_looks, "Those")]

    likeness = _likeness(reference, folder, with_changes)
    found = []
    if looks or likeness is None:
        found.append(causes.looks_sentence(looks))
    if likeness is not None:
        found.append(causes.like_known_change(reference.info.changes[likeness]))
    if many_unfamiliar:
        found.append(causes.unfamiliar_share(unfamiliar_share))
    return found


def _changed_looks(reference: Reference, folder: _Folder, by_shares: _Mixture) -> list[str]:
    differences = folder.statistics.mean(dim=0)
    remainder = _statistic_remainder(reference, folder, by_shares)
    # Under drift the nearest mixture may be far off. So only what differs from the fitted images too is named.
    return causes.looks_of(differences, remainder * differences.sign() > 1)


def _likeness(reference: Reference, folder: _Folder, mixture: _Mixture) -> int | None:
    """The harmful change that accounts for most of how the embeddings moved, if one does."""
    if not mixture.strengths.any():
        return None
    moves = mixture.strengths[:, None] * reference.change_embeddings
    place = int(moves.norm(dim=1).argmax())
    moved = folder.points.mean(dim=0) - mixture.weights @ reference.component_embeddings
    left = (moved - moves[place]).square().sum() / (moved.square().sum() + TINY)
    return place if left < 0.5 and not reference.info.changes[place].withstood else None
