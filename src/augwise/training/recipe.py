"""A run's settings with nothing left open, and how the open ones are chosen from the machine and the data."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from augwise.device import Machine
from augwise.errors import InputError, unknown, validated
from augwise.methods import METHODS
from augwise.methods.base import Method, MethodSettings
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.storage.run import RunFolder
from augwise.training import optimizers
from augwise.training.options import METHOD_OPTIONS, Options, flag
from augwise.views.ops import SMALLEST_SIZE, Crop
from augwise.views.policy import Policy, including, native_side, without

# `tiny` learns most per second from small views, so its views grow: these shares of the size, for equal steps.
_TINY_VIEW_SHARES = (0.5, 0.5, 0.75)
# A ResNet on small images learns several times as fast under Muon, with these, as under the papers' SGD recipe.
_RESNET_VIEW_SHARES = (0.625, 0.75, 1.0)
_RESNET_SETTINGS = {"temperature": 0.2}
_TINY_CPU_IMAGES_SEEN = 400_000  # `tiny` gains little from a longer run
_LOCAL_SHARE = 96 / 224  # DINO's local views beside its large ones
_WEIGHT_DECAYS = {"muon": 0.05, "sgd": 5e-4, "lars": 1e-6, "adamw": 0.05}
_LR_SHARE_FROM_WEIGHTS = 0.1  # the full rate would undo what the weights have learnt
_FROZEN_SHARE = 0.1  # of the steps: pretrained weights wait for the new head, lest it damage them


class Recipe(BaseModel):
    """With the data and the starting weights, all that decides the trained weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str
    method_settings: dict[str, Any]
    policy: str
    view_sizes: tuple[int, ...]
    batch_size: int
    steps: int
    optimizer: str
    lr: float
    schedule: str = "cosine"
    weight_decay: float
    seed: int
    # Of the steps, at the start, in which only the heads learn.
    frozen_share: float = 0.0
    # For multi-crop, the size of the local views beside each of `view_sizes`.
    local_sizes: tuple[int, ...] = ()
    # The learning rate of the projection head, if it is not `lr`. A new head needs a higher one than trained weights.
    head_lr: float | None = None
    # The learning rate of the encoder's first weights, as a share of that of its last. It falls evenly in between.
    first_lr_share: float = 1.0
    # Crops are cut from the image squashed to a square.
    squash: bool = False

    def phase(self, step: int) -> int:
        """The place in `view_sizes`."""
        return step * len(self.view_sizes) // self.steps

    def view_size(self, step: int) -> int:
        return self.view_sizes[self.phase(step)]

    def local_size(self, step: int) -> int | None:
        return self.local_sizes[self.phase(step)] if self.local_sizes else None

    def lr_factor(self, step: int) -> float:
        return optimizers.lr_factor(step, self.steps, self.schedule)

    def build_method(self, encoder: Encoder) -> Method:
        method = METHODS[self.method]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + 1)  # the backbone has drawn from `seed`
            return method(encoder, method.Settings(**self.method_settings))


def method_settings(options: Options, defaults: Mapping[str, float] | None = None) -> MethodSettings:
    """Refuses an unknown method, and a setting that the method lacks."""
    if options.method not in METHODS:
        raise unknown("method", options.method, METHODS)
    given = options.model_dump(include=set(METHOD_OPTIONS), exclude_none=True)
    for name in given.keys() - METHODS[options.method].Settings.model_fields.keys():
        owners = ", ".join(key for key, method in METHODS.items() if name in method.Settings.model_fields)
        raise InputError(f"{options.method} has no {flag(name)}. Leave it out, or use --method {owners}.")
    return validated(METHODS[options.method].Settings, {**(defaults or {}), **given}, "option")


def training_policy(options: Options, progress: Progress, advised: str | None = None) -> Policy:
    asked = Policy.parse(advised or options.policy)
    if options.native_crops:
        asked = Policy((Crop(side=options.native_crops), *without(asked, "crop").ops))
    policy = including(asked, method_settings(options).required_ops())
    if added := [op.name for op in policy.ops if op not in asked.ops]:
        progress.say(f"The policy gains {' and '.join(added)}, which the method's settings name.")
    return policy


