"""Stage 6: set the adapted encoder beside the frozen model, with labels if there are any. Shares are fractions."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from augwise.adaptation.job import Job
from augwise.adaptation.plan import FAMILIAR_SPREAD, FEWEST_IMAGES, AdaptationPlan
from augwise.adaptation.pretrained import on_bands
from augwise.adaptation.projection import NEIGHBOURS
from augwise.adaptation.student import StudentCheck, images_per_second
from augwise.adaptation.survey import SURVEYED_IMAGES, spread
from augwise.classifiers.fitting import TooFewLabelsError, fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.data.imageset import NO_LABEL, ImageSet, Labels
from augwise.data.neighbours import nearest_others
from augwise.data.splits import ProbeSplit, probe_split
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.scores import Accuracy, Task
from augwise.models.backbones.joined import Joined
from augwise.models.encoder import Encoder
from augwise.models.framing import Framing
from augwise.models.registry import as_encoder
from augwise.theory.measures import properties
from augwise.views.draw import shuffled

_TEST_SHARE = 0.45  # of the scored images. The rest must hold the largest number of labels
_FEW_LABELS = (50, 300)
DRAWS = 5  # of those labels
_K = 20  # neighbours that vote
_PIXEL_SIZE = 32  # the properties of the pixels are measured this small


class WeightedPart(BaseModel):
    name: str
    dim: int
    weight: float


class SideBySide(BaseModel):
    frozen: float
    adapted: float


class UnlabelledComparison(BaseModel):
    """Adapted against frozen, by no label."""

    # By property of the pixels: the share of its variance that an image has in common with its nearest neighbours.
    properties: dict[str, SideBySide]
    # The share of the frozen embedding that differs between the images. None if they are too few.
    spread: float | None = None
    verdict: Literal["likely", "small", "unknown"]


class LabelledScores(Accuracy):
    # The accuracy of `FewLabelClassifier`, by the number of labels drawn at random.
    few_labels: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)


class StudentScores(StudentCheck):
    backbone: str
    size: int
    images_per_second: float
    speedup: float  # over the large model
    joined: LabelledScores | None = None  # of the large model


class Adaptation(LabelledScores):
    """The accuracies, where there are labels, are those of the run's encoder."""

    model: str
    method: str | None = None  # "none" if no network was trained
    reason: str | None = None  # for what was trained
    steps: int | None = None
    size: int | None = None
    policy: str
    parts: list[WeightedPart]
    images: int  # that the projection was fitted on
    available: int
    specialist_size: int  # 0 without a specialist
    seconds: float = 0.0
    worth: UnlabelledComparison
    frozen: LabelledScores | None = None
    train_images: int | None = None
    test_images: int | None = None
    student: StudentScores | None = None


class Outcome(NamedTuple):
    results: Adaptation
    # Of the same sample of images, for the report's pictures.
    frozen: Embedder
    encoder: Embedder


def score(job: Job, plan: AdaptationPlan, adapted: Encoder, check: StudentCheck | None) -> Outcome:
    rows = _scored_rows(job, plan)
    images = job.load(rows, job.model.spec.stored_side)
    frozen = job.embedder(on_bands(job.model, images, job.bands), images)
    large = job.embedder(adapted, job.load(rows, adapted.spec.stored_side))
    own = large
    scores = _labelled_scores(large)
    parts = _parts(adapted)

    student_scores = None
    if check:
        student = as_encoder(job.folder.student if check.shortfall else job.folder.encoder)
        small = job.embedder(student, job.load(rows, student.spec.stored_side))
        speed = images_per_second(student, small.images, job.machine)
        student_scores = StudentScores(
            **dict(check),
            backbone=student.spec.backbone,
            size=student.spec.size,
            images_per_second=speed,
            speedup=speed / images_per_second(adapted, large.images, job.machine),
            joined=scores,
        )
        if not check.shortfall:
            own = small
            scores = _labelled_scores(small)
            parts = [WeightedPart(name="student", dim=student.dim, weight=1)]

    split = _scored_split(images)
    results = Adaptation(
        **dict(scores or {}),
        model=job.options.model,
        method=plan.recipe.method if plan.recipe else "none",
        reason=plan.reason,
        steps=plan.recipe.steps if plan.recipe else 0,
        size=own.size,
        policy=plan.policy,
        parts=parts,
        images=plan.projected_images,
        available=len(job.training_rows),
        specialist_size=plan.specialist_size,
        worth=_unlabelled_comparison(frozen.features, large.features, images),
        frozen=_labelled_scores(frozen),
        train_images=len(split.fit) if split else None,
        test_images=len(split.test) if split else None,
        student=student_scores,
    )
    return Outcome(results, frozen, own)


