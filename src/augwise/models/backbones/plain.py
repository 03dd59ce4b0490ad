"""`plain`: four convolutions and a mean. It is the control for whatever `tiny`'s design may add to a result."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from augwise.models.backbones.base import Backbone, Intermediate, run_layers
from augwise.models.spec import EncoderSpec

PLAIN = "plain"
_TRAINING_SIZE = 32
# Channels, kernel and stride.
_LAYERS = ((32, 4, 2), (64, 3, 2), (128, 3, 2), (256, 3, 1))
_MODULES_PER_LAYER = 3  # a convolution, its BatchNorm and a ReLU


def plain_network(channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, kernel, stride in _LAYERS:
        layers += [nn.Conv2d(channels, width, kernel, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class PlainBackbone(Backbone):
    own_baseline = True

    @classmethod
    def builds(cls, name: str) -> bool:
        return name == PLAIN

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        return plain_network(spec.channels)

    def training_size(self, image_size: int, on_cpu: bool) -> int:
        return _TRAINING_SIZE

    def num_layers(self, network: nn.Module) -> int:
        return len(_LAYERS)

    def forward_intermediates(
        self, network: nn.Module, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        modules = list(network.children())
        end = len(_LAYERS) * _MODULES_PER_LAYER
        starts = range(0, end, _MODULES_PER_LAYER)
        layers = [nn.Sequential(*modules[start : start + _MODULES_PER_LAYER]) for start in starts]
        return run_layers(layers, nn.Sequential(*modules[end:]), images, indices, stop_early)
