from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, LABELS, OUTPUT, OVERWRITE, READING, SEED, Data, Teacher, option, with_flags
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.advise import AdviseResult


@with_flags(LABELS, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def advise(
    context: typer.Context,
    data: Data,
    policy: Annotated[list[str] | None, option("POLICY", "One to score. Repeat for more. Default: search.")] = None,
    teacher: Teacher = None,
    backbone: Annotated[str | None, option("NAME", "The network that you will train, if not the default.")] = None,
    size: Annotated[int | None, option("PX", "Judge views of the size that you will train at, up to 128.")] = None,
    verify: Annotated[int | None, option("K", "Settle the best K by short real training.")] = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the ranking and sample views.")] = None,
) -> None:
    """Say which augmentations and method suit your images, before any training."""
    run("advise", context.params, summary)


def summary(result: "AdviseResult") -> list[str]:
    from augwise.report.advice import advice_sentences, advice_tables, describe_basis

    lines = [describe_basis(result), *table_lines(advice_tables(result)), *advice_sentences(result)]
    lines += ["", f"  {result.recommended.command}", ""]
    return [*lines, f"Report: {result.report}" if result.report else "For sample views, add --report FILE.html."]
