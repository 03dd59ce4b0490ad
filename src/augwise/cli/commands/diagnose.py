from typing import TYPE_CHECKING

from augwise.cli.lines import finding_lines, table_lines

if TYPE_CHECKING:
    from augwise.api.diagnose import DiagnoseResult


def summary(result: "DiagnoseResult") -> list[str]:
    from augwise.report.diagnosis import describe_sample, diagnosis_tables

    lines = [describe_sample(result), *table_lines(diagnosis_tables(result).values())]
    lines += finding_lines(result.findings) + [f"- {gap}" for gap in result.gaps]
    return [*lines, f"Report: {result.report}" if result.report else "For the pictures, add --report FILE.html."]
