from typing import Annotated

import typer

from augwise.cli.commands.train import summary
from augwise.cli.flags import DEVICE, OUTPUT, OVERWRITE, option, with_flags
from augwise.cli.running import run


@with_flags(OVERWRITE, DEVICE, OUTPUT)
def demo(
    context: typer.Context,
    out: Annotated[str | None, option("RUN", "The run folder. Default: a new one, runs/demo.")] = None,
    minutes: Annotated[float | None, option("M", "How long to train. Default: 1.")] = None,
) -> None:
    """Advise, train and diagnose on built-in generated shapes. Downloads nothing."""
    run("demo", context.params, summary)
