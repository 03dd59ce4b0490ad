"""timm's networks: by name, from the hub (`timm:hf-hub:...`), or from a folder. timm is imported only when needed."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from augwise.errors import InputError, ModelUnavailableError, unknown
from augwise.models import hub
from augwise.models.backbones.base import Backbone, Intermediate, TimmModel
from augwise.models.backbones.plain import PLAIN
from augwise.models.backbones.tiny import TINY
from augwise.models.spec import FOLDER, IMAGENET_MEAN, IMAGENET_STD, EncoderSpec
from augwise.models.weights import misfits
from augwise.progress import Progress

PREFIX = "timm:"
HUB = "hf-hub:"
_SMALLEST_SIZE = 32  # most networks halve an image five times
_CPU_SIZE = 64  # the largest at which a CPU trains in minutes
_WEIGHT_FILES = (hub.WEIGHTS, "pytorch_model.bin")  # timm reads the second without running any code in it
_CLASSIFIERS = ("head.", "head_dist.", "fc.", "classifier.")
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
        name = model.removeprefix(PREFIX).replace("hf_hub:", HUB)
        backbone = cls(name)
        architecture = {}
        if backbone._listed:
            published = backbone._published()
            if published.get("hf_hub_id"):
                with suppress(hub.OfflineError):  # timm knows other places, and `build` explains a failure
                    hub.fetch(published["hf_hub_id"], hub.WEIGHTS, progress)
        else:
            config = _read_config(name, progress)
            published = config.get("pretrained_cfg", config)
            given = config.get("model_args", {})
            file = _weight_file(name, progress)
            implied = implied_arguments(config["architecture"], _read_weights(file)) if file else {}
            architecture = {"name": config["architecture"], "model_args": implied | given}
            channels = given.get("in_chans", channels)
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
        if "mlp_layer" in arguments:  # a class, which is stored by its name
            arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
        outputs = spec.architecture.get("outputs", 0)  # a student's embedding comes from timm's linear head
        try:
            if not pretrained:
                network = timm.create_model(name, False, **arguments, num_classes=outputs)
            elif self._listed:
                if file := self._cached_file():
                    arguments["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
                network = timm.create_model(self.name, True, **arguments, num_classes=outputs)
            else:
                network = self._load_unlisted(name, arguments, outputs)
        except InputError:
            raise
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

    def folder(self) -> Path | None:
        file = self._cached_file() if self._listed else _weight_file(self.name, Progress())
        return file and file.parent

    def _cached_file(self) -> Path | None:
        """Given this, timm does not ask the hub for newer weights."""
        published = self._published()
        if not published.get("hf_hub_id") or published.get("hf_hub_filename"):
            return None
        return hub.cached(published["hf_hub_id"], hub.WEIGHTS)

    def _load_unlisted(self, architecture: str, arguments: dict[str, Any], outputs: int) -> nn.Module:
        """Of a model whose own config.json names its architecture, which may not be all that its weights need."""
        import timm

        file = _weight_file(self.name, Progress())
        if file is None:
            return timm.create_model(self.name, True, **arguments, num_classes=outputs)
        source = FOLDER + str(file.parent)
        weights = _read_weights(file)
        weights = {name: each for name, each in weights.items() if not name.startswith(_CLASSIFIERS)}
        try:
            network = timm.create_model(source, True, **arguments, num_classes=outputs)
            # timm overlooks keys that do not fit when it drops a classifier, but not when it keeps it.
            if weights.keys() != {name for name in network.state_dict() if not name.startswith(_CLASSIFIERS)}:
                timm.create_model(source, True, **arguments)
        except (RuntimeError, AssertionError):
            found = misfits(timm.create_model(architecture, **arguments, num_classes=0), weights)
            if not found:
                raise
            raise InputError(
                f"The weights of {self.name} do not fit timm's {architecture} ({found}). Its model card should name "
                f'the arguments that it needs. Put them under "model_args" in the {hub.CONFIG} of a copy of its '
                "folder, and give that folder."
            ) from None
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
        if "mlp_layer" in arguments:
            return super().as_timm(spec, network)  # a config.json cannot name a class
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


def _weight_file(name: str, progress: Progress) -> Path | None:
    if name.startswith(FOLDER):
        files = [Path(name.removeprefix(FOLDER), each) for each in _WEIGHT_FILES]
        return next((file for file in files if file.is_file()), None)
    repository = name.removeprefix(HUB)
    at_hand = [hub.cached(repository, each) for each in _WEIGHT_FILES]
    fetched = (hub.fetch(repository, each, progress) for each in _WEIGHT_FILES)
    return next(filter(None, chain(at_hand, fetched)), None)


def _read_weights(file: Path) -> dict[str, Tensor]:
    import timm

    try:
        return timm.models.load_state_dict(str(file), weights_only=True)
    except Exception:  # each of the two formats fails in many ways
        raise InputError(f"Cannot read {file} as plain weights. Download or save the model again.") from None


def implied_arguments(architecture: str, weights: dict[str, Tensor]) -> dict[str, Any]:
    """What the weights of a vision transformer show of its arguments. UNI's and Virchow's configs leave these out."""
    import timm

    if not timm.models.is_model_in_modules(architecture, ["vision_transformer"]):
        return {}
    arguments: dict[str, Any] = {}
    if "blocks.0.ls1.gamma" in weights:
        arguments["init_values"] = 1.0  # any value makes the layers, and the weights replace it
    if "reg_token" in weights:
        arguments["reg_tokens"] = weights["reg_token"].shape[1]
    if "cls_token" in weights and "pos_embed" in weights:
        positions = weights["pos_embed"].shape[1]
        if math.isqrt(positions) ** 2 == positions:  # the patches alone have positions
            arguments["no_embed_class"] = True
    widening = weights.get("blocks.0.mlp.fc1.weight")
    narrowing = weights.get("blocks.0.mlp.fc2.weight")
    gated = widening is not None and narrowing is not None and widening.shape[0] == 2 * narrowing.shape[1]
    if gated and "dinov2" not in architecture:  # timm's DINOv2 is gated already
        arguments |= {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
    return arguments


def _shrink_stem(resnet: nn.Module, channels: int) -> None:
    """The usual stem divides the image size by four, which leaves too little of a small image."""
    stem = resnet.get_submodule("conv1")
    if isinstance(stem, nn.Conv2d):
        resnet.conv1 = nn.Conv2d(channels, stem.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(resnet.conv1.weight, mode="fan_out", nonlinearity="relu")
    else:
        next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d)).stride = (1, 1)
    resnet.maxpool = nn.Identity()
