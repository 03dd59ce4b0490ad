"""One file to one upright array [height, width, channel], no larger than training needs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from augwise.data.catalog import Decoded, UnreadableError
from augwise.data.pixels import MAX_CHANNELS
from augwise.errors import InputError, import_extra

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"),
}
MAX_PIXELS, _MAX_TIFF_BYTES = 150_000_000, 4_000_000_000
# A strip more elongated than this is shrunk below the wanted short side, to bound its memory.
_MAX_ELONGATION = 8

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypheim", b"ftypheis")
_PNG_MAGIC, _PNG_DEPTH_AT = b"\x89PNG", 24


def decode_file(path: Path, side: int) -> Decoded:
    """Decode by content, whatever the file is named. Transparency is laid over white."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if not head:
            raise UnreadableError("the file is empty")
        if head[4:12] in _HEIC_BRANDS or path.suffix.lower() in (".heic", ".heif"):
            _enable_heic(required=head[4:12] in _HEIC_BRANDS)
        return _decode_tiff(path, side) if head.startswith(_TIFF_MAGIC) else _decode_picture(path, head, side)
    except (UnreadableError, InputError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(f"it is over {MAX_PIXELS:,} pixels; cut it into tiles") from None
    except UnidentifiedImageError:
        raise UnreadableError("not an image") from None
    except Exception as error:  # decoders raise all kinds of error on damaged files
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or repr(error)) from None


def _enable_heic(required: bool) -> None:
    """Without the extra the command stops: skipping would lose a phone's whole album with one line of notice."""
    with suppress(*() if required else (InputError,)):
        import_extra("pillow_heif", "heic", "Reading HEIC images").register_heif_opener()


def stored(pixels: np.ndarray, side: int, native_shape: tuple[int, int] | None = None) -> Decoded:
    """Bring any numeric [height, width, channel] array to a stored type and resolution."""
    if pixels.shape[2] > MAX_CHANNELS:
        raise _too_many_channels(pixels.shape[2])
    if pixels.dtype == np.bool_:
        pixels = (pixels != 0) * np.uint8(255)
    elif pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        pixels = pixels.astype(np.uint16, copy=False)  # native byte order
    elif pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32, copy=False)
    shape = (pixels.shape[0], pixels.shape[1])
    return Decoded(resized(pixels, _stored_shape(shape, side)), native_shape or shape)


def _too_many_channels(count: int) -> UnreadableError:
    return UnreadableError(f"{count} channels; at most {MAX_CHANNELS} are read")


def _stored_shape(shape: tuple[int, int], side: int) -> tuple[int, int]:
    factor = min(1.0, side / min(shape), _MAX_ELONGATION * side / max(shape))
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resized(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if pixels.shape[:2] == shape:
        return pixels

    def resize(array: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(array).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize(pixels)
    planes = np.stack([resize(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0)], axis=2)
    return planes if pixels.dtype == np.float32 else np.rint(planes).astype(pixels.dtype)


def _decode_picture(path: Path, head: bytes, side: int) -> Decoded:
    with Image.open(path) as picture:
        shape = (picture.height, picture.width)
        _require_bounded(shape)
        if head.startswith(_PNG_MAGIC) and head[_PNG_DEPTH_AT] == 16 and not picture.mode.startswith("I"):
            pixels = _with_channels(imagecodecs.png_decode(path.read_bytes()))  # Pillow would keep 8 bits
            pixels = _over_white(pixels) if pixels.shape[2] in (2, 4) else pixels
        else:
            height, width = _stored_shape(shape, side)
            picture.draft(None, (2 * width, 2 * height))  # JPEG decodes faster at a fraction of its size
            pixels = picture_pixels(picture)
        orientation = 1
        with suppress(Exception):  # bad metadata never costs the image
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return _upright(stored(pixels, side, shape), orientation)


def picture_pixels(picture: Image.Image) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        return _with_channels(np.asarray(picture))
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        return _over_white(np.asarray(picture.convert(mode + "A")))
    return _with_channels(np.asarray(picture if picture.mode == mode else picture.convert(mode)))


def _decode_tiff(path: Path, side: int) -> Decoded:
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        _require_bounded((page.imagelength, page.imagewidth))
        paged_channels = "C" in series.axes and page.samplesperpixel == 1
        source = series if paged_channels else page
        if (bands := source.sizes.get("channel", 1) * page.samplesperpixel) > MAX_CHANNELS:
            raise _too_many_channels(bands)
        if source.nbytes > _MAX_TIFF_BYTES:
            raise UnreadableError(f"{source.nbytes / 1e9:.1f} GB of pixels, over {_MAX_TIFF_BYTES / 1e9:g}; cut it up")
        pixels, axes = source.asarray(), source.axes
        partly_read = len(tiff.pages) > 1 and (not paged_channels or len(axes) > 3)
        pixels = pixels[tuple(slice(None) if axis in "YXCS" else 0 for axis in axes)]
        axes = "".join(axis for axis in axes if axis in "YXCS")
        pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
        pixels = _tiff_colours(pixels.reshape(*pixels.shape[:2], -1), page)
        orientation = page.tags.valueof("Orientation", 1)
    decoded = _upright(stored(pixels, side), orientation)
    return Decoded(decoded.pixels, decoded.native_shape, partly_read)


def _tiff_colours(pixels: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    kinds = tifffile.PHOTOMETRIC
    if page.photometric == kinds.PALETTE and page.colormap is not None and pixels.shape[2] == 1:
        colours = page.colormap.T if page.colormap.max() < 256 else page.colormap.T >> 8
        return colours.astype(np.uint8)[pixels[..., 0].astype(np.intp)]
    if page.photometric == kinds.MINISWHITE and pixels.dtype.kind in "bu":
        return ~pixels
    if page.photometric == kinds.SEPARATED and pixels.shape[2] == 4 and pixels.dtype == np.uint8:
        return np.asarray(Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
    # Writers call the fourth band of a 16-bit scene alpha too, so only 8-bit files are believed.
    if pixels.dtype == np.uint8 and pixels.shape[2] in (2, 4) and tuple(page.extrasamples) in ((1,), (2,)):
        return _over_white(pixels)
    return pixels


def _require_bounded(shape: tuple[int, int]) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UnreadableError(f"{shape[1]} x {shape[0]} is over {MAX_PIXELS:,} pixels; cut it into tiles")


def _with_channels(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 3 else pixels[..., None]


def _over_white(pixels: np.ndarray) -> np.ndarray:
    white = np.iinfo(pixels.dtype).max
    darkness = (white - pixels[..., :-1]).astype(np.uint16 if white == 255 else np.uint32) * pixels[..., -1:]
    return (white - (darkness + white // 2) // white).astype(pixels.dtype)


def _upright(image: Decoded, orientation: object) -> Decoded:
    """Undo an EXIF orientation, 1 to 8."""
    pixels, shape = image.pixels, image.native_shape
    if orientation in (5, 6, 7, 8):
        pixels, shape = pixels.swapaxes(0, 1), (shape[1], shape[0])
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return Decoded(pixels, shape)
