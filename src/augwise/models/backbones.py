"""Build a backbone by name, and fill it with weights that fit. timm is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from augwise.errors import InputError, listing, unknown
from augwise.models.tiny import Tiny

TINY = "tiny"
SMALL_STEM_UP_TO = 64


@dataclass(frozen=True)
class Published:
    """How timm says that a model's images are prepared."""

    size: int
    fixed_size: bool
    crop_fraction: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def check_name(name: str) -> None:
    if name != TINY:
        import timm

        if not timm.is_model(name):
            raise unknown("backbone", name, [TINY, *timm.list_models()])


def published(name: str) -> Published:
    import timm

    check_name(name)
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        raise unknown("timm weights", name, timm.list_pretrained(name.split(".")[0] + ".*")) from None
    return Published(config.input_size[-1], config.fixed_input_size, config.crop_pct, config.mean, config.std)


def is_resnet(name: str) -> bool:
    if name == TINY:
        return False
    import timm

    return timm.models.is_model_in_modules(name, ["resnet"])


def build_backbone(name: str, channels: int, size: int, small_stem: bool, pretrained: bool = False) -> nn.Module:
    """A module from normalised images to pooled features [N,D]."""
    if name == TINY:
        return Tiny(channels)
    import timm

    sized = {"img_size": size} if published(name).fixed_size else {}
    try:
        model = timm.create_model(name, pretrained, num_classes=0, in_chans=channels, **sized)  # type: ignore[arg-type]
    except Exception as error:  # the hub, the network and each architecture fail in their own ways
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        remedy = "Check the name and the connection to huggingface.co" if pretrained else "Try another --size"
        raise InputError(f"timm cannot provide {name} at {size} px: {cause} {remedy}.") from None
    if small_stem:
        _shrink_stem(model, channels)
    return model


def _shrink_stem(resnet: nn.Module, channels: int) -> None:
    """The usual stem divides the side by four, which leaves too little of a small image."""
    stem = resnet.get_submodule("conv1")
    if isinstance(stem, nn.Conv2d):
        resnet.conv1 = nn.Conv2d(channels, stem.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(resnet.conv1.weight, mode="fan_out", nonlinearity="relu")
    else:
        next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d)).stride = (1, 1)
    resnet.maxpool = nn.Identity()


def split_last_stage(backbone: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
    """`tiny` or a ResNet as two halves that share its layers. The second ends in pooled features."""
    resnet = ("conv1 bn1 act1 maxpool layer1 layer2 layer3", "layer4 global_pool")
    halves = ("stem early", "last") if isinstance(backbone, Tiny) else resnet
    trunk, last = (nn.Sequential(*map(backbone.get_submodule, names.split())) for names in halves)
    return trunk, last


def require_last_stage(name: str) -> None:
    if name != TINY and not is_resnet(name):
        raise InputError(
            f"looc++ gives each head its own last stage, and {name} has none that augwise can split off. "
            "Use --backbone tiny or a ResNet, or --method looc."
        )


def misfits(module: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """The keys that keep the weights from fitting; empty if they fit."""
    own = module.state_dict()
    problems = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    return "; ".join(f"{kind}: {listing(keys)}" for kind, keys in problems.items() if keys)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: object, remedy: str) -> None:
    """All of them or none."""
    if found := misfits(module, weights):
        raise InputError(f"The weights in {source} do not fit the backbone ({found}). {remedy}")
    module.load_state_dict(weights)
