"""Predictions in plain words, as tables, and as a page with the images to look at."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from augwise.evaluation.multilabel import MultilabelScores
from augwise.prediction.expectation import CAUGHT, Expected
from augwise.prediction.results import Prediction
from augwise.prediction.review import Review
from augwise.report.figures import Figures, tiles
from augwise.report.page import Page, write_html
from augwise.report.tables import Cell, Table, cross_validation_tables, percent

_MOST_CLASSES, _MOST_PICTURES = 30, 48
_MORE_LABELS = {
    "likely": "More labels are likely to help: with half of them, {:.0%} of the answers would differ.",
    "unlikely": "More labels are unlikely to help much: with half of them, only {:.0%} of the answers would differ.",
    "unclear": "It is not yet clear that more labels would help. If it stays so, try another model or a larger --size.",
}


def expected_sentences(expected: Expected, images: str, multilabel: bool) -> list[str]:
    right = "to have every finding right" if multilabel else "to be labelled right"
    return [
        f"Expect about {expected.accuracy:.0%} of {images} {right} ({expected.low:.0%} to {expected.high:.0%}).",
        *expected.warnings,
        _MORE_LABELS[expected.more_labels_help].format(expected.unsettled),
    ]


def prediction_sentences(prediction: Prediction) -> list[str]:
    sentences, test = [], prediction.test
    if prediction.expected:
        images = "the unlabelled images" if prediction.expected_here else "images like those that it was fitted on"
        sentences += expected_sentences(prediction.expected, images, prediction.task == "multilabel")
    elif folded := prediction.cross_validation:  # all that a classifier of format version 1 knows
        estimate = folded.accuracy["linear"]
        sentences.append(
            f"Expect about {estimate.accuracy:.0%} of the labels to be right ({estimate.low:.0%} to "
            f"{estimate.high:.0%}), on images like the {folded.images:,} labelled ones."
        )
    if test:
        sentences.append(
            f"Of the {test.test_images:,} test images, which were not learnt from, {test.accuracy:.1%} are right."
        )
    if set((weights := prediction.part_weights or {}).values()) - {1}:
        changed = ", ".join(f"{name} by {weight:g}" for name, weight in weights.items() if weight != 1)
        sentences.append(f"The labels clearly favour other weights for the model's parts: it multiplies {changed}.")
    if prediction.unfamiliar:
        sentences.append(
            f"Images unlike all the labelled ones: {prediction.unfamiliar:,} "
            f"({prediction.unfamiliar / prediction.images:.1%}; about 2% is usual). Their labels deserve less trust."
        )
    if prediction.label_next:
        sentences.append(f"Images worth labelling next: {len(prediction.label_next):,}.")
    if prediction.likely_wrong:
        sentences.append(
            f"Given labels that it doubts: {len(prediction.likely_wrong):,}. Often it is the classifier that errs."
        )
    return sentences


def prediction_tables(prediction: Prediction) -> Iterator[Table]:
    yield from _class_tables(prediction)
    if prediction.test_multilabel:
        yield _findings_table("Test split", prediction.test_multilabel)
    expected, bands = prediction.expected, prediction.calibration
    # Where labels were suggested, these scores are of hard cases, and would only confuse.
    if expected and prediction.cross_validation and expected.random_labels < prediction.cross_validation.images:
        yield from list(cross_validation_tables(prediction.cross_validation))[1:]
        return
    if prediction.multilabel:
        yield _findings_table("Cross-validation", prediction.multilabel)
    if prediction.cross_validation:
        yield from cross_validation_tables(prediction.cross_validation)
    yield Table(
        ["Confidence", "Images", "Claimed", "Right"],
        {
            f"{band.low:.0%} to {band.high:.0%}": [
                Cell(f"{band.images:,.0f}"),
                percent(band.confidence),
                percent(band.accuracy),
            ]
            for band in bands
        },
        "The cross-validated predictions, on which the confidence was also calibrated.",
    )


def _class_tables(prediction: Prediction) -> Iterator[Table]:
    counts = sorted(prediction.counts.items(), key=lambda item: -item[1])[:_MOST_CLASSES]
    rows = {name: [Cell(f"{count:,}", bar=count / prediction.images)] for name, count in counts}
    if (expected := prediction.expected) is None:
        yield Table(["Class", "Predicted"], rows)
        return
    for name, cells in rows.items():
        cells += [Cell(f"{expected.labels[name]:,}"), percent(expected.recall[name], expected.recall_intervals[name])]
    yield Table(
        ["Class", "Predicted", "Labels", "Expected recall"], rows, "Recall is the share of a class that is found."
    )
    catches = {name: expected.catch[name] for name in rows}
    yield Table(
        [f"To catch {CAUGHT:.0%} of", "Threshold", "Images taken", "Of which right"],
        {
            name: [Cell(f"{catch.threshold:.3g}"), percent(catch.flagged), percent(catch.precision)]
            for name, catch in catches.items()
        },
        "Take every image whose p_CLASS is at least the threshold. For a class with few labels it is a rough guide.",
    )


def _findings_table(title: str, scores: MultilabelScores) -> Table:
    rows = {}
    for name, found in list(scores.findings.items())[:_MOST_CLASSES]:
        area = Cell(f"{each.value:.3f}", f"{each.low:.3f} to {each.high:.3f}") if (each := found.auroc) else Cell("")
        precision = Cell("" if found.average_precision is None else f"{found.average_precision:.3f}")
        rows[name] = [Cell(f"{found.positives:,}"), area, precision]
    note = f"Of {scores.images:,} labelled images. Suggested ones are hard cases, and lower the scores."
    return Table([title, "Images", "AUROC", "Average precision"], rows, note)


def write_prediction(prediction: Prediction, review: Review, model: str, notices: list[str], path: Path) -> None:
    images = review.images
    shown = {
        "label_next": (images, review.label_next),
        "likely_wrong": (review.learnt or images, review.doubted),
        "unfamiliar": (images, np.flatnonzero(review.unfamiliar).tolist()),
    }
    pictures = {
        name: tiles(owner, np.array(indices[:_MOST_PICTURES])) if indices else []
        for name, (owner, indices) in shown.items()
    }
    title = f"Predictions for {Path(images.name).name or images.name}"
    subtitle = f"{prediction.images:,} images, embedded by {model}."
    write_html(
        "prediction.html",
        path,
        page=Page(title, subtitle, prediction_sentences(prediction), Figures(), notices, {}),
        tables=list(prediction_tables(prediction)),
        label_next=list(zip(prediction.label_next, pictures["label_next"], strict=False)),
        likely_wrong=list(zip(prediction.likely_wrong, pictures["likely_wrong"], strict=False)),
        unfamiliar=pictures["unfamiliar"],
    )
