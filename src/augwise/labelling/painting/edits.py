"""A change of one mask. It touches only the pixels that it means, so a tab that is behind undoes no one's work."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from augwise.data.catalog import UnreadableError
from augwise.data.decode import explaining_damage
from augwise.errors import InputError
from augwise.labelling.painting.folder import MaskFolder
from augwise.segmentation.head import mask_of
from augwise.segmentation.masks import UNMARKED

_PNG = "data:image/png;base64,"
_FARTHEST = 1e6  # pixels. A stroke may leave its image
Coordinate = Annotated[float, Field(ge=-_FARTHEST, le=_FARTHEST)]


def as_png(mask: np.ndarray, colours: Sequence[str] = ()) -> str:
    """A data URL whose values are the mask's numbers, and which a browser shows in these colours."""
    picture = Image.fromarray(mask)
    picture.putpalette(bytes.fromhex("".join(colour[1:] for colour in colours)).ljust(3 * 256, b"\0"))
    content = io.BytesIO()
    picture.save(content, "PNG", transparency=UNMARKED, compress_level=3)
    return _PNG + base64.b64encode(content.getvalue()).decode()


class Edit(BaseModel):
    """Classes are given by name, since their numbers may change between two starts."""

    path: str

    def changed(self, mask: np.ndarray, folder: MaskFolder) -> np.ndarray:
        raise NotImplementedError

    def warning(self, mask: np.ndarray, folder: MaskFolder) -> str | None:
        """Of the mask after the change."""
        return None

    def apply(self, folder: MaskFolder) -> dict[str, Any]:
        """Save it, and give the request that undoes it. Applying it again changes nothing."""
        before = folder.mask(self.path)
        after = self.changed(before, folder)
        undo = None
        if box := Image.fromarray(after != before).getbbox():
            folder.write(self.path, after)
            left, top, right, bottom = box
            was, to = (as_png(each[top:bottom, left:right]) for each in (after, before))
            patch = Patch(path=self.path, classes=folder.legend.names, left=left, top=top, was=was, to=to)
            undo = {"action": "patch", "body": patch.model_dump()}
        return {"undo": undo, "warning": self.warning(after, folder)}


class Stroke(Edit):
    """A line with round ends, in the pixels of the upright file. The middle of the first is at 0.5, 0.5."""

    label: str | None  # None erases
    radius: float = Field(gt=0, le=_FARTHEST)
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1)

    def changed(self, mask: np.ndarray, folder: MaskFolder) -> np.ndarray:
        number = UNMARKED if self.label is None else _number(self.label, folder)
        picture = Image.fromarray(mask).copy()
        draw = ImageDraw.Draw(picture)
        pixels = [(x, y) for x, y in np.floor(self.points).tolist()]
        reach = max(0, round(self.radius - 0.5))
        draw.line(pixels * 2 if len(pixels) == 1 else pixels, number, 2 * reach + 1)
        for pixel in pixels if reach else ():
            draw.circle(pixel, reach, number)
        return np.asarray(picture)


class Accept(Edit):
    """The prediction that the user saw fills what is not marked. It may be smaller than the image."""

    classes: list[str]
    png: str

    def changed(self, mask: np.ndarray, folder: MaskFolder) -> np.ndarray:
        seen = _from_png(self.png, self.classes, folder, mask.shape)
        each_class = np.stack([seen == number for number in range(len(folder.legend.names))])
        enlarged = mask_of(torch.from_numpy(each_class)[None].float(), mask.shape, folder.catalog.ignore)
        return np.where(mask == UNMARKED, enlarged, mask)


class Patch(Edit):
    """Within a box, the pixels that still are as it `was` change `to` another value."""

    classes: list[str]
    left: int = Field(ge=0)
    top: int = Field(ge=0)
    was: str
    to: str

    def changed(self, mask: np.ndarray, folder: MaskFolder) -> np.ndarray:
        mask = mask.copy()
        box, was, to = self._parts(mask, folder)
        np.copyto(box, to, where=box == was)
        return mask

    def warning(self, mask: np.ndarray, folder: MaskFolder) -> str | None:
        box, was, to = self._parts(mask, folder)
        return "Some of that has been painted over since, and stays." if ((was != to) & (box != to)).any() else None

    def _parts(self, mask: np.ndarray, folder: MaskFolder) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rest = mask[self.top :, self.left :]
        was, to = (_from_png(each, self.classes, folder, rest.shape) for each in (self.was, self.to))
        if was.shape != to.shape:
            raise InputError("The two pictures of a patch differ in size.")
        return rest[: len(was), : was.shape[1]], was, to


EDITS: dict[str, type[Edit]] = {"stroke": Stroke, "accept": Accept, "patch": Patch}


def _number(name: str, folder: MaskFolder) -> int:
    if name not in folder.legend.names:
        raise InputError(f"The masks no longer have a class {name}, so that change was not saved.")
    return folder.legend.names.index(name)


def _from_png(png: str, classes: Sequence[str], folder: MaskFolder, largest: Sequence[int]) -> np.ndarray:
    """It undoes `as_png`, into today's numbers."""
    try:
        with explaining_damage():
            picture = Image.open(io.BytesIO(base64.b64decode(png.removeprefix(_PNG))), formats=["PNG"])
            if picture.mode != "P" or picture.height > largest[0] or picture.width > largest[1]:
                raise UnreadableError("it does not fit the image")
            mask = np.asarray(picture)
    except UnreadableError as error:
        raise InputError(f"That change was not saved: {error}.") from None
    numbers = np.full(UNMARKED + 1, UNMARKED, np.uint8)
    for number in np.flatnonzero(np.bincount(mask.ravel())[: min(len(classes), UNMARKED)]).tolist():
        numbers[number] = _number(classes[number], folder)
    return numbers[mask]
