from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import (
    DEVICE,
    ENCODING,
    LABELS,
    OUTPUT,
    OVERWRITE,
    READING,
    Data,
    Model,
    Neighbours,
    option,
    with_flags,
)
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.evaluate import EvaluateResult


@with_flags(ENCODING, LABELS, READING, OVERWRITE, DEVICE, OUTPUT)
def evaluate(
    context: typer.Context,
    model: Model,
    data: Data,
    protocol: Annotated[
        list[str] | None,
        option(
            "NAME...",
            "knn and linear (default), centers, rotation, few_shot, shift, corruption, finetune, retrieval, or all.",
        ),
    ] = None,
    k: Neighbours = None,
    shots: Annotated[str | None, option("N,...", "few_shot: labelled images per class. Default: 5,10.")] = None,
    policy: Annotated[list[str] | None, option("POLICY", "shift: a domain of your own. Repeat for more.")] = None,
    against: Annotated[str | None, option("MODEL", "retrieval: the model to compare with.")] = None,
    finetune_steps: Annotated[int | None, option("N", "finetune: steps of 64 images. Default: 500.")] = None,
    sample: Annotated[int | None, option("N", "rotation, shift and corruption: the most images of a split.")] = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the scores and pictures.")] = None,
) -> None:
    """Score an encoder on labelled images, beside an untrained one."""
    run("evaluate", context.params | {"protocol": [*(protocol or ()), *context.args]}, summary)


def summary(result: "EvaluateResult") -> list[str]:
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    lines = table_lines(evaluation_tables(result)) + (verdict(result.columns) if result.columns else [])
    return lines + ([f"Report: {result.report}"] if result.report else [])
