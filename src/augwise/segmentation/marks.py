"""Which image each of the user's masks belongs to. A scene has one mask, of which each tile gets its window."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.parts import Grid, Part
from augwise.errors import InputError, listing
from augwise.progress import Progress
from augwise.segmentation.masks import (
    MASK_SUFFIXES,
    MOST_CLASSES,
    UNMARKED,
    Drawing,
    Ink,
    Legend,
    names_in,
    read_drawing,
)
from augwise.segmentation.polygons import POLYGON_SUFFIXES, outlines_in
from augwise.sources.masks import masks_of


def tile_of(images: Catalog | ImageSet, index: int) -> Part | None:
    part = images.parts[index] if images.parts else None
    return part if part and isinstance(part.parent, Grid) else None


def whole_name(images: Catalog | ImageSet, index: int) -> str:
    """The image's path, or its scene's. One mask covers that."""
    tile = tile_of(images, index)
    return tile.parent.name if tile else images.ids[index]


def whole_shape(images: ImageSet, index: int) -> tuple[int, int]:
    tile = tile_of(images, index)
    height, width = (tile.parent.height, tile.parent.width) if tile else images.native_shapes[index]
    return int(height), int(width)


def window_of(images: ImageSet, index: int) -> tuple[slice, ...]:
    """Where the image lies in that mask."""
    tile = tile_of(images, index)
    return tuple(slice(each.start, each.stop) for each in tile.window) if tile else (slice(None), slice(None))


class _Source(NamedTuple):
    name: str  # for the user
    paths: list[str]  # that may say which image it is of, the likeliest first
    draw: Callable[[], Drawing]


@dataclass(frozen=True)
class Marks:
    """Masks are read again whenever they are wanted, so that they take no memory."""

    legend: Legend
    _drawers: dict[str, Callable[[], Drawing]]  # by `whole_name`

    @classmethod
    def find(
        cls,
        masks: str | os.PathLike[str],
        catalog: Catalog,
        progress: Progress,
        unmarked: str | None = None,
        legend: Legend | None = None,
    ) -> Marks:
        """`masks` is a folder, or one file. The `legend` is a saved segmenter's, and otherwise follows from them."""
        root = Path(masks).expanduser()
        if not (sources := _sources(root, catalog)):
            raise InputError(
                f"{root} has no masks. Give a folder of PNG or TIFF masks that are named after their images, "
                "or the outlines of COCO, CVAT or LabelMe."
            )
        wholes = list(dict.fromkeys(whole_name(catalog, index) for index in range(len(catalog.ids))))
        drawers = {name: source.draw for name, source in _paired(sources, wholes, catalog.name).items()}
        inks: set[Ink] = set()
        with progress.task("Reading masks", len(drawers)) as advance:
            for draw in drawers.values():
                drawing = draw()
                inks.update(drawing.inks)
                if legend:
                    legend.mask_of(drawing)
                advance()
        if legend is None:
            legend = Legend.of(inks, unmarked, names_in(root if root.is_dir() else root.parent))
            # Beside 0, 1 and 2 it is plainly no class. Beside 0 and 128 it may be one.
            are_grays = max(legend.values, default=0) > MOST_CLASSES
            if unmarked is None and are_grays and Ink(UNMARKED) in inks and UNMARKED not in legend.values:
                progress.notice(
                    "white-unmarked", "255 is taken for 'not marked'. If it is a class, give --unmarked none."
                )
        return cls(legend, drawers)

    def __contains__(self, name: str) -> bool:
        return name in self._drawers

    def whole(self, images: ImageSet, index: int) -> np.ndarray:
        """The mask of the image, or of its scene. A region to ignore is not marked."""
        name = whole_name(images, index)
        drawing = self._drawers[name]()
        height, width = whole_shape(images, index)
        if drawing.numbers.shape != (height, width):
            raise InputError(
                f"The mask {drawing.source} is {drawing.numbers.shape[1]} x {len(drawing.numbers)} px, and {name} is "
                f"{width} x {height} px when upright. Save the mask at its image's size."
            )
        mask = self.legend.mask_of(drawing)
        if images.reading.ignore:
            mask[images.reading.ignore.mask(mask.shape)] = UNMARKED
        return mask

    def require_sizes(self, images: ImageSet) -> None:
        for _ in self.of(images, range(len(images))):
            pass

    def of(self, images: ImageSet, indices: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these images that has a mask, with it."""
        for name, group in groupby(indices, partial(whole_name, images)):
            if name in self:
                members = list(group)
                mask = self.whole(images, members[0])
                yield from ((index, mask[window_of(images, index)]) for index in members)


def mask_paths(folder: Path, catalog: Catalog) -> dict[str, Path]:
    """By image, its mask's file, in a folder that masks are to be added to. It may have none."""
    sources = _sources(folder, catalog)
    if outlined := [source.name for source in sources if source.paths != [source.name]]:
        raise InputError(
            f"--masks {folder} has outlines, such as {outlined[0]}, and masks beside them would not be read. "
            "Paint into another folder."
        )
    paired = _paired(sources, catalog.ids, catalog.name) if sources else {}
    return {image: folder / source.name for image, source in paired.items()}


def without_masks_in(catalog: Catalog, data: object, masks: str | os.PathLike[str]) -> Catalog:
    """Masks in a folder within DATA are no images, whatever that folder is called."""
    if not isinstance(data, str | os.PathLike):
        return catalog
    root, place = (Path(each).expanduser().resolve() for each in (data, masks))
    if root not in place.parents:
        return catalog
    inner = place.relative_to(root)
    kept = [index for index, path in enumerate(catalog.ids) if not PurePosixPath(path).is_relative_to(inner)]
    return catalog.subset(kept, labelled=True) if 0 < len(kept) < len(catalog.ids) else catalog


def _sources(root: Path, catalog: Catalog) -> list[_Source]:
    """Outlines come with their images, which are then no masks. Nor are the images of DATA, if masks lie among them."""
    if not root.exists():
        raise InputError(f"{root} does not exist. Give a folder of masks, or a file of outlines.")
    files = {root.name: root}
    if root.is_dir():
        below = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
        files = {name: path for name, path in below.items() if "/." not in f"/{name}"}
    outlined = []
    for name, path in files.items():
        found = outlines_in(path) if path.suffix.lower() in POLYGON_SUFFIXES else []
        for each in found:
            image = PurePosixPath(each.image.replace("\\", "/"))
            # LabelMe's own name for an image is stale once the two files have been renamed.
            paths = [name] * (len(found) == 1) + [str(image), image.name]
            outlined.append(_Source(f"{image.name} in {name}", paths, each.drawing))
    if outlined:
        return outlined
    if "SegmentationClass" in {name.partition("/")[0] for name in files}:  # as Pascal VOC and CVAT export masks
        return _sources(root / "SegmentationClass", catalog)
    data = Path(catalog.name).expanduser().resolve()
    images = {data / whole_name(catalog, index) for index in range(len(catalog.ids))}
    return [
        _Source(name, [name], partial(read_drawing, path))
        for name, path in files.items()
        if path.suffix.lower() in MASK_SUFFIXES and path.resolve() not in images
    ]


def _paired(sources: Sequence[_Source], images: Sequence[str], data: str) -> dict[str, _Source]:
    """By image. Every mask must have one image, and no image two masks."""
    owners: dict[int, list[str]] = {}
    for attempt in range(max(len(source.paths) for source in sources)):
        paths = {n: each.paths[attempt] for n, each in enumerate(sources) if n not in owners and each.paths[attempt:]}
        owners |= _owners(paths, images)
    if orphans := [source.name for number, source in enumerate(sources) if number not in owners]:
        raise InputError(
            f"{len(orphans):,} of the masks have no image in {data}: {listing(orphans)}. "
            "Name each mask after its image, or take it out."
        )
    paired: dict[str, _Source] = {}
    for number, source in enumerate(sources):
        if len(owners[number]) > 1:
            raise InputError(
                f"The mask {source.name} may be of {listing(owners[number])}. Put it in a subfolder like its image's."
            )
        (image,) = owners[number]
        if paired.setdefault(image, source) is not source:
            raise InputError(f"{image} has two masks: {paired[image].name} and {source.name}. Join them into one.")
    return paired


def _owners(paths: dict[int, str], images: Sequence[str]) -> dict[int, list[str]]:
    """By mask, its images. One with the very same path or name comes before those that `masks_of` finds."""
    by_ending = defaultdict(list)
    for image in images:
        for name in {_without_suffix(image), image}:
            parts = name.casefold().split("/")
            for start in range(len(parts)):
                by_ending["/".join(parts[start:])].append(image)
    by_path = defaultdict(list)
    for image in images:
        by_path[_without_suffix(image).casefold()].append(image)
    by_ending |= by_path  # x.png is the mask of x.jpg, even if there is a sub/x.jpg
    exact = {n: found for n, path in paths.items() if (found := by_ending.get(_without_suffix(path).casefold()))}
    owners: dict[int, list[str]] = defaultdict(list)
    # `masks_of` hands back whatever path it is given for a name, so here that is the mask's number.
    rest = {path: Path(str(number)) for number, path in paths.items() if number not in exact}
    for index, numbers in masks_of(images, rest).items():
        for number in dict.fromkeys(numbers):
            owners[int(number.name)].append(images[index])
    return exact | owners


def _without_suffix(path: str) -> str:
    return path.removesuffix(PurePosixPath(path).suffix)
