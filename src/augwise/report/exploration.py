"""The page of `explore`. Its lists are plain HTML. The map is drawn by the one script that its policy allows."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from augwise.data.imageset import ImageSet, Labels
from augwise.exploration.originals import Originals
from augwise.exploration.overview import Overview, own_splits
from augwise.report.charts import NEUTRAL, PALETTE
from augwise.report.page import write_html
from augwise.report.pictures import picture_uri
from augwise.report.tsne import tsne

_NEIGHBOURS, _MOST_GROUPS, _MOST_OF_A_GROUP, _MOST_FAULTY = 9, 150, 6, 100
_LISTED_SIZE, _SHEET_SIZE, _QUALITY = 160, 2048, 72


def write_exploration(
    overview: Overview,
    images: ImageSet,
    originals: Originals,
    features: Tensor,
    model: str,
    notices: Sequence[str],
    path: Path,
) -> None:
    # Copies that leak into a test split or contradict each other matter most.
    groups = sorted(overview.duplicates, key=lambda group: not (group.across_splits or group.across_labels))
    listed = [
        *overview.examples,
        *(group.members[:_MOST_OF_A_GROUP] for group in groups[:_MOST_GROUPS]),
        overview.outliers,
        overview.blank[:_MOST_FAULTY],
        overview.blurred[:_MOST_FAULTY],
    ]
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
        palette=PALETTE,
        notices=notices,
        map_data=_map_data(overview, images, features),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _listed_picture(originals: Originals, index: int) -> str:
    picture = originals.picture(index, _LISTED_SIZE)
    picture.thumbnail((_LISTED_SIZE, _LISTED_SIZE))
    return picture_uri(picture, _QUALITY)


def _commonest_label(labels: Labels | None, members: np.ndarray) -> str:
    if labels is None or not len(known := labels.among(members)):
        return ""
    name, count = Counter(map(labels.name, known)).most_common(1)[0]
    return f"{count / len(known):.0%} of its labels are {name}"


def _map_data(overview: Overview, images: ImageSet, features: Tensor) -> dict[str, object]:
    clusters = np.empty(len(images), int)
    for number, members in enumerate(overview.clusters):
        clusters[members] = number
    colourings = {"Cluster": Labels(tuple(str(number + 1) for number in range(len(overview.clusters))), clusters)}
    if images.target is not None:
        colourings["Label"] = images.target
    if len((splits := Labels.from_names(own_splits(images).tolist())).classes) > 1:
        colourings["Split"] = splits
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
        "duplicates": [group.members.tolist() for group in overview.duplicates],
        "flags": {name: getattr(overview, name).tolist() for name in ("outliers", "blank", "blurred")},
        "palette": PALETTE,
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
