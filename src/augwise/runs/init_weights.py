"""The images, the encoder and the recipe that a new run starts with. Each depends on the others."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.reading import Conversion
from augwise.device import Machine
from augwise.errors import InputError
from augwise.methods.base import Method
from augwise.models import registry
from augwise.models.backbones import backbone_named
from augwise.models.backbones.base import Branched, base_of
from augwise.models.backbones.joined import build_encoder
from augwise.models.backbones.module import Function, Wrapped
from augwise.models.backbones.tiny import TINY
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.models.statistics import channel_statistics, untrained_encoder
from augwise.models.weights import load_weights, misfits
from augwise.progress import Progress
from augwise.sources import typical_side
from augwise.sources.stylised import with_stylised_copies
from augwise.storage.run import RunFolder
from augwise.storage.tensors import format_of, read_plain_tensors
from augwise.training.checkpoint import read_projector
from augwise.training.options import Options
from augwise.training.recipe import Recipe, choose_recipe, method_settings, training_policy
from augwise.views.ops import LARGEST_SIZE, OPS, SMALLEST_SIZE
from augwise.views.policy import Policy, for_channels, native_side, stored_side, stylised_source
from augwise.views.render import compile_kernels

_SAME_SCALE = 0.2  # a side within this share of the size is at the crops' scale
_SMALL_STEM_UP_TO = 64  # the standard stem would shrink such images to almost nothing
# What wraps a backbone's keys in other people's checkpoints, and the classifiers that those end in.
_WRAPPERS = ("module.", "_orig_mod.", "encoder.", "backbone.")
_CLASSIFIERS = ("fc.", "head.", "classifier.")


def prepare(
    catalog: Catalog,
    options: Options,
    machine: Machine,
    progress: Progress,
    advised: str | None = None,
    module: Function | None = None,
) -> tuple[Encoder, ImageSet, Recipe]:
    """What a `Trainer` takes. The `advised` policy stands in for that of the options."""
    policy = training_policy(options, progress, advised)
    images, encoder = starting_point(catalog, options, policy, machine, progress, module)
    policy = for_channels(policy, images.channels, progress)
    for head in options.heads or ():
        if head in OPS and images.channels not in OPS[head].channels:
            raise InputError(f"On these channels a head for {head} has nothing to learn. Choose other --heads.")
    return encoder, images, choose_recipe(options, policy, encoder, len(images.training_indices), machine, progress)


def starting_point(
    catalog: Catalog,
    options: Options,
    policy: Policy,
    machine: Machine,
    progress: Progress,
    module: Function | None = None,
) -> tuple[ImageSet, Encoder]:
    """`module` is the user's own network, which `options.init` only names."""
    published = None if module is not None else _published(options, progress)
    earlier = None if published else _earlier(options, module, catalog)
    source = published or (earlier.spec if earlier else None)
    name = _backbone_name(options, source, bool(published) or module is not None, machine, progress)
    backbone = earlier.family if earlier and name == earlier.spec.backbone else backbone_named(name)
    if options.stem and (source or not backbone.has_small_stem):
        raise InputError("Only a ResNet that starts from random weights has a choice of stem. Leave out --stem.")
    if options.size:
        size = options.size
    elif native_side(policy):
        size = max(SMALLEST_SIZE, min(typical_side(catalog), LARGEST_SIZE))
    elif earlier:
        size = earlier.spec.size
    elif published and published.architecture:
        size = published.size
    else:
        size = backbone.training_size(typical_side(catalog), not machine.accelerated and not published)
    side = stored_side(policy, max(size, *(options.view_sizes or (size,))))
    channels = source.channels if source and (earlier or source.architecture) else None
    images = _training_images(load_images(catalog, side, progress, like=Conversion(channels)), policy, size, progress)

    if published:
        inherited = (_published(options, progress, images.channels) or published).model_dump()
    elif earlier:
        inherited = earlier.spec.model_dump() | {"small_stem": earlier.spec.small_stem and backbone.has_small_stem}
    else:
        small = options.stem == "small" if options.stem else size <= _SMALL_STEM_UP_TO and not options.init
        inherited = {"channels": images.channels, "small_stem": small and backbone.has_small_stem, "frame": "whole"}
        inherited |= channel_statistics(images, size)
    settings = method_settings(options)
    # LooC keeps what ops change, and a mirror image would undo some of that: it turns left into right.
    flips = any(op.name == "flip" and op.p > 0 for op in policy.ops) and not settings.required_ops()
    chosen = {
        "backbone": backbone.name,
        "architecture": backbone.architecture_to_train(inherited.get("architecture"), options.pooling, flips),
        "heads": settings.encoder_heads(),
        "size": size,
        "stored_side": side,
        "frame": options.frame or inherited["frame"],
        "crop_fraction": 1.0,
        "crop_mode": "center",
        "interpolation": "bilinear",  # as the views are made
        "seed": options.seed,
    }
    spec = EncoderSpec.model_validate(inherited | chosen).fitted_on(images)
    images = with_stylised_copies(images, stylised_source(policy), progress)
    return images, initial_encoder(spec, options, images, module, earlier)


