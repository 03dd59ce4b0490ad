"""The table of predictions. Every image file has a row, and the table can be given back as labels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.labels.chosen_by import CHOSEN_BY, UNCERTAIN
from augwise.labels.findings import label_cell
from augwise.prediction.answers import Answers
from augwise.storage.tables import path_cell, text_cell, write_csv


def write_predictions(answers: Answers, group_name: str | None, path: Path) -> None:
    """`predicted` repeats `label`, so that a correction typed into `label` can be told from a prediction."""
    header = ["path", "label", "confidence", "given_label", "likely_wrong", "label_next"]
    header += [f"p_{name}" for name in answers.classifier.info.classes]
    header += ["unfamiliar", CHOSEN_BY, "predicted", "skipped"]
    if answers.unsure is not None:
        header.append("unsure")
    if answers.maps is not None:
        header += ["x", "y"]
    if group_name is None or answers.images.groups is None or group_name in header:
        group_name = None
    else:
        header.append(text_cell(group_name))
    write_csv(path, header, _rows(answers, header, with_groups=group_name is not None))


def _rows(answers: Answers, header: list[str], with_groups: bool) -> Iterator[list[object]]:
    images, classifier = answers.images, answers.classifier
    classes = classifier.info.classes
    place_of = {image: place for place, image in enumerate(answers.label_next, start=1)}
    doubted = set(answers.doubted)
    labels = answers.labels.numpy()
    confidences = answers.confidence.tolist()
    unfamiliar = answers.unfamiliar.tolist()
    unsure = None if answers.unsure is None else answers.unsure.tolist()
    millionths = cache(lambda count: f"{count / 1e6:.6f}")  # with many classes, most cells repeat

    for image, probabilities in enumerate(answers.probabilities.numpy()):
        codes = np.flatnonzero(labels[image]) if classifier.multilabel else [labels[image]]
        label = label_cell(tuple(classes[code] for code in codes), classifier.multilabel)
        given = _given_label(images, image)
        chosen_by = text_cell(images.chosen_by[image]) if given else ""
        row: list[object] = [path_cell(images.ids[image]), label, f"{confidences[image]:.6f}"]
        row += [given, _yes(image in doubted), place_of.get(image, "")]
        row += map(millionths, np.rint(probabilities.astype(np.float64) * 1e6).tolist())
        row += [_yes(unfamiliar[image]), UNCERTAIN if image in place_of else chosen_by, label, ""]
        if unsure is not None:
            row.append(_yes(unsure[image]))
        if answers.maps is not None:
            row += answers.maps.points[image].tolist()
        if with_groups and images.groups is not None:
            row.append(text_cell(images.groups.name(image) or ""))
        yield row

    for file in images.skipped:
        cells = {"path": path_cell(file.path), "skipped": text_cell(file.reason), "unsure": "yes"}
        yield [cells.get(title, "") for title in header]


def _given_label(images: ImageSet, image: int) -> str:
    if images.findings is not None:
        return label_cell(images.findings.names(image), multilabel=True)
    name = images.target.name(image) if images.target else None
    return label_cell(None if name is None else (name,), multilabel=False)


def _yes(flag: bool) -> str:
    return "yes" if flag else ""
