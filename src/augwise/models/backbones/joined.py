"""What `adapt` makes: a pretrained model, any specialist beside it, and the projections of their features.

The embedding is a row of parts. Each is centred, and scaled to a length that is its weight. In the stored names of
the weights, and so here, the pretrained model is called `teacher`, whether it was trained further or not.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, normalize

from augwise.data.imageset import ImageSet
from augwise.errors import InputError
from augwise.models.backbones import backbone_named
from augwise.models.backbones.base import Backbone, Intermediate, Part, TimmModel
from augwise.models.backbones.dinov2 import Dinov2
from augwise.models.backbones.transformers_model import TransformersModel, layers_of
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec

JOINED = "joined"
_MOST_LAYERS = 5


class Projection(nn.Module):
    """From the leading features to one part of the embedding. Without a `matrix` they keep their axes.

    Its length is its `weight`. Unless it is `unit`, that is a mere factor, since a length can say how much there is.
    """

    centre: Tensor
    matrix: Tensor | None
    weight: Tensor

    def __init__(self, centre: Tensor, matrix: Tensor | None, weight: float = 1.0, unit: bool = True) -> None:
        super().__init__()
        self.unit = unit
        self.register_buffer("centre", centre)
        self.register_buffer("matrix", matrix)
        self.register_buffer("weight", torch.tensor(weight))

    @property
    def shape(self) -> list[int]:
        return list((self.centre if self.matrix is None else self.matrix).shape)

    def forward(self, features: Tensor) -> Tensor:
        centred = features[:, : len(self.centre)] - self.centre
        projected = centred if self.matrix is None else centred @ self.matrix
        return self.weight * (normalize(projected) if self.unit else projected)

    @classmethod
    def of_unit_length(cls, features: Tensor, matrix: Tensor | None, each: bool) -> Projection:
        """Centred on these features. It gives length 1 to `each` image, or else to the typical one."""
        centre = features.mean(dim=0)
        lengths = cls(centre, matrix, unit=False)(features).norm(dim=1)
        return cls(centre, matrix, 1.0 if each else 1 / max(float(lengths.mean()), 1e-12), each)


class Joined(nn.Module):
    """Without projections it gives the features as they come: the embedding, the pooled layers, the specialist's."""

    resampling: Tensor

    def __init__(
        self,
        teacher: Encoder,
        bands: Sequence[int],
        specialist: Encoder | None,
        projections: dict[str, Projection],
        layers: Sequence[int] | None = None,
    ) -> None:
        """`layers` are those of the teacher that are pooled. By default a few are chosen."""
        super().__init__()
        self.teacher = teacher
        self.bands = list(bands)
        self.specialist = specialist
        # None in a file of format version 2, which pooled them in another way.
        self.layers: list[int] | None = _some_layers(teacher.num_layers) if layers is None else list(layers)
        self.projections = nn.ModuleDict(projections)
        self.prepare_for(teacher.spec.size)

    @property
    def named_projections(self) -> list[tuple[str, Projection]]:
        return [(name, each) for name, each in self.projections.items() if isinstance(each, Projection)]

    def prepare_for(self, size: int) -> None:
        if self.specialist:
            self.register_buffer("resampling", _resampling(size, self.specialist.spec.size), persistent=False)

    def teacher_features(self, images: Tensor) -> Tensor:
        images = images[:, self.bands]
        if self.layers is None:
            return released_features(self.teacher, images)
        if self.teacher.measures:
            return self.teacher(images)
        embeddings, layers = self.teacher.forward_intermediates(images, self.layers)
        # A transformer's layers all have one shape. A few of its tokens are far longer than the rest.
        are_tokens = len(layers) > 1 and layers[0].patches.shape[1:] == layers[-1].patches.shape[1:]
        return torch.cat([embeddings, *(_pooled(layer, are_tokens) for layer in layers)], dim=1)

    def specialist_features(self, images: Tensor) -> Tensor:
        assert self.specialist is not None
        rows, columns = (
            self.resampling
            if length == self.resampling.shape[1]
            else _resampling(length, len(self.resampling)).to(images)
            for length in images.shape[2:]
        )
        return self.specialist((rows @ images @ columns.T).clamp(0, 1))

    def forward(self, images: Tensor) -> Tensor:
        teacher = self.teacher_features(images)
        specialist = self.specialist_features(images) if self.specialist else None
        if self.projections:
            return join(self.projections, teacher, specialist)
        return teacher if specialist is None else torch.cat([teacher, specialist], dim=1)


