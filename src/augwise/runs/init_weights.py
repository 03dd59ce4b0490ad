"""The images and the encoder that a new run starts with. Each depends on the other's size."""

from __future__ import annotations

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.sources import typical_side
from augwise.data.stylised import with_stylised_copies
from augwise.device import Machine
from augwise.errors import InputError
from augwise.methods.base import Method
from augwise.models import backbones
from augwise.models.encoder import PRETRAINED_PREFIX, Encoder, EncoderSpec, load, pretrained_spec
from augwise.models.statistics import channel_statistics, untrained_encoder
from augwise.progress import Progress
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import read_projector
from augwise.training.options import Options
from augwise.training.recipe import method_settings
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE
from augwise.views.policy import Policy, native_side, stored_side, stylised_source
from augwise.views.render import compile_kernels

_TINY_SIZE, _CPU_SIZE = 32, 64
_SAME_SCALE = 0.2


def starting_point(
    catalog: Catalog, options: Options, policy: Policy, machine: Machine, progress: Progress
) -> tuple[ImageSet, Encoder]:
    pretrained = _pretrained_name(options)
    earlier = load(options.init) if options.init and not pretrained else None
    backbone = _backbone(options, earlier, machine, progress)
    if options.stem and (options.init or not backbones.is_resnet(backbone)):
        raise InputError("Only a ResNet that starts from random weights has a choice of stem. Leave out --stem.")
    if heads := method_settings(options).encoder_heads():
        backbones.require_last_stage(backbone)
    if options.size:
        size = options.size
    elif native_side(policy):
        size = max(SMALLEST_SIZE, min(typical_side(catalog), LARGEST_SIZE))
    elif earlier:
        size = earlier.spec.size
    else:
        size = _size(backbone, typical_side(catalog), machine.device.type == "cpu" and not pretrained)
    side = stored_side(policy, max(size, *(options.view_sizes or (size,))))
    images = load_images(catalog, side, progress, earlier.spec.channels if earlier else None)
    if len(images.training_indices) < 2:
        raise InputError(
            f"{images.name} has fewer than two images to train on, and training compares images. Add more of them."
        )

    if native_side(policy) and (rescaled := int((abs(images.shapes.min(axis=1) / size - 1) > _SAME_SCALE).sum())):
        progress.notice(
            f"Whole images are embedded at {size} px, so {rescaled:,} of them are shown at another scale than their "
            "crops. Tiles of one size, and no --size, avoid that."
        )
    compile_kernels(images.batch(images.training_indices[:1]), progress)

    fields = {"backbone": backbone, "size": size, "stored_side": side, "crop_fraction": 1.0, "seed": options.seed}
    if pretrained:
        inherited = pretrained_spec(pretrained, images.channels).model_dump()
    elif earlier:
        inherited = earlier.spec.model_dump() | {
            "small_stem": earlier.spec.small_stem and backbones.is_resnet(backbone)
        }
    else:
        small = options.stem == "small" if options.stem else size <= backbones.SMALL_STEM_UP_TO
        small_stem = small and backbones.is_resnet(backbone)
        inherited = {"channels": images.channels, "small_stem": small_stem, **channel_statistics(images, size)}
    spec = EncoderSpec.model_validate(inherited | fields | {"heads": heads, "value_range": images.value_range})
    images = with_stylised_copies(images, stylised_source(policy), progress)
    return images, initial_encoder(spec, options, images, earlier)


def initial_encoder(spec: EncoderSpec, options: Options, images: ImageSet, earlier: Encoder | None = None) -> Encoder:
    """With the weights of `--init`, or random ones."""
    if options.init is None:
        return untrained_encoder(spec, images)
    if _pretrained_name(options):
        return Encoder(spec, pretrained=True)
    encoder, earlier = Encoder(spec), earlier or load(options.init)
    backbones.load_weights(encoder.backbone, earlier.backbone.state_dict(), options.init, "Leave out --backbone.")
    for name, stage in encoder.heads.items():
        source = earlier.heads[name] if name in earlier.heads else backbones.split_last_stage(earlier.backbone)[1]
        stage.load_state_dict(source.state_dict())
    return encoder


def inherit_projector(method: Method, init: str | None, progress: Progress) -> None:
    """Continuing a run means continuing its projection head too, where that fits."""
    if init is None or not (checkpoint := RunFolder(init).checkpoint).is_file():
        return
    weights = read_projector(checkpoint)
    if backbones.misfits(method.projector, weights):  # LooC's space 0 is a MoCo's head
        weights = {key.removeprefix("0."): tensor for key, tensor in weights.items() if key.startswith("0.")}
    if not backbones.misfits(method.projector, weights):
        method.projector.load_state_dict(weights)
        method.after_init()
        progress.say(f"The projection head starts from that of {init} too.")
    else:
        progress.say(f"The projection head of {init} has another shape, so this run starts a new one.")


def _pretrained_name(options: Options) -> str | None:
    init = options.init or ""
    return init.removeprefix(PRETRAINED_PREFIX) if init.startswith(PRETRAINED_PREFIX) else None


def _backbone(options: Options, earlier: Encoder | None, machine: Machine, progress: Progress) -> str:
    if pretrained := _pretrained_name(options):
        if options.backbone not in (None, pretrained, pretrained.split(".")[0]):
            raise InputError(f"--init {options.init} brings its own backbone. Leave out --backbone.")
        name = pretrained
    elif options.backbone:
        name = options.backbone
    else:
        name = earlier.spec.backbone if earlier else backbones.TINY if machine.device.type == "cpu" else "resnet18"
    backbones.check_name(name)
    if "." in name and not options.init:
        progress.notice(f"{name} starts from random weights. For its pretrained ones, give --init timm:{name}.")
    return name


def _size(backbone: str, side: int, scarce_compute: bool) -> int:
    """As large as the images and the backbone allow, and no larger than the machine can afford."""
    if backbone == backbones.TINY:
        return min(max(side, SMALLEST_SIZE), _TINY_SIZE)
    published = backbones.published(backbone)
    if published.fixed_size:
        return published.size
    return max(32, min(side // 32 * 32, _CPU_SIZE if scarce_compute else published.size))
