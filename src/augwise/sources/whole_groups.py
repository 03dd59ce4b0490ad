"""A catalogue with one image for each group, a sheet of its images, so that whole groups can be chosen and labelled."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from augwise.data.catalog import Catalog, Decoded, UnreadableError
from augwise.data.decode.planes import resized, stored
from augwise.data.imageset import evenly_spaced
from augwise.data.pixels import with_channels
from augwise.errors import InputError, listing

Value = TypeVar("Value")

_MOST_SHOWN = 144  # of a group's images
_LARGEST_CELL = 256  # in pixels


@dataclass(frozen=True, kw_only=True)
class WholeGroups(Catalog):
    of_images: Catalog
    members: dict[str, list[int]]  # by group, its images there


def as_whole_groups(catalog: Catalog) -> WholeGroups:
    """An image without a group is left out."""
    members = defaultdict(list)
    for image, group in enumerate(catalog.groups or ()):
        if group:
            members[group].append(image)
    if len(members) < 2:
        raise InputError(
            f"--whole-groups needs groups, and {catalog.name} has {len(members) or 'none'}. Name them with --group: "
            "a column, folder or prefix. For volumes, give --read pages=all."
        )
    names = list(members)
    labels = next(iter(catalog.columns.values()), None)
    if mixed := [name for name in names if labels and len({labels[image] for image in members[name]}) > 1]:
        raise InputError(
            f"The images of {listing(mixed, 3)} have labels of their own, which one label for the group would replace. "
            "Start another table, or leave out --whole-groups."
        )

    def firsts(values: list[Value]) -> list[Value]:
        return [values[own[0]] for own in members.values()]

    return WholeGroups(
        name=catalog.name,
        ids=names,
        splits=firsts(catalog.splits),
        columns={name: firsts(values) for name, values in list(catalog.columns.items())[:1]},
        decoder=lambda index, size, choices: _sheet(replace(catalog, choices=choices), members[names[index]], size),
        notices=catalog.notices,
        chosen_by=catalog.chosen_by and firsts(catalog.chosen_by),
        held_out=catalog.held_out,
        findings=catalog.findings and firsts(catalog.findings),
        scale=catalog.scale,
        separator=catalog.separator,
        vocabularies=catalog.vocabularies,
        tabular=catalog.tabular,
        layout=catalog.layout,
        choices=catalog.choices,
        of_images=catalog,
        members=dict(members),
    )


def _sheet(catalog: Catalog, images: Sequence[int], size: int) -> Decoded:
    """Row by row, in cells of the first one's shape."""
    shown = evenly_spaced(np.array(images), _MOST_SHOWN).tolist()
    columns = math.ceil(math.sqrt(len(shown)))
    rows = math.ceil(len(shown) / columns)
    cells, reason = [], ""
    for image in shown:
        try:
            cells.append(catalog.decode(image, min(_LARGEST_CELL, math.ceil(size / rows))))
        except UnreadableError as error:
            reason = str(error)
    if not cells:
        raise UnreadableError(reason)
    height, width, _ = cells[0].pixels.shape
    channels = max(cell.pixels.shape[2] for cell in cells)
    sheet = np.zeros((rows * columns, height, width, channels), np.result_type(*{cell.pixels.dtype for cell in cells}))
    for place, cell in enumerate(cells):
        sheet[place] = with_channels(resized(cell.pixels, (height, width)), channels)
    pixels = sheet.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(rows * height, -1, channels)
    return stored(pixels, size)
