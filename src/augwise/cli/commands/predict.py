from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, ENCODING, LABELS, OUTPUT, OVERWRITE, READING, Data, Model, option, with_flags
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.predict import PredictResult


@with_flags(ENCODING, LABELS, READING, OVERWRITE, DEVICE, OUTPUT)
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
) -> None:
    """Label every image from a few labels, and say how accurate to expect it."""
    run("predict", context.params, summary)


def summary(result: "PredictResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    return [*table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]
