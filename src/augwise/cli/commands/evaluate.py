from typing import TYPE_CHECKING

from augwise.cli.lines import table_lines

if TYPE_CHECKING:
    from augwise.api.evaluate import EvaluateResult


def summary(result: "EvaluateResult") -> list[str]:
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    lines = table_lines(evaluation_tables(result)) + (verdict(result.columns) if result.columns else [])
    return lines + ([f"Report: {result.report}"] if result.report else [])
