from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import ENCODING, OUTPUT, OVERWRITE, Model, option, with_flags
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.export import ExportResult


@with_flags(ENCODING, OVERWRITE, OUTPUT)
def export(
    context: typer.Context,
    model: Model,
    out: Annotated[str, option("PATH", "A folder for timm, or a file ending in .onnx.")],
    format: Annotated[str | None, option("timm|onnx", "Default: by the name of --out.")] = None,
    classifier: Annotated[str | None, option("FILE", "Add the classifier that predict saved. It needs ONNX.")] = None,
) -> None:
    """Write an encoder, or an encoder with its classifier, in a form that needs no augwise."""
    run("export", context.params, summary)


def summary(result: "ExportResult") -> list[str]:
    shape = ",".join(map(str, result.input_shape))
    if result.classes:
        outputs = f"'probabilities' [N,{len(result.classes)}], 'embeddings' [N,{result.dim}] and 'unfamiliar' [N]"
        return [f"Wrote {result.out}: 'images', floats 0..1 [N,{shape}], to {outputs}"]
    if result.format == "onnx":
        return [f"Wrote {result.out}: 'images', floats 0..1 [N,{shape}], to 'embeddings' [N,{result.dim}]"]
    return [f"Wrote {result.out}. Load it with: timm.create_model({f'local-dir:{result.out}'!r}, pretrained=True)"]
