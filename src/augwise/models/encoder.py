"""The Encoder: a backbone together with everything that prepares its images."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from augwise.data.pixels import PixelRange
from augwise.errors import InputError, require_within, validated
from augwise.models.backbones import build_backbone, load_weights, published, split_last_stage
from augwise.storage.run import RunFolder, is_run
from augwise.storage.tensors import read_tensors, write_tensors
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE, OpNames

PRETRAINED_PREFIX = "timm:"
EXPORTED_WEIGHTS, TIMM_CONFIG = "model.safetensors", "config.json"


class EncoderSpec(BaseModel):
    """What rebuilds an encoder, and turns a file into its input."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str
    small_stem: bool = False
    # For looc++: the heads that have their own copy of the last stage, whose features follow the backbone's.
    heads: tuple[str, ...] = ()
    channels: int
    size: int
    # A file is shrunk to this short side; then this fraction of its central square is resized to `size`.
    stored_side: int
    crop_fraction: float = 1.0
    # The raw values that become 0 and 1; None for 8-bit images.
    value_range: PixelRange | None = None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Training leaves the BatchNorm statistics alone. Pretrained weights lose several points to new ones.
    fixed_statistics: bool = False
    # Of the random weights that training started from, or would have.
    seed: int = 0


class Encoder(nn.Module):
    """Floats 0..1 [N,C,H,W] to embeddings [N,dim]. It normalises its input itself."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, pretrained: bool = False) -> None:
        super().__init__()
        self.spec = spec
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed)
            build = partial(build_backbone, spec.backbone, spec.channels, spec.size, spec.small_stem, pretrained)
            self.backbone = build()
            self.heads = nn.ModuleDict({name: split_last_stage(build())[1] for name in spec.heads})
        self.register_buffer("mean", torch.tensor(spec.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(-1, 1, 1), persistent=False)
        self.dim = self.eval().check_size(spec.size, "--size")

    def check_size(self, size: int, option: str) -> int:
        """Refuse a size that the backbone cannot take; else return the length of an embedding."""
        try:
            with torch.no_grad():
                return self(self.mean.new_zeros(1, self.spec.channels, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.spec.backbone} cannot take images of {size} px ({error}). Choose another {option}."
            ) from None

    def normalise(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.dtype) - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != self.spec.channels or not images.is_floating_point():
            raise InputError(
                f"Got {images.dtype} images of shape {list(images.shape)}. "
                f"Pass floats from 0 to 1, shaped [N,{self.spec.channels},H,W]."
            )
        if not self.heads:
            return self.backbone(self.normalise(images))
        trunk, last = split_last_stage(self.backbone)
        shared = trunk(self.normalise(images))
        return torch.cat([stage(shared) for stage in (last, *self.heads.values())], dim=1)

    def variant(self, heads: str | Sequence[str] | None = None, size: int | None = None) -> Encoder:
        """A copy that keeps only these heads beside space 0, or that has its images prepared at another size."""
        encoder, spec = copy.deepcopy(self).eval(), self.spec
        if heads is not None:
            wanted = validated(_Heads, {"heads": heads}, "option").heads
            for name in set(wanted) - set(spec.heads):
                remedy = f"Choose from: {', '.join(spec.heads)}, none" if spec.heads else "Only looc++ keeps heads"
                raise InputError(f"The encoder has no head '{name}'. {remedy}.")
            encoder.heads = nn.ModuleDict({name: stage for name, stage in encoder.heads.items() if name in wanted})
            spec = spec.model_copy(update={"heads": tuple(encoder.heads)})
        if size is not None:
            require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
            spec = spec.model_copy(update={"size": size, "stored_side": math.ceil(spec.stored_side * size / spec.size)})
        encoder.spec, encoder.dim = spec, encoder.check_size(spec.size, "--size")
        return encoder


class _Heads(BaseModel):
    heads: OpNames


def save_encoder(encoder: Encoder, path: Path) -> None:
    write_tensors(path, "encoder", encoder.state_dict(), encoder.spec.model_dump(mode="json"))


def load(model: str | os.PathLike[str], heads: str | Sequence[str] | None = None) -> Encoder:
    """The encoder of a run folder, its `encoder.safetensors`, an exported folder or `timm:NAME`, in evaluation mode.

    For looc++, `heads` names the spaces to concatenate after space 0: by default all, "none" for space 0 alone.
    """
    if heads is not None:
        return load(model).variant(heads)
    if os.fspath(model).startswith(PRETRAINED_PREFIX):
        name = os.fspath(model).removeprefix(PRETRAINED_PREFIX)
        return Encoder(pretrained_spec(name), pretrained=True)
    path = encoder_file(model)
    exported = path.name == EXPORTED_WEIGHTS and (path.parent / TIMM_CONFIG).is_file()
    weights, info = read_tensors(path, "export" if exported else "encoder")
    encoder = Encoder(EncoderSpec.model_validate(info))
    load_weights(encoder.backbone if exported else encoder, weights, path, "Restore the file from a copy.")
    return encoder


def encoder_file(model: str | os.PathLike[str]) -> Path:
    run = RunFolder(model)
    if run.path.is_file() and run.path.suffix == ".safetensors":
        return run.path
    for file in (run.encoder, run.path / EXPORTED_WEIGHTS):
        if file.is_file():
            return file
    if is_run(run.path):
        raise InputError(f"The run in {model} has no encoder yet. Finish it with augwise train --resume.")
    raise InputError(
        f"{model} is no model. Give a folder made by augwise train or export, or timm:NAME for pretrained weights."
    )


def pretrained_spec(name: str, channels: int = 3) -> EncoderSpec:
    source = published(name)

    def per_channel(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(values) if len(values) == channels else (float(np.mean(values)),) * channels

    return EncoderSpec(
        backbone=name,
        channels=channels,
        size=source.size,
        stored_side=round(source.size / source.crop_fraction),
        crop_fraction=min(1.0, source.crop_fraction),
        mean=per_channel(source.mean),
        std=per_channel(source.std),
        fixed_statistics=True,
    )
