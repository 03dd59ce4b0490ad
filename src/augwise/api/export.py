from __future__ import annotations

import os
from pathlib import Path

from augwise.data.pixels import PixelRange
from augwise.errors import InputError, unknown
from augwise.models.encoder import EXPORTED_WEIGHTS, TIMM_CONFIG
from augwise.models.exports import write_onnx, write_timm
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.probing import Heads, Model, as_encoder
from augwise.storage.files import require_writable
from augwise.storage.outputs import Outputs
from augwise.storage.tensors import read_tensors


class ExportResult(Result):
    out: str
    format: str
    input_shape: tuple[int, int, int]
    dim: int
    value_range: PixelRange | None


def export(
    model: Model,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    heads: Heads = None,
    size: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ExportResult:
    """Write the encoder as a folder that timm loads, or as an ONNX file. By default the name of `out` decides."""
    path, progress = Path(out).expanduser(), Progress(quiet)
    format = format or ("onnx" if path.suffix.lower() == ".onnx" else "timm")
    if format not in ("timm", "onnx"):
        raise unknown("format", format, ("timm", "onnx"))
    if format == "onnx":
        Outputs(model, overwrite=overwrite).file(path, "--out", ".onnx", precious=True)
    else:
        require_writable(path, "--out")
        names = {entry.name for entry in path.glob("[!.]*")}
        if names and not (EXPORTED_WEIGHTS in names and _is_ours(path / EXPORTED_WEIGHTS)):
            raise InputError(f"{path} holds files but no export, so it is left alone. Choose a new or empty --out.")
        if TIMM_CONFIG in names and not overwrite:
            raise InputError(f"{path} exists. Replace it with --overwrite, or choose another --out.")
    encoder = as_encoder(model, heads, size).variant().cpu()
    spec = encoder.spec
    with progress.if_slow(f"Exporting {spec.backbone}."):
        (write_onnx if format == "onnx" else write_timm)(encoder, path)
    if spec.value_range is not None:
        progress.notice(
            "The model takes values from 0 to 1. Map each channel's raw values through the value_range that is "
            "stored with it, under 'augwise', and clip them."
        )
    return ExportResult(
        out=str(path),
        format=format,
        input_shape=(spec.channels, spec.size, spec.size),
        dim=encoder.dim,
        value_range=spec.value_range,
        notices=progress.notices,
    )


def _is_ours(weights: Path) -> bool:
    try:
        read_tensors(weights, "export")
    except InputError:
        return False
    return True
