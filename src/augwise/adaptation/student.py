"""Stage 5: distil the adapted encoder into one small timm network, and check it on groups that it never saw."""

from __future__ import annotations

import math
import time

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from augwise.adaptation.job import Job
from augwise.adaptation.plan import PASSES_PER_STEP, AdaptationPlan, flop_per_image, work_allowed
from augwise.classifiers.fitting import fit_labels
from augwise.data.imageset import NO_LABEL, ImageSet, Labels
from augwise.data.splits import folds
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, ModelUnavailableError
from augwise.evaluation.scores import mean_per_class
from augwise.methods.supervised import Distillation
from augwise.models.backbones.timm import PREFIX, TimmBackbone
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.models.statistics import measure_batch_norm
from augwise.numerics import ridge
from augwise.progress import Progress
from augwise.sources import typical_side
from augwise.training.loop import fit
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer
from augwise.views.ops import Crop
from augwise.views.policy import Policy, without

STAGE = "student"
_SMALLEST_SIZE = 32  # most networks halve an image five times
_CPU_SIZE = 96  # at most
_ENLARGEMENT = 1.5  # a pretrained network does better on small images that are enlarged
_WORK_SHARE = 0.75  # of the budget: a small network does not reach a processor's speed
_BATCH_SIZE = 32
_LEARNING_RATE = 1.5e-3
_WEIGHT_DECAY = 0.05
_MOST_EPOCHS = 100
_RIDGE = 0.1  # of the last layer's refit, as a share of the features' variance
_MILD_CROP = Crop(scale=0.7, ratio=1.15)  # a view's target is the whole image's embedding

_FOLDS = 5  # one of them is kept from the student
_MOST_UNSEEN = 300  # more would sharpen the check little
_LEAST_AGREEMENT = 0.5  # below this the student gives another embedding than the large model
_LEAST_CARRIED_OVER = 0.7  # of its agreement on its own images. Below this it has learnt them by heart
_MOST_ACCURACY_LOST = 0.05  # more than the noise of a few hundred images
_SECONDS_TIMED = 0.5


class StudentCheck(BaseModel):
    """The student against the large model, on images of groups that it never saw."""

    agreement: float  # the mean cosine of the two embeddings
    seen_agreement: float | None = None  # the same on images that it learnt from
    balanced_accuracy: dict[str, float] = {}  # where there are labels: of the `student` and of the `large` model
    shortfall: str | None = None  # why the large model was kept; None if the student is the run's encoder


def student_spec(job: Job) -> EncoderSpec:
    assert job.options.student is not None and job.conversion.channels is not None
    published = published_student(job.options.student, job.conversion.channels, job.progress)
    return sized_student(published, usual_size(published, typical_side(job.catalog), job.machine), job.options.seed)


def published_student(backbone: str, channels: int, progress: Progress) -> EncoderSpec:
    if backbone == "tiny" or backbone.startswith("hf:"):
        raise InputError(f"A student is a timm network, which {backbone} is not. Give one such as resnet18.")
    spec = TimmBackbone.find(PREFIX + backbone.removeprefix(PREFIX), channels, progress)
    assert spec is not None
    return spec


def largest_size(published: EncoderSpec, image_side: int) -> int:
    """That is of any use on images with this side."""
    return min(published.size, math.ceil(_ENLARGEMENT * image_side / _SMALLEST_SIZE) * _SMALLEST_SIZE)


def usual_size(published: EncoderSpec, image_side: int, machine: Machine) -> int:
    largest = largest_size(published, image_side)
    return largest if machine.accelerated else min(largest, _CPU_SIZE)


def sized_student(published: EncoderSpec, size: int, seed: int) -> EncoderSpec:
    preparation = {
        "size": size,
        "stored_side": math.ceil(size / math.sqrt(_MILD_CROP.scale)),
        "interpolation": "bilinear",
        "crop_fraction": 1.0,
        "crop_mode": "center",
        "fixed_statistics": False,
        "seed": seed,
    }
    return published.model_copy(update=preparation)


def untrained_student(job: Job, large: Encoder) -> Encoder:
    spec = student_spec(job)
    own = {
        "architecture": spec.architecture | {"outputs": large.dim},
        "value_range": large.spec.value_range,
        "reading": large.spec.reading,
    }
    return built_student(spec.model_copy(update=own), job.progress)


def built_student(spec: EncoderSpec, progress: Progress) -> Encoder:
    try:
        return Encoder(spec, pretrained=True)
    except ModelUnavailableError:
        progress.notice(
            "student-not-pretrained",
            f"There are no pretrained weights of {spec.backbone} at hand, so the student will learn less.",
        )
        return Encoder(spec)


class StudentData:
    """The images, the large model's embeddings of them, and which of them the student may see."""

    def __init__(self, job: Job, plan: AdaptationPlan, large: Encoder) -> None:
        rows = job.training_rows[: plan.projected_images]
        self.images = job.load(rows, student_spec(job).stored_side)
        large_images = job.load(rows, large.spec.stored_side)
        self.targets = job.embedder(large, large_images).features
        self.unseen = _unseen(large_images, job.options.seed)
        self.seen = np.setdiff1d(np.arange(len(self.images)), self.unseen)


