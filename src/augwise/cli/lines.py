"""Tables and findings as lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.diagnosis.results import Observation
    from augwise.report.tables import Table


def finding_lines(findings: Iterable[Observation]) -> list[str]:
    return [f"- {finding.text} {finding.remedy or ''}".rstrip() for finding in findings]


def table_lines(tables: Iterable[Table]) -> list[str]:
    lines = []
    for table in tables:
        rows = [table.header]
        for name, cells in table.rows.items():
            rows.append([name, *(f"{cell.text} ({cell.detail})" if cell.detail else cell.text for cell in cells)])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines.append("")
        for name, *texts in rows:
            lines.append("  ".join(["", name.ljust(first), *map(str.rjust, texts, others)]).rstrip())
    return [*lines, ""]
