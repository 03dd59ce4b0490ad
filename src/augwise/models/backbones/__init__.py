"""One file per source of networks. Each has a `Backbone`, and a line here."""

from __future__ import annotations

from augwise.models.backbones.base import Backbone
from augwise.models.backbones.huggingface import HuggingFaceBackbone
from augwise.models.backbones.module import ModuleBackbone
from augwise.models.backbones.plain import PlainBackbone
from augwise.models.backbones.timm import TimmBackbone
from augwise.models.backbones.tiny import TinyBackbone

# timm's is last, as it builds any other name. `joined` is absent: it is made of encoders, so the registry builds it.
BACKBONES: tuple[type[Backbone], ...] = (
    TinyBackbone,
    PlainBackbone,
    HuggingFaceBackbone,
    ModuleBackbone,
    TimmBackbone,
)


def backbone_named(name: str) -> Backbone:
    source = next(backbone for backbone in BACKBONES if backbone.builds(name))
    return source(name)
