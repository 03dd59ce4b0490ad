"""What an experiment found, and whether its claims hold. Its tables, charts and page are made from this alone."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, product
from typing import Literal

import numpy as np
from pydantic import BaseModel

from augwise.classifiers.metrics import Z, student
from augwise.experiments.design import Cell, Correlation, Order

# A difference of up to this many times the noise is near it.
_NEAR = 1.5
_PERMUTATIONS = 20_000


class Verdict(BaseModel):
    claim: str
    verdict: Literal["holds", "within noise", "does not hold"]
    evidence: str  # the comparison that decides it, in points
    ties: list[str] = []  # neighbours in an order that holds


class CellResult(BaseModel):
    """One cell of a table, as fractions."""

    ours: float
    seeds: list[float]
    published: float | None = None


class ResultTable(BaseModel):
    title: str
    rows: dict[str, dict[str, CellResult]]
    published_columns: dict[str, str] = {}  # the paper's names for columns in which it has other data

    @property
    def columns(self) -> list[str]:
        return list(next(iter(self.rows.values())))


class Reproduction(BaseModel):
    experiment: str
    scale: str
    source: str
    recipe: str
    data: dict[str, dict[str, int]]  # each set's images, by split
    trained_by: list[str]  # releases and machines
    tables: list[ResultTable]
    claims: list[Verdict]


@dataclass(frozen=True)
class Measured:
    values: Sequence[float]  # by seed
    sampling_variance: float | None  # of one value, from the size of the test set
    assumed_spread: float = 0.0  # between seeds, for as long as there is only one

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


Lookup = Callable[[Cell], Measured]


def noise(first: Measured, second: Measured) -> float:
    """Half the 95% interval of their difference: Student's over the seeds.

    A few seeds can agree by luck, so each run counts as no steadier than a binomial share of its test images.
    """
    counts = [len(each.values) for each in (first, second)]
    if freedom := sum(counts) - 2:
        pooled = sum((value - each.mean) ** 2 for each in (first, second) for value in each.values) / freedom
        margin = student(freedom) * math.sqrt(pooled * (1 / counts[0] + 1 / counts[1]))
    else:
        margin = Z * math.hypot(first.assumed_spread, second.assumed_spread)
    if first.sampling_variance is None or second.sampling_variance is None:
        return margin if freedom else math.inf
    return max(margin, Z * math.sqrt(first.sampling_variance / counts[0] + second.sampling_variance / counts[1]))


@dataclass(frozen=True)
class _Step:
    names: tuple[str, str]
    cells: tuple[Cell, Cell]
    lead: float  # of the one that should be ahead
    noise: float

    def __str__(self) -> str:
        margin = f" ± {100 * self.noise:.1f}" if math.isfinite(self.noise) else ""
        return f"{self.names[0]} against {self.names[1]}: {100 * self.lead:+.1f}{margin}"


def _steps(claim: Order, upper: Mapping[str, Cell], lower: Mapping[str, Cell], measured: Lookup) -> Iterator[_Step]:
    for (name, cell), (other_name, other) in product(upper.items(), lower.items()):
        first, second = measured(cell), measured(other)
        lead = (first.mean - second.mean) * (-1 if claim.falling else 1)
        yield _Step((name, other_name), (cell, other), lead, noise(first, second))


def _neighbours(claim: Order, measured: Lookup) -> list[_Step]:
    return [step for upper, lower in pairwise(claim.tiers) for step in _steps(claim, upper, lower, measured)]


def near_the_noise(claim: Order | Correlation, measured: Lookup) -> list[Cell]:
    """The cells that need more seeds."""
    steps = _neighbours(claim, measured) if isinstance(claim, Order) else []
    return [cell for step in steps if abs(step.lead) <= _NEAR * step.noise for cell in step.cells]


def judge(claim: Order | Correlation, measured: Lookup) -> Verdict:
    return _judge_order(claim, measured) if isinstance(claim, Order) else _judge_correlation(claim, measured)


def _judge_order(claim: Order, measured: Lookup) -> Verdict:
    """It holds if the first tier beats the last, and no tier loses to a later one, both beyond the noise."""
    tiers = claim.tiers
    ends = min(_steps(claim, tiers[0], tiers[-1], measured), key=lambda step: step.lead - step.noise)
    every = [step for upper, lower in combinations(tiers, 2) for step in _steps(claim, upper, lower, measured)]
    if (worst := min(every, key=lambda step: step.lead + step.noise)).lead < -worst.noise:
        return Verdict(claim=claim.text, verdict="does not hold", evidence=str(worst))
    if ends.lead <= ends.noise:
        return Verdict(claim=claim.text, verdict="within noise", evidence=str(ends))
    ties = [" and ".join(step.names) for step in _neighbours(claim, measured) if step.lead <= step.noise]
    return Verdict(claim=claim.text, verdict="holds", evidence=str(ends), ties=ties)


def _judge_correlation(claim: Correlation, measured: Lookup) -> Verdict:
    """Spearman's, against what shuffling one column gives 95% of the time."""
    first, second = (_ranks([measured(cell).mean for cell in cells]) for cells in (claim.first, claim.second))
    random = np.random.RandomState(0)  # a frozen generator
    shuffles = second[random.rand(_PERMUTATIONS, len(second)).argsort(axis=1)]
    found, chance = float(first @ second), float(np.quantile(abs(shuffles @ first), 0.95))
    return Verdict(
        claim=claim.text,
        verdict="within noise" if abs(found) <= chance else "holds" if found > 0 else "does not hold",
        evidence=f"Spearman {found:+.2f}, where chance gives up to {chance:.2f}",
    )


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Centred and of length 1. Ties share a rank."""
    ranks = np.sign(np.subtract.outer(values, values)).sum(axis=1)
    return ranks / max(float(np.linalg.norm(ranks)), 1e-12)
