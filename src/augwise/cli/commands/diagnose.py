from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import (
    DEVICE,
    ENCODING,
    LABELS,
    OUTPUT,
    OVERWRITE,
    READING,
    SEED,
    Data,
    Model,
    option,
    with_flags,
)
from augwise.cli.lines import finding_lines, table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.diagnose import DiagnoseResult


@with_flags(ENCODING, LABELS, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def diagnose(
    context: typer.Context,
    model: Model,
    data: Data,
    policy: Annotated[str | None, option("POLICY", "Makes the views. Default: the run's own, else standard.")] = None,
    sample: Annotated[int | None, option("N", "Images to look at. Default: 2,000 at 32 px, down to 300.")] = None,
    views: Annotated[int | None, option("N", "Views of each image, itself included. Default: 8.")] = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the findings and pictures.")] = None,
) -> None:
    """Show what an encoder kept and what it is blind to. Labels are optional."""
    run("diagnose", context.params, summary)


def summary(result: "DiagnoseResult") -> list[str]:
    from augwise.report.diagnosis import describe_sample, diagnosis_tables

    lines = [describe_sample(result), *table_lines(diagnosis_tables(result).values())]
    lines += finding_lines(result.findings) + [f"- {gap}" for gap in result.gaps]
    return [*lines, f"Report: {result.report}" if result.report else "For the pictures, add --report FILE.html."]
