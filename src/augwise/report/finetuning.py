"""The sentences, tables and page of `finetune`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from augwise.data.imageset import ImageSet
from augwise.finetuning.policy import NONE, Choice, Trial
from augwise.finetuning.results import Finetuning
from augwise.report.figures import Figures
from augwise.report.page import Page, write_html
from augwise.report.pictures import Thumbnail, sample_views
from augwise.report.prediction import detail_tables, is_alarming, prediction_sentences, prediction_tables
from augwise.report.tables import Cell, Table, percent
from augwise.views.policy import Policy

_MODELS = {"student": "the student", "both": "the student and the teacher together", "teacher": "the teacher unchanged"}
_IMAGES_SHOWN = 6
_VIEWS_SHOWN = 7


def finetuning_sentences(result: Finetuning) -> list[str]:
    plan = result.plan
    lesson = [f"{result.taught_labels:,} labels"] * (result.taught_labels > 0)
    lesson += [f"the teacher's answers for {result.pseudo_labels:,} images"] * (result.pseudo_labels > 0)
    return [
        f"This run holds {_MODELS[result.shipped]} ({result.megabytes:,.0f} MB).",
        result.reason,
        *prediction_sentences(result),
        f"The student is {plan.network} at {plan.size} px. It learnt from {' and '.join(lesson)}, "
        f"and never saw the {result.held_out_labels:,} labelled images that judge it.",
        *_size_sentences(result),
    ]


def _size_sentences(result: Finetuning) -> Iterator[str]:
    trial, sizes = result.plan.size_trial, result.plan.sizes
    if trial and trial.keeps_apart:
        yield f"No classes are clearly further apart at {sizes[1]} px, which would leave time for fewer steps."
    elif trial:
        yield f"At {sizes[0]} px it would be harder to tell {_contrast(trial)}."


def _contrast(trial: Trial) -> str:
    return " from ".join(trial.classes) if len(trial.classes) > 1 else f"the images apart by {trial.classes[0]}"


def finetuning_tables(result: Finetuning) -> Iterator[Table]:
    is_number = result.candidates["teacher"].error is not None
    yield Table(
        ["on the held-out labels", "mean error" if is_number else "accuracy", "squared error"],
        {
            name + " (shipped)" * (name == result.shipped): [
                Cell(f"{each.error:.3g}") if is_number else percent(each.accuracy),
                Cell(f"{each.squared_error:.3f}"),
            ]
            for name, each in result.candidates.items()
        },
        f"Each is cross-validated on the same {result.held_out_labels:,} labels. "
        "A small lead may be chance, so only a clear one in the squared error decides. These are quick fits, and are "
        "scored on the labelled images alone, so the expected figure of the run's own classifier may differ.",
    )
    if result.plan.choices:
        yield Table(
            ["views", "chosen", "why"],
            {kind: [Cell(choice.level), Cell(_why(choice))] for kind, choice in result.plan.choices.items()},
            "A separation is 1 if a linear probe ranks two classes without a mistake, and 0 at chance. A level is "
            "refused if it clearly keeps under three quarters of that.",
        )


def _why(choice: Choice) -> str:
    refused = [trial for trial in choice.trials if not trial.keeps_apart]
    if refused:
        trial = refused[-1]
        return f"'{trial.level}' hides what tells {_contrast(trial)} ({_separation(trial)})"
    if choice.excluded:
        return choice.excluded
    if choice.level == NONE or not choice.trials:
        return "the untrained student tells no classes apart, so nothing vouches for more"
    return f"it still tells {_contrast(choice.trials[-1])} ({_separation(choice.trials[-1])})"


def _separation(trial: Trial) -> str:
    return f"separation {trial.changed:.2f}, and {trial.clean:.2f} without the change"


def write_finetuning(result: Finetuning, images: ImageSet, notices: Sequence[str], path: Path) -> None:
    recipe = result.plan.recipe
    title = f"Fine-tuned on {Path(images.name).name or images.name}"
    subtitle = f"{recipe.steps:,} steps of {recipe.batch_size} images, learning from the {recipe.method}."
    views = sample_views(
        images, Policy.parse(result.policy), result.plan.size, recipe.seed, _IMAGES_SHOWN, _VIEWS_SHOWN, recipe.squash
    )
    candidates, *choices = finetuning_tables(result)
    write_html(
        "finetuning.html",
        path,
        page=Page(title, subtitle, finetuning_sentences(result), Figures(), notices, {}, alarm=is_alarming(result)),
        candidates=candidates,
        choices=choices,
        policy=result.policy,
        views=[
            [{"uri": Thumbnail.of(each).uri, "path": images.ids[row]} for each in own] for row, own in views.items()
        ],
        tables=[*prediction_tables(result, with_matrix=True), *detail_tables(result)],
    )
