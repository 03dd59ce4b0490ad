"""Predictions in plain words, as tables, and as a page with the images to look at."""

from __future__ import annotations

from pathlib import Path

from augwise.prediction.results import Prediction
from augwise.report.figures import Figures, Rows
from augwise.report.page import Page, write_html
from augwise.report.tables import Cell, Table, cross_validation_tables, percent

_MOST_COUNTED = 30


def prediction_sentences(prediction: Prediction) -> list[str]:
    folded, test = prediction.cross_validation, prediction.test
    estimate = folded.accuracy["linear"]
    sentences = [
        f"Expect about {estimate.accuracy:.0%} of the labels to be right ({estimate.low:.0%} to {estimate.high:.0%}), "
        f"on images like the {folded.images:,} labelled ones."
    ]
    if test:
        sentences.append(
            f"On the {test.test_images:,} test images, which were not learnt from, {test.accuracy:.1%} are."
        )
    if prediction.label_next:
        sentences.append(f"Images worth labelling next: {len(prediction.label_next):,}.")
    if prediction.likely_wrong:
        sentences.append(
            f"Given labels that it doubts: {len(prediction.likely_wrong):,}. Often it is the classifier that errs."
        )
    return sentences


def prediction_tables(prediction: Prediction) -> list[Table]:
    bands = {
        f"{band.low:.0%} to {band.high:.0%}": [
            Cell(f"{band.images:,.0f}"),
            percent(band.confidence),
            percent(band.accuracy),
        ]
        for band in prediction.calibration
    }
    counts = sorted(prediction.counts.items(), key=lambda item: -item[1])[:_MOST_COUNTED]
    return [
        *cross_validation_tables(prediction.cross_validation),
        Table(
            ["Confidence", "Images", "Claimed", "Right"],
            bands,
            "The cross-validated predictions, on which the confidence was also calibrated.",
        ),
        Table(["Predicted", "Images"], {name: [Cell(f"{n:,}", bar=n / prediction.images)] for name, n in counts}),
    ]


def write_prediction(
    prediction: Prediction, model: str, data: str, pictures: Rows, notices: list[str], path: Path
) -> None:
    """`pictures` are of the first images to label next, and of the first doubted ones."""
    title, subtitle = (
        f"Predictions for {Path(data).name or data}",
        f"{prediction.images:,} images, embedded by {model}.",
    )
    write_html(
        "prediction.html",
        path,
        page=Page(title, subtitle, prediction_sentences(prediction), Figures(), notices, {}),
        tables=prediction_tables(prediction),
        label_next=list(zip(prediction.label_next, pictures[0], strict=False)),
        likely_wrong=list(zip(prediction.likely_wrong, pictures[1], strict=False)),
    )
