"""An encoder as a folder that `timm.create_model` loads."""

from __future__ import annotations

import json
from pathlib import Path

from augwise.errors import InputError
from augwise.models import hub
from augwise.models.encoder import Encoder
from augwise.storage.files import require_writable, stamp, write_bytes
from augwise.storage.tensors import format_of, write_tensors


def require_free(folder: Path, overwrite: bool) -> None:
    """Only an earlier export is ever replaced."""
    require_writable(folder, "--out")
    names = {entry.name for entry in folder.glob("[!.]*")}
    if names and not (hub.WEIGHTS in names and format_of(folder / hub.WEIGHTS) == "export"):
        raise InputError(f"{folder} holds files but no export, so it is left alone. Choose a new or empty --out.")
    if hub.CONFIG in names and not overwrite:
        raise InputError(f"{folder} exists. Replace it with --overwrite, or choose another --out.")


def write_timm(encoder: Encoder, folder: Path) -> None:
    model = encoder.family.as_timm(encoder.spec, encoder.backbone)
    spec = encoder.spec.without_paths()
    if spec.heads:
        raise InputError(
            "timm cannot build the heads of looc++. Use --format onnx, or augwise.load in Python; "
            "or export space 0 with --heads none."
        )
    outputs = spec.architecture.get("outputs", 0)
    if spec.architecture:  # so that augwise rebuilds the very network that timm does
        architecture = {"name": model.architecture, "model_args": model.model_args, "outputs": outputs}
        spec = spec.model_copy(update={"backbone": model.architecture, "architecture": architecture})
    config = {
        "architecture": model.architecture,
        "num_classes": outputs,
        "num_features": encoder.dim,
        "model_args": model.model_args,
        # Without a `first_conv`, timm takes the weights as they are and does not adapt them from RGB.
        "pretrained_cfg": {
            "input_size": [spec.channels, spec.size, spec.size],
            "fixed_input_size": "img_size" in model.model_args,
            "interpolation": spec.interpolation,
            "crop_pct": spec.framing.fraction,
            "crop_mode": "squash" if spec.framing.squash else "center",
            "mean": spec.mean,
            "std": spec.std,
            "num_classes": outputs,
        },
        "augwise": json.loads(stamp("export", spec.model_dump(mode="json"))),
    }
    write_tensors(folder / hub.WEIGHTS, "export", model.weights, spec.model_dump(mode="json"))
    write_bytes(folder / hub.CONFIG, json.dumps(config, indent=2).encode())