def student_recipe(job: Job, plan: AdaptationPlan, student: Encoder, images: int) -> Recipe:
    """Under the adapted encoder's own views, so that the student ignores what that ignores."""
    work = _WORK_SHARE * work_allowed(job.options, job.machine)
    affordable = int(work / flop_per_image(student, student.spec.size) / PASSES_PER_STEP)
    batch_size = min(_BATCH_SIZE, images)
    return Recipe(
        method="distillation",
        method_settings={},
        policy=str(Policy((_MILD_CROP, *without(Policy.parse(plan.policy), "crop").ops))),
        view_sizes=(student.spec.size,),
        batch_size=batch_size,
        steps=max(1, min(affordable, _MOST_EPOCHS * images) // batch_size),
        optimizer="adamw",
        lr=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
        seed=job.options.seed,
        squash=student.spec.framing.squash,
    )


def distil(job: Job, student: Encoder, data: StudentData, recipe: Recipe) -> Encoder:
    job.progress.say(f"Distilling into {job.options.student}: {recipe.steps:,} steps on {len(data.seen):,} images.")
    trainer = Trainer(Distillation(student, data.targets), data.images, recipe, job.machine, data.seen)
    fit(trainer, job.folder.stage(STAGE), job.progress)
    measure_batch_norm(student, data.images, job.machine.device)
    _refit_head(job, student.eval(), data)
    return student.cpu()


def check_student(job: Job, student: Encoder, data: StudentData) -> StudentCheck:
    embeddings = job.embedder(student, data.images).features
    agreements = cosine_similarity(embeddings, data.targets)
    seen = float(agreements[data.seen].mean())
    if not len(data.unseen):
        return StudentCheck(agreement=seen, shortfall="There are too few images or groups to check the small model")
    unseen = float(agreements[data.unseen].mean())
    accuracy = _balanced_accuracies(data, {"student": embeddings, "large": data.targets})
    shortfall = None
    if accuracy and accuracy["student"] < accuracy["large"] - _MOST_ACCURACY_LOST:
        shortfall = (
            f"On images that it has not seen, the small model's balanced accuracy is {accuracy['student']:.0%}, "
            f"and the large one's {accuracy['large']:.0%}"
        )
    elif unseen < _LEAST_CARRIED_OVER * seen:
        shortfall = "The small model is much worse on images that it has not seen than on those that it learnt from"
    elif unseen < _LEAST_AGREEMENT:
        shortfall = "The small model has not learnt to give the large one's embeddings"
    return StudentCheck(agreement=unseen, seen_agreement=seen, balanced_accuracy=accuracy, shortfall=shortfall)


def _unseen(images: ImageSet, seed: int) -> np.ndarray:
    """Whole groups. None of them, if the rest would be too few to train on."""
    count = max(_FOLDS, len(images) // _MOST_UNSEEN)
    unseen = np.flatnonzero(folds(np.zeros(len(images), int), images.group_ids, count, seed % 2**32) == count - 1)
    return unseen if len(images) - len(unseen) >= 2 else unseen[:0]


def _balanced_accuracies(data: StudentData, embeddings: dict[str, Tensor]) -> dict[str, float]:
    """Of a classifier that is fitted on the seen images. A rare class, such as a defect, counts like any other."""
    target = data.images.target
    if target is None:
        return {}
    scored = target.among(data.unseen)
    labels = target.codes.copy()
    labels[data.unseen] = NO_LABEL
    if not len(scored) or len(np.unique(labels[labels != NO_LABEL])) < 2:
        return {}
    accuracies = {}
    for name, features in embeddings.items():
        fit = fit_labels(features[data.seen], Labels(target.classes, labels[data.seen]), classes=target.classes)
        predictions = fit.answers(features[scored])
        accuracies[name] = mean_per_class(predictions, torch.from_numpy(target.codes[scored]))
    return accuracies


@torch.no_grad()
def _refit_head(job: Job, student: Encoder, data: StudentData) -> None:
    """A short run leaves the last layer far from its optimum, which ridge regression gives at once."""
    network = student.backbone
    head = network.get_classifier()  # type: ignore[operator]
    if not isinstance(head, nn.Linear) or head.bias is None:
        return

    def pooled(views: Tensor) -> Tensor:
        return network.forward_head(network.forward_features(student.normalise(views)), pre_logits=True)  # type: ignore[operator]

    embedder = Embedder(pooled, data.images, student.spec.size, student.spec.framing, job.machine, job.progress)
    features = embedder.clean(data.seen).double()
    targets = normalize(data.targets[data.seen]).double()
    centred = features - features.mean(dim=0)
    penalty = _RIDGE * centred.square().sum() / len(features) + 1e-9
    weight = ridge(centred, targets - targets.mean(dim=0), penalty)
    head.weight.copy_(weight.T)
    head.bias.copy_(targets.mean(dim=0) - features.mean(dim=0) @ weight)


@torch.no_grad()
def images_per_second(encoder: Encoder, images: ImageSet, machine: Machine) -> float:
    """Of embedding, images' preparation included. It is reported, and decides nothing."""
    embedder = Embedder.of(encoder, images, machine, Progress(quiet=True), cached=False)
    some = np.arange(min(64 if machine.accelerated else 8, len(images)))
    timings: list[float] = []
    while len(timings) < 2 or sum(timings) < _SECONDS_TIMED:
        started = time.perf_counter()
        embedder.clean(some)
        timings.append(time.perf_counter() - started)
    return len(some) / float(np.median(timings[1:]))  # the first round allocates
