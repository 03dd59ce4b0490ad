"""The stages of `adapt`, in order. Each leaves its result in the run, and one that has is never done again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pydantic import BaseModel

from augwise.adaptation import student as students
from augwise.adaptation.job import Job
from augwise.adaptation.plan import AdaptationPlan, make_plan
from augwise.adaptation.pretrained import on_bands, with_inner_layers
from augwise.adaptation.projection import project
from augwise.adaptation.scoring import Outcome, score
from augwise.adaptation.student import StudentCheck
from augwise.adaptation.survey import choose_close_up, survey
from augwise.data.imageset import ImageSet
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.models.statistics import measure_statistics, tiny_spec, untrained_encoder
from augwise.storage.files import write_bytes
from augwise.training.loop import fit
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy, stored_side

_TUNING = "tuning"


class Decisions(BaseModel):
    """What the stages have settled so far, beside the encoders that they have saved."""

    plan: AdaptationPlan | None = None
    student_recipe: Recipe | None = None
    student_check: StudentCheck | None = None


def run_stages(job: Job, decisions: Decisions, save: Callable[[], None]) -> Outcome:
    """`save` records the `decisions`."""
    folder = job.folder
    adapted_file = job.adapted_file

    close_up = as_encoder(adapted_file).close_up if adapted_file.exists() else choose_close_up(job)
    job = replace(job, close_up=close_up)

    if decisions.plan is None:
        decisions.plan = make_plan(job, survey(job))
        save()
    plan = decisions.plan

    if not adapted_file.exists():
        job.progress.say(plan.reason)
        model, specialist = _train_networks(job, plan)
        save_encoder(project(job, plan, model, specialist), adapted_file)
    folder.stage(_TUNING).checkpoint.unlink(missing_ok=True)  # it is three times the encoder's size
    adapted = as_encoder(adapted_file)

    if job.options.student and not folder.encoder.exists():
        _add_student(job, plan, adapted, decisions, save)

    return score(job, plan, adapted, decisions.student_check)


def _add_student(
    job: Job, plan: AdaptationPlan, large: Encoder, decisions: Decisions, save: Callable[[], None]
) -> None:
    """The run's encoder becomes the student if that passes its check, and else the large model."""
    folder = job.folder
    data = students.StudentData(job, plan, large)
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


def _train_networks(job: Job, plan: AdaptationPlan) -> tuple[Encoder, Encoder | None]:
    """Stage 3: the pretrained model at the planned size, trained or frozen, and any specialist to stand beside it."""
    model = job.model.variant(size=plan.size)
    recipe = plan.recipe
    if recipe is None:
        return model, None
    rows = job.training_rows[: recipe.steps * recipe.batch_size]
    images = job.load(rows, stored_side(Policy.parse(recipe.policy), max(recipe.view_sizes)))

    if plan.trained == "tiny":
        tiny = untrained_encoder(tiny_spec(images, plan.specialist_size, recipe.seed), images)
        _train(job, tiny, images, recipe)
        measure_statistics(tiny, images, job.machine.device)
        return model, tiny.cpu()
    if plan.trained == "copy":
        copy = job.model.variant(size=plan.specialist_size)
        _train(job, on_bands(copy, images, job.bands), images, recipe)
        return model, with_inner_layers(copy.cpu().eval(), images, job.bands)
    _train(job, on_bands(model, images, job.bands), images, recipe)
    return model.cpu().eval(), None


def _train(job: Job, encoder: Encoder, images: ImageSet, recipe: Recipe) -> None:
    # Files that turned out to be unreadable may leave less than a batch.
    recipe = recipe.model_copy(update={"batch_size": min(recipe.batch_size, len(images))})
    job.progress.say(
        f"Training by {recipe.method} on {len(images):,} images: {recipe.steps:,} steps of {recipe.batch_size}, "
        f"under {recipe.policy}."
    )
    fit(Trainer(encoder, images, recipe, job.machine), job.folder.stage(_TUNING), job.progress)
