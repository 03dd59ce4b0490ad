"""Stage 2: decide what to train, at which size and for how many steps.

The plan follows from the images and the options, and never from a clock, so one seed gives one result.
"""

from __future__ import annotations

from statistics import fmean
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch.utils.flop_counter import FlopCounterMode

from augwise.adaptation.job import AdaptOptions, Job
from augwise.adaptation.policy import advised_policy, given_policy, harsher
from augwise.adaptation.pretrained import at_size
from augwise.adaptation.survey import SMALL_SIZE, SURVEYED_IMAGES, Survey
from augwise.device import Machine
from augwise.methods import METHODS
from augwise.models.backbones.tiny import TINY
from augwise.models.close_up import CloseUp
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.sources import typical_side
from augwise.training.options import Options
from augwise.training.recipe import Recipe, choose_recipe
from augwise.views.ops import SMALLEST_SIZE
from augwise.views.policy import Policy

MINUTES = 10.0
_CUDA_MINUTES = 2.5  # by default. They buy 1,000 to 1,500 steps, the longest plan that has been tried
FAMILIAR_SPREAD = 0.7  # from here up the pretrained model knows such images, and training harms it
_FOREIGN_SPREAD = 0.25  # below this the frozen model adds nothing to a trained one
FEWEST_IMAGES = 200  # a network would learn fewer by heart

# Minutes become work at these rates, in FLOP a second. A CPU's is that of two cores with AVX2, and a GPU's a fifth of
# what an H100 reaches when its steps are replayed.
_SPEEDS = {"cpu": 1e11, "cuda": 2e13}
_OTHER_SPEED = 1e12  # of any other accelerator
_FLOP_PER_IMAGE = 2e7  # preparing an image costs about as much as this, however small the network
PASSES_PER_STEP = 3  # a backward pass costs two forward ones

# The shares of the work. The survey takes the rest.
_LEARNING_SHARE = 0.85  # for training and the projection together
_TRAINING_SHARE = 0.55
_TRAINING_SHARE_AT_FULL_SIZE = 0.35  # beside the frozen model at its own size, the projection's images cost more
_SCORING_SHARE = 0.1  # where there are labels

_FEWEST_PROJECTED = 64
_MOST_PROJECTED = 20_000
_FAMILIAR_PROJECTED = 600  # the frozen part then outweighs the projection, so more would change nothing
_VIEWS_PER_PROJECTED = 0.25  # views show the projection what to ignore, and a few are enough
_MOST_SCORED = 3000

_CPU_VIEW_SIZE = 70  # more steps on smaller views learn more in the same time
_CPU_BATCH_SIZE = 16  # for the same reason
_ACCELERATOR_BATCH_SIZE = 64
_MOST_EPOCHS = 10  # on a CPU. An accelerator gets four times as many, and more with --minutes
_LEARNING_RATE = 1e-5  # three times this learns less, and eight times destroys the features
_HEAD_LEARNING_RATE = 1e-3  # the head starts from random weights
_TEMPERATURE = 0.2
_COLOUR_OPS = "jitter+gain+gamma"
# Beside the temperature: each method's settings, and what it costs an image in forward passes.
_METHODS: dict[str, tuple[dict[str, Any], int]] = {
    "simclr": ({}, 2 * PASSES_PER_STEP),
    "arcl": ({"views": 4}, 4 * PASSES_PER_STEP),
    "aal": ({"views": 4}, 4 * PASSES_PER_STEP),
    "looc": ({"heads": (_COLOUR_OPS,), "head_width": 512, "queue_size": 128, "momentum": 0.9}, PASSES_PER_STEP + 2),
}
_DEFAULT_METHOD = "simclr"

_TINY_SIZE = 64  # at most, on a CPU. An accelerator gets twice that
_TINY_BATCH_SIZE = 128
_TINY_MOST_SEEN = 400_000  # `tiny` gains little from more images
_TINY_MOST_EPOCHS = 200
_TINY_SLOWNESS = 2  # a small convolutional network reaches about half of a processor's speed

# What is trained: the pretrained model itself, a copy of it beside the frozen one, or `tiny` beside the frozen one.
Trained = Literal["model", "copy", "tiny", "nothing"]
# By what is trained, the encoder's size where the model is known to do as well at a smaller one, and with --fast.
# None is the model's own. At 126 px it is three times as fast as at 224 px, and loses a point.
_SIZES: dict[Trained, tuple[int | None, int]] = {
    "model": (154, 126),
    "copy": (SMALL_SIZE, SMALL_SIZE),
    "tiny": (None, 126),
    "nothing": (None, 126),
}


