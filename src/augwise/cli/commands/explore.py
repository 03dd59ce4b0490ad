from typing import Annotated

import typer

from augwise.cli.flags import AsJson, Data, Device, Group, Labels, Model, Quiet, Strict, Target, option
from augwise.cli.running import run


def explore(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.html", "The page to write.")],
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Map your images, and list their clusters, duplicates and outliers."""
    run("explore", context.params, lambda result: [f"Wrote {result.out}"])
