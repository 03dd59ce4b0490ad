"""The table of predictions. Every image file has a row, and the table can be given back as labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.link import Link
from augwise.classifiers.targets import labels_of
from augwise.data.imageset import Findings, Labels
from augwise.data.scale import number_text
from augwise.labels.chosen_by import CHOSEN_BY, UNCERTAIN
from augwise.labels.findings import label_cell
from augwise.prediction.answers import Predicted
from augwise.storage.tables import path_cell, text_cell, write_csv

_Cells = tuple[str, list[str], Iterable[str]]  # the label, the figures that follow it, and the probabilities


def write_predictions(predicted: Predicted, group_name: str | None, path: Path) -> None:
    """`predicted` repeats `label`, so that a correction typed into `label` can be told from a prediction."""
    info = predicted.classifier.info
    header = ["path", "label", *(("value", "low", "high") if info.link else ("confidence",))]
    header += ["given_label", "likely_wrong", "label_next"]
    header += [] if info.link else [f"p_{name}" for name in info.classes]
    header += ["unfamiliar", CHOSEN_BY, "predicted", "skipped"]
    if predicted.answers.unsure is not None:
        header.append("unsure")
    if predicted.maps is not None:
        header += ["x", "y"]
    if any(part and part.time is not None for part in predicted.images.parts or ()):
        header.append("time")
    if group_name is None or predicted.images.groups is None or group_name in header:
        group_name = None
    else:
        header.append(text_cell(group_name))
    write_csv(path, header, _rows(predicted, header, with_groups=group_name is not None))


def _rows(predicted: Predicted, header: list[str], with_groups: bool) -> Iterator[list[object]]:
    images, answers, link = predicted.images, predicted.answers, predicted.classifier.info.link
    place_of = {image: place for place, image in enumerate(predicted.label_next, start=1)}
    doubted = set(predicted.doubted)
    unfamiliar = answers.unfamiliar.tolist()
    unsure = None if answers.unsure is None else answers.unsure.tolist()
    timed = images.parts if "time" in header[: len(header) - with_groups] else None
    answered = _value_cells(link, answers.probabilities[:, 0]) if link else _class_cells(predicted)

    for image, (label, figures, probabilities) in enumerate(answered):
        given = _given_label(labels_of(images), image)
        chosen_by = text_cell(images.chosen_by[image]) if given else ""
        row: list[object] = [path_cell(images.ids[image]), label, *figures]
        row += [given, _yes(image in doubted), place_of.get(image, ""), *probabilities]
        row += [_yes(unfamiliar[image]), UNCERTAIN if image in place_of else chosen_by, label, ""]
        if unsure is not None:
            row.append(_yes(unsure[image]))
        if predicted.maps is not None:
            row += predicted.maps.points[image].tolist()
        if timed:
            part = timed[image]
            row.append("" if part is None or part.time is None else f"{part.time:.3f}")
        if with_groups and images.groups is not None:
            row.append(text_cell(images.groups.name(image) or ""))
        yield row

    for file in images.skipped:
        cells = {"path": path_cell(file.path), "skipped": text_cell(file.reason), "unsure": "yes"}
        yield [cells.get(title, "") for title in header]


def _class_cells(predicted: Predicted) -> Iterator[_Cells]:
    info, answers = predicted.classifier.info, predicted.answers
    several = not info.target.exclusive
    millionths = cache(lambda count: f"{count / 1e6:.6f}")  # with many classes, most cells repeat
    rows = zip(predicted.marks.numpy(), answers.confidence.tolist(), answers.probabilities.numpy(), strict=True)
    for marks, confidence, probabilities in rows:
        label = label_cell(tuple(info.classes[code] for code in np.flatnonzero(marks)), several)
        yield label, [f"{confidence:.6f}"], map(millionths, np.rint(probabilities.astype(np.float64) * 1e6).tolist())


def _value_cells(link: Link, outputs: Tensor) -> Iterator[_Cells]:
    for values in torch.stack([link.values(outputs), *link.interval(outputs)], dim=1).tolist():
        yield label_cell((link.scale.name_of(values[0]),), multilabel=False), list(map(number_text, values)), ()


def _given_label(given: Labels | Findings | None, image: int) -> str:
    if isinstance(given, Findings):
        return label_cell(given.names(image), multilabel=True)
    name = given.name(image) if given else None
    return label_cell(None if name is None else (name,), multilabel=False)


def _yes(flag: bool) -> str:
    return "yes" if flag else ""
