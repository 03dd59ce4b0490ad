from typing import Annotated

import typer

from augwise.cli.flags import AsJson, Data, Device, Group, Labels, Quiet, Strict, Target, option
from augwise.cli.running import run


def adapt(
    context: typer.Context,
    data: Data,
    out: Annotated[str, option("RUN", "The run folder to write.")],
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Adapt a pretrained model to your images, without labels."""
    run("adapt", context.params, lambda result: [f"Wrote {result.out}"])
