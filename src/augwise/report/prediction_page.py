"""The page of `predict`, with the images to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from augwise.classifiers.targets import labelled_rows
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.prediction.answers import Predicted
from augwise.prediction.summary import Flagged, Prediction
from augwise.report.drift import side_by_side
from augwise.report.figures import Figures
from augwise.report.groups import group_cards
from augwise.report.maps import map_picture
from augwise.report.numbers import Plot
from augwise.report.page import Page, write_html
from augwise.report.pictures import Thumbnail, whole_picture
from augwise.report.prediction import (
    detail_tables,
    is_alarming,
    largest_classes,
    prediction_sentences,
    prediction_tables,
)
from augwise.report.scenes import scene_pictures

_MOST_PICTURES = 48  # of a list
_PICTURES_PER_CLASS = 6  # a row of the page
_PICTURES_OF_VALUES = 24
_SHORT_SIDE = 192  # of a picture, in pixels


@dataclass(frozen=True)
class Picture:
    thumbnail: Thumbnail
    path: str
    confidence: float | None = None
    flagged: Flagged | None = None
    label: str | None = None
    interval: str | None = None  # of a number or a grade, in place of a confidence


@dataclass(frozen=True)
class Gallery:
    pictures: list[Picture]
    total: int  # the images that it stands for


def write_prediction(
    prediction: Prediction,
    predicted: Predicted,
    learnt: Predicted | None,
    old_images: tuple[ImageSet, np.ndarray] | None,
    model: str,
    notices: Sequence[str],
    path: Path,
) -> None:
    """`old_images` are some of those that the classifier was fitted on, to show beside the new ones on drift."""
    images = predicted.images
    title = f"Predictions for {Path(images.name).name or images.name}"
    subtitle = f"{prediction.images:,} images, embedded by {model}."
    if learnt and not predicted.fitted:
        subtitle += f" The classifier and its scores are from the labels of {learnt.images.name}."
    if predicted.maps is not None:
        marked = "what raises an image's value" if prediction.scale else "where the classifier sees an image's label"
        subtitle += f" Colour marks {marked}, and the ring is the hottest point."
    drifted = prediction.drift is not None and prediction.drift.detected
    unfamiliar = predicted.answers.unfamiliar.numpy()
    sentences = prediction_sentences(prediction)
    write_html(
        "prediction.html",
        path,
        page=Page(title, subtitle, sentences, Figures(), notices, {}, alarm=is_alarming(prediction)),
        side_by_side=side_by_side(old_images, images, unfamiliar) if drifted else None,
        tables=list(prediction_tables(prediction, with_matrix=True)),
        curves=(prediction.operating_points or {}) if prediction.fitted else {},
        details=list(detail_tables(prediction)),
        scenes=scene_pictures(images, *predicted.categories),
        learning_curve=prediction.learning_curve,
        plot=_plot(learnt or predicted),
        prediction_is_new=learnt is not None,
        scale=prediction.scale,
        groups=group_cards(predicted.groups),
        by_group=prediction.by_group,
        mapped=_mapped_examples(predicted),
        classes=_class_galleries(prediction, predicted),
        class_count=sum(count > 0 for count in prediction.counts.values()),
        label_next=_flagged_gallery(images, predicted.label_next, prediction.label_next),
        likely_wrong=learnt and _flagged_gallery(learnt.images, learnt.doubted, prediction.likely_wrong),
        unfamiliar=_gallery(predicted, np.flatnonzero(unfamiliar), _MOST_PICTURES),
    )


def _plot(predicted: Predicted) -> Plot | None:
    """Of the labels that a new classifier was cross-validated on, or of all that a saved one is given."""
    info, fitted = predicted.classifier.info, predicted.fitted
    if info.link is None or (fitted and not fitted.fit.validated):
        return None
    labels = info.target.labels_of(predicted.images)
    rows = fitted.fit.held_out_rows if fitted else labelled_rows(labels)
    truth = info.target.truth(labels, rows, info.classes)
    return Plot.of(info.link, predicted.answers.probabilities[rows, 0], truth) if len(rows) > 1 else None


def _picture(predicted: Predicted, row: int, heat: np.ndarray | None, code: int | None = None) -> Picture:
    """With the confidence of its label, or the probability of the class `code`. A value has its interval."""
    info, answers = predicted.classifier.info, predicted.answers
    thumbnail, path = _thumbnail(predicted.images, row, heat), predicted.images.ids[row]
    if link := info.link:
        value, low, high = map(float, (answers.label[row], *link.interval(answers.probabilities[row, 0])))
        return Picture(thumbnail, path, label=link.scale.shown(value), interval=link.scale.shown_between(low, high))
    if code is None:
        return Picture(thumbnail, path, float(answers.confidence[row]))
    return Picture(thumbnail, path, float(answers.probabilities[row, code]), label=info.classes[code])


def _mapped_examples(predicted: Predicted) -> Gallery | None:
    images, maps = predicted.images, predicted.example_maps
    if maps is None:
        return None
    mapped = enumerate(zip(maps.rows.tolist(), maps.classes.tolist(), strict=True))
    return Gallery([_picture(predicted, row, maps.heat(place), code) for place, (row, code) in mapped], len(images))


def _class_galleries(prediction: Prediction, predicted: Predicted) -> dict[str, Gallery]:
    """For each of the largest classes, images from the surest to the least sure. Values just go up."""
    if prediction.scale:
        return {"": _gallery(predicted, predicted.answers.probabilities[:, 0].argsort().numpy(), _PICTURES_OF_VALUES)}
    galleries = {}
    for name in largest_classes(prediction):
        members = np.flatnonzero(predicted.marks[:, predicted.classifier.info.classes.index(name)].numpy())
        if len(members):
            ranked = members[predicted.answers.confidence[members].argsort(descending=True, stable=True).numpy()]
            galleries[name] = _gallery(predicted, ranked, _PICTURES_PER_CLASS)
    return galleries


def _gallery(predicted: Predicted, rows: np.ndarray, most: int) -> Gallery:
    maps = predicted.maps
    pictures = [_picture(predicted, row, maps.heat(row) if maps else None) for row in evenly_spaced(rows, most)]
    return Gallery(pictures, len(rows))


def _flagged_gallery(images: ImageSet, rows: Sequence[int], flagged: list[Flagged]) -> Gallery:
    """The rows come with the most important first."""
    shown = zip(rows[:_MOST_PICTURES], flagged, strict=False)
    return Gallery([Picture(_thumbnail(images, row), each.path, flagged=each) for row, each in shown], len(rows))


def _thumbnail(images: ImageSet, row: int, heat: np.ndarray | None = None) -> Thumbnail:
    picture = whole_picture(images.batch(np.array([row])), 0) if heat is None else map_picture(images, row, heat)
    return Thumbnail.of(picture, _SHORT_SIDE)
