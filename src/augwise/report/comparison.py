"""Several models on one page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from augwise.classifiers.metrics import wilson
from augwise.classifiers.scoring import Measure, NumberMeasure
from augwise.diagnosis.results import Diagnosis
from augwise.evaluation.scores import ColumnScores
from augwise.evaluation.suite import Evaluation
from augwise.report import charts
from augwise.report.diagnosis import MEASURES
from augwise.report.figures import Figures
from augwise.report.page import Page, write_html
from augwise.report.tables import Cell, Table, evaluation_tables, percent
from augwise.report.verdict import PROTOCOL_TITLES, accuracies, change


@dataclass(frozen=True)
class ModelScores:
    name: str
    settings: Mapping[str, str]
    columns: Mapping[str, ColumnScores] = field(default_factory=dict)
    evaluations: Mapping[str, Evaluation] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    figures: Figures = field(default_factory=Figures)
    history: charts.History = ()
    measure: Measure | NumberMeasure | None = None


def ranking_sentences(entries: Sequence[ModelScores]) -> list[str]:
    """For models on the same data. A linear classifier decides, as that is what `predict` fits."""
    sentences = []
    if numbers := {entry.name: entry.measure for entry in entries if isinstance(entry.measure, NumberMeasure)}:
        return [_least_error(numbers)]
    measures = {entry.name: entry.measure for entry in entries if isinstance(entry.measure, Measure)}
    if measured := {name: each.test or each.cross_validated for name, each in measures.items()}:
        (leader, best), (rival, second) = sorted(measured.items(), key=lambda item: -item[1].accuracy)[:2]
        clear = best.accuracy - second.accuracy > math.hypot(best.accuracy - best.low, second.high - second.accuracy)
        sentences.append(_leads(leader, best.accuracy, "predict's classifier", rival, second.accuracy, clear))
    for column in entries[0].columns:
        ranked = sorted(entries, key=lambda entry: -(entry.columns[column].linear or 0))
        first, next_best = (entry.columns[column].linear or 0 for entry in ranked[:2])
        clear = bool(change(first, next_best, ranked[0].columns[column].evidence))
        sentence = _leads(ranked[0].name, first, "a linear probe", ranked[1].name, next_best, clear)
        sentences.append(f"For {column}, " * (column != "label") + sentence)
    return sentences


def _least_error(measures: Mapping[str, NumberMeasure]) -> str:
    scores = {name: each.test or each.cross_validated for name, each in measures.items()}
    (leader, best), (rival, second) = sorted(scores.items(), key=lambda item: item[1].error)[:2]
    clear = second.error - best.error > math.hypot(best.high - best.error, second.error - second.low)
    scale = measures[leader].scale
    return (
        f"{leader} leads with a mean error of {scale.amount(best.error)}, against {scale.rounded(second.error)} for "
        f"{rival}: {'more than' if clear else 'within'} sampling noise."
    )


def _error_cells(measure: NumberMeasure) -> dict[str, Cell]:
    cells, rounded = {}, measure.scale.rounded
    for name, scores in {"test images": measure.test, "cross-validated": measure.cross_validated}.items():
        if scores:
            cells[f"error, {name}"] = Cell(rounded(scores.error), f"{rounded(scores.low)} to {rounded(scores.high)}")
        if scores and scores.kappa is not None:
            cells[f"weighted kappa, {name}"] = Cell(f"{scores.kappa:.2f}")
    return cells


def _leads(leader: str, best: float, measure: str, rival: str, second: float, clear: bool) -> str:
    return (
        f"{leader} leads with {best:.1%} by {measure}, {100 * (best - second):.1f} points ahead of {rival}: "
        f"{'more than' if clear else 'within'} sampling noise."
    )


def score_table(entries: Sequence[ModelScores]) -> Table:
    def cells(entry: ModelScores) -> dict[str, Cell]:
        if isinstance(entry.measure, NumberMeasure):
            return _error_cells(entry.measure)
        if entry.measure:
            found = {"test images": entry.measure.test, "cross-validated": entry.measure.cross_validated}
            return {f"predict, {name}": percent(s.accuracy, (s.low, s.high)) for name, s in found.items() if s}
        return {
            f"{name}, " * (name != "label") + PROTOCOL_TITLES[protocol]: percent(
                trained, None if protocol == "mean_per_class" else wilson(trained, scores.evidence)
            )
            for name, scores in entry.columns.items()
            for protocol, (trained, _) in sorted(accuracies(scores).items(), key=lambda item: item[0] != "linear")
        }

    title = "Score" if any(isinstance(entry.measure, NumberMeasure) for entry in entries) else "Accuracy"
    return _side_by_side(title, entries, cells, "On images that were not learnt from, with 95% intervals.")


def write_comparison(entries: Sequence[ModelScores], headline: list[str], notices: Sequence[str], path: Path) -> None:
    def movements(entry: ModelScores) -> dict[str, Cell]:
        profiles = entry.diagnosis.invariance if entry.diagnosis else {}
        return {op: Cell(f"{profile.movement:.2f}", bar=min(1.0, profile.movement)) for op, profile in profiles.items()}

    def measures(entry: ModelScores) -> dict[str, Cell]:
        values = {title: getattr(entry.diagnosis, name, None) for name, (title, _) in MEASURES.items()}
        return {title: Cell(f"{value:.3g}") for title, value in values.items() if value is not None}

    def differing_settings(entry: ModelScores) -> dict[str, Cell]:
        return {
            name: Cell(value)
            for name, value in entry.settings.items()
            if any(other.settings.get(name) != value for other in entries)
        }

    subjects = Counter(name for entry in entries for name in entry.evaluations)
    tables = [
        score_table(entries),
        _side_by_side("Settings that differ", entries, differing_settings),
        _side_by_side("Movement under", entries, movements, "0: the op is ignored. 1: as far off as another image."),
        _side_by_side("Measure", entries, measures, "Alignment and concentration are under each run's own policy."),
        *(
            _side_by_side(f"On {subject}", entries, _evaluated_on(subject))
            for subject in subjects
            if subjects[subject] > 1
        ),
    ]
    page = Page(f"{len(entries)} models compared", ", ".join(e.name for e in entries), headline, Figures(), notices, {})
    write_html(
        "comparison.html",
        path,
        page=page,
        tables=[table for table in tables if table.rows],
        runs=[(entry, entry.history and charts.loss_chart(entry.history)) for entry in entries],
    )


def _evaluated_on(subject: str) -> Callable[[ModelScores], dict[str, Cell]]:
    def cells(entry: ModelScores) -> dict[str, Cell]:
        tables = evaluation_tables(entry.evaluations.get(subject, Evaluation(columns={})))
        return {f"{table.header[0]}: {name}": row[0] for table in tables for name, row in table.rows.items()}

    return cells


def _side_by_side(
    title: str, entries: Sequence[ModelScores], cells: Callable[[ModelScores], dict[str, Cell]], note: str = ""
) -> Table:
    columns = [cells(entry) for entry in entries]
    rows = {name: [column.get(name, Cell("")) for column in columns] for column in columns for name in column}
    return Table([title, *(entry.name for entry in entries)], rows, note)
