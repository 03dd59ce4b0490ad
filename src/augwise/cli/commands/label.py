import logging
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import DEVICE, ENCODING, OUTPUT, OVERWRITE, READING, SEED, Data, Model, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.label import LabelResult


@with_flags(ENCODING, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def label(
    context: typer.Context,
    model: Model,
    data: Data,
    labels: Annotated[str, option("FILE.csv", "The table that every label is saved to. It need not exist yet.")],
    classes: Annotated[str | None, option("NAME,...", "Classes to start with. The page can add more.")] = None,
    multilabel: Annotated[bool, typer.Option("--multilabel", help="An image may have several classes.")] = False,
    port: Annotated[int | None, option("N", "Default: 8642, or any if that is taken.")] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    tasks: Annotated[str | None, option("FILE.json", "Serve nothing, and write tasks for Label Studio.")] = None,
    count: Annotated[int | None, option("N", "Images to write to --tasks. Default: 200.")] = None,
) -> None:
    """Label images in your browser, on a page that learns as you go."""
    # A script that reads the output gets the address as its first line.
    if not context.params["as_json"] and not sys.stdout.isatty():
        address = logging.getLogger("augwise.address")
        address.handlers, address.propagate = [logging.StreamHandler(sys.stdout)], False
        address.setLevel(logging.INFO)
    run("label", context.params, summary)


def summary(result: "LabelResult") -> list[str]:
    if result.tasks:
        return [f"Wrote {result.tasks}, to import into Label Studio", f"Labelling interface: {result.interface}"]
    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    lines = [
        f"{result.labels} labels {result.labelled:,} of the {result.images:,} images" + f": {counts}" * bool(counts)
    ]
    if found := result.expected:
        lines.append(f"Expect {found.accuracy:.0%} ({found.low:.0%} to {found.high:.0%}) of the rest to be right.")
    return lines + [f"Next: augwise predict MODEL DATA --labels {result.labels} --out predictions.csv"] * bool(found)
