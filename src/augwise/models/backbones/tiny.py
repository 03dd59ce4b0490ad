"""`tiny`: a backbone designed for what a CPU can train in minutes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, unfold

from augwise.models.backbones.base import Backbone, Intermediate, run_layers
from augwise.models.spec import EncoderSpec
from augwise.numerics import whitening
from augwise.views.ops import SMALLEST_SIZE

TINY = "tiny"
_TRAINING_SIZE = 32
_PATCH = 4  # the side of the first layer's filters
_FILTERS = 16  # the principal components of a patch that are kept
_FEATURES = 512  # as many as a ResNet-18 gives
# Components of a patch with less variance than this are not amplified further.
_WHITENING_FLOOR = 3e-3
# The same for the features. 0.1 gives one more point of kNN, but brings back much that training taught to ignore.
_DECORRELATION_FLOOR = 0.5
_MOST_PATCHES = 100_000
_ROOT_FLOOR = 0.01  # the root is infinitely steep at zero


class Whitening(nn.Module):
    """A fixed first layer: the principal components of the data's patches, at equal variance, in both signs.

    Raw patches are nearly all brightness, and a learnt first layer spends much of a short run undoing that.
    This one needs no backward pass either.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(2 * _FILTERS, channels, _PATCH, _PATCH) / _PATCH)

    def fit(self, images: Tensor) -> None:
        """From normalised images [N,C,H,W]."""
        per_image = images[0, 0].numel() // _PATCH**2
        patches = unfold(images[: max(1, _MOST_PATCHES // per_image)], _PATCH, stride=_PATCH)
        patches = patches.transpose(1, 2).flatten(0, 1).double()
        filters = whitening(patches.T @ patches / len(patches), _WHITENING_FLOOR).T[-_FILTERS:]
        self.filters.copy_(torch.cat([filters, -filters]).view(self.filters.shape))

    def forward(self, images: Tensor) -> Tensor:
        return conv2d(images, self.filters, stride=2, padding=1).relu_()


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.unit = _unit(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.unit(features)


class _Pooling(nn.Module):
    """The mean over positions. Its square root keeps a few strong features from outweighing many weak ones."""

    def __init__(self, root: bool) -> None:
        super().__init__()
        self.root = root

    def forward(self, features: Tensor) -> Tensor:
        # `mean` would write out its gradient, and channels first, which costs an eighth of a step on a CPU.
        means = features.movedim(1, -1).sum(dim=(1, 2)) / (features.shape[2] * features.shape[3])
        return (means + _ROOT_FLOOR).sqrt() if self.root else means


class Decorrelation(nn.Module):
    """A fixed last layer that evens out the features' principal components, without losing any.

    A few broad components would otherwise decide every cosine. Like BatchNorm's running statistics,
    it is measured on images, and used in evaluation mode only.
    """

    matrix: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.eye(features))

    def reset(self) -> None:
        nn.init.eye_(self.matrix)

    def fit(self, features: Tensor) -> None:
        """From standardised features [N,D]."""
        covariance = (features.T @ features).cpu().double() / len(features)
        self.matrix.copy_(whitening(covariance, _DECORRELATION_FLOOR, symmetric=True))

    def forward(self, features: Tensor) -> Tensor:
        return features if self.training else features @ self.matrix


class Tiny(nn.Module):
    """If `mirrored`, an embedding is the mean of the image's and its mirror image's. Training sees each view once."""

    def __init__(self, channels: int, root: bool = False, mirrored: bool = False) -> None:
        super().__init__()
        self.mirrored = mirrored
        self.finished = True
        self.stem = Whitening(channels)
        self.early = nn.Sequential(_unit(2 * _FILTERS, 64, stride=2), _Residual(64))
        self.last = nn.Sequential(
            _unit(64, 128, stride=2),
            _unit(128, _FEATURES, kernel=1),
            _Pooling(root),
            # Pooled ReLU outputs are all positive, and their common mean would dominate every cosine.
            nn.BatchNorm1d(_FEATURES, affine=False),
            Decorrelation(_FEATURES),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.with_mirror_image(self.last(self.early(self.stem(images))), images)

    @property
    def layers(self) -> list[nn.Module]:
        return [self.stem, self.early, self.last[:2]]

    def with_mirror_image(self, features: Tensor, images: Tensor) -> Tensor:
        if self.mirrored and self.finished and not self.training:
            return (features + self.last(self.early(self.stem(images.flip(3))))) / 2
        return features


class TinyBackbone(Backbone):
    made_for_cpus = own_baseline = True

    @classmethod
    def builds(cls, name: str) -> bool:
        return name == TINY

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        return Tiny(spec.channels, **spec.architecture)

    def architecture_to_train(self, earlier: dict[str, Any] | None, pooling: str | None, flips: bool) -> dict[str, Any]:
        power = pooling == "power" if pooling else earlier is None or earlier.get("root", False)
        return {"root": True, "mirrored": flips} if power else {}

    def training_size(self, image_size: int, on_cpu: bool) -> int:
        return min(max(image_size, SMALLEST_SIZE), _TRAINING_SIZE)

    def num_layers(self, network: nn.Module) -> int:
        assert isinstance(network, Tiny)
        return len(network.layers)

    def forward_intermediates(
        self, network: nn.Module, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        assert isinstance(network, Tiny)
        features, layers = run_layers(network.layers, network.last[2:], images, indices, stop_early)
        return None if features is None else network.with_mirror_image(features, images), layers

    def split_last_stage(self, network: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
        assert isinstance(network, Tiny)
        return nn.Sequential(network.stem, network.early), nn.Sequential(network.last)

    def start_training(self, network: nn.Module, images: Callable[[], Tensor]) -> None:
        next(layer for layer in network.modules() if isinstance(layer, Whitening)).fit(images())

    def finish_training(self, network: nn.Module, features: Callable[[], Tensor] | None) -> None:
        if isinstance(network, Tiny):
            network.finished = features is not None
        layers = _decorrelations(network)
        for layer in layers:
            layer.reset()
        for layer, part in zip(layers, features().chunk(len(layers), dim=1) if features else (), strict=False):
            layer.fit(part)

    def few_label_basis(self, network: nn.Module) -> Tensor:
        """It undoes the decorrelation: a few labels do best along the broad directions."""
        return torch.block_diag(*(layer.matrix.cpu().inverse() for layer in _decorrelations(network)))


def _decorrelations(network: nn.Module) -> list[Decorrelation]:
    """One for each space of looc++."""
    return [layer for layer in network.modules() if isinstance(layer, Decorrelation)]
