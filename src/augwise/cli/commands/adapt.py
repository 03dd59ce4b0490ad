from typing import TYPE_CHECKING

from augwise.cli.lines import table_lines

if TYPE_CHECKING:
    from augwise.api.adapt import AdaptResult


def summary(result: "AdaptResult") -> list[str]:
    from augwise.progress import duration
    from augwise.report.adaptation import adaptation_sentences, adaptation_tables

    lines = [*table_lines(adaptation_tables(result)), *adaptation_sentences(result)]
    return [*lines, f"Wrote {result.out} in {duration(result.seconds)}.", f"Report: {result.report}"]
