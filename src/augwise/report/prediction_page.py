"""The page of `predict`, with the images to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.prediction.answers import Predicted
from augwise.prediction.summary import Flagged, Prediction
from augwise.report.drift import side_by_side
from augwise.report.figures import Figures
from augwise.report.maps import map_picture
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
_SHORT_SIDE = 192  # of a picture, in pixels


@dataclass(frozen=True)
class Picture:
    thumbnail: Thumbnail
    path: str
    confidence: float | None = None
    flagged: Flagged | None = None
    label: str | None = None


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
        subtitle += " Colour marks where the classifier sees an image's label, and the ring is the hottest point."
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
        scenes=scene_pictures(images, list(prediction.counts), predicted.answers.label.numpy()),
        mapped=_mapped_examples(predicted),
        classes=_class_galleries(prediction, predicted),
        class_count=sum(count > 0 for count in prediction.counts.values()),
        label_next=_flagged_gallery(images, predicted.label_next, prediction.label_next),
        likely_wrong=learnt and _flagged_gallery(learnt.images, learnt.doubted, prediction.likely_wrong),
        unfamiliar=_gallery(predicted, np.flatnonzero(unfamiliar), _MOST_PICTURES),
    )


def _mapped_examples(predicted: Predicted) -> Gallery | None:
    images, maps = predicted.images, predicted.example_maps
    if maps is None:
        return None
    pictures = []
    for place, (row, code) in enumerate(zip(maps.rows.tolist(), maps.classes.tolist(), strict=True)):
        probability = float(predicted.answers.probabilities[row, code])
        label = predicted.classifier.info.classes[code]
        pictures.append(Picture(_thumbnail(images, row, maps.heat(place)), images.ids[row], probability, label=label))
    return Gallery(pictures, len(images))


def _class_galleries(prediction: Prediction, predicted: Predicted) -> dict[str, Gallery]:
    """For each of the largest classes, images from the surest to the least sure."""
    galleries = {}
    for name in largest_classes(prediction):
        members = np.flatnonzero(predicted.marks[:, predicted.classifier.info.classes.index(name)].numpy())
        if len(members):
            ranked = members[predicted.answers.confidence[members].argsort(descending=True, stable=True).numpy()]
            galleries[name] = _gallery(predicted, ranked, _PICTURES_PER_CLASS)
    return galleries


def _gallery(predicted: Predicted, rows: np.ndarray, most: int) -> Gallery:
    images, maps = predicted.images, predicted.maps
    pictures = []
    for row in evenly_spaced(rows, most):
        thumbnail = _thumbnail(images, row, maps.heat(row) if maps else None)
        pictures.append(Picture(thumbnail, images.ids[row], float(predicted.answers.confidence[row])))
    return Gallery(pictures, len(rows))


def _flagged_gallery(images: ImageSet, rows: Sequence[int], flagged: list[Flagged]) -> Gallery:
    """The rows come with the most important first."""
    shown = zip(rows[:_MOST_PICTURES], flagged, strict=False)
    return Gallery([Picture(_thumbnail(images, row), each.path, flagged=each) for row, each in shown], len(rows))


def _thumbnail(images: ImageSet, row: int, heat: np.ndarray | None = None) -> Thumbnail:
    picture = whole_picture(images.batch(np.array([row])), 0) if heat is None else map_picture(images, row, heat)
    return Thumbnail.of(picture, _SHORT_SIDE)
