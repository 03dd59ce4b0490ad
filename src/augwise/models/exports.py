"""An encoder in forms that need no augwise: a folder for timm, and an ONNX file."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from augwise.errors import AugwiseError, InputError, import_extra
from augwise.models import hub
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.storage.files import stamp, write_bytes
from augwise.storage.tensors import write_tensors


def write_timm(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    model = encoder.family.as_timm(spec, encoder.backbone)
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


def write_onnx(
    module: nn.Module,
    spec: EncoderSpec,
    path: Path,
    outputs: Sequence[str] = ("embeddings",),
    metadata: Mapping[str, str] | None = None,
) -> None:
    """It is written only once ONNX Runtime has given the module's own outputs, on a batch of another size."""
    *_, runtime = (import_extra(name, "onnx", "--format onnx") for name in ("onnx", "onnxscript", "onnxruntime"))
    images = torch.rand(3, spec.channels, spec.size, spec.size, generator=torch.Generator().manual_seed(0))
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (images[:2],),
                input_names=["images"],
                output_names=list(outputs),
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
    program.model.metadata_props.update(metadata or {})
    program.model.metadata_props["augwise"] = stamp("export", spec.model_dump(mode="json", exclude={"architecture"}))
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = module(images)
    results = zip(
        outputs,
        session.run(None, {"images": images.numpy()}),
        expected if len(outputs) > 1 else [expected],
        strict=True,
    )
    for name, found, own in results:
        if not (torch.from_numpy(found).float() - own.float()).norm() <= 1e-3 * own.float().norm():
            raise AugwiseError(f"As ONNX, {spec.backbone} gives other {name}. Use --format timm, or augwise.load.")
    write_bytes(path, content)
