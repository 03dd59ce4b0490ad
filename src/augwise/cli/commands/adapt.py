from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from augwise.cli.flags import (
    DEVICE,
    DEVICES,
    LABELS,
    OUTPUT,
    OVERWRITE,
    READING,
    SEED,
    Data,
    Frame,
    Size,
    option,
    with_flags,
)
from augwise.cli.lines import table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.adapt import AdaptResult


@with_flags(LABELS, READING, SEED, OVERWRITE, DEVICE, DEVICES, OUTPUT)
def adapt(
    context: typer.Context,
    data: Data,
    out: Annotated[str, option("RUN", "The run folder to write. It is a MODEL for every other command.")],
    from_: Annotated[
        str | None, Option("--from", metavar="MODEL", help="The model to adapt. Default: hf:facebook/dinov2-small.")
    ] = None,
    minutes: Annotated[
        float | None, option("M", "The work, in minutes of two cores. Default: 10, or 20 with --student.")
    ] = None,
    method: Annotated[
        str | None, option("NAME", "simclr, arcl, aal, looc or none. Default: simclr, where training helps.")
    ] = None,
    fast: Annotated[bool, Option("--fast", help="Make a fast encoder, even where that costs accuracy.")] = False,
    student: Annotated[
        str | None, option("BACKBONE", "Distil the result into this timm network, e.g. resnet18.")
    ] = None,
    bands: Annotated[str | None, option("R,G,B", "The bands, counted from 1, that the pretrained model sees.")] = None,
    policy: Annotated[str | None, option("POLICY", "The augmentations. Default: chosen from the images.")] = None,
    size: Size = None,
    frame: Frame = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Adapt a pretrained model to your images, without labels."""
    run("adapt", context.params, summary)


def summary(result: "AdaptResult") -> list[str]:
    from augwise.progress import duration
    from augwise.report.adaptation import adaptation_sentences, adaptation_tables

    lines = [*table_lines(adaptation_tables(result)), *adaptation_sentences(result)]
    return [*lines, f"Wrote {result.out} in {duration(result.seconds)}.", f"Report: {result.report}"]
