from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import (
    DEVICE,
    DEVICES,
    ENCODING,
    LABELS,
    OUTPUT,
    OVERWRITE,
    PRECISION,
    READING,
    Data,
    Model,
    option,
    with_flags,
)
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.embed import EmbedResult


@with_flags(ENCODING, LABELS, READING, OVERWRITE, DEVICE, DEVICES, PRECISION, OUTPUT)
def embed(
    context: typer.Context, model: Model, data: Data, out: Annotated[str, option("FILE", "A .npz or .csv file.")]
) -> None:
    """Write each image's embedding to a file."""
    run("embed", context.params, summary)


def summary(result: "EmbedResult") -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]
