from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import ENCODING, OUTPUT, OVERWRITE, Model, option, with_flags
from augwise.cli.running import run
from augwise.progress import amount

if TYPE_CHECKING:
    from augwise.api.export import ExportResult


@with_flags(ENCODING, OVERWRITE, OUTPUT)
def export(
    context: typer.Context,
    model: Model,
    out: Annotated[str, option("PATH", "A folder for timm, or a file ending in .onnx.")],
    format: Annotated[str | None, option("timm|onnx", "Default: by the name of --out.")] = None,
    classifier: Annotated[
        str | None, option("FILE", "Add the classifier that predict saved, or a detector. It needs ONNX.")
    ] = None,
    input: Annotated[
        str | None,
        option(
            "pixels|floats", "The decoded image as it is, or one that you resize. Default: pixels for a classifier."
        ),
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The pixels are in OpenCV's order, blue first.")] = False,
    dtype: Annotated[
        str | None, option("TYPE", "Of the pixels: uint8, uint16 or float32. Default: that of the fitted images.")
    ] = None,
    int8: Annotated[
        str | None, option("DATA", "Quantise on these images, and write the file only if 99% keep their label.")
    ] = None,
    test_images: Annotated[str | None, option("DATA", "Add a few of these images to the test vectors.")] = None,
) -> None:
    """Write an encoder, or an encoder with its classifier, in a form that needs no augwise."""
    run("export", context.params, summary)


def summary(result: "ExportResult") -> list[str]:
    if result.format == "timm":
        return [f"Wrote {result.out}. Load it with: timm.create_model({f'local-dir:{result.out}'!r}, pretrained=True)"]
    lines = [f"Wrote {result.out}: {amount(result.bytes)}, and {result.milliseconds:.3g} ms an image on this machine."]
    if result.weights:
        lines.append(f"Its weights are in {result.weights}. Keep the two files together.")
    if result.input == "pixels":
        lines.append(
            f"Input: 'pixels', the decoded image, upright and of any size: {result.dtype} [N,H,W,{result.channels}], "
            f"{result.channel_order}."
        )
    else:
        lines.append(f"Input: 'images', floats 0..1 [N,{','.join(map(str, result.input_shape))}].")
    lines.append(f"Outputs: {', '.join(result.outputs or ())}.")
    if result.int8:
        int8 = result.int8
        lines += [
            f"With {int8.layers:.0%} of its layers in int8, it runs at {int8.speedup:.2f} times the speed of floats.",
            f"It gives the float file's label for {int8.agreement:.1%} of {int8.images} images that were left out.",
        ]
    if result.card:
        lines.append(f"Ship it with its card, {result.card}, and check your program on {result.test_vectors}.")
    return lines
