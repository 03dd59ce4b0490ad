from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from augwise.cli.flags import DEVICE, LABELS, OUTPUT, OVERWRITE, READING, Frame, Size, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.compare import CompareResult


@with_flags(LABELS, READING, OVERWRITE, DEVICE, OUTPUT)
def compare(
    context: typer.Context,
    runs: Annotated[list[str], Argument(metavar="MODEL...", help="Two or more runs, exports or pretrained models.")],
    out: Annotated[str | None, option("FILE.html", "Default: compare.html.")] = None,
    data: Annotated[str | None, option("DATA", "Score them on these labelled images, as predict would.")] = None,
    size: Size = None,
    frame: Frame = None,
) -> None:
    """Put several models on one page."""
    run("compare", context.params, summary)


def summary(result: "CompareResult") -> list[str]:
    return [*result.summary, f"Wrote {result.out}: the models side by side"]
