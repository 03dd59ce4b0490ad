"""The stages of `adapt`, in order. Each leaves its result in the run, and one that has is never done again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from augwise.adaptation import student as students
from augwise.adaptation import tuning
from augwise.adaptation.job import Job
from augwise.adaptation.plan import AdaptationPlan, make_plan
from augwise.adaptation.pretrained import on_bands
from augwise.adaptation.projection import project
from augwise.adaptation.results import Adaptation, StudentCheck, StudentScores, WeightedPart
from augwise.adaptation.scoring import labelled_scores, scored_rows, scored_split, unlabelled_comparison
from augwise.adaptation.survey import survey
from augwise.embeddings.embedder import Embedder
from augwise.models.backbones.joined import Joined
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.storage.files import write_bytes
from augwise.training.recipe import Recipe


class Decisions(BaseModel):
    """What the stages have settled so far, beside the encoders that they have saved."""

    plan: AdaptationPlan | None = None
    student_recipe: Recipe | None = None
    student_check: StudentCheck | None = None


@dataclass(frozen=True)
class Outcome:
    results: Adaptation
    # Of the same sample of images, for the report's pictures.
    frozen: Embedder
    encoder: Embedder


def run_stages(job: Job, decisions: Decisions, save: Callable[[], None]) -> Outcome:
    """`save` records the `decisions`."""
    folder = job.folder
    adapted_file = folder.joined if job.options.student else folder.encoder

    if decisions.plan is None:
        decisions.plan = make_plan(job, survey(job))
        if adapted_file.exists():
            kept = {"recipe": None, "reason": "An earlier release made this encoder, which is kept as it is."}
            decisions.plan = decisions.plan.model_copy(update=kept)
        save()
    plan = decisions.plan

    if not adapted_file.exists():
        job.progress.say(plan.reason)
        model, specialist = tuning.train_networks(job, plan)
        save_encoder(project(job, plan, model, specialist), adapted_file)
    folder.stage(tuning.STAGE).checkpoint.unlink(missing_ok=True)  # it is three times the encoder's size
    adapted = as_encoder(adapted_file)

    if job.options.student:
        _add_student(job, plan, adapted, decisions, save)

    return _score(job, plan, adapted, decisions.student_check)


def _add_student(
    job: Job, plan: AdaptationPlan, large: Encoder, decisions: Decisions, save: Callable[[], None]
) -> None:
    """The run's encoder becomes the student if that passes its check, and else the large model."""
    folder = job.folder
    if folder.encoder.exists() and decisions.student_check:
        return
    lesson = students.Lesson(job, plan, large)
    if folder.encoder.exists():  # the student of format version 1, which was not checked and is final
        decisions.student_check = students.check_student(job, as_encoder(folder.encoder), lesson)
        decisions.student_check.shortfall = None
        return

    if not folder.student.exists():
        student = students.untrained_student(job, large)
        if decisions.student_recipe is None:
            decisions.student_recipe = students.student_recipe(job, plan, student, len(lesson.seen))
            save()
        save_encoder(students.distil(job, student, lesson, decisions.student_recipe), folder.student)
    folder.stage(students.STAGE).checkpoint.unlink(missing_ok=True)

    if decisions.student_check is None:
        decisions.student_check = students.check_student(job, as_encoder(folder.student), lesson)
        save()
    kept = folder.joined if decisions.student_check.shortfall else folder.student
    write_bytes(folder.encoder, kept.read_bytes())


def _score(job: Job, plan: AdaptationPlan, adapted: Encoder, check: StudentCheck | None) -> Outcome:
    rows = scored_rows(job, plan)
    images = job.load(rows, job.model.spec.stored_side)
    frozen = job.embedder(on_bands(job.model, images, job.bands), images)
    large = job.embedder(adapted, job.load(rows, adapted.spec.stored_side))
    own = large
    scores = labelled_scores(large)
    parts = _parts(adapted)

    student_scores = None
    if check:
        student = as_encoder(job.folder.student if check.shortfall else job.folder.encoder)
        small = job.embedder(student, job.load(rows, student.spec.stored_side))
        speed = students.images_per_second(student, small.images, job.machine)
        student_scores = StudentScores(
            **dict(check),
            backbone=student.spec.backbone,
            size=student.spec.size,
            images_per_second=speed,
            speedup=speed / students.images_per_second(adapted, large.images, job.machine),
            joined=scores,
        )
        if not check.shortfall:
            own = small
            scores = labelled_scores(small)
            parts = [WeightedPart(name="student", dim=student.dim, weight=1)]

    split = scored_split(images)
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
        worth=unlabelled_comparison(frozen.features, large.features, images),
        frozen=labelled_scores(frozen),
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
