from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from augwise.cli.flags import DEVICE, OUTPUT, Devices, option, with_flags
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.experiments.reproduce import ReproduceResult


@with_flags(DEVICE, OUTPUT)
def reproduce(
    context: typer.Context,
    experiment: Annotated[str | None, Argument(metavar="EXPERIMENT", help="One of those of --list.")] = None,
    scale: Annotated[
        str | None, option("cpu|long|paper", "Short runs (default), hours of a CPU, or the published recipe.")
    ] = None,
    list: Annotated[bool, Option("--list", help="Name the experiments.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the runs and the data needed, and do nothing.")] = False,
    data: Annotated[str | None, option("FOLDER", "Local copies, as NAME/ or NAME.npz. Default: download.")] = None,
    out: Annotated[str | None, option("FOLDER", "For the runs and the results. Default: reproduced.")] = None,
    epochs: Annotated[int | None, option("N", "The length of the main runs. Default: the scale's.")] = None,
    seeds: Annotated[int | None, option("N", "Seeds where a difference is near the noise. Default: 3.")] = None,
    devices: Devices = None,
) -> None:
    """Run an experiment of the three papers, and judge its claims. Run it again to go on."""
    run("reproduce", context.params, summary)


def summary(result: "ReproduceResult") -> list[str]:
    from augwise.experiments.tables import LEGEND, evidence, score_tables, tally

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
