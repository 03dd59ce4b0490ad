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
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.predict import PredictResult


def predict(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The classifier and the report are written beside it.")],
    fit: Annotated[
        str | None,
        option("LABELLED", "Labelled data, a CSV of labels for DATA, or a saved classifier. Default: DATA's labels."),
    ] = None,
    suggest: Annotated[int | None, option("N", "Images to suggest for labelling. Default: 24.")] = None,
    report: Annotated[str | None, option("FILE.html", "Default: named after --out.")] = None,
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
    """Label every image from a few labels, and say how accurate to expect it."""
    run("predict", context.params, summary)


def summary(result: "PredictResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    return [*table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]
