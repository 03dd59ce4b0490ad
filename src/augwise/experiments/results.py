"""What an experiment found. Its tables, charts and page are made from this alone."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel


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
