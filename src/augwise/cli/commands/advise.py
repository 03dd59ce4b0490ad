from typing import TYPE_CHECKING

from augwise.cli.lines import table_lines

if TYPE_CHECKING:
    from augwise.api.advise import AdviseResult


def summary(result: "AdviseResult") -> list[str]:
    from augwise.report.advice import advice_sentences, advice_tables, describe_basis

    lines = [describe_basis(result), *table_lines(advice_tables(result)), *advice_sentences(result)]
    lines += ["", f"  {result.recommended.command}", ""]
    return [*lines, f"Report: {result.report}" if result.report else "For sample views, add --report FILE.html."]
