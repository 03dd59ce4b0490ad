"""The pages of a run, an evaluation, a diagnosis and the advice."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from augwise.advice.results import Advice
from augwise.data.imageset import ImageSet
from augwise.diagnosis.results import Diagnosis
from augwise.report import charts
from augwise.report.advice import advice_sentences, advice_tables, describe_basis
from augwise.report.diagnosis import describe_sample, diagnosis_tables
from augwise.report.figures import DiagnosisFigures, Figures, view_rows
from augwise.report.page import Page, write_html
from augwise.report.tables import evaluation_tables
from augwise.views.policy import Policy


class _Section:
    """All that the template shows of one diagnosis."""

    def __init__(self, name: str, diagnosis: Diagnosis, figures: DiagnosisFigures) -> None:
        self.name, self.diagnosis, self.figures = name, diagnosis, figures
        self.sample, self.tables = describe_sample(diagnosis), diagnosis_tables(diagnosis)
        self.curve = None if diagnosis.delta is None else charts.concentration_chart(diagnosis.curve, diagnosis.delta)


def write_page(page: Page, path: Path) -> None:
    curves = {"Loss": charts.loss_chart, "Spread": charts.spread_chart, "Directions in use": charts.rank_chart}
    write_html(
        "report.html",
        path,
        page=page,
        advice=page.advice and advice_parts(page.advice),
        curves={name: chart(page.history) for name, chart in curves.items() if page.history},
        tables={name: list(evaluation_tables(evaluation)) for name, evaluation in page.evaluations.items()},
        diagnoses=[_Section(name, found, page.figures.diagnoses[name]) for name, found in page.diagnoses.items()],
    )


def advice_parts(advice: Advice) -> dict[str, object]:
    return {"basis": describe_basis(advice), "sentences": advice_sentences(advice), "tables": advice_tables(advice)}


def write_advice(advice: Advice, images: ImageSet, seed: int, notices: Sequence[str], path: Path) -> None:
    """The views are drawn large enough to be seen, whatever size they were judged at."""
    size = int(np.clip(np.median(images.shapes.min(axis=1)), 8, 64))
    shown = dict.fromkeys([advice.recommended.policy, advice.ranking[-1].policy])
    title = f"Advice for {Path(images.name).name or images.name}"
    write_html(
        "advice.html",
        path,
        page=Page(title, describe_basis(advice), advice_sentences(advice), Figures(), notices, {}),
        advice=advice,
        tables=advice_tables(advice),
        views={policy: view_rows(images, Policy.parse(policy), size, seed)[:4] for policy in shown},
    )
