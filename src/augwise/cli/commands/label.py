import logging
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, ENCODING, OUTPUT, OVERWRITE, READING, SEED, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.label import LabelResult


@with_flags(ENCODING, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def label(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Leave it out to adapt the default model while you label."),
    ] = None,
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="A folder or archive of images.")] = None,
    labels: Annotated[
        str | None, option("FILE.csv", "The table that labels are saved to. Default: labels.csv.")
    ] = None,
    classes: Annotated[str | None, option("NAME,...", "Classes to start with. The page can add more.")] = None,
    multilabel: Annotated[bool, typer.Option("--multilabel", help="An image may have several classes.")] = False,
    fit: Annotated[str | None, option("CLASSIFIER", "A saved classifier to start from, and to update.")] = None,
    out: Annotated[
        str | None, option("FOLDER", "For the adapted model, the predictions and the ONNX file. Default: the table's.")
    ] = None,
    minutes: Annotated[float | None, option("N", "About how long to adapt for, without a MODEL.")] = None,
    port: Annotated[int | None, option("N", "Default: 8642, or any if that is taken.")] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    tasks: Annotated[str | None, option("FILE.json", "Serve nothing, and write tasks for Label Studio.")] = None,
    count: Annotated[int | None, option("N", "Images to write to --tasks. Default: 200.")] = None,
) -> None:
    """Label images in your browser, on a page that learns as you go."""
    # A script that reads the output gets the address as its first line.
    if not context.params["as_json"] and not sys.stdout.isatty():
        address = logging.getLogger("augwise.address")
        address.handlers = [logging.StreamHandler(sys.stdout)]
        address.propagate = False
        address.setLevel(logging.INFO)
    run("label", context.params, partial(summary, fit=fit))


def summary(result: "LabelResult", fit: str | None) -> list[str]:
    if result.tasks:
        return [f"Wrote {result.tasks}, to import into Label Studio", f"Labelling interface: {result.interface}"]
    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    labelled = f"{result.labels} labels {result.labelled:,} of the {result.images:,} images"
    lines = [f"{labelled}: {counts}" if counts else labelled]
    if expected := result.expected:
        lines.append(
            f"Expect {expected.accuracy:.0%} ({expected.low:.0%} to {expected.high:.0%}) of the rest to be right."
        )
        if result.expected_on and result.expected_on < result.images:
            lines.append(f"That is judged from {result.expected_on:,} of the images.")
    if result.written:
        lines.append(f"Wrote {', '.join(result.written)}")
        lines.append(f"The model in use was {result.model}.")
    elif expected:
        updating = f" --fit {fit} --update" if fit else ""
        command = f"augwise predict {result.model} DATA{updating} --labels {result.labels} --out predictions.csv"
        lines.append(f"Next: {command}")
    return lines
