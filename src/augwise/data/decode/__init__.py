"""One file to one upright array [height, width, channel], no larger than training needs."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from augwise.data.catalog import Decoded, File, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode.medical import (
    DICOM_SUFFIXES,
    NIFTI_SUFFIXES,
    dicom_pages,
    is_dicom,
    is_dicom_slide,
    nifti_pages,
)
from augwise.data.decode.pictures import open_picture
from augwise.data.decode.planes import (
    AS_A_SCENE,
    MAX_PIXELS,
    Pages,
    joined_bands,
    require_bounded,
    stored,
    with_channel_axis,
    without_fill,
)
from augwise.data.decode.slides import SLIDE_SUFFIXES, decode_slide
from augwise.data.decode.tiff import TIFF_MAGIC, is_scanned, open_tiff, tiff_pages
from augwise.data.decode.video import VIDEO_SUFFIXES, open_video
from augwise.errors import InputError

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".tif", ".tiff", ".btf", ".webp", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".heic", ".heif"),
)
ARRAY_SUFFIXES = (".npy", ".npz")
STACK_SUFFIXES = NIFTI_SUFFIXES + VIDEO_SUFFIXES
IMAGE_SUFFIXES = PICTURE_SUFFIXES + DICOM_SUFFIXES + ARRAY_SUFFIXES + SLIDE_SUFFIXES + STACK_SUFFIXES
HEAD_BYTES = 256  # enough to hold the class of a DICOM file
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"
_ALONE = "if it holds many images, give the file itself as DATA"
_NO_CHOICES = ReadChoices()


@dataclass(frozen=True)
class BandFiles:
    """One image whose bands are files of their own. It stands where a file would."""

    name: str
    bands: tuple[tuple[str, File | None], ...]  # each one's name, and its file unless that is missing

    def files(self) -> list[File]:
        if missing := [band for band, file in self.bands if file is None]:
            raise UnreadableError(f"it has no file for {', '.join(missing)}")
        return [file for _, file in self.bands if file]

    def open(self, mode: str) -> IO[Any]:
        return next(file for _, file in self.bands if file).open(mode)

    def with_name(self, name: str) -> File:
        return next(file for _, file in self.bands if file).with_name(name)

    def is_file(self) -> bool:
        return False


def decode_file(file: File, size: int, choices: ReadChoices = _NO_CHOICES) -> Decoded:
    """Decode by content, whatever the file is named, to a short side of at most `size`."""
    if isinstance(file, BandFiles):
        return joined_bands([decode_file(each, size, choices) for each in file.files()], size)
    with explaining_damage(), ExitStack() as stack:
        return open_pages(file, choices, stack).decode(choices.whole_stack, size)


def open_pages(file: File, choices: ReadChoices, stack: ExitStack) -> Pages:
    """It stays open as long as the `stack` does."""
    name = file.name.lower()
    if isinstance(file, Path) and file.exists() and not file.is_file():
        raise UnreadableError("a pipe or a device, which may never end; save it as a file")
    stream = stack.enter_context(file.open("rb"))
    if not (head := stream.read(HEAD_BYTES)):
        raise UnreadableError("the file is empty")
    stream.seek(0)

    def by_content() -> Pages:
        if is_dicom(head, name.endswith(DICOM_SUFFIXES)):  # before TIFF, since its preamble may be a TIFF's header
            return dicom_pages(stream, choices)
        if tiff is not None:
            return tiff_pages(file, stream, tiff, choices)
        if head.startswith(_NPY_MAGIC) or (head.startswith(_ZIP_MAGIC) and name.endswith(".npz")):
            return _one_page(lambda size: _decode_array(stream, size, choices))
        if name.endswith(NIFTI_SUFFIXES):
            return nifti_pages(stream, choices)
        if name.endswith(VIDEO_SUFFIXES):
            return stack.enter_context(open_video(file))
        if name.endswith(".mrxs"):  # by itself it is a JPEG of the overview
            raise UnreadableError("OpenSlide cannot read it; it needs the folder of the same name beside it")
        return stack.enter_context(open_picture(stream, head, name, choices))

    is_tiff = head.startswith(TIFF_MAGIC) and not is_dicom(head)
    tiff = stack.enter_context(open_tiff(file, stream)) if is_tiff else None
    if is_slide_file(file, head) or (tiff is not None and is_scanned(tiff)):
        return _one_page(
            lambda size: decode_slide(file, size, choices) or by_content().decode(choices.whole_stack, size)
        )
    return by_content()


def _one_page(decode: Callable[[int], Decoded]) -> Pages:
    """Of a file that is never taken apart, so that its shape is not asked for."""
    return Pages(1, (0, 0), lambda page, size: decode(size))


def is_slide_file(file: File, head: bytes) -> bool:
    """Of the kinds that are no TIFF."""
    return is_dicom_slide(head) or file.name.lower().endswith(".mrxs")


def is_one_band(file: File) -> bool:
    """By its header."""
    with suppress(UnreadableError), explaining_damage(), file.open("rb") as stream:
        is_tiff = stream.read(HEAD_BYTES).startswith(TIFF_MAGIC)
        stream.seek(0)
        if is_tiff:
            return bool(open_tiff(file, stream).pages.first.samplesperpixel == 1)
        return Image.open(stream).mode.startswith(("L", "I", "F"))
    return False


@contextmanager
def explaining_damage() -> Iterator[None]:
    """Whatever a decoder raises becomes an UnreadableError."""
    try:
        yield
    except (UnreadableError, InputError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(f"it is over {MAX_PIXELS:,} pixels; {AS_A_SCENE}") from None
    except UnidentifiedImageError:
        raise UnreadableError("not an image") from None
    except Exception as error:  # decoders raise all kinds of error on damaged files
        cause = getattr(error, "strerror", None) or str(error) or repr(error)
        raise UnreadableError(" ".join(cause.split())) from None


def starts_an_image(head: bytes) -> bool:
    """For a file whose name does not say."""
    return is_dicom(head) or head.startswith((b"\xff\xd8\xff", b"\x89PNG", *TIFF_MAGIC))


def _decode_array(stream: IO[bytes], size: int, choices: ReadChoices) -> Decoded:
    """[H,W], [H,W,C] or [C,H,W], alone in a .npy or a .npz."""
    if stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
        stream.seek(0)
        archive = zipfile.ZipFile(stream)
        names = archive.namelist()
        names = [name for name in names if name in ("image.npy", "img.npy")] or names
        if len(names) != 1:
            raise UnreadableError(f"it holds {len(names)} arrays, and none is named 'image'; {_ALONE}")
        stream = archive.open(names[0])
    stream.seek(0)
    shape, _, dtype = read_array_header(stream)
    if len(shape) > 3:
        shape = tuple(length for length in shape if length != 1)
    if len(shape) not in (2, 3) or 0 in shape or dtype.kind not in "buif":
        remedy = f"; {_ALONE}" if len(shape) > 3 else ""
        raise UnreadableError(f"{dtype} of shape {list(shape)} is not one image{remedy}")
    channels_first = len(shape) == 3 and shape[0] < shape[2] and shape[2] not in (1, 3)
    height, width, channels = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    require_bounded(height, width, channels, dtype.itemsize)
    stream.seek(0)
    pixels = np.lib.format.read_array(stream, allow_pickle=False).reshape(shape)
    pixels = np.moveaxis(pixels, 0, 2) if channels_first else with_channel_axis(pixels)
    pixels, notes = without_fill(pixels, None, choices)
    return stored(pixels, size, notes=notes)


def read_array_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Of a .npy: its shape, whether it is in Fortran's order, and its type."""
    first = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
