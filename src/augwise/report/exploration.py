"""The page of `explore`. Its lists are plain HTML. The map is drawn by the one script that its policy allows."""

from __future__ import annotations

import base64
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from torch import Tensor

from augwise.data.imageset import ImageSet, Labels
from augwise.data.originals import Originals
from augwise.exploration.overview import Duplicates, Overview, own_splits
from augwise.report.charts import NEUTRAL, PALETTE
from augwise.report.page import write_html
from augwise.report.pictures import Thumbnail, picture_uri
from augwise.report.tsne import tsne

_NEIGHBOURS = 9  # three rows of the side panel
# How much of each list has sharp pictures in the page. A button shows the rest from the map's thumbnails.
_MOST_GROUPS = 150
_MOST_OF_A_GROUP = 6
_MOST_FAULTY = 100
_LISTED_SIZE = 144  # the short side
_SHEET_SIZE = 2048  # every browser takes a picture of this side
_QUALITY = 72
_LUMA = (0.299, 0.587, 0.114)
_VISIBLE_LUMA = (70, 210)  # of 255: such a colour shows on a light and on a dark page


def write_exploration(
    overview: Overview,
    images: ImageSet,
    originals: Originals,
    features: Tensor,
    model: str,
    notices: Sequence[str],
    path: Path,
) -> None:
    groups = _important_first(overview.duplicates, images)
    listed = [
        *overview.examples,
        *(group.members[:_MOST_OF_A_GROUP] for group in groups[:_MOST_GROUPS]),
        overview.outliers,
        overview.blank[:_MOST_FAULTY],
        overview.blurred[:_MOST_FAULTY],
    ]
    colourings = _colourings(overview, images)
    palette = distinct_colours(max(len(labels.classes) for labels in colourings.values()))
    script = (files("augwise.report") / "templates/exploration.js").read_text(encoding="utf-8")
    write_html(
        "exploration.html",
        path,
        name=Path(images.name).name or images.name,
        model=model,
        images=images,
        overview=overview,
        groups=groups,
        most={"groups": _MOST_GROUPS, "members": _MOST_OF_A_GROUP, "faulty": _MOST_FAULTY},
        pictures={index: _listed_picture(originals, index) for index in np.unique(np.concatenate(listed)).tolist()},
        cluster_labels=[_commonest_label(images.target, members) for members in overview.clusters],
        palette=palette,
        notices=notices,
        map_data=_map_data(overview, images, features, groups, colourings) | {"palette": palette},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _important_first(duplicates: list[Duplicates], images: ImageSet) -> list[Duplicates]:
    """Copies that contradict each other or leak into a test split matter most.

    Within a group, the best copy is followed by those whose label and split the fewest others share.
    """
    splits = own_splits(images)
    groups = []
    for group in duplicates:
        kinds = {index: (images.target and images.target.name(index), splits[index]) for index in group.members}
        counts = Counter(kinds.values())
        best, *others = group.members
        rarity = {index: counts[kinds[index]] for index in others}
        groups.append(replace(group, members=np.array([best, *sorted(others, key=rarity.__getitem__)])))
    return sorted(groups, key=lambda group: (not group.across_labels, not group.across_splits))


def distinct_colours(count: int) -> list[str]:
    """The charts' colours, and then each time the colour that is furthest from all so far."""

    def visible(colours: np.ndarray) -> np.ndarray:
        luma = colours @ _LUMA
        return colours[(luma >= _VISIBLE_LUMA[0]) & (luma <= _VISIBLE_LUMA[1])]

    levels = np.linspace(20, 235, 16).astype(int)
    candidates = visible(np.array(list(itertools.product(levels, repeat=3))))
    chosen = list(visible(np.array([ImageColor.getrgb(colour) for colour in PALETTE])))
    taken = np.array([*chosen, ImageColor.getrgb(NEUTRAL)])
    distances = np.linalg.norm(candidates[:, None] - taken, axis=2).min(axis=1)
    while len(chosen) < count:
        chosen.append(candidates[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(candidates - chosen[-1], axis=1))
    return ["#{:02x}{:02x}{:02x}".format(*colour) for colour in chosen[:count]]


def _listed_picture(originals: Originals, index: int) -> str:
    return Thumbnail.of(originals.picture(index, _LISTED_SIZE), _LISTED_SIZE, _QUALITY).uri


def _commonest_label(labels: Labels | None, members: np.ndarray) -> str:
    if labels is None or not len(known := labels.among(members)):
        return ""
    name, count = Counter(map(labels.name, known)).most_common(1)[0]
    return f"{count / len(known):.0%} of its labels are {name}"


def _colourings(overview: Overview, images: ImageSet) -> dict[str, Labels]:
    clusters = np.empty(len(images), int)
    for number, members in enumerate(overview.clusters):
        clusters[members] = number
    colourings = {"Cluster": Labels(tuple(str(number + 1) for number in range(len(overview.clusters))), clusters)}
    if images.target is not None:
        colourings["Label"] = images.target
    splits = Labels.from_names(own_splits(images).tolist())
    if len(splits.classes) > 1:
        colourings["Split"] = splits
    return colourings


def _map_data(
    overview: Overview, images: ImageSet, features: Tensor, groups: list[Duplicates], colourings: dict[str, Labels]
) -> dict[str, object]:
    size = overview.thumbnails.shape[1]
    return {
        "paths": images.ids,
        "points": _packed(tsne(features), "<f4"),
        "shapes": _packed(images.native_shapes),
        "neighbours": _packed(overview.neighbours[:, :_NEIGHBOURS]),
        "colourings": [
            {"name": name, "classes": labels.classes, "codes": _packed(labels.codes)}
            for name, labels in colourings.items()
        ],
        "duplicates": [vars(group) | {"members": group.members.tolist()} for group in groups],
        "flags": {name: getattr(overview, name).tolist() for name in ("outliers", "blank", "blurred")},
        "neutral": NEUTRAL,
        "thumbnail": size,
        "columns": _SHEET_SIZE // size,
        "sheets": [picture_uri(sheet, _QUALITY) for sheet in _sheets(overview.thumbnails, _SHEET_SIZE // size)],
    }


def _packed(values: np.ndarray, dtype: str = "<i4") -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _sheets(thumbnails: np.ndarray, columns: int) -> Iterator[Image.Image]:
    """Square sheets of thumbnails, row by row. A browser holds a few large pictures far better than many small ones."""
    size = thumbnails.shape[1]
    for first in range(0, len(thumbnails), columns**2):
        part = thumbnails[first : first + columns**2]
        rows = np.pad(part, [(0, -len(part) % columns), (0, 0), (0, 0), (0, 0)]).reshape(-1, columns, size, size, 3)
        yield Image.fromarray(rows.swapaxes(1, 2).reshape(-1, columns * size, 3))
