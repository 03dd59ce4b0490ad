from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from augwise.cli.flags import (
    AsJson,
    Overwrite,
    Quiet,
    option,
)
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.compare import CompareResult


def compare(
    context: typer.Context,
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Two or more finished run folders.")],
    out: Annotated[str | None, option("FILE.html", "Default: compare.html.")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Put several runs on one page."""
    run("compare", context.params, summary)


def summary(result: "CompareResult") -> list[str]:
    return [*result.summary, f"Wrote {result.out}: {len(result.runs)} runs side by side"]
