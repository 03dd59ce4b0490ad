from __future__ import annotations

import json
import os
from pathlib import Path

from augwise.classifiers.module import AllOutputs, ImageClassifier
from augwise.data.pixels import PixelRange
from augwise.docstrings import documented
from augwise.errors import InputError, unknown
from augwise.models import hub
from augwise.models.exports import write_onnx, write_timm
from augwise.models.registry import Heads, ModelLike, as_encoder
from augwise.progress import Progress
from augwise.result import Result
from augwise.storage.files import require_writable
from augwise.storage.outputs import Outputs
from augwise.storage.tensors import format_of


class ExportResult(Result):
    out: str
    format: str
    input_shape: tuple[int, int, int]
    dim: int
    value_range: PixelRange | None
    classes: list[str] | None = None


@documented
def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    classifier: str | os.PathLike[str] | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ExportResult:
    """Write an encoder, or an encoder with its classifier, in a form that needs no augwise.

    Parameters
    ----------
    out : str or path
        A folder for timm, or a file ending in `.onnx`.
    format : {"timm", "onnx"}, optional
        By default the name of `out` decides.
    classifier : str or path, optional
        The `.classifier.safetensors` that `predict` wrote for this model. The ONNX file then has the outputs
        `probabilities`, `embeddings` and `unfamiliar`, and the class names under `classes` in its metadata.

    Returns
    -------
    ExportResult
        The `input_shape` of one image, the length `dim` of an embedding, and a classifier's `classes`.

    Examples
    --------
    >>> augwise.export("runs/first", "encoder.onnx", overwrite=True).input_shape
    """
    path, progress = Path(out).expanduser(), Progress(quiet)
    format = format or ("onnx" if path.suffix.lower() == ".onnx" else "timm")
    if format not in ("timm", "onnx"):
        raise unknown("format", format, ("timm", "onnx"))
    if format == "onnx":
        Outputs(model, classifier, overwrite=overwrite).file(path, "--out", ".onnx", precious=True)
    elif classifier is not None:
        raise InputError("timm cannot hold a classifier. Give an --out that ends in .onnx, or use augwise.load.")
    else:
        require_writable(path, "--out")
        names = {entry.name for entry in path.glob("[!.]*")}
        if names and not (hub.WEIGHTS in names and format_of(path / hub.WEIGHTS) == "export"):
            raise InputError(f"{path} holds files but no export, so it is left alone. Choose a new or empty --out.")
        if hub.CONFIG in names and not overwrite:
            raise InputError(f"{path} exists. Replace it with --overwrite, or choose another --out.")

    shipped = None if classifier is None else ImageClassifier.load(model, classifier, heads, size, frame, progress)
    # A copy, so that the caller's own module keeps its mode and its device.
    encoder = (shipped.encoder if shipped else as_encoder(model, heads, size, frame, progress=progress)).variant().cpu()
    spec = shipped.spec if shipped else encoder.spec
    with progress.if_slow(f"Exporting {spec.backbone}."):
        if shipped:
            metadata = {"classes": json.dumps(shipped.classes), "task": shipped.classifier.info.task}
            write_onnx(AllOutputs(encoder, shipped.classifier).eval(), spec, path, AllOutputs.names, metadata)
        elif format == "onnx":
            write_onnx(encoder, spec, path)
        else:
            write_timm(encoder, path)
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
        classes=shipped.classes if shipped else None,
        notices=progress.notices,
    )
