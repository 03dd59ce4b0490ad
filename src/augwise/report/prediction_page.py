"""The page of `predict`, with the images to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from augwise.classifiers.targets import as_marks, taking_turns
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.embeddings.embedder import Embedder
from augwise.models.encoder import Encoder
from augwise.prediction.answers import Answers
from augwise.prediction.fitting import Fitted
from augwise.prediction.maps import ClassMaps, maps_are_quick
from augwise.prediction.results import Flagged, Prediction
from augwise.report.drift import side_by_side
from augwise.report.figures import Figures
from augwise.report.maps import map_picture
from augwise.report.page import Page, write_html
from augwise.report.pictures import picture_uri, whole_picture
from augwise.report.prediction import MOST_CLASSES, detail_tables, prediction_sentences, prediction_tables
from augwise.report.scenes import scene_pictures

_MOST_PICTURES = 48  # of a list
_PICTURES_PER_CLASS = 6  # a row of the page
_LONGEST_SIDE = 192  # of a picture, in pixels
_MAPPED_EXAMPLES = 6  # each costs as much as embedding two or three images
_QUALITY = 80


@dataclass(frozen=True)
class Picture:
    uri: str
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
    answers: Answers,
    embedder: Embedder,
    fitted: Fitted | None,
    old_images: tuple[ImageSet, np.ndarray] | None,
    model: str,
    notices: list[str],
    path: Path,
) -> None:
    """`old_images` are some of those that the classifier was fitted on, to show beside the new ones on drift."""
    images = answers.images
    title = f"Predictions for {Path(images.name).name or images.name}"
    subtitle = f"{prediction.images:,} images, embedded by {model}."
    if fitted is not None and fitted.images is not images:
        subtitle += f" The classifier and its scores are from the labels of {fitted.images.name}."
    if answers.maps is not None:
        subtitle += " Colour marks where the classifier sees an image's label, and the ring is the hottest point."
    drifted = prediction.drift is not None and prediction.drift.detected
    unfamiliar = np.flatnonzero(answers.unfamiliar.numpy())
    write_html(
        "prediction.html",
        path,
        page=Page(title, subtitle, prediction_sentences(prediction), Figures(), notices, {}),
        side_by_side=side_by_side(old_images, images, answers.unfamiliar.numpy()) if drifted else None,
        tables=list(prediction_tables(prediction)),
        curves=(prediction.operating_points or {}) if prediction.fitted else {},
        details=list(detail_tables(prediction)),
        scenes=scene_pictures(answers),
        mapped=_mapped_examples(answers, embedder),
        classes=_class_galleries(prediction, answers),
        class_count=sum(count > 0 for count in prediction.counts.values()),
        label_next=_flagged_gallery(images, answers.label_next, prediction.label_next),
        likely_wrong=fitted and _flagged_gallery(fitted.images, fitted.estimator.doubted_, prediction.likely_wrong),
        unfamiliar=_gallery(answers, evenly_spaced(unfamiliar, _MOST_PICTURES), len(unfamiliar)),
    )


def _mapped_examples(answers: Answers, embedder: Embedder) -> Gallery | None:
    """Where no picture has its map, a few do: the surest answers, with the classes taking turns."""
    assert isinstance(embedder.network, Encoder)
    if answers.maps is not None or not maps_are_quick(embedder.network):
        return None
    images = answers.images
    confidence, classes = answers.probabilities.max(dim=1)
    surest_first = confidence.argsort(descending=True, stable=True).numpy()
    rows = surest_first[taking_turns(classes[surest_first].numpy())[:_MAPPED_EXAMPLES]]
    maps = answers.maps_of(embedder, rows)
    pictures = []
    for place, row in enumerate(rows):
        uri = picture_uri(map_picture(images, row, maps.heat(place), _LONGEST_SIDE), _QUALITY)
        label = answers.classifier.info.classes[classes[row]]
        pictures.append(Picture(uri, images.ids[row], float(confidence[row]), label=label))
    return Gallery(pictures, len(images))


def _class_galleries(prediction: Prediction, answers: Answers) -> dict[str, Gallery]:
    """For each of the largest classes, images from the surest to the least sure."""
    classes = answers.classifier.info.classes
    largest = sorted(range(len(classes)), key=lambda place: -prediction.counts[classes[place]])[:MOST_CLASSES]
    marks = as_marks(answers.labels, len(classes))
    galleries = {}
    for place in largest:
        members = np.flatnonzero(marks[:, place].numpy())
        if len(members):
            ranked = members[answers.confidence[members].argsort(descending=True, stable=True).numpy()]
            galleries[classes[place]] = _gallery(answers, evenly_spaced(ranked, _PICTURES_PER_CLASS), len(members))
    return galleries


def _gallery(answers: Answers, rows: np.ndarray, total: int) -> Gallery:
    images = answers.images
    pictures = [
        Picture(_uri(images, row, answers.maps), images.ids[row], float(answers.confidence[row])) for row in rows
    ]
    return Gallery(pictures, total)


def _flagged_gallery(images: ImageSet, rows: Sequence[int], flagged: list[Flagged]) -> Gallery:
    """The rows come with the most important first."""
    shown = zip(rows[:_MOST_PICTURES], flagged, strict=False)
    return Gallery([Picture(_uri(images, row), each.path, flagged=each) for row, each in shown], len(rows))


def _uri(images: ImageSet, row: int, maps: ClassMaps | None = None) -> str:
    picture = map_picture(images, row, maps.heat(row)) if maps else whole_picture(images.batch(np.array([row])), 0)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture_uri(picture, _QUALITY)