class AdaptationPlan(BaseModel):
    survey: Survey
    trained: Trained
    reason: str  # for that choice, as a sentence
    size: int  # of the encoder
    specialist_size: int  # of a network beside the frozen model; 0 if there is none
    policy: str
    harsh_policy: str | None = None  # for more views in the projection
    recipe: Recipe | None
    projected_images: int
    projected_views: int
    scored_images: int


def work_allowed(options: AdaptOptions, machine: Machine) -> float:
    """In FLOP, for the adapted encoder. A student gets as much again."""
    return work_in(options.minutes and options.minutes / (2 if options.student else 1), machine)


def work_in(minutes: float | None, machine: Machine) -> float:
    """In FLOP. None is the default time."""
    minutes = minutes or (_CUDA_MINUTES if machine.device.type == "cuda" else MINUTES)
    return 60 * minutes * _SPEEDS.get(machine.device.type, _OTHER_SPEED)


def flop_per_image(encoder: Encoder, size: int) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        encoder(torch.zeros(2, encoder.spec.channels, size, size))
    return counter.get_total_flops() / 2 + _FLOP_PER_IMAGE


def make_plan(job: Job, survey: Survey) -> AdaptationPlan:
    options = job.options
    work = work_allowed(options, job.machine)
    available = len(job.training_rows)
    if options.policy is None:
        policy = advised_policy(survey)
    else:
        policy = given_policy(options.policy, survey.channels, job.progress)
    trained, reason = _what_to_train(job, survey)

    size = _encoder_size(job, survey, trained)
    is_shrunk = size < job.model.spec.size
    small_size = _at_most(job.model, SMALL_SIZE)
    on_small_views = small_size == SMALL_SIZE and not job.machine.accelerated
    view_size = _at_most(job.model, _CPU_VIEW_SIZE) if on_small_views else small_size
    training_share = _TRAINING_SHARE if is_shrunk or trained == "model" else _TRAINING_SHARE_AT_FULL_SIZE

    work_per_image = flop_per_image(job.model, size)
    specialist_size = 0
    recipe = None
    if trained == "model":
        recipe = _recipe(job, policy, (view_size, view_size, small_size), training_share * work)
    elif trained == "copy":
        specialist_size = view_size if is_shrunk else small_size
        recipe = _recipe(job, policy, (view_size,), training_share * work)
        work_per_image += flop_per_image(job.model, specialist_size)
    elif trained == "tiny":
        largest = _TINY_SIZE * (2 if job.machine.accelerated else 1)
        specialist_size = max(SMALLEST_SIZE, min(typical_side(job.catalog), size, largest))
        recipe = _tiny_recipe(job, policy, survey.channels, specialist_size, training_share * work)

    if job.close_up:
        reason = f"{_cost_of(job.close_up, job.model, work_per_image)} {reason}"

    familiar = trained == "nothing" and survey.spread >= FAMILIAR_SPREAD
    affordable = (_LEARNING_SHARE - training_share) * work / work_per_image / (1 + _VIEWS_PER_PROJECTED)
    most = _FAMILIAR_PROJECTED if familiar else _MOST_PROJECTED
    projected = min(available, most, max(_FEWEST_PROJECTED, int(affordable)))
    scored = int(_SCORING_SHARE * work / flop_per_image(job.model, job.model.spec.size)) + SURVEYED_IMAGES
    takes_harsh_views = trained == "model" and options.policy is None and not survey.has_fine_detail
    return AdaptationPlan(
        survey=survey,
        trained=trained,
        reason=reason,
        size=size,
        specialist_size=specialist_size,
        policy=str(policy),
        harsh_policy=str(harsher(policy, survey.channels)) if takes_harsh_views else None,
        recipe=recipe,
        projected_images=projected,
        projected_views=min(projected, max(FEWEST_IMAGES, int(_VIEWS_PER_PROJECTED * projected))),
        scored_images=min(scored, _MOST_SCORED),
    )


def _what_to_train(job: Job, survey: Survey) -> tuple[Trained, str]:
    """The frozen model is given up only where training is known to make up for it."""
    options, model = job.options, job.model
    if options.method == "none":
        return "nothing", "No network is trained, as --method none asks."
    if survey.channels > model.spec.channels:
        return "tiny", "The model cannot see every band, so a small network beside it learns from all of them."
    if not model.num_layers or not any(parameter.requires_grad for parameter in model.parameters()):
        return "nothing", "augwise does not know this model's layers, so it is not trained."

    familiar = survey.spread >= FAMILIAR_SPREAD
    few = len(job.training_rows) < FEWEST_IMAGES
    if options.method is None and familiar:
        return "nothing", "The model already tells such images apart well, so it is not trained."
    if options.method is None and few:
        return "nothing", f"Under {FEWEST_IMAGES} images are too few to train the model on."

    foreign = survey.spread < _FOREIGN_SPREAD
    if foreign and job.close_up is None and (options.fast or _does_as_well_small(job, survey)):
        return "model", "These images are foreign to the model, so it is trained on them."
    if survey.has_fine_detail:
        return "copy", "These images have fine detail, so the model stays frozen, and a copy is trained beside it."
    return "copy", "The frozen model may be of use on these images, so it stays, and a copy is trained beside it."


