"""Which network the student starts from, at which size, under which views and for how many steps.

The plan follows from the images, the labels and the options, and never from a clock, so one seed gives one result.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from pydantic import BaseModel

from augwise.adaptation import student as students
from augwise.adaptation.plan import FAMILIAR_SPREAD, PASSES_PER_STEP, flop_per_image
from augwise.adaptation.policy import given_policy
from augwise.adaptation.pretrained import at_size
from augwise.adaptation.survey import SMALL_SIZE, spread
from augwise.data.imageset import ImageSet
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError
from augwise.finetuning.job import Job
from augwise.finetuning.lesson import Labelled, Lesson
from augwise.finetuning.policy import Choice, Probe, Trial, choose_policy, closest
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.encoder import Encoder
from augwise.sources import typical_side
from augwise.training.recipe import Recipe

_TRAINING_SHARE = 0.62  # of the work. The trials and the last embedding take the rest
_CONVOLUTION_SLOWNESS = 1.5  # a small convolutional network does not reach a processor's speed
_VIEW_SHARES = (0.75, 0.75, 1.0)  # of the student's size: more steps on smaller views learn more in the same time
_CPU_BATCH_SIZE = 16
_ACCELERATOR_BATCH_SIZE = 64
_MOST_EPOCHS = 60
_PASSES = {"worst": 2 + PASSES_PER_STEP, "mean": 2 * PASSES_PER_STEP}  # forward passes that an image costs
# The learning rate, and the first layer's share of it.
_TRANSFORMER_RATES = (1e-4, 0.09)
_CONVOLUTION_RATES = (4e-4, 0.3)
_HEAD_STEP = 0.3  # the head's learning rate times its inputs: about how far one step can move a logit
_WEIGHT_DECAY = 0.05
_LEAST_ENLARGEMENT = 1.3  # a size that is not so much larger is not worth a trial
_KEPT_BY_SIZE = 0.9  # of two classes' separation at the larger size


class FinetuningPlan(BaseModel):
    network: str
    size: int
    size_trial: Trial | None = None  # `clean` is at the larger size, and `changed` at the smaller
    sizes: list[int]  # that were considered
    familiar: bool  # the teacher's network knows such images from its pretraining
    choices: dict[str, Choice]  # by the kind of change; none if a policy was given
    recipe: Recipe


@dataclass(frozen=True)
class Start:
    """The student before it learns: the network that `--student` names, or else a copy of the teacher's own."""

    job: Job
    network: Encoder
    bands: list[int]  # that it sees, counted from 0
    sizes: list[int]  # the usual one, and perhaps a larger

    @classmethod
    def of(cls, job: Job) -> Start:
        return cls._named(job, job.options.student) if job.options.student else cls._from_teacher(job)

    @classmethod
    def _named(cls, job: Job, name: str) -> Start:
        if job.teacher.close_up:
            raise InputError("A small student cannot find close-ups. Leave out --student, or give --frame whole.")
        published = students.published_student(name, job.images.channels, job.progress)
        side = typical_side(job.catalog)
        size = students.usual_size(published, side, job.machine)
        spec = students.sized_student(published, size, job.options.seed)
        spec = spec.model_copy(update={"architecture": spec.architecture | {"student": True}})  # for its export's card
        network = students.built_student(spec, job.progress)
        larger = students.largest_size(published, side) if side >= _LEAST_ENLARGEMENT * SMALL_SIZE else size
        return cls(job, network, list(range(job.images.channels)), sorted({size, larger}))

    @classmethod
    def _from_teacher(cls, job: Job) -> Start:
        network, bands = job.teacher.with_close_up(None), list(range(job.images.channels))
        while isinstance(joined := network.backbone, Joined):
            network, bands = joined.teacher, [bands[band] for band in joined.bands]
        network = network.for_measuring(False)
        if not any(parameter.requires_grad for parameter in network.parameters()) or not network.cacheable:
            raise InputError(
                f"augwise cannot train a copy of {job.options.model}. Name a network to train, "
                "as in --student convnext_atto.d2_in1k."
            )
        own = job.teacher.spec.size
        size = SMALL_SIZE if own > SMALL_SIZE and at_size(network, SMALL_SIZE) else own
        has_detail = min(own, job.teacher_embedder.typical_side) >= _LEAST_ENLARGEMENT * size
        return cls(job, network, bands, [size, own] if has_detail else [size])

    def features(self, size: int, every_layer: bool = False) -> Encoder:
        """A new copy, which gives what the student's head reads. Its inner layers also hold colour and texture."""
        job = self.job
        network = self.network.variant(heads="none" if self.network.spec.heads else None, size=size)
        if not job.options.student:  # it shares the teacher's decoded images, and may stand beside it
            framing = job.teacher.with_close_up(None).spec.model_dump(include={"stored_side", "frame"})
            network.spec = network.spec.model_copy(update=framing)
        # A transformer's class token alone is slow to learn where things lie in its patches.
        last = range(network.num_layers)[-2:] if network.num_prefix_tokens else ()
        features = joined_encoder(Joined(network, self.bands, None, {}, None if every_layer else last), job.images)
        features.spec = features.spec.model_copy(update={"fixed_statistics": network.spec.fixed_statistics})
        return features

    def images(self, features: Encoder) -> ImageSet:
        """What it is shown: the images, or the teacher's close-ups of them."""
        job = self.job
        if job.options.student:
            return images_for(features.spec, job.catalog, job.progress)
        return job.teacher_embedder.seen

    def embedder(self, size: int, every_layer: bool = False) -> Embedder:
        features = self.features(size, every_layer)
        return self.job.embedder(features, self.images(features))


