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
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.suggest import SuggestResult


@with_flags(ENCODING, LABELS, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def suggest(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The table to fill in: the rows of --labels, then the new ones.")],
    count: Annotated[int | None, option("N", "Images to add. Default: 50.")] = None,
    fit: Annotated[str | None, option("CLASSIFIER", "Start from what this saved classifier knows.")] = None,
    sample: Annotated[int | None, option("N", "Choose among so many random images. Default: all.")] = None,
) -> None:
    """Choose the images most worth labelling."""
    run("suggest", context.params, summary)


def summary(result: "SuggestResult") -> list[str]:
    ways = ", ".join(f"{count:,} {way}" for way, count in result.chosen_by.items())
    return [
        f"Wrote {result.out}, with {len(result.suggested):,} of the {result.images:,} images to label ({ways}).",
        "Fill in their labels, by hand or with augwise label. Then give the file as --labels to predict or suggest.",
    ]