def _parts(adapted: Encoder) -> list[WeightedPart]:
    assert isinstance(adapted.backbone, Joined)
    return [
        WeightedPart(name=name, dim=projection.shape[-1], weight=float(projection.weight))
        for name, projection in adapted.backbone.named_projections
    ]


def _scored_rows(job: Job, plan: AdaptationPlan) -> np.ndarray:
    """Of the catalogue: the surveyed images, and where there are labels, some to fit on and some to test on."""
    surveyed = job.training_rows[:SURVEYED_IMAGES]
    target = job.catalog.target()
    if target is None:
        return surveyed
    splits = np.array(job.catalog.splits)
    held_out = target.among(np.flatnonzero(splits == ("test" if "test" in splits else "val")))
    test = shuffled(held_out, f"{job.options.seed}/adapt test")[: int(_TEST_SHARE * plan.scored_images)]
    labelled = target.among(job.training_rows)[: plan.scored_images - len(test)]
    return np.unique(np.concatenate([surveyed, labelled, test]))


def _scored_split(images: ImageSet) -> ProbeSplit | None:
    """None if the labels are too few to score with."""
    return None if images.target is None else probe_split(images, images.target)


def _labelled_scores(embedder: Embedder) -> LabelledScores | None:
    """Every score is on the same test images, and none is cross-validated."""
    images = embedder.images
    split = _scored_split(images)
    if split is None or images.target is None:
        return None
    fixed_split = ProbeSplit(split.fit, split.test, split.tune_fit, split.tune)
    task = Task(embedder.features, images.target, fixed_split, images.group_ids)
    with_all_labels = task.scored(("knn", "linear"), min(_K, len(split.fit)))[0]
    return LabelledScores(**dict(with_all_labels), few_labels=_few_label_accuracies(embedder, split))


def _few_label_accuracies(embedder: Embedder, split: ProbeSplit) -> dict[str, float]:
    images, features = embedder.images, embedder.features
    assert images.target is not None and isinstance(embedder.network, Encoder)
    codes = images.target.codes
    known = images.training_indices
    groups = images.group_ids_of(known)
    metric = NeighbourMetric(features[known], groups=groups, parts=embedder.network.parts)
    accuracies = {}
    for count in _FEW_LABELS:
        scores = []
        for draw in range(DRAWS if count <= len(split.fit) else 0):
            drawn = shuffled(split.fit, f"few labels/{draw}")[:count]
            labels = Labels(images.target.classes, np.where(np.isin(known, drawn), codes[known], NO_LABEL))
            with suppress(TooFewLabelsError):  # a draw may hold one class only
                fit = fit_labels(features[known], labels, groups, metric=metric, classes=labels.classes, repeats=1)
                scores.append(np.mean(fit.answers(features[split.test]).numpy() == codes[split.test]))
        if scores:
            accuracies[str(count)] = float(np.mean(scores))
    return accuracies


def _unlabelled_comparison(frozen: Tensor, adapted: Tensor, images: ImageSet) -> UnlabelledComparison:
    """From the two encoders' embeddings of the images."""
    training = images.training_indices
    pixels = Framing(squash=True).render(images.batch(training), _PIXEL_SIZE)
    by_frozen = _neighbours(frozen[training])
    by_adapted = _neighbours(adapted[training])
    shared = {
        name: SideBySide(frozen=_shared_variance(values, by_frozen), adapted=_shared_variance(values, by_adapted))
        for name, values in properties(pixels).items()
        if values.var(dim=0, correction=0).sum() > 1e-8
    }
    if len(training) < FEWEST_IMAGES:
        return UnlabelledComparison(properties=shared, verdict="unknown")
    found = spread(frozen[training])
    verdict = "likely" if found < FAMILIAR_SPREAD else "small"
    return UnlabelledComparison.model_validate({"properties": shared, "spread": found, "verdict": verdict})


def _neighbours(embeddings: Tensor) -> Tensor:
    return nearest_others(embeddings - embeddings.mean(dim=0), NEIGHBOURS)[1]


def _shared_variance(values: Tensor, neighbours: Tensor) -> float:
    """1 if an image's neighbours have its `values` [image, number], and 0 if they are no closer than any others."""
    between_neighbours = (values[:, None] - values[neighbours]).square().sum(dim=2).mean()
    between_any = 2 * values.var(dim=0, correction=0).sum()
    return max(0.0, 1 - float(between_neighbours / between_any))
