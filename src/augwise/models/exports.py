"""An encoder in forms that need no augwise: a folder for timm, and an ONNX file."""

from __future__ import annotations

import json
import logging
import warnings
from pathlib import Path

import torch

from augwise.errors import AugwiseError, InputError, import_extra
from augwise.models.backbones import TINY, published
from augwise.models.encoder import EXPORTED_WEIGHTS, TIMM_CONFIG, Encoder
from augwise.storage.files import stamp, write_bytes
from augwise.storage.tensors import write_tensors

_INSTEAD = "Use --format onnx, or augwise.load in Python"


def write_timm(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    if spec.backbone == TINY:
        raise InputError(f"timm has no network like tiny. {_INSTEAD}; or train with a timm --backbone.")
    if spec.small_stem:
        raise InputError(f"timm cannot build a ResNet with a small stem. {_INSTEAD}; or train with --stem standard.")
    if spec.heads:
        raise InputError(f"timm cannot build the heads of looc++. {_INSTEAD}; or export space 0 with --heads none.")
    sized = {"img_size": spec.size} if published(spec.backbone).fixed_size else {}
    config = {
        "architecture": spec.backbone.split(".")[0],
        "num_classes": 0,
        "num_features": encoder.dim,
        "model_args": {"in_chans": spec.channels, **sized},
        # Without a `first_conv`, timm takes the weights as they are and does not adapt them from RGB.
        "pretrained_cfg": {
            "input_size": [spec.channels, spec.size, spec.size],
            "fixed_input_size": bool(sized),
            "interpolation": "bilinear",
            "crop_pct": spec.crop_fraction,
            "crop_mode": "center",
            "mean": spec.mean,
            "std": spec.std,
            "num_classes": 0,
        },
        "augwise": json.loads(stamp("export", spec.model_dump(mode="json"))),
    }
    write_tensors(folder / EXPORTED_WEIGHTS, "export", encoder.backbone.state_dict(), spec.model_dump(mode="json"))
    write_bytes(folder / TIMM_CONFIG, json.dumps(config, indent=2).encode())


def write_onnx(encoder: Encoder, path: Path) -> None:
    """It is written only once ONNX Runtime has given the encoder's own embeddings, on a batch of another size."""
    *_, runtime = (import_extra(name, "onnx", "--format onnx") for name in ("onnx", "onnxscript", "onnxruntime"))
    spec = encoder.spec
    images = torch.rand(3, spec.channels, spec.size, spec.size, generator=torch.Generator().manual_seed(0))
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                encoder,
                (images[:2],),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise AugwiseError(f"torch cannot export {spec.backbone} ({str(error)[:200]}). Use --format timm.") from None
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    program.model.metadata_props["augwise"] = stamp("export", spec.model_dump(mode="json"))
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found, expected = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), encoder(images).detach()
    if not (found - expected).norm() <= 1e-3 * expected.norm():
        raise AugwiseError(f"As ONNX, {spec.backbone} gives other embeddings. Use --format timm, or augwise.load.")
    write_bytes(path, content)
