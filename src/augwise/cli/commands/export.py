from typing import TYPE_CHECKING

from augwise.progress import amount

if TYPE_CHECKING:
    from augwise.api.export import ExportResult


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
            f"With {int8.layers:.0%} of its layers in int8, it has {int8.size:.0%} of the float file's size, and runs "
            f"at {int8.speedup:.2f} times its speed.",
            f"It gives the float file's label for {int8.agreement:.1%} of {int8.images} images that were left out.",
        ]
    if result.int8 and not result.int8.gained:
        lines.append("Nothing was gained, so export again without --int8.")
    elif result.card:
        lines.append(f"Ship it with its card, {result.card}, and check your program on {result.test_vectors}.")
    return lines
