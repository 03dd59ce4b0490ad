from typing import Annotated

import typer

from augwise.cli.flags import AsJson, Data, Device, Group, Labels, Model, Quiet, Strict, Target, option
from augwise.cli.running import run


def suggest(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The table to fill in.")],
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Choose the images most worth labelling."""
    run("suggest", context.params, lambda result: [f"Wrote {result.out}"])
