from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, LABELS, OUTPUT, OVERWRITE, READING, Data, Model, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.anomalies import AnomaliesResult

_DRIFT = 3  # the exit status


@with_flags(LABELS, READING, OVERWRITE, DEVICE, OUTPUT)
def anomalies(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The detector and the report are written beside it.")],
    good: Annotated[
        str | None,
        option("DATA|CLASS", "Images without faults. Default: DATA's class named good, or else most of DATA."),
    ] = None,
    fit: Annotated[str | None, option("DETECTOR", "A saved detector, in place of --good.")] = None,
    false_alarms: Annotated[float | None, option("SHARE", "The share of good images to flag. Default: 0.05.")] = None,
    maps: Annotated[str | None, option("FOLDER", "Write a picture of each image under its map.")] = None,
    masks: Annotated[str | None, option("FOLDER", "Masks of the faults, to check the points against.")] = None,
    to_label: Annotated[
        str | None, option("FILE.csv", "Write the highest scores as a table for label and suggest.")
    ] = None,
    count: Annotated[int | None, option("N", "Images in that table. Default: 50.")] = None,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with status 3 if the images differ from those fitted on.")
    ] = False,
    report: Annotated[str | None, option("FILE.html", "Default: named after --out.")] = None,
    size: Annotated[int | None, option("PX", "The short side that the model sees. Default: from the images.")] = None,
) -> None:
    """Find faulty images, and where the fault is, from good images alone."""
    options = {name: value for name, value in context.params.items() if name != "fail_on_drift"}
    result = run("anomalies", options, summary)
    if fail_on_drift and result.drift and result.drift.detected:
        raise typer.Exit(_DRIFT)


def summary(result: "AnomaliesResult") -> list[str]:
    from augwise.report.anomalies import anomaly_sentences

    lines = [*anomaly_sentences(result), f"Wrote {result.out}", f"Detector: {result.detector}"]
    if result.maps:
        lines.append(f"Maps: {result.maps}")
    lines += [f"Map: {path}" for path in result.scene_maps]
    if result.to_label:
        lines.append(f"To label: give augwise label --labels {result.to_label}")
    return [*lines, f"Report: {result.report}"]
