"""The outlines that COCO, CVAT and LabelMe store, drawn as masks. What no outline covers is the background."""

from __future__ import annotations

import base64
import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from augwise.errors import InputError
from augwise.labels.annotations import DOCUMENT_ERRORS, has_keys
from augwise.labels.text import content_of
from augwise.segmentation.masks import BACKGROUND, UNMARKED, Drawing, Ink

POLYGON_SUFFIXES = (".json", ".xml")
_CORNERS_OF_AN_ELLIPSE = 64
_IGNORED = "__ignore__"


@dataclass(frozen=True)
class Bitmap:
    """Runs of pixels that lie outside and inside by turns, in a box of the image."""

    runs: Sequence[int]
    shape: tuple[int, int]
    top: int = 0
    left: int = 0
    by_columns: bool = False

    def painted(self, shape: tuple[int, int]) -> np.ndarray:
        inside = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
        rows, columns = inside.reshape(self.shape, order="F" if self.by_columns else "C").nonzero()
        image = np.zeros(shape, bool)
        image[(rows + self.top).clip(0, shape[0] - 1), (columns + self.left).clip(0, shape[1] - 1)] = True
        return image


Geometry = dict[str, Any]  # of GeoJSON, in pixels
Shape = tuple[str, Geometry | Bitmap]  # with its class


@dataclass(frozen=True)
class Outlines:
    """Of one image."""

    source: Path
    image: str  # its path, as the file has it
    shape: tuple[int, int]
    shapes: list[Shape]

    def drawing(self) -> Drawing:
        """A small shape lies over a large one. If the background has shapes of its own, the rest is not marked."""
        from rasterio.features import rasterize

        names = sorted({name for name, _ in self.shapes})
        inks = [Ink(transparent=True) if _is_background(names) else Ink(name=BACKGROUND)]
        inks += [Ink(transparent=True) if name == _IGNORED else Ink(name=name) for name in names]
        if len(inks) > UNMARKED:
            raise InputError(f"{self.source} gives {self.image} {len(names)} classes. Use a label for each kind.")
        numbers = np.zeros(self.shape, np.uint8)
        try:
            for name, shape in sorted(self.shapes, key=lambda each: -_area(each[1])):
                number = 1 + names.index(name)
                if isinstance(shape, Bitmap):
                    numbers[shape.painted(self.shape)] = number
                else:
                    rasterize([(shape, number)], out=numbers)
        except ValueError as error:
            raise InputError(f"Cannot draw {self.image} from {self.source}: {error}. Export it again.") from None
        return Drawing(f"{self.image} in {self.source}", numbers, inks)


def _is_background(names: Sequence[str]) -> bool:
    return any(name.strip("_").casefold() == BACKGROUND for name in names)


def _area(shape: Geometry | Bitmap) -> float:
    if isinstance(shape, Bitmap):
        return sum(shape.runs[1::2])
    if shape["type"] != "Polygon":
        return 0
    x, y = np.array(shape["coordinates"][0]).T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def outlines_in(path: Path) -> list[Outlines]:
    """Nothing, if the file is of another kind.

    An export of many images also lists those that nobody has looked at, so there one without a shape is left out.
    """
    try:
        if path.suffix.lower() == ".xml":
            return [each for each in _cvat(path, ElementTree.fromstring(content_of(path))) if each.shapes]
        document = json.loads(content_of(path))
        if has_keys(document, "images", "annotations", "categories"):
            return [each for each in _coco(path, document) if each.shapes]
        return [_labelme(path, document)] if has_keys(document, "shapes", "imagePath") else []
    except InputError:
        raise
    except (*DOCUMENT_ERRORS, OSError) as error:
        raise InputError(f"Cannot read the outlines in {path}: {error!r}. Export them again, or remove it.") from None


def _named(label: str) -> str:
    return BACKGROUND if _is_background([label]) else label.strip()


def _polygon(points: Any) -> Geometry:
    corners = np.reshape(points, (-1, 2)).astype(float).tolist()
    return {"type": "Polygon", "coordinates": [[*corners, corners[0]]]} if len(corners) > 2 else _line(corners)


def _line(points: Any) -> Geometry:
    corners = np.reshape(points, (-1, 2)).astype(float).tolist()
    return {"type": "LineString" if len(corners) > 1 else "MultiPoint", "coordinates": corners}


