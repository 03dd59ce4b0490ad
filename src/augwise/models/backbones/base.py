"""All that augwise asks of a source of networks, and the branches that LooC++ adds to one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from augwise.errors import InputError
from augwise.models.spec import EncoderSpec
from augwise.models.weights import published_weights
from augwise.progress import Progress


class Part(NamedTuple):
    """A run of an embedding's features that one network, or one space, gives."""

    name: str
    dim: int


class Intermediate(NamedTuple):
    """What one inner layer makes of a batch of images."""

    # [N,C,rows,columns]: a feature map, or a transformer's patch tokens in their places.
    patches: Tensor
    # [N,C], if the network has one.
    class_token: Tensor | None = None
    # [N,R,C]: the other tokens that stand for no place in the image, if the network has any.
    registers: Tensor | None = None

    @classmethod
    def of_tokens(cls, tokens: Tensor, grid: tuple[int, int], class_token: bool, registers: int = 0) -> Intermediate:
        """From [N,T,C]: the class token if there is one, then the registers, then the patches row by row."""
        start = int(class_token)
        return cls(
            tokens[:, start + registers :].transpose(1, 2).unflatten(2, grid),
            tokens[:, 0] if class_token else None,
            tokens[:, start : start + registers] if registers else None,
        )


@dataclass(frozen=True)
class TimmModel:
    """What `timm.create_model` needs to give the same features."""

    architecture: str
    model_args: dict[str, Any]
    weights: dict[str, Tensor]


class Backbone(ABC):
    """It holds no weights. It builds a network, from normalised images to features [N,D], and knows its ways."""

    # Training chooses small views, Muon and narrow projection heads for it.
    made_for_cpus: ClassVar[bool] = False
    # `evaluate` compares it with itself untrained. For a network that is slow or not ours, `tiny` stands in.
    own_baseline: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    @abstractmethod
    def builds(cls, name: str) -> bool:
        """Whether a spec's `backbone` is one of this source's."""

    @classmethod
    def find(cls, model: str, channels: int, progress: Progress) -> EncoderSpec | None:
        """The spec of a MODEL, if it names pretrained weights of this source. It fetches what `build` will need."""
        return None

    @abstractmethod
    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module: ...

    def folder(self) -> Path | None:
        """Where its pretrained weights lie on this machine, if that is known."""
        return None

    def training_size(self, image_size: int, on_cpu: bool) -> int:
        """The default for images of this short side."""
        return image_size

    def architecture_to_train(self, earlier: dict[str, Any] | None, pooling: str | None, flips: bool) -> dict[str, Any]:
        """`earlier` is that of the weights to start from. `flips` says that the run learns to ignore mirroring."""
        if pooling:
            raise InputError(f"Only tiny has a choice of pooling, and this is {self.name}. Leave out --pooling.")
        return earlier or {}

    @property
    def has_small_stem(self) -> bool:
        """Whether the spec's `small_stem` applies."""
        return False

    def resize(self, network: nn.Module, size: int) -> None:  # noqa: B027
        """Make the network take another image size, if it must be told."""

    def known_dim(self, network: nn.Module, size: int) -> int | None:
        """The length of an embedding, if it is sure without a forward pass that the network takes this size."""
        return None

    def num_layers(self, network: nn.Module) -> int:
        """How many inner layers `forward_intermediates` can give."""
        return 0

    def num_prefix_tokens(self, network: nn.Module) -> int:
        """How many class tokens and registers stand beside the patches."""
        return 0

    def forward_intermediates(
        self, network: nn.Module, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        """The features, and the layers at `indices`, which ascend. The features are None if the pass stopped early."""
        raise NotImplementedError

    def split_last_stage(self, network: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
        """Two halves that share the network's layers. The second ends in pooled features."""
        raise InputError(
            f"looc++ gives each head its own last stage, and {self.name} has none that augwise can split off. "
            "Use --backbone tiny or a ResNet, or --method looc."
        )

    def parts(self, network: nn.Module, dim: int) -> list[Part]:
        return [Part(self.name, dim)]

    def start_training(self, network: nn.Module, images: Callable[[], Tensor]) -> None:  # noqa: B027
        """Fit whatever a network of random weights takes from normalised images."""

    def finish_training(self, network: nn.Module, features: Callable[[], Tensor] | None) -> None:  # noqa: B027
        """Fit whatever is measured on the final features. With None, undo that."""

    def few_label_basis(self, network: nn.Module) -> Tensor | None:
        """[feature, feature]: a linear map after which a few labels are learnt better, if there is one."""
        return None

    def cacheable(self, network: nn.Module) -> bool:
        """Whether the weights and the spec alone decide the features."""
        return True

    def stored(self, spec: EncoderSpec, network: nn.Module) -> tuple[EncoderSpec, dict[str, Tensor]]:
        """A spec from which `build` makes a network that these weights fit."""
        return spec, published_weights(network)

    def as_timm(self, spec: EncoderSpec, network: nn.Module) -> TimmModel:
        raise InputError(
            f"timm has no network like {self.name}. Use --format onnx, or augwise.load in Python; "
            "or train with a timm --backbone."
        )


def run_layers(
    layers: Sequence[nn.Module], pooling: nn.Module, images: Tensor, indices: Sequence[int], stop_early: bool
) -> tuple[Tensor | None, list[Intermediate]]:
    """`forward_intermediates` of a convolutional network whose layers simply follow one another."""
    maps: list[Tensor] = []
    for layer in layers[: indices[-1] + 1] if stop_early else layers:
        maps.append(layer(maps[-1] if maps else images))
    features = None if stop_early else pooling(maps[-1])
    return features, [Intermediate(maps[index]) for index in indices]


class Branched(nn.Module):
    """`base` is the whole backbone, and gives space 0."""

    def __init__(self, family: Backbone, spec: EncoderSpec, pretrained: bool) -> None:
        super().__init__()
        self._family = family
        self.base = family.build(spec, pretrained)
        self.heads = nn.ModuleDict(
            {name: family.split_last_stage(family.build(spec, pretrained))[1] for name in spec.heads}
        )

    def keeping(self, heads: tuple[str, ...]) -> nn.Module:
        self.heads = nn.ModuleDict({name: stage for name, stage in self.heads.items() if name in heads})
        return self if self.heads else self.base

    def start_from(self, earlier: nn.Module) -> None:
        """A head that `earlier` lacks starts as its last stage. `base` is the caller's to fill."""
        known = earlier.heads if isinstance(earlier, Branched) else nn.ModuleDict()
        for name, stage in self.heads.items():
            source = known[name] if name in known else self._family.split_last_stage(base_of(earlier))[1]
            stage.load_state_dict(source.state_dict())

    def forward(self, images: Tensor) -> Tensor:
        trunk, last = self._family.split_last_stage(self.base)
        shared = trunk(images)
        return torch.cat([stage(shared) for stage in (last, *self.heads.values())], dim=1)


def base_of(network: nn.Module) -> nn.Module:
    return network.base if isinstance(network, Branched) else network