def make_plan(start: Start, labelled: Labelled, lesson: Lesson) -> FinetuningPlan:
    job = start.job
    probe = Probe.of(labelled, lesson, job.options.seed)
    size, size_trial = _choose_size(start, probe)
    features = start.features(size)
    view_sizes = tuple(_fitting(features, share) for share in _VIEW_SHARES)
    embedder = start.embedder(view_sizes[0], every_layer=True)
    if job.options.policy is None:
        policy, choices = choose_policy(probe, embedder, job.options.seed)
    else:
        policy, choices = given_policy(job.options.policy, job.images.channels, job.progress), {}

    is_transformer = start.network.num_prefix_tokens > 0
    lr, first_lr_share = _TRANSFORMER_RATES if is_transformer else _CONVOLUTION_RATES
    per_image = _PASSES[job.options.views] * fmean(flop_per_image(features, each) for each in view_sizes)
    per_image *= 1 if is_transformer else _CONVOLUTION_SLOWNESS
    seen = min(int(_TRAINING_SHARE * job.work / per_image), _MOST_EPOCHS * len(lesson.rows))
    batch_size = min(_ACCELERATOR_BATCH_SIZE if job.machine.accelerated else _CPU_BATCH_SIZE, len(lesson.rows))
    recipe = Recipe(
        method="worse of two views" if job.options.views == "worst" else "mean of two views",
        method_settings={},
        policy=str(policy),
        view_sizes=view_sizes,
        batch_size=batch_size,
        steps=max(1, seen // batch_size),
        optimizer="adamw",
        lr=lr,
        first_lr_share=first_lr_share,
        head_lr=_HEAD_STEP / features.dim,
        weight_decay=_WEIGHT_DECAY,
        seed=job.options.seed,
        squash=features.spec.framing.squash,
    )
    # Training spreads embeddings out too, but `adapt` replaces the frozen model only where the images are foreign.
    was_trained = any(part.name == "trained" for part in job.teacher.parts)
    own_embeddings = embedder.features_of(probe.rows)[:, : start.network.dim]
    return FinetuningPlan(
        network=start.network.spec.public_name,
        size=size,
        size_trial=size_trial,
        sizes=start.sizes,
        familiar=not was_trained and spread(own_embeddings) >= FAMILIAR_SPREAD,
        choices=choices,
        recipe=recipe,
    )


def _choose_size(start: Start, probe: Probe) -> tuple[int, Trial | None]:
    """The smaller, which buys several times the steps, unless some classes are clearly further apart at the larger."""
    if len(start.sizes) == 1:
        return start.sizes[0], None
    small, large = (probe.separations(start.embedder(size, True).features_of(probe.rows)) for size in start.sizes)
    trial = closest(f"{start.sizes[0]} px", large, small, _KEPT_BY_SIZE)
    return start.sizes[0 if trial is None or trial.keeps_apart else 1], trial


def _fitting(features: Encoder, share: float) -> int:
    """That share of its size, if it can take such views as it is."""
    size = round(share * features.spec.size)
    with suppress(InputError):
        features.check_size(size, "--size")
        return size
    return features.spec.size
