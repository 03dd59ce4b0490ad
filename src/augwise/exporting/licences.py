"""The pretrained models inside an encoder, and their licences as far as this machine knows them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from augwise.exporting.instructions import public_name
from augwise.models import hub
from augwise.models.backbones import huggingface, timm
from augwise.models.spec import EncoderSpec

# Only a model's weights and configs are downloaded, so the default model's card is seldom at hand.
_KNOWN = {f"facebook/dinov2-{size}": "apache-2.0" for size in ("small", "base", "large", "giant")}
_MODEL_CARD = "README.md"
# The hub's cache keeps OWNER/NAME in such a folder.
_CACHED_FOLDER = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots")


class Pretrained(NamedTuple):
    name: str
    licence: str | None
    page: str | None = None


def pretrained_models(spec: EncoderSpec) -> list[Pretrained]:
    inner = [EncoderSpec.model_validate(each) for each in spec.architecture.values() if _is_spec(each)]
    if inner:
        return list(dict.fromkeys(model for each in inner for model in pretrained_models(each)))
    if not spec.fixed_statistics and not is_student(spec):  # it was trained from random weights
        return []
    for prefix in (huggingface.PREFIX, timm.HUB, timm.FOLDER):
        if spec.backbone.startswith(prefix):
            return [_published(spec.backbone, spec.backbone.removeprefix(prefix))]
    return _of_timm(spec.backbone)


def is_student(spec: EncoderSpec) -> bool:
    """It started from timm's weights, and learnt to copy a larger model that its file does not name."""
    return bool(spec.architecture.get("outputs"))


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and {"backbone", "stored_side"} <= value.keys()


def _published(backbone: str, place: str) -> Pretrained:
    in_cache = _CACHED_FOLDER.search(place)
    if in_cache:
        place = "/".join(in_cache.groups())
    elif public_name(backbone) != backbone:
        return Pretrained(public_name(backbone), _licence_in(Path(place, _MODEL_CARD)))
    repository = place.partition("@")[0]
    licence = _licence_in(hub.cached(place, _MODEL_CARD)) or _KNOWN.get(repository)
    return Pretrained(place, licence, f"https://huggingface.co/{repository}")


def _licence_in(card: Path | None) -> str | None:
    if card is None or not card.is_file():
        return None
    found = re.search(r"^license: *(\S+)", card.read_text("utf-8", errors="replace"), re.MULTILINE)
    return found and found[1]


def _of_timm(name: str) -> list[Pretrained]:
    from timm.models import get_pretrained_cfg, is_model

    published = get_pretrained_cfg(name) if is_model(name) else None
    if published is None:
        return []
    page = f"https://huggingface.co/{published.hf_hub_id}" if published.hf_hub_id else None
    return [Pretrained(name, published.license, page)]
