"""The encoder of LooC++: one trunk, and a last stage for each space, whose features are concatenated."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from augwise.models.backbones.base import Backbone
from augwise.models.spec import EncoderSpec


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
