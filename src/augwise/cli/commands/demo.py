from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, OUTPUT, OVERWRITE, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.demo import DemoResult


@with_flags(OVERWRITE, DEVICE, OUTPUT)
def demo(
    context: typer.Context,
    out: Annotated[str | None, option("RUN", "The folder to write. Default: a new one, runs/demo.")] = None,
    minutes: Annotated[float | None, option("M", "How long to train. Default: 1.")] = None,
) -> None:
    """See the path from a folder to a shipped classifier, offline, on generated shapes."""
    run("demo", context.params, summary)


def summary(result: "DemoResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences

    return [
        f"On the shapes: {prediction_sentences(result.prediction)[0]}",
        f"On next week's: {prediction_sentences(result.later)[0]}",
        "",
        f"The classifier:    {result.export.out}",
        f"Its report:        {result.prediction.report}",
        f"Next week's:       {result.later.report}",
        f"The training run:  {result.report}",
    ]
