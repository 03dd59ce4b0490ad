"""An experiment's results as text, for the page, the terminal and Markdown alike."""

from __future__ import annotations

import statistics

from augwise.experiments.results import CellResult, Reproduction, ResultTable, Verdict
from augwise.report.tables import Cell, Table

LEGEND = "In %: ours, with the standard deviation where there are several seeds, and in brackets the paper's."
_TONES = {"holds": "gain", "within noise": "soft", "does not hold": "loss"}


def score_tables(result: Reproduction) -> list[Table]:
    return [
        Table(
            [table.title, *table.columns],
            {name: list(map(_cell, row.values())) for name, row in table.rows.items()},
            _stand_ins(table),
        )
        for table in result.tables
    ]


def claim_table(result: Reproduction) -> Table:
    rows = {c.claim: [Cell(c.verdict, tone=_TONES[c.verdict]), Cell(evidence(c))] for c in result.claims}
    return Table(["Claim", "Verdict", "Difference in points, ± the noise"], rows)


def evidence(claim: Verdict) -> str:
    return claim.evidence + (f". Tied: {'; '.join(claim.ties)}" if claim.ties else "")


def tally(result: Reproduction) -> str:
    holding, noisy, failing = (sum(claim.verdict == verdict for claim in result.claims) for verdict in _TONES)
    return (
        f"Of {len(result.claims)} claims at the {result.scale} scale, {holding} hold{'s' * (holding == 1)}, "
        f"{noisy} {'is' if noisy == 1 else 'are'} within noise, and {failing} do{'es' * (failing == 1)} not hold."
    )


def _cell(entry: CellResult) -> Cell:
    spread = f" ± {100 * statistics.stdev(entry.seeds):.1f}" if len(entry.seeds) > 1 else ""
    return Cell(f"{100 * entry.ours:.1f}{spread}", "" if entry.published is None else f"{100 * entry.published:.1f}")


def _stand_ins(table: ResultTable) -> str:
    first = next(iter(table.rows.values()))
    names = {ours: table.published_columns[ours] for ours in first if ours in table.published_columns}
    names = {ours: theirs for ours, theirs in names.items() if first[ours].published is not None}
    if len(names) == len(first) and len(set(names.values())) == 1:
        return f"The paper's figures are for {next(iter(names.values()))}."
    pairs = "; ".join(f"{theirs.split(', ')[0]} beside {ours}" for ours, theirs in names.items())
    return pairs and f"The paper has other data: {pairs}."
