"""The stages of `finetune`, in order. Each leaves its result in the run, and one that has is never done again."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.fitting import Fit
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.targets import labels_of
from augwise.embeddings.embedder import images_for
from augwise.finetuning import student as students
from augwise.finetuning.job import Job, Shipped
from augwise.finetuning.lesson import Labelled, Lesson, foregone_answers, make_lesson
from augwise.finetuning.plan import FinetuningPlan, Start, make_plan
from augwise.finetuning.results import Verdict
from augwise.finetuning.verdict import judge
from augwise.models.backbones.joined import Joined, Projection, join, joined_encoder
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.prediction.fitting import Embedded, fit


class Decisions(BaseModel):
    """What the stages have settled so far, beside the files that they have saved."""

    plan: FinetuningPlan | None = None
    verdict: Verdict | None = None


def run_stages(start: Start, labelled: Labelled, decisions: Decisions, save: Callable[[], None]) -> Lesson:
    """It leaves the run's encoder. `save` records the `decisions`."""
    job, folder = start.job, start.job.folder
    by_teacher = job.by_teacher
    if not folder.lesson.exists():
        make_lesson(job.images, by_teacher, labelled).save(folder.lesson)
    lesson = Lesson.load(folder.lesson)

    if decisions.plan is None:
        decisions.plan = make_plan(start, labelled, lesson)
        save()
    if not folder.student.exists():
        save_encoder(students.train_student(start, decisions.plan, labelled, lesson), folder.student)
    folder.stage(students.STAGE).checkpoint.unlink(missing_ok=True)  # it is three times the student's size

    if decisions.verdict is None or not folder.encoder.exists():
        taught = np.union1d(lesson.taught, by_teacher.taught)
        foregone = {**by_teacher.foregone, **foregone_answers(by_teacher, labelled, lesson)}
        by_teacher = replace(by_teacher, taught=taught, foregone=foregone)
        candidates = _candidates(job, as_encoder(folder.student), by_teacher, labelled)
        fits: dict[Shipped, Fit] = {
            name: fit(embedded, labels_of(job.images), chosen_by=job.images.chosen_by).fit
            for name, (_, embedded) in candidates.items()
        }
        decisions.verdict = judge(fits, labelled, job.options, decisions.plan.familiar)
        shipped, embedded = candidates[decisions.verdict.shipped]
        if decisions.verdict.shipped != "teacher":
            # It notes what it owes to which labels, so that no later command takes them for a fair test.
            images = images_for(shipped.spec, job.catalog, job.progress)
            shipped.spec = shipped.spec.having_learnt(images, taught, foregone)
        save_encoder(shipped, folder.encoder)
        if decisions.verdict.shipped == "both":  # the cache knows an encoder as it is stored
            job.embedder(as_encoder(folder.encoder), job.images).remember(embedded.features)
        save()
    return lesson


def _candidates(
    job: Job, student: Encoder, by_teacher: Embedded, labelled: Labelled
) -> dict[Shipped, tuple[Encoder, Embedded]]:
    learnt_from = np.setdiff1d(np.arange(len(job.images)), by_teacher.test)

    def embedded(encoder: Encoder, features: Tensor) -> Embedded:
        metric = NeighbourMetric(features, learnt_from, by_teacher.groups, encoder.parts)
        return replace(by_teacher, features=features, metric=metric, embedder=None)

    found: dict[Shipped, tuple[Encoder, Embedded]] = {"teacher": (job.teacher, by_teacher)}
    if job.options.student:
        features = job.embedder(student, images_for(student.spec, job.catalog, job.progress)).features
        return found | {"student": (student, embedded(student, features))}

    # The student is shown the teacher's own input, shrunk. So the teacher's embeddings need not be made again.
    teacher, channels = job.teacher.with_close_up(None), range(job.images.channels)
    pair = copy.deepcopy(Joined(teacher, channels, student, {}, layers=())).eval()
    job.machine.place(pair)
    features = job.teacher_embedder.measured(
        None, f"student {student.fingerprint()}", pair.specialist_features, "Embedding"
    )
    parts = {
        name: Projection.of_unit_length(own[learnt_from], None, each=not labelled.is_number)
        for name, own in (("specialist", features), ("teacher", by_teacher.features))
    }
    both = joined_encoder(Joined(teacher, channels, student, parts, layers=()), job.images)
    both = both.with_close_up(job.teacher.close_up)
    found["both"] = (both, embedded(both, join(parts, by_teacher.features, features)))
    if job.teacher.close_up is None:  # which only the teacher can find
        found["student"] = (student, embedded(student, features))
    return found
