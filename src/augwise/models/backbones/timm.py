"""timm's networks: by name, from the hub (`timm:hf-hub:...`), or from a folder. timm is imported only when needed."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from augwise.errors import InputError, ModelUnavailableError, unknown
from augwise.models import hub
from augwise.models.backbones.base import Backbone, Intermediate, TimmModel
from augwise.models.backbones.plain import PLAIN
from augwise.models.backbones.tiny import TINY
from augwise.models.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec
from augwise.progress import Progress

PREFIX, HUB, FOLDER = "timm:", "hf-hub:", "local-dir:"
_SMALLEST_SIZE, _CPU_SIZE = 32, 64
_RESNET_HALVES = ("conv1 bn1 act1 maxpool layer1 layer2 layer3", "layer4 global_pool")
# These modules' transformers can resample their position embedding for each batch, which multi-crop needs.
_ANY_SIZE = ["vision_transformer"]


class TimmBackbone(Backbone):
    own_baseline = True

    def __init__(self, name: str) -> None:
        import timm

        super().__init__(name)
        self._listed = not name.startswith((HUB, FOLDER))
        if self._listed and not timm.is_model(name):
            raise unknown("backbone", name, [TINY, PLAIN, *timm.list_models()])

    @classmethod
    def builds(cls, name: str) -> bool:
        return True

    @classmethod
    def find(cls, model: str, channels: int, progress: Progress) -> EncoderSpec | None:
        if not model.startswith(PREFIX):
            return None
        name, architecture = model.removeprefix(PREFIX).replace("hf_hub:", HUB), {}
        if (backbone := cls(name))._listed:
            published = backbone._published()
            repository = published.get("hf_hub_id")
        else:
            config = _read_config(name, progress)
            published = config.get("pretrained_cfg", config)
            architecture = {"name": config["architecture"], "model_args": config.get("model_args", {})}
            repository = name.removeprefix(HUB) if name.startswith(HUB) else None
            channels = architecture["model_args"].get("in_chans", channels)
        if repository:
            with suppress(ModelUnavailableError):  # timm knows other places, and `build` explains a failure
                hub.fetch(repository, hub.WEIGHTS, progress)
        return EncoderSpec.pretrained(
            published.get("input_size", (224,))[-1],
            published.get("crop_pct") or 0.875,
            channels,
            published.get("mean", IMAGENET_MEAN),
            published.get("std", IMAGENET_STD),
            backbone=name,
            architecture=architecture,
            crop_mode="center" if published.get("crop_mode", "center") == "center" else "squash",
            interpolation="bilinear" if published.get("interpolation") == "bilinear" else "bicubic",
        )

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        import timm

        name, arguments = self._arguments(spec)
        if timm.models.is_model_in_modules(name, _ANY_SIZE):
            arguments = {"dynamic_img_size": True} | arguments
        try:
            outputs = spec.architecture.get("outputs", 0)  # a student's embedding comes from timm's linear head
            network = timm.create_model(self.name if pretrained else name, pretrained, **arguments, num_classes=outputs)
        except Exception as error:  # the hub, the network and each architecture fail in their own ways
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            problem = f"timm cannot provide {self.name} at {spec.size} px: {cause}"
            if pretrained:
                raise ModelUnavailableError(
                    f"{problem} Check the name and the connection to huggingface.co. Offline, give a folder that "
                    "holds the model's config.json and model.safetensors."
                ) from None
            raise InputError(f"{problem} Try another --size.") from None
        if spec.small_stem:
            _shrink_stem(network, spec.channels)
        return network

    def _arguments(self, spec: EncoderSpec) -> tuple[str, dict[str, Any]]:
        name = spec.architecture.get("name", self.name)
        sized = {"img_size": spec.size} if TimmBackbone(name)._published().get("fixed_input_size") else {}
        given = {key: value for key, value in spec.architecture.get("model_args", {}).items() if key != "num_classes"}
        return name, given | {"in_chans": spec.channels} | sized

    def _published(self) -> dict[str, Any]:
        import timm

        try:
            return (timm.models.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()).to_dict()
        except RuntimeError:
            raise unknown("timm weights", self.name, timm.list_pretrained(self.name.split(".")[0] + ".*")) from None

    def training_size(self, image_size: int, on_cpu: bool) -> int:
        """As large as the images and the network allow, and no larger than the machine can afford."""
        published = self._published()
        if published["fixed_input_size"]:
            return published["input_size"][-1]
        return max(_SMALLEST_SIZE, min(image_size // 32 * 32, _CPU_SIZE if on_cpu else published["input_size"][-1]))

    @property
    def has_small_stem(self) -> bool:
        import timm

        return timm.models.is_model_in_modules(self.name, ["resnet"])

    def resize(self, network: nn.Module, size: int) -> None:
        if callable(set_input_size := getattr(network, "set_input_size", None)):
            set_input_size(img_size=(size, size))

    def num_layers(self, network: nn.Module) -> int:
        return len(getattr(network, "feature_info", [])) if hasattr(network, "forward_intermediates") else 0

    def num_prefix_tokens(self, network: Any) -> int:
        gives_them = self.num_layers(network) and _accepts(network.forward_intermediates, "return_prefix_tokens")
        return getattr(network, "num_prefix_tokens", 0) if gives_them else 0

    def forward_intermediates(
        self, network: Any, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        options = {"indices": list(indices), "norm": norm}
        if self.num_prefix_tokens(network):
            options["return_prefix_tokens"] = True
        if stop_early:
            features = None
            outputs = network.forward_intermediates(images, **options, stop_early=True, intermediates_only=True)
        else:
            last, outputs = network.forward_intermediates(images, **options)
            features = network.forward_head(last)
        return features, [_intermediate(network, output) for output in outputs]

    def split_last_stage(self, network: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
        import timm

        if not isinstance(network, timm.models.ResNet):
            return super().split_last_stage(network)
        trunk, last = (nn.Sequential(*map(network.get_submodule, names.split())) for names in _RESNET_HALVES)
        return trunk, last

    def as_timm(self, spec: EncoderSpec, network: nn.Module) -> TimmModel:
        if spec.small_stem:
            raise InputError(
                "timm cannot build a ResNet with a small stem. Use --format onnx, or augwise.load in Python; "
                "or train with --stem standard."
            )
        name, arguments = self._arguments(spec)
        return TimmModel(name.split(".")[0], arguments, network.state_dict())


def _accepts(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def _intermediate(network: nn.Module, output: Tensor | tuple[Tensor, Tensor]) -> Intermediate:
    if isinstance(output, Tensor):
        return Intermediate(output)
    patches, prefix = output
    if not getattr(network, "has_class_token", getattr(network, "cls_token", None) is not None):
        return Intermediate(patches, None, prefix)
    return Intermediate(patches, prefix[:, 0], prefix[:, 1:] if prefix.shape[1] > 1 else None)


def _read_config(name: str, progress: Progress) -> dict[str, Any]:
    if name.startswith(HUB):
        file = hub.fetch(name.removeprefix(HUB), hub.CONFIG, progress)
    else:
        file = Path(name.removeprefix(FOLDER), hub.CONFIG)
    with suppress(OSError, ValueError):
        if file and "architecture" in (config := json.loads(file.read_bytes())):
            return config
    raise InputError(f"{name} has no {hub.CONFIG} that timm wrote. Check the name, or give it without '{PREFIX}'.")


def _shrink_stem(resnet: nn.Module, channels: int) -> None:
    """The usual stem divides the image size by four, which leaves too little of a small image."""
    stem = resnet.get_submodule("conv1")
    if isinstance(stem, nn.Conv2d):
        resnet.conv1 = nn.Conv2d(channels, stem.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(resnet.conv1.weight, mode="fan_out", nonlinearity="relu")
    else:
        next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d)).stride = (1, 1)
    resnet.maxpool = nn.Identity()
