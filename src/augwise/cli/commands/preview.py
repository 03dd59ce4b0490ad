from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import LABELS, OUTPUT, OVERWRITE, READING, SEED, Data, Policy, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.preview import PreviewResult


@with_flags(LABELS, READING, SEED, OVERWRITE, OUTPUT)
def preview(
    context: typer.Context,
    data: Data,
    policy: Policy = None,
    out: Annotated[str | None, option("FILE.png", "Default: preview.png.")] = None,
    size: Annotated[int | None, option("PX", "The size of a view. Default: the images', up to 128.")] = None,
    views: Annotated[int | None, option("N", "Views of each image. Default: 8.")] = None,
) -> None:
    """Draw what a policy does to your images."""
    run("preview", context.params, summary)


def summary(result: "PreviewResult") -> list[str]:
    return [f"Wrote {result.out}: views at {result.size} px under {result.policy}"]
