"""The formats that Pillow reads, in sRGB, with transparency laid over white."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms

from augwise.data.catalog import Decoded, Note
from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import (
    Page,
    Pages,
    from_stack,
    over_white,
    require_bounded,
    stored,
    stored_shape,
    upright,
    with_channel_axis,
    without_fill,
)
from augwise.data.pixels import with_channels
from augwise.errors import InputError, import_extra

_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypheim", b"ftypheis")
# The further pictures of a phone's JPEG or HEIC are previews and depth maps.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_PNG_MAGIC = b"\x89PNG"
_PNG_DEPTH_AT = 24


@contextmanager
def open_picture(stream: IO[bytes], head: bytes, name: str, choices: ReadChoices) -> Iterator[Pages]:
    if head[4:12] in _HEIC_BRANDS or name.endswith((".heic", ".heif")):
        _enable_heic(required=head[4:12] in _HEIC_BRANDS)
    picture: Any
    with Image.open(stream) as picture:
        shape = (picture.height, picture.width)
        require_bounded(*shape)
        own_notes = Note.TRANSPARENCY if picture.has_transparency_data else Note.NONE
        if picture.info.get("icc_profile"):
            own_notes |= Note.COLOUR_PROFILE
        count = picture.n_frames if picture.format in _ANIMATED and getattr(picture, "is_animated", False) else 1
        channels = picture_pixels(picture, choices).shape[2] if count > 1 else 0

        def frame(index: int) -> np.ndarray:
            picture.seek(index)
            return with_channels(picture_pixels(picture, choices), channels)  # a gray GIF's later frames may be RGB

        def decode(page: Page, size: int) -> Decoded:
            notes = Note.NONE
            if count > 1:
                pixels, notes = from_stack(frame, count, page)
            elif head.startswith(_PNG_MAGIC) and head[_PNG_DEPTH_AT] == 16 and not picture.mode.startswith("I"):
                stream.seek(0)
                pixels = with_channel_axis(imagecodecs.png_decode(stream.read()))  # Pillow would keep 8 bits
                pixels = over_white(pixels) if pixels.shape[2] in (2, 4) and choices.alpha != "band" else pixels
            else:
                if choices.jpeg != "whole":
                    height, width = stored_shape(shape, size)
                    picture.draft(None, (2 * width, 2 * height))  # JPEG decodes faster at a fraction of its size
                pixels = picture_pixels(picture, choices)
            orientation = 1
            with suppress(Exception):  # bad metadata never costs the image
                orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
            pixels, fill_notes = without_fill(pixels, None, choices)
            return upright(stored(pixels, size, shape, own_notes | notes | fill_notes), orientation)

        yield Pages(count, shape, decode)


def _enable_heic(required: bool) -> None:
    """Without the extra the command stops: skipping would lose a phone's whole album with one line of notice."""
    try:
        import_extra("pillow_heif", "heic", "Reading HEIC images").register_heif_opener()
    except InputError:
        if required:
            raise


def picture_pixels(picture: Image.Image, choices: ReadChoices) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        return with_channel_axis(np.asarray(picture))
    if choices.alpha == "band" and picture.mode in ("LA", "RGBA"):
        return np.asarray(picture)
    profile = None if choices.icc else picture.info.get("icc_profile")
    if picture.mode == "CMYK":
        return in_srgb(np.asarray(picture), profile)
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        pixels = over_white(np.asarray(picture.convert(mode + "A")))
    else:
        pixels = with_channel_axis(np.asarray(picture if picture.mode == mode else picture.convert(mode)))
    return in_srgb(pixels, profile) if mode == "RGB" else pixels


def in_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """From 8-bit RGB or CMYK, through the file's ICC profile if it has one."""
    mode = "RGB" if pixels.shape[2] == 3 else "CMYK"
    transform = _transform(profile, mode) if isinstance(profile, bytes) else None
    if transform is None and mode == "RGB":
        return pixels
    picture = as_picture(pixels, mode)
    return np.asarray(picture.convert("RGB") if transform is None else transform.apply(picture))


def as_picture(pixels: np.ndarray, mode: str) -> Image.Image:
    return Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the pixels are sRGB already, or the profile is damaged."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)  # for threads
        if mode == "CMYK":
            return transform
        # sRGB has many profiles, under many names. Each leaves colours as they are, but for rounding.
        colours = (np.indices((5, 5, 5)).reshape(3, 1, -1).T * 48 + 32).astype(np.uint8)
        if np.abs(np.asarray(transform.apply(as_picture(colours, mode)), int) - colours).max() > 3:
            return transform
    return None
