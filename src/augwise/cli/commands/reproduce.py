from typing import TYPE_CHECKING

from augwise.cli.lines import table_lines

if TYPE_CHECKING:
    from augwise.experiments.reproduce import ReproduceResult


def summary(result: "ReproduceResult") -> list[str]:
    from augwise.experiments.page import LEGEND, evidence, score_tables, tally

    if found := result.results:
        tables = score_tables(found)
        notes = dict.fromkeys(filter(None, [LEGEND, *(table.note for table in tables)]))
        claims = [f"{claim.verdict:<13}  {claim.claim} ({evidence(claim)})" for claim in found.claims]
        lines = [f"{found.source}. {found.recipe}", *table_lines(tables), *notes, "", *claims, "", tally(found)]
        return [*lines, f"Report: {result.report}"]
    if result.data and result.runs:
        lines = ["Data:"]
        for name, need in result.data.items():
            where = "to be downloaded" if need.source == name else need.source or "missing: give it in --data"
            lines.append(f"  {name:<12} {where}" + ("" if need.required else " (may be left out)"))
        lines.append(f"{len(result.runs)} runs, and more seeds of those near the noise:")
        commands = [run.command or f"# supervised training, into {run.folder}" for run in result.runs]
        return lines + [f"  {text}" + "  # done" * run.done for text, run in zip(commands, result.runs, strict=True)]
    return [f"{name:<14} {about}" for name, about in (result.experiments or {}).items()]
