"""Images and views as Pillow pictures."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.pixels import Pixels
from augwise.views.draw import Draw
from augwise.views.plan import squashed_plan
from augwise.views.policy import Policy
from augwise.views.render import render

_SHEET_CELL, _SHEET_GAP, _SHEET_FONT = 128, 6, 15
_LONGEST_THUMBNAIL = 1600
_WIDE = 3  # times its height


def to_picture(unit: np.ndarray) -> Image.Image:
    """From floats 0..1 [row, column, channel]. Of many bands, the first three stand for RGB."""
    shown = unit[..., :3] if unit.shape[2] >= 3 else unit[..., [0, 0, 0]]
    return Image.fromarray(np.rint(shown.clip(0, 1) * 255).astype(np.uint8))


def view_picture(view: Tensor) -> Image.Image:
    return to_picture(view.permute(1, 2, 0).numpy())


def whole_picture(pixels: Pixels, index: int) -> Image.Image:
    low, high = np.array([pixels.range.low, pixels.range.high])
    return to_picture((pixels.image(index) - low) / (high - low))


def sample_views(
    images: ImageSet, policy: Policy, size: int, seed: int, count: int, views: int, squash: bool = False
) -> dict[int, list[Image.Image]]:
    """For a few images, by index: the whole image, then its views."""
    indices = evenly_spaced(images.training_indices if len(images.training_indices) else np.arange(len(images)), count)
    pixels = images.batch(indices)
    sample, draw = partial(policy.sample, views=views), Draw(seed, 0, pixels.shapes)
    rendered = render(pixels, squashed_plan(sample, draw) if squash else sample(draw), size)
    return {
        int(index): [whole_picture(pixels, row), *map(view_picture, rendered[row])] for row, index in enumerate(indices)
    }


def contact_sheet(rows: list[list[Image.Image]], caption: str) -> Image.Image:
    """The first column stands apart, for the whole images."""
    pitch, top = _SHEET_CELL + _SHEET_GAP, 2 * _SHEET_FONT
    font = ImageFont.load_default(_SHEET_FONT)
    views_left = pitch + 4 * _SHEET_GAP
    width = views_left + max(pitch * (len(rows[0]) - 1), int(font.getlength(caption)) + _SHEET_GAP)
    sheet = Image.new("RGB", (width, top + pitch * len(rows)), "white")
    for left, text in ((_SHEET_GAP, "image"), (views_left, caption)):
        ImageDraw.Draw(sheet).text((left, _SHEET_GAP), text, fill="black", font=font)
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            factor = _SHEET_CELL / max(picture.size)
            shape = (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
            # Enlarged without smoothing, so that the only blur on the sheet is the policy's.
            resampling = Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.BILINEAR
            left = views_left + (x - 1) * pitch if x else _SHEET_GAP
            corner = (left + (_SHEET_CELL - shape[0]) // 2, top + y * pitch + (_SHEET_CELL - shape[1]) // 2)
            sheet.paste(picture.resize(shape, resampling), corner)
    return sheet


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@dataclass(frozen=True)
class Thumbnail:
    """What the templates' `picture` shows."""

    uri: str
    wide: bool  # it needs a row of its own

    @classmethod
    def of(cls, picture: Image.Image, side: int = 224, quality: int = 80) -> Thumbnail:
        """Its short side is at most `side`, so that a long picture keeps its detail for when it is enlarged."""
        longest = min(_LONGEST_THUMBNAIL, round(side * max(picture.size) / min(picture.size)))
        picture = picture.copy()
        picture.thumbnail((longest, longest))
        return cls(picture_uri(picture, quality), picture.width > _WIDE * picture.height)


def picture_uri(picture: Image.Image, quality: int = 92) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", quality=quality, method=1, lossless=max(picture.size) <= 40)
    return data_uri(buffer.getvalue(), "image/webp")