def _cost_of(close_up: CloseUp, model: Encoder, work_per_image: float) -> str:
    """As sentences. `work_per_image` is that of embedding, without the search."""
    layout = close_up.layout
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        layout.patches(model, torch.zeros(1, model.spec.channels, *layout.shape))
    factor = 1 + counter.get_total_flops() / work_per_image
    return (
        f"The encoder will see {close_up.info}. Finding it makes embedding take {factor:.1f} times as long; "
        "--frame whole does without."
    )


def _does_as_well_small(job: Job, survey: Survey) -> bool:
    """Once it is trained. That was tried with DINOv2, on unfamiliar images in colour and without fine detail."""
    tried = job.model.spec.architecture.get("model_type") == "dinov2" and not (survey.gray or survey.has_fine_detail)
    return tried and survey.spread < FAMILIAR_SPREAD and len(job.training_rows) >= FEWEST_IMAGES


def _encoder_size(job: Job, survey: Survey, trained: Trained) -> int:
    own = job.model.spec.size
    smaller, fast = _SIZES[trained]
    if job.options.size is not None or job.close_up is not None:  # the model that found the close-ups must stay
        return own
    if job.options.fast:
        return _at_most(job.model, fast)
    if smaller and _does_as_well_small(job, survey) and not job.machine.accelerated:  # which need not save the time
        return _at_most(job.model, smaller)
    return own


def _at_most(model: Encoder, size: int) -> int:
    """The model's own size, if that is smaller or the only one that it takes."""
    return size if size < model.spec.size and at_size(model, size) else model.spec.size


def _recipe(job: Job, policy: Policy, view_sizes: tuple[int, ...], work: float) -> Recipe:
    """To go on training the pretrained weights, for equally many steps at each of the sizes."""
    accelerated = job.machine.accelerated
    method = job.options.method or _DEFAULT_METHOD
    own_settings, passes_per_image = _METHODS[method]
    settings = own_settings | {"temperature": _TEMPERATURE}
    available = len(job.training_rows)
    batch_size = min(_ACCELERATOR_BATCH_SIZE if accelerated else _CPU_BATCH_SIZE, max(2, available // 2))
    times_the_default = work_allowed(job.options, job.machine) / work_in(None, job.machine)
    most_seen = int(available * _MOST_EPOCHS * (4 * max(1, times_the_default) if accelerated else 1))
    work_per_image = passes_per_image * fmean(flop_per_image(job.model, size) for size in view_sizes)
    seen = min(most_seen, int(work / work_per_image))
    return Recipe(
        method=method,
        method_settings=METHODS[method].Settings(**settings).model_dump(mode="json"),
        policy=str(policy),
        view_sizes=view_sizes,
        batch_size=batch_size,
        steps=max(1, seen // batch_size),
        optimizer="adamw",
        lr=_LEARNING_RATE,
        head_lr=_HEAD_LEARNING_RATE,
        weight_decay=0.0,  # it would pull the pretrained weights towards zero
        seed=job.options.seed,
        squash=job.model.spec.framing.squash,
    )


def _tiny_recipe(job: Job, policy: Policy, channels: int, size: int, work: float) -> Recipe:
    """To train `tiny` from random weights, as `train` would."""
    statistics = {"mean": (0.0,) * channels, "std": (1.0,) * channels}
    tiny = Encoder(EncoderSpec(backbone=TINY, channels=channels, size=size, stored_side=size, **statistics))
    method = job.options.method or _DEFAULT_METHOD
    available = len(job.training_rows)
    options = Options(
        method=method,
        heads=("color",) if method == "looc" else None,
        batch_size=min(_TINY_BATCH_SIZE, max(2, available // 2)),
        seed=job.options.seed,
    )
    recipe = choose_recipe(options, policy, tiny, available, job.machine, job.progress)
    work_per_image = _METHODS[method][1] * fmean(flop_per_image(tiny, each) for each in recipe.view_sizes)
    affordable = int(work / work_per_image / _TINY_SLOWNESS)
    seen = min(affordable, _TINY_MOST_SEEN, _TINY_MOST_EPOCHS * available)
    return recipe.model_copy(update={"steps": max(1, seen // recipe.batch_size)})