def _box(left: float, top: float, right: float, bottom: float, *, degrees: float = 0) -> Geometry:
    corners = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
    return _placed(corners, (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2, degrees)


def _ellipse(x: float, y: float, across: float, down: float, *, degrees: float = 0) -> Geometry:
    corners = np.exp(2j * np.pi * np.arange(_CORNERS_OF_AN_ELLIPSE) / _CORNERS_OF_AN_ELLIPSE)
    return _placed(corners, x, y, across, down, degrees)


def _placed(corners: np.ndarray, x: float, y: float, across: float, down: float, degrees: float) -> Geometry:
    """Complex `corners` are stretched, turned clockwise, and moved."""
    turned = (across * corners.real + 1j * down * corners.imag) * np.exp(1j * math.radians(degrees))
    return _polygon(np.stack([x + turned.real, y + turned.imag], axis=1))


def _coco(path: Path, document: Any) -> Iterator[Outlines]:
    names = {category["id"]: _named(category["name"]) for category in document["categories"]}
    shapes: dict[Any, list[Shape]] = {image["id"]: [] for image in document["images"]}
    for annotation in document["annotations"]:
        name, outline = names[annotation["category_id"]], annotation.get("segmentation")
        if not outline:
            raise InputError(f"{path} has boxes without outlines. Export it again, with the segmentations.")
        if isinstance(outline, dict):
            runs = _unpacked(outline["counts"]) if isinstance(outline["counts"], str) else outline["counts"]
            shapes[annotation["image_id"]].append((name, Bitmap(runs, tuple(outline["size"]), by_columns=True)))
        else:
            shapes[annotation["image_id"]] += [(name, _polygon(points)) for points in outline]
    for image in document["images"]:
        yield Outlines(path, image["file_name"], (int(image["height"]), int(image["width"])), shapes[image["id"]])


def _unpacked(text: str) -> list[int]:
    """COCO's runs as text: five bits a letter with a sixth for "more", and from the fourth run on as differences."""
    runs: list[int] = []
    value = bits = 0
    for letter in text:
        code = ord(letter) - ord("0")
        value += (code & 0x1F) << bits
        bits += 5
        if not code & 0x20:
            signed = value - (1 << bits) if code & 0x10 else value
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs


def _cvat(path: Path, root: ElementTree.Element) -> Iterator[Outlines]:
    for image in root.findall("image") if root.tag == "annotations" else ():
        marks = (mark for mark in image.findall("*[@label]") if mark.tag != "tag")
        shapes = [(_named(mark.attrib["label"]), _cvat_shape(mark)) for mark in marks]
        yield Outlines(path, image.attrib["name"], (int(image.attrib["height"]), int(image.attrib["width"])), shapes)


def _cvat_shape(mark: ElementTree.Element) -> Geometry | Bitmap:
    def numbers(*keys: str) -> list[float]:
        return [float(each) for key in keys for each in mark.attrib[key].replace(";", ",").split(",")]

    degrees = float(mark.get("rotation", 0))
    if mark.tag == "mask":
        height, width, top, left, *runs = map(int, numbers("height", "width", "top", "left", "rle"))
        return Bitmap(runs, (height, width), top, left)
    if mark.tag == "box":
        return _box(*numbers("xtl", "ytl", "xbr", "ybr"), degrees=degrees)
    if mark.tag == "ellipse":
        return _ellipse(*numbers("cx", "cy", "rx", "ry"), degrees=degrees)
    if mark.tag == "points":
        return _line(numbers("points")) | {"type": "MultiPoint"}
    return {"polygon": _polygon, "polyline": _line}[mark.tag](numbers("points"))


def _labelme(path: Path, document: Any) -> Outlines:
    shapes = [(_named(shape["label"]), _labelme_shape(shape)) for shape in document["shapes"]]
    return Outlines(path, document["imagePath"], (int(document["imageHeight"]), int(document["imageWidth"])), shapes)


def _labelme_shape(shape: Any) -> Geometry | Bitmap:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "mask":
        inside = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")) > 0
        ends = np.flatnonzero(np.diff(inside.ravel(), prepend=False))
        runs = np.diff(ends, prepend=0, append=inside.size).tolist()
        return Bitmap(runs, (inside.shape[0], inside.shape[1]), int(points[0][1]), int(points[0][0]))
    if kind == "rectangle":
        return _box(*np.min(points, axis=0), *np.max(points, axis=0))
    if kind == "circle":
        (x, y), radius = points[0], math.dist(*points)
        return _ellipse(x, y, radius, radius)
    if kind in ("point", "points"):
        return _line(points) | {"type": "MultiPoint"}
    return _line(points) if kind in ("line", "linestrip") else _polygon(points)
