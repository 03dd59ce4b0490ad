"""Vision models saved by transformers, on the hub or in a folder. No code that comes with a model is ever run."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from augwise.errors import InputError
from augwise.models import hub
from augwise.models.backbones import dinov2, timm
from augwise.models.backbones.base import Backbone, Intermediate, TimmModel
from augwise.models.backbones.transformers_model import TransformersModel, import_transformers
from augwise.models.spec import HF, IMAGENET_MEAN, IMAGENET_STD, EncoderSpec
from augwise.models.weights import load_weights, skipping_init
from augwise.progress import Progress
from augwise.storage.tensors import read_plain_tensors

PREFIX = HF
_PREPROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"  # where transformers 5 keeps that of a model of images and text
_SHARDS = "model.safetensors.index.json"
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?"
_USUAL_SIZE = 224  # of a model that does not say
_PIL_BILINEAR = 2
_CONVNEXT_CROPS_BELOW = 384  # its processor squashes larger images


class HuggingFaceBackbone(Backbone):
    @classmethod
    def builds(cls, name: str) -> bool:
        return name.startswith(PREFIX)

    @classmethod
    def find(cls, model: str, channels: int, progress: Progress) -> EncoderSpec | None:
        place = model.removeprefix(PREFIX)
        local = (Path(place).expanduser() / hub.CONFIG).is_file()
        on_hub = re.fullmatch(_HUB_NAME, place) and not Path(place.partition("/")[0]).exists()
        if not (local or on_hub or model.startswith(PREFIX)):
            return None
        backbone = cls(PREFIX + (str(Path(place).expanduser().absolute()) if local else place))
        config = backbone._read(hub.CONFIG, progress)
        if "architecture" in config:
            name = (timm.FOLDER if local else timm.HUB) + backbone._place
            return timm.TimmBackbone.find(timm.PREFIX + name, channels, progress)
        if "model_type" not in config:
            raise InputError(f"{place} has no {hub.CONFIG} that transformers or timm wrote. Give another model.")
        config = config.get("vision_config") or config
        if not dinov2.is_dinov2(config):
            import_transformers(place)  # before a download that could not be used
        preprocessor = backbone._preprocessor(progress)
        backbone._weight_files(progress)
        return backbone._spec(preprocessor, config)

    def _spec(self, preprocessor: dict[str, Any], config: dict[str, Any]) -> EncoderSpec:
        channels = config.get("num_channels", 3)
        settings = _preprocessing(preprocessor, config)
        return EncoderSpec.pretrained(**settings, channels=channels, backbone=self.name, architecture=config)

    def spec_without_processor(self, config: dict[str, Any]) -> EncoderSpec:
        """As augwise 0.1 read a model, which overlooked its processor_config.json."""
        return self._spec(self._read(_PREPROCESSOR, Progress()) if self._at_hand(_PREPROCESSOR) else {}, config)

    @property
    def _place(self) -> str:
        return self.name.removeprefix(PREFIX)

    def folder(self) -> Path | None:
        config = self._file(hub.CONFIG, Progress())
        return config and config.parent

    def _file(self, name: str, progress: Progress) -> Path | None:
        if not Path(self._place).is_absolute():
            return hub.fetch(self._place, name, progress)
        return file if (file := Path(self._place, name)).is_file() else None

    def _read(self, name: str, progress: Progress) -> dict[str, Any]:
        file = self._file(name, progress)
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {file}: {error}. Download or save the model again.") from None

    def _at_hand(self, name: str) -> bool:
        """Whether the file can be had without asking the hub."""
        if Path(self._place).is_absolute():
            return Path(self._place, name).is_file()
        return hub.cached(self._place, name) is not None

    def _preprocessor(self, progress: Progress) -> dict[str, Any]:
        def read(name: str) -> dict[str, Any]:
            settings = self._read(name, progress)
            return settings.get("image_processor", {}) if name == _PROCESSOR else settings

        # If a folder has both, transformers reads the first.
        at_hand = [name for name in (_PROCESSOR, _PREPROCESSOR) if self._at_hand(name)]
        lacking = f"{self._place} has no {_PREPROCESSOR}"
        try:
            for name in (*at_hand, _PREPROCESSOR, _PROCESSOR):
                if settings := read(name):
                    return settings
        except hub.OfflineError:
            lacking = f"This machine is offline, and its copy of {lacking}"
        progress.notice("no-preprocessor", f"{lacking}, so its images are normalised as ImageNet's are.")
        return {}

    def _weight_files(self, progress: Progress) -> list[Path]:
        if self._at_hand(hub.WEIGHTS) or not self._at_hand(_SHARDS):
            whole = self._file(hub.WEIGHTS, progress)
            if whole:
                return [whole]
        names = set(self._read(_SHARDS, progress).get("weight_map", {}).values())
        shards = [file for name in sorted(names) if (file := self._file(name, progress))]
        if not shards or len(shards) < len(names):
            raise InputError(
                f"{self._place} has no whole {hub.WEIGHTS}, and augwise unpickles no other weights. "
                "Load it with transformers, write it with save_pretrained, and give that folder."
            )
        return shards

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        files = self._weight_files(Progress()) if pretrained else []
        weights = {key: tensor for file in files for key, tensor in read_plain_tensors(file).items()}
        if not dinov2.is_dinov2(spec.architecture):
            return TransformersModel(self._place, spec.architecture, weights)
        if not pretrained:
            return dinov2.Dinov2(spec.architecture)
        with skipping_init():
            network = dinov2.Dinov2(spec.architecture)
        load_weights(network, dinov2.timm_weights(weights), self._place, "Download or save the model again.")
        return network

    def known_dim(self, network: nn.Module, size: int) -> int | None:
        return network.dim if isinstance(network, dinov2.Dinov2) and size >= network.patch_size else None

    def num_layers(self, network: nn.Module) -> int:
        assert isinstance(network, dinov2.Dinov2 | TransformersModel)
        return network.num_layers

    def num_prefix_tokens(self, network: nn.Module) -> int:
        assert isinstance(network, dinov2.Dinov2 | TransformersModel)
        return network.num_prefix_tokens

    def forward_intermediates(
        self, network: nn.Module, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        assert isinstance(network, dinov2.Dinov2 | TransformersModel)
        return network.forward_intermediates(images, indices, norm, stop_early)

    def as_timm(self, spec: EncoderSpec, network: nn.Module) -> TimmModel:
        if not isinstance(network, dinov2.Dinov2):
            return super().as_timm(spec, network)
        arguments = dinov2.timm_arguments(spec.architecture) | {"img_size": spec.size}
        positions = network.positions(*[spec.size // arguments["patch_size"]] * 2)
        return TimmModel("vit_small_patch14_dinov2", arguments, network.state_dict() | {"pos_embed": positions})


def _preprocessing(processor: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """An image processor's settings, in timm's terms."""

    def pixels(size: Any) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    asked = processor.get("size") or min(config.get("image_size", _USUAL_SIZE), _USUAL_SIZE)
    if "max_num_patches" in processor:  # NaFlex
        asked = math.isqrt(processor["max_num_patches"]) * processor["patch_size"]
    size = pixels(asked)
    fraction = 1.0
    crops = isinstance(asked, dict) and "shortest_edge" in asked
    if processor.get("do_center_crop") and processor.get("crop_size"):
        cropped = pixels(processor["crop_size"])
        fraction = cropped / size
        crops = crops or isinstance(asked, int)
        size = cropped
    elif processor.get("crop_pct") and size < _CONVNEXT_CROPS_BELOW:
        fraction = processor["crop_pct"]
        crops = True
    normalised = processor.get("do_normalize", True)
    return {
        "size": size,
        "crop_fraction": fraction,
        "crop_mode": "center" if crops else "squash",
        "interpolation": "bilinear" if processor.get("resample", _PIL_BILINEAR) == _PIL_BILINEAR else "bicubic",
        "mean": processor.get("image_mean", IMAGENET_MEAN) if normalised else (0.0,),
        "std": processor.get("image_std", IMAGENET_STD) if normalised else (1.0,),
    }