def join(projections: dict[str, Projection] | nn.ModuleDict, teacher: Tensor, specialist: Tensor | None) -> Tensor:
    """The embeddings, from the teacher's features and the specialist's."""
    parts = [projection(specialist if name == "specialist" else teacher) for name, projection in projections.items()]
    return torch.cat(parts, dim=1)


def _some_layers(count: int) -> list[int]:
    """The first layers hold little but pixels. Later ones still have the colour and texture that the last drops."""
    later = list(range(count // 4, count))
    step = max(1, math.ceil(len(later) / _MOST_LAYERS))
    return sorted(later[::-step])


def _pooled(layer: Intermediate, normalised: bool) -> Tensor:
    """For each channel: its class token if it has one, its mean, and its spread over the image."""
    patches = layer.patches.flatten(2).transpose(1, 2)
    class_token = layer.class_token
    if normalised:
        patches = layer_norm(patches, patches.shape[-1:], eps=1e-6)
        class_token = None if class_token is None else layer_norm(class_token, class_token.shape[-1:], eps=1e-6)
    mean = patches.mean(dim=1)
    spread = ((patches - mean[:, None]).square().mean(dim=1) + 1e-12).sqrt()
    return torch.cat([mean, spread] if class_token is None else [class_token, mean, spread], dim=1)


def _resampling(length: int, size: int) -> Tensor:
    """[size, length]: antialiased bicubic resizing as a matrix, which every ONNX runtime computes alike."""
    return interpolate(torch.eye(length)[None, None], (size, length), mode="bicubic", antialias=True)[0, 0]


def joined_encoder(network: Joined, images: ImageSet) -> Encoder:
    """It reads files as these images were read, with every band, and frames them as the teacher does."""
    specialist = None if network.specialist is None else network.specialist.spec
    own = {
        "backbone": JOINED,
        "architecture": _architecture(network, network.teacher.spec, specialist),
        "channels": images.channels,
        "mean": (0.0,) * images.channels,
        "std": (1.0,) * images.channels,
        "heads": (),
        "small_stem": False,
        "fixed_statistics": True,
    }
    spec = network.teacher.spec.model_copy(update=own).fitted_on(images)
    return Encoder(spec, network=network, family=JoinedBackbone(JOINED))


def build_encoder(spec: EncoderSpec) -> Encoder:
    """The encoder of any stored spec, joined or not. Its weights are still to be loaded."""
    return Encoder(spec, family=family_of(spec))


def family_of(spec: EncoderSpec) -> Backbone:
    return JoinedBackbone(JOINED) if spec.backbone == JOINED else backbone_named(spec.backbone)


def _architecture(network: Joined, teacher: EncoderSpec, specialist: EncoderSpec | None) -> dict[str, Any]:
    # These are stored only where they are set, so that other encoders keep their place in the cache.
    for_numbers = {
        "measures": network.teacher.measures,
        "keeps_lengths": not all(projection.unit for _, projection in network.named_projections),
    }
    return {
        "teacher": teacher.model_dump(mode="json"),
        "bands": network.bands,
        "layers": network.layers,
        "specialist": specialist and specialist.model_dump(mode="json"),
        "projections": {name: projection.shape for name, projection in network.projections.items()},
    } | {name: True for name, is_set in for_numbers.items() if is_set}


class JoinedBackbone(Backbone):
    @classmethod
    def builds(cls, name: str) -> bool:
        return name == JOINED

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        stored = spec.architecture
        teacher = build_encoder(EncoderSpec.model_validate(stored["teacher"]))
        teacher = teacher.for_measuring() if stored.get("measures") else teacher
        specialist = stored["specialist"] and build_encoder(EncoderSpec.model_validate(stored["specialist"]))
        unit = not stored.get("keeps_lengths")
        projections = {
            name: Projection(torch.zeros(shape[0]), torch.zeros(shape) if len(shape) == 2 else None, unit=unit)
            for name, shape in stored["projections"].items()
        }
        network = Joined(teacher, stored["bands"], specialist, projections, stored.get("layers"))
        if stored.get("layers") is None:
            network.layers = None
            watch_layers(teacher)
        return network

    def known_dim(self, network: nn.Module, size: int) -> int | None:
        assert isinstance(network, Joined)
        if not network.projections or size != network.teacher.spec.size:
            return None
        return sum(projection.shape[-1] for _, projection in network.named_projections)

    def num_layers(self, network: nn.Module) -> int:
        assert isinstance(network, Joined)
        return network.teacher.num_layers

    def num_prefix_tokens(self, network: nn.Module) -> int:
        assert isinstance(network, Joined)
        return network.teacher.num_prefix_tokens

    def forward_intermediates(
        self, network: nn.Module, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        """The layers are the teacher's. The encoder makes the embedding in a pass of its own."""
        assert isinstance(network, Joined)
        return None, network.teacher.intermediates(images[:, network.bands], indices, norm=norm)

    def resize(self, network: nn.Module, size: int) -> None:
        assert isinstance(network, Joined)
        network.teacher = network.teacher.variant(size=size)
        network.prepare_for(size)

    def parts(self, network: nn.Module, dim: int) -> list[Part]:
        """A classifier weighs them by its labels. Those have shaped a student, so it and its teacher are one part."""
        assert isinstance(network, Joined)
        if "teacher" in network.projections:
            return [Part(JOINED, dim)]
        return [Part(name, each.shape[-1]) for name, each in network.named_projections] or [Part(JOINED, dim)]

    def cacheable(self, network: nn.Module) -> bool:
        assert isinstance(network, Joined)
        return network.teacher.cacheable

    def stored(self, spec: EncoderSpec, network: nn.Module) -> tuple[EncoderSpec, dict[str, Tensor]]:
        assert isinstance(network, Joined)
        weights = {f"projections.{name}": each for name, each in network.projections.state_dict().items()}
        specs = {}
        for role, encoder in (("teacher", network.teacher), ("specialist", network.specialist)):
            if encoder is not None:
                specs[role], own = encoder.family.stored(encoder.spec, encoder.backbone)
                weights |= {f"{role}.backbone.{name}": each for name, each in own.items()}
        architecture = _architecture(network, specs["teacher"], specs.get("specialist"))
        return spec.model_copy(update={"architecture": architecture}), weights

    def as_timm(self, spec: EncoderSpec, network: nn.Module) -> TimmModel:
        raise InputError(
            "adapt or finetune has added layers to this model that timm cannot build. Use --format onnx, or "
            "augwise.load in Python. Only adapt --student gives a plain timm network."
        )


# The pooled inner layers of a joined encoder of format version 2.
#
# Its projections were fitted on exactly these features, which count registers as patches and take timm's layers
# before their activations in some networks. So such a file cannot be read through `Encoder.forward_intermediates`.


class _Pooled(threading.local):
    features: list[Tensor] | None = None


_POOLED = _Pooled()


def watch_layers(encoder: Encoder) -> None:
    """Call it once, before `released_features`."""
    layers = _layers(encoder.backbone)
    layers = layers[len(layers) // 4 :]
    step = max(1, math.ceil(len(layers) / _MOST_LAYERS))
    for layer in layers[::-step]:
        layer.register_forward_hook(_pool)


def released_features(encoder: Encoder, images: Tensor) -> Tensor:
    """The embedding, and then the pooled layers."""
    pooled: list[Tensor] = []
    _POOLED.features = pooled
    try:
        embeddings = encoder(images)
    finally:
        _POOLED.features = None
    return torch.cat([embeddings, *pooled], dim=1)


def _layers(network: nn.Module) -> list[nn.Module]:
    if isinstance(network, Dinov2 | TransformersModel):
        return layers_of(network)
    info = getattr(network, "feature_info", [])
    try:
        return [network.get_submodule(stage["module"]) for stage in getattr(info, "info", info)]
    except AttributeError:  # a few of timm's networks name layers that only their feature extractors have
        return []


def _pool(layer: nn.Module, inputs: Any, output: Any) -> None:
    if _POOLED.features is None:
        return
    output = output if isinstance(output, Tensor) else output[0]
    if output.ndim == 4:
        channels_last = output.shape[1] == output.shape[2] != output.shape[3]
        tokens = output.flatten(1, 2) if channels_last else output.flatten(2).transpose(1, 2)
    else:
        tokens = layer_norm(output, output.shape[-1:], eps=1e-6)
    has_class_token = output.ndim == 3 and math.isqrt(tokens.shape[1]) ** 2 != tokens.shape[1]
    patches = tokens[:, int(has_class_token) :]
    mean = patches.mean(dim=1)
    spread = ((patches - mean[:, None]).square().mean(dim=1) + 1e-12).sqrt()
    _POOLED.features.append(torch.cat([tokens[:, 0] if has_class_token else mean, spread], dim=1))