def choose_recipe(
    options: Options, policy: Policy, encoder: Encoder, images: int, machine: Machine, progress: Progress
) -> Recipe:
    """For a run of `--minutes`, the steps are still to be measured."""
    method = METHODS[options.method]
    tiny = encoder.family.made_for_cpus
    size = encoder.spec.size
    # It was measured with SimCLR alone, and whoever names an optimiser is following a recipe of their own.
    quick_resnet = encoder.spec.small_stem and options.method == "simclr" and not (options.init or options.optimizer)
    settings = method_settings(options, method.tiny_defaults if tiny else _RESNET_SETTINGS if quick_resnet else None)
    shares = _TINY_VIEW_SHARES if tiny else _RESNET_VIEW_SHARES if quick_resnet else (1.0,)
    growing = tuple(max(min(size, 16), round(size * share)) for share in shares)
    crop_size = native_side(policy)
    native = (crop_size,) if crop_size else None
    view_sizes = options.view_sizes or native or growing
    for view_size in set(view_sizes) - {size}:
        encoder.check_size(view_size, "--view-sizes")
    local_sizes = tuple(_local_size(encoder, each) for each in view_sizes) if settings.local_view_count() else ()

    # For memory, a local view counts by its area.
    views = settings.view_count() + settings.local_view_count() * (max(local_sizes, default=0) / max(view_sizes)) ** 2
    batch_size = options.batch_size or _batch_size(encoder, max(view_sizes), views, images, machine)
    if batch_size > images:
        progress.notice(
            "small-batch", f"There are only {images} training images, so a batch holds {images}, not {batch_size}."
        )
        batch_size = images
    optimizer = "muon" if quick_resnet else options.optimizer or _optimizer(encoder, batch_size, bool(options.init))
    lr = {
        "muon": 0.1,
        "sgd": method.sgd_lr * batch_size / 512,
        "lars": 0.075 * math.sqrt(batch_size),
        "adamw": (4e-3 if tiny else 1e-3) * math.sqrt(batch_size / 256),
    }[optimizer]
    return Recipe(
        method=options.method,
        method_settings=settings.model_dump(mode="json"),
        policy=str(policy),
        view_sizes=view_sizes,
        local_sizes=local_sizes,
        batch_size=batch_size,
        steps=(options.epochs or _epochs(tiny, images, machine, options.init is not None)) * (images // batch_size),
        optimizer=optimizer,
        lr=options.lr or float(f"{lr * (_LR_SHARE_FROM_WEIGHTS if options.init else 1):.3g}"),
        schedule=options.schedule,
        weight_decay=_WEIGHT_DECAYS[optimizer] if options.weight_decay is None else options.weight_decay,
        seed=options.seed,
        frozen_share=_FROZEN_SHARE if options.init and not RunFolder(options.init).checkpoint.exists() else 0.0,
    )


def _local_size(encoder: Encoder, view_size: int) -> int:
    """DINO's 96 px for 224 px, or the next size that the backbone takes, such as a whole number of patches."""
    for size in range(max(SMALLEST_SIZE, round(view_size * _LOCAL_SHARE)), view_size):
        with suppress(InputError):
            encoder.check_size(size, "--size")
            return size
    return view_size


def _epochs(tiny: bool, images: int, machine: Machine, from_weights: bool) -> int:
    if machine.accelerated:
        return 20 if from_weights else 200
    return min(max(5, round(_TINY_CPU_IMAGES_SEEN / images)), 200) if tiny else 10


def _optimizer(encoder: Encoder, batch_size: int, from_weights: bool) -> str:
    if encoder.family.made_for_cpus:
        return "muon"
    if from_weights or not any(isinstance(layer, nn.BatchNorm2d) for layer in encoder.modules()):
        return "adamw"
    return "lars" if batch_size > 1024 else "sgd"


def _batch_size(encoder: Encoder, size: int, views: float, images: int, machine: Machine) -> int:
    """The papers' batch, halved until it fits the memory and an epoch has a few steps."""
    bytes_per_image = views * _activation_bytes(encoder, size) // (1 if machine.precision == "float32" else 2)
    batch_size = 512 if machine.accelerated and size <= 64 else 256
    budget = math.inf if machine.micro_batch else machine.processes * machine.activation_budget()
    while batch_size > 8 * machine.processes and batch_size * bytes_per_image > budget:
        batch_size //= 2
    while batch_size > 32 and batch_size * 4 > images:
        batch_size //= 2
    return batch_size


def _activation_bytes(encoder: Encoder, size: int) -> int:
    """What the backward pass keeps of one view, in float32."""
    encoder = copy.deepcopy(encoder).train()
    weights = {parameter.untyped_storage().data_ptr() for parameter in encoder.parameters()}
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        encoder(torch.zeros(2, encoder.spec.channels, size, size))
    return sum(count for address, count in kept.items() if address not in weights) // 2
