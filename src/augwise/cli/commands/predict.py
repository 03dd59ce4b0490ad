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
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.predict import PredictResult

_DRIFT = 3  # the exit status


@with_flags(ENCODING, LABELS, READING, OVERWRITE, DEVICE, DEVICES, PRECISION, OUTPUT)
def predict(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The classifier and the report are written beside it.")],
    fit: Annotated[
        str | None,
        option("LABELLED", "Labelled data, a CSV of labels for DATA, or a saved classifier. Default: DATA's labels."),
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Make a new classifier from the saved one, DATA and any labels of DATA.")
    ] = False,
    robust: Annotated[
        str | None, option("auto|none|POLICY", "Changes of the images to learn to ignore. Default: auto.")
    ] = None,
    threshold: Annotated[
        list[str] | None, option("CLASS=P", "Give CLASS exactly when its probability is at least P.")
    ] = None,
    min_accuracy: Annotated[
        float | None, option("SHARE", "Mark answers as unsure, so that the others have this accuracy.")
    ] = None,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with status 3 if the images differ from those fitted on.")
    ] = False,
    maps: Annotated[
        str | None, option("FOLDER", "Draw where the classifier sees each image's label, and add the columns x and y.")
    ] = None,
    suggest: Annotated[int | None, option("N", "Images to suggest for labelling. Default: 24.")] = None,
    report: Annotated[str | None, option("FILE.html", "Default: named after --out.")] = None,
) -> None:
    """Label every image from a few labels, and say how accurate to expect it."""
    options = {name: value for name, value in context.params.items() if name != "fail_on_drift"}
    result = run("predict", options, summary)
    if fail_on_drift and result.drift and result.drift.detected:
        raise typer.Exit(_DRIFT)


def summary(result: "PredictResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    files += [f"Map: {path}" for path in result.scene_maps]
    return [*table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]
