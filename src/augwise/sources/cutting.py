"""A catalogue in which some files have given way to their parts: a scene's tiles, or a stack's pages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from augwise.data.catalog import Catalog, Decoded, Origin
from augwise.data.choices import ReadChoices
from augwise.data.parts import Part

Value = TypeVar("Value")


def in_parts(
    catalog: Catalog,
    cuts: Mapping[int, Sequence[Part]],
    decode_part: Callable[[int, Part, int, ReadChoices], Decoded],
    kind: str,
) -> Catalog:
    """A part has its file's split and labels. `cuts` and `decode_part` know a file by its index in `catalog`."""
    files: list[int] = []  # [image]: the index that it had, or that its file had
    parts: list[Part | None] = []
    for index in range(len(catalog.ids)):
        own: Sequence[Part | None] = cuts.get(index, [None])
        files += [index] * len(own)
        parts += own
    ids = [part.path if part else catalog.ids[file] for file, part in zip(files, parts, strict=True)]

    def repeated(values: list[Value]) -> list[Value]:
        return [values[file] for file in files]

    def decode(index: int, size: int, choices: ReadChoices) -> Decoded:
        if (part := parts[index]) is None:
            return catalog.decoder(files[index], size, choices)
        return decode_part(files[index], part, size, choices)

    assert catalog.origin is not None
    stamps = list(map(catalog.origin.stamp, range(len(catalog.ids))))
    return replace(
        catalog,
        ids=ids,
        splits=repeated(catalog.splits),
        columns={name: repeated(values) for name, values in catalog.columns.items()},
        decoder=decode,
        metadata=catalog.metadata.of_images(files),
        # Not whole: the parts of another cut may still be wanted.
        origin=Origin(catalog.origin.name, lambda index: f"{stamps[files[index]]} {ids[index]}", whole=False),
        parts=parts if any(parts) else None,
        layout=f"{catalog.layout}; cut into {kind}" if any(parts) else catalog.layout,
    )
