"""The Encoder: a network together with everything that prepares its images."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Sequence

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from augwise.errors import InputError, require_within, validated
from augwise.models.backbones.base import Backbone, Part
from augwise.models.backbones.branched import Branched
from augwise.models.spec import EncoderSpec, Frame
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE, OpNames

Heads = str | Sequence[str] | None


class Encoder(nn.Module):
    """A module from floats 0..1 [N,C,H,W] to embeddings [N,dim]. It normalises its input itself.

    Get one from `augwise.load`.

    Attributes
    ----------
    dim : int
        The length of an embedding.
    parts : list of (name, dim)
        The runs of features that an embedding is made of. Only an adapted encoder has several.
    spec : EncoderSpec
        How images are prepared: `size`, `channels`, `frame`, `interpolation`, and for 16-bit or float images the
        `value_range` that maps them to 0..1.
    backbone : nn.Module
        The network, which takes normalised images.

    Examples
    --------
    >>> encoder = augwise.load("runs/first")
    >>> embeddings = encoder(torch.rand(4, 3, encoder.spec.size, encoder.spec.size))
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, pretrained: bool = False, *, network: nn.Module | None = None) -> None:
        from augwise.models.registry import backbone_named  # a joined backbone is itself made of encoders

        super().__init__()
        self.spec = spec
        self.family: Backbone = backbone_named(spec.backbone)
        if network is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(spec.seed)
                network = Branched(self.family, spec, pretrained) if spec.heads else self.family.build(spec, pretrained)
        self.backbone = network
        self.register_buffer("mean", torch.tensor(spec.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(-1, 1, 1), persistent=False)
        self.dim = self.eval().check_size(spec.size, "--size")

    @property
    def parts(self) -> list[Part]:
        return self.family.parts(self.backbone, self.dim)

    def check_size(self, size: int, option: str) -> int:
        """Refuse a size that the backbone cannot take; else return the length of an embedding."""
        try:
            with torch.no_grad():
                return self(self.mean.new_zeros(2, self.spec.channels, size, size)).shape[1]
        except InputError:
            raise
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
        return self.backbone(self.normalise(images))

    def variant(self, heads: Heads = None, size: int | None = None, frame: str | None = None) -> Encoder:
        """A copy that keeps only these heads beside space 0, or that has its images prepared in another way."""
        asked = validated(_Variant, {"heads": heads, "frame": frame}, "option")
        encoder, spec = copy.deepcopy(self).eval(), self.spec
        if asked.heads is not None:
            for name in set(asked.heads) - set(spec.heads):
                remedy = f"Choose from: {', '.join(spec.heads)}, none" if spec.heads else "Only looc++ keeps heads"
                raise InputError(f"The encoder has no head '{name}'. {remedy}.")
            if isinstance(encoder.backbone, Branched):
                encoder.backbone = encoder.backbone.keeping(asked.heads)
            spec = spec.model_copy(update={"heads": tuple(name for name in spec.heads if name in asked.heads)})
        if size is not None and size != spec.size:
            require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
            spec = spec.model_copy(update={"size": size, "stored_side": math.ceil(spec.stored_side * size / spec.size)})
            self.family.resize(encoder.backbone, size)
        encoder.spec = spec.model_copy(update={"frame": asked.frame or spec.frame})
        encoder.dim = encoder.check_size(spec.size, "--size")
        return encoder

    def as_released(self) -> Encoder:
        """As files of format version 1 knew it: a pretrained model then saw a central square, resized bilinearly."""
        if self.spec.frame == "center" and self.spec.interpolation == "bilinear":
            return self
        encoder = copy.copy(self)
        encoder.spec = self.spec.model_copy(
            update={"frame": "center", "crop_mode": "center", "interpolation": "bilinear"}
        )
        return encoder

    def fingerprint(self) -> str:
        """It changes with the weights and with the preparation of images, but not with where the model lies."""
        spec = self.spec
        digest = hashlib.sha256(repr((spec.size, spec.framing, spec.mean, spec.std, spec.value_range)).encode())
        for _, tensor in sorted(self.state_dict().items()):
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:16]


class _Variant(BaseModel):
    heads: OpNames | None
    frame: Frame | None