def initial_encoder(
    spec: EncoderSpec,
    options: Options,
    images: ImageSet,
    module: Function | None = None,
    earlier: Encoder | None = None,
) -> Encoder:
    """With the weights of `--init`, or random ones."""
    if module is not None and not isinstance(module, Encoder):
        return _trainable(empty_encoder(spec, module))
    if options.init is None:
        return untrained_encoder(spec, images)
    if module is None and _published(options, Progress(quiet=True)):
        return Encoder(spec, pretrained=True)
    encoder = build_encoder(spec)
    if earlier := earlier or _earlier(options, module, None):
        earlier = earlier.variant(size=spec.size)
        weights, remedy = base_of(earlier.backbone).state_dict(), "Leave out --backbone."
        frozen = {name for name, each in base_of(earlier.backbone).named_parameters() if not each.requires_grad}
    else:
        weights, remedy, frozen = _state_dict(options.init, encoder), "Name their --backbone, and its --stem.", set()
    load_weights(base_of(encoder.backbone), weights, options.init, remedy)
    for name, parameter in base_of(encoder.backbone).named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name not in frozen)
    if isinstance(encoder.backbone, Branched):
        encoder.backbone.start_from(earlier.backbone if earlier else encoder.backbone.base)
    return _trainable(encoder)


def empty_encoder(spec: EncoderSpec, module: Function | None) -> Encoder:
    """Of the right shape for a checkpoint's weights."""
    if module is None or isinstance(module, Encoder):
        return build_encoder(spec)
    if spec.heads:
        raise InputError("looc++ cannot split a module of your own. Use --method looc.")
    encoder = Encoder(spec, network=Wrapped(module))
    encoder.family.stored(spec, encoder.backbone)  # what could not be saved is refused before it is trained
    return encoder


def _trainable(encoder: Encoder) -> Encoder:
    if not any(parameter.requires_grad for parameter in encoder.parameters()):
        raise InputError(
            f"{encoder.spec.backbone} has no weights that training may change. Unfreeze some, or for an adapted or "
            "stored module, start from the model that it was made from."
        )
    return encoder


def _training_images(images: ImageSet, policy: Policy, size: int, progress: Progress) -> ImageSet:
    if len(images.training_indices) < 2:
        raise InputError(
            f"{images.name} has fewer than two images to train on, and training compares images. Add more of them."
        )
    if native_side(policy) and (rescaled := int((abs(images.shapes.min(axis=1) / size - 1) > _SAME_SCALE).sum())):
        progress.notice(
            "other-scale",
            f"Whole images are embedded at {size} px, so {rescaled:,} of them are shown at another scale than their "
            "crops. Tiles of one size, and no --size, avoid that.",
        )
    compile_kernels(images.batch(images.training_indices[:1]), progress)
    return images


def _published(options: Options, progress: Progress, channels: int = 3) -> EncoderSpec | None:
    return registry.pretrained_spec(options.init, channels, progress) if options.init else None


def _earlier(options: Options, module: Function | None, catalog: Catalog | None) -> Encoder | None:
    """The encoder to start from, unless `--init` is a plain state dict."""
    if module is not None:
        return registry.as_encoder(module, size=options.size, catalog=catalog)
    if options.init is None or ((file := registry.encoder_file(options.init)) and format_of(file) is None):
        return None
    return registry.as_encoder(options.init)


def _state_dict(path: str, encoder: Encoder) -> dict[str, Tensor]:
    weights, own = read_plain_tensors(Path(path).expanduser()), base_of(encoder.backbone).state_dict()
    for wrapper in _WRAPPERS:
        if weights.keys().isdisjoint(own) and any(name.startswith(wrapper) for name in weights):
            weights = {name.removeprefix(wrapper): each for name, each in weights.items() if name.startswith(wrapper)}
    return {name: tensor for name, tensor in weights.items() if name in own or not name.startswith(_CLASSIFIERS)}


def _backbone_name(
    options: Options, source: EncoderSpec | None, fixed: bool, machine: Machine, progress: Progress
) -> str:
    if source and fixed:
        if options.backbone not in (None, source.backbone, source.backbone.split(".")[0]):
            raise InputError(f"--init {options.init} brings its own backbone. Leave out --backbone.")
        return source.backbone
    name = options.backbone or (source.backbone if source else "resnet18" if machine.accelerated else TINY)
    if "." in name and not options.init:
        progress.notice(
            "random-weights", f"{name} starts from random weights. For its pretrained ones, give --init timm:{name}."
        )
    return name


def inherit_projector(method: Method, init: str | None, progress: Progress) -> None:
    """Continuing a run means continuing its projection head too, where that fits."""
    if init is None or not (checkpoint := RunFolder(init).checkpoint).is_file():
        return
    weights = read_projector(checkpoint)
    if misfits(method.projector, weights):  # LooC's space 0 is a MoCo's head
        weights = {key.removeprefix("0."): tensor for key, tensor in weights.items() if key.startswith("0.")}
    if not misfits(method.projector, weights):
        method.projector.load_state_dict(weights)
        method.after_init()
        progress.say(f"The projection head starts from that of {init} too.")
    else:
        progress.say(f"The projection head of {init} has another shape, so this run starts a new one.")
