"""The stages of `adapt`, in order. Each leaves its result in the run, and one that has is never done again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pydantic import BaseModel

from augwise.adaptation import student as students
from augwise.adaptation import tuning
from augwise.adaptation.framing import choose_close_up
from augwise.adaptation.job import Job
from augwise.adaptation.plan import AdaptationPlan, make_plan
from augwise.adaptation.projection import project
from augwise.adaptation.results import StudentCheck
from augwise.adaptation.scoring import Outcome, score
from augwise.adaptation.survey import survey
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.storage.files import write_bytes
from augwise.training.recipe import Recipe


class Decisions(BaseModel):
    """What the stages have settled so far, beside the encoders that they have saved."""

    plan: AdaptationPlan | None = None
    student_recipe: Recipe | None = None
    student_check: StudentCheck | None = None


def run_stages(job: Job, decisions: Decisions, save: Callable[[], None]) -> Outcome:
    """`save` records the `decisions`."""
    folder = job.folder
    adapted_file = folder.joined if job.options.student else folder.encoder

    close_up = as_encoder(adapted_file).close_up if adapted_file.exists() else choose_close_up(job)
    job = replace(job, close_up=close_up)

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

    return score(job, plan, adapted, decisions.student_check)


def _add_student(
    job: Job, plan: AdaptationPlan, large: Encoder, decisions: Decisions, save: Callable[[], None]
) -> None:
    """The run's encoder becomes the student if that passes its check, and else the large model."""
    folder = job.folder
    if folder.encoder.exists() and decisions.student_check:
        return
    data = students.StudentData(job, plan, large)
    if folder.encoder.exists():  # the student of format version 1, which was not checked and is final
        decisions.student_check = students.check_student(job, as_encoder(folder.encoder), data)
        decisions.student_check.shortfall = None
        return

    if not folder.student.exists():
        student = students.untrained_student(job, large)
        if decisions.student_recipe is None:
            decisions.student_recipe = students.student_recipe(job, plan, student, len(data.seen))
            save()
        save_encoder(students.distil(job, student, data, decisions.student_recipe), folder.student)
    folder.stage(students.STAGE).checkpoint.unlink(missing_ok=True)

    if decisions.student_check is None:
        decisions.student_check = students.check_student(job, as_encoder(folder.student), data)
        save()
    kept = folder.joined if decisions.student_check.shortfall else folder.student
    write_bytes(folder.encoder, kept.read_bytes())
