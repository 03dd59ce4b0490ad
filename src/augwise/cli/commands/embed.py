from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import (
    AsJson,
    Data,
    Device,
    Frame,
    Group,
    Heads,
    Labels,
    Model,
    Overwrite,
    Quiet,
    Read,
    Size,
    Strict,
    Target,
    option,
)
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.embed import EmbedResult


def embed(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE", "A .npz or .csv file.")],
    heads: Heads = None,
    size: Size = None,
    frame: Frame = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    read: Read = None,
    overwrite: Overwrite = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write each image's embedding to a file."""
    run("embed", context.params, summary)


def summary(result: "EmbedResult") -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]
