"""DICOM through pydicom, and NIfTI through nibabel: rescaled values, in which brighter is always more."""

from __future__ import annotations

import gzip
import math
from contextlib import suppress
from functools import cache
from typing import IO, Any

import imagecodecs
import numpy as np

from augwise.data.catalog import Decoded, File, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import (
    Page,
    Pages,
    from_stack,
    is_fill,
    require_bounded,
    require_bytes,
    stored,
    with_channel_axis,
    without,
    without_fill,
)
from augwise.data.pixels import MAX_CHANNELS
from augwise.errors import import_extra

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
_SLIDE_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # VL Whole Slide Microscopy Image Storage


def is_dicom(head: bytes, named_so: bool = False) -> bool:
    """Old files lack the preamble, and start with their first tag."""
    return head[128:132] == b"DICM" or (named_so and head[:2] in (b"\x02\0", b"\x08\0"))


def is_dicom_slide(head: bytes) -> bool:
    return is_dicom(head) and _SLIDE_CLASS in head


def _pydicom() -> Any:
    return import_extra("pydicom", "dicom", "Reading DICOM files")


def dicom_pages(stream: IO[bytes], choices: ReadChoices) -> Pages:
    pydicom = _pydicom()
    dataset = pydicom.dcmread(stream, force=True, defer_size="1 MB")
    if "Rows" not in dataset:
        raise UnreadableError("a DICOM file without an image")
    if (
        dataset.get("TotalPixelMatrixRows", 0) * dataset.get("TotalPixelMatrixColumns", 0)
        > dataset.Rows * dataset.Columns
    ):
        raise UnreadableError("its frames are the tiles of a slide that OpenSlide cannot read; convert it to a TIFF")
    require_bounded(dataset.Rows, dataset.Columns)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        uids = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else uids.ExplicitVRLittleEndian
    notes = Note.NONE

    def frame(index: int) -> np.ndarray:
        nonlocal notes
        raw = _raw_frame(dataset, index)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            colours = pydicom.pixels.apply_color_lut(raw, dataset)
            return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        if raw.ndim == 3:
            return raw
        pixels, found = without(_rescaled(raw, dataset, index), _padding(raw, dataset, choices))
        notes |= found
        return with_channel_axis(pixels)

    def decode(page: Page, size: int) -> Decoded:
        nonlocal notes
        notes = Note.NONE
        pixels, stack_notes = from_stack(frame, count, page)
        return stored(pixels, size, notes=notes | stack_notes)

    count = _frames(dataset)
    milliseconds = float(dataset.get("FrameTime") or 0)  # of a cine loop
    times = np.arange(count) * milliseconds / 1000 if milliseconds else None
    return Pages(count, (dataset.Rows, dataset.Columns), decode, times)


def _raw_frame(dataset: Any, index: int) -> np.ndarray:
    """YBR comes as RGB. For the lossless and 12-bit JPEGs of hospitals, pydicom would want further packages."""
    pydicom = _pydicom()
    syntax = dataset.file_meta.TransferSyntaxUID
    is_jpeg_ls = syntax in pydicom.uid.JPEGLSTransferSyntaxes
    if not (is_jpeg_ls or (syntax in pydicom.uid.JPEGTransferSyntaxes and syntax != pydicom.uid.JPEGBaseline8Bit)):
        return pydicom.pixels.pixel_array(dataset, index=index)
    encoded = pydicom.encaps.get_frame(dataset.PixelData, index, number_of_frames=_frames(dataset))
    raw = (imagecodecs.jpegls_decode if is_jpeg_ls else imagecodecs.jpeg_decode)(encoded)
    # Only a lossy JPEG's decoder converts the colours itself.
    if dataset.PhotometricInterpretation.startswith("YBR_FULL") and syntax != pydicom.uid.JPEGExtended12Bit:
        return pydicom.pixels.convert_color_space(raw, "YBR_FULL", "RGB")
    if not dataset.PixelRepresentation:
        return raw
    unused = 8 * raw.itemsize - dataset.BitsStored
    return (raw << unused).view(f"i{raw.itemsize}") >> unused


def _frames(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _padding(raw: np.ndarray, dataset: Any, choices: ReadChoices) -> np.ndarray:
    """[height, width] bool: the pixels that lie outside of what was scanned."""
    value = dataset.get("PixelPaddingValue")
    limit = dataset.get("PixelPaddingRangeLimit")
    if choices.nodata is None and value is not None and limit is not None:
        return (raw >= min(value, limit)) & (raw <= max(value, limit))
    return is_fill(with_channel_axis(raw), value, choices)[..., 0]


def _rescaled(raw: np.ndarray, dataset: Any, index: int) -> np.ndarray:
    """Through the modality's table, or its slope and intercept. MONOCHROME1, in which 0 is white, is inverted."""
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    modality = _modality(dataset, index)
    if modality.get("ModalityLUTSequence"):
        values = _pydicom().pixels.apply_modality_lut(raw, modality)
        bits = modality.ModalityLUTSequence[0].LUTDescriptor[2]
        return (1 << bits) - 1 - values if inverted else values
    if inverted:  # a straight line gives the same whether it is applied before or after
        raw = (1 << dataset.BitsStored) - 1 - raw if raw.dtype.kind == "u" else -1 - raw
    slope = float(modality.get("RescaleSlope") or 1)
    intercept = float(modality.get("RescaleIntercept") or 0)
    return raw if (slope, intercept) == (1, 0) else raw.astype(np.float64) * slope + intercept


def _modality(dataset: Any, index: int) -> Any:
    """What holds a frame's rescaling. Enhanced CT and MR keep it in their functional groups."""
    for groups, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        with suppress(AttributeError, IndexError):
            return getattr(dataset, groups)[item].PixelValueTransformationSequence[0]
    return dataset


def header_values(files: list[File], name: str) -> list[str | None] | None:
    """Each file's value of an attribute such as PatientID, in any spelling. None if no file has one."""
    pydicom = _pydicom()
    wanted = name.replace("_", "").replace(" ", "").casefold()
    keyword = next((keyword for keyword in pydicom.datadict.keyword_dict if keyword.casefold() == wanted), None)

    def value(file: File) -> str | None:
        with suppress(Exception), file.open("rb") as stream:  # a damaged file is named when it is decoded
            dataset = pydicom.dcmread(stream, force=True, stop_before_pixels=True, specific_tags=[keyword])
            return None if dataset[keyword].is_empty else str(dataset[keyword].value).strip()
        return None

    values = list(map(value, files)) if keyword else []
    return values if any(values) else None


def largest_levels(files: list[File]) -> list[File]:
    """A slide is a series of files: its levels, its label and an overview. The largest stands for them all."""
    series, widths, kinds = (
        header_values(files, name) or [None] * len(files)
        for name in ("SeriesInstanceUID", "TotalPixelMatrixColumns", "ImageType")
    )
    ranked = sorted(range(len(files)), key=lambda n: ("VOLUME" in (kinds[n] or ""), int(widths[n] or 0)))
    return list({(series[n] if widths[n] else None) or n: files[n] for n in ranked}.values())


def nifti_pages(stream: IO[bytes], choices: ReadChoices) -> Pages:
    """Its slices are pages, turned as a radiologist sees them and as DICOM has them. A fourth axis is channels."""
    nibabel = import_extra("nibabel", "nifti", "Reading NIfTI files")
    is_zipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    content = gzip.GzipFile(fileobj=stream) if is_zipped else stream
    is_second = content.read(8)[4:] == b"n+2\0"
    content.seek(0)
    image = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(content)
    shape = (*image.shape, 1)[:3]
    # More volumes than an image has channels are a time series, of which the first is read.
    is_series = math.prod(image.shape[3:]) > MAX_CHANNELS
    require_bytes(math.prod(shape if is_series else image.shape) * np.dtype(np.float64).itemsize)

    # The axes then run to the patient's left, back and feet.
    orientations = nibabel.orientations
    turn = orientations.ornt_transform(orientations.io_orientation(image.affine), orientations.axcodes2ornt("LPI"))
    order = np.argsort(turn[:, 0])
    lengths = [shape[axis] for axis in order]
    spacing = nibabel.affines.voxel_sizes(image.affine)[order].round(2)
    # Slices lie as they were scanned: across the coarsest axis, or else from the feet up.
    axis = max(range(3), key=lambda axis: (lengths[axis] == 1, spacing[axis], axis))
    count = lengths.pop(axis)

    @cache
    def slices() -> np.ndarray:
        values = np.asarray(image.dataobj[:, :, :, 0] if is_series else image.dataobj)
        if values.dtype.names:  # RGB
            values = np.stack([values[name] for name in values.dtype.names[:3]], axis=-1)
        values = orientations.apply_orientation(values.reshape(*shape, -1), turn)
        return np.moveaxis(values, axis, 0).swapaxes(1, 2)[::-1]

    def decode(page: Page, size: int) -> Decoded:
        pixels, notes = from_stack(slices().__getitem__, count, "middle" if page is None else page)
        if count > 1 and page is None:
            notes |= Note.MIDDLE_PAGE
        if is_series:
            notes |= Note.FIRST_VOLUME
        pixels, fill_notes = without_fill(np.abs(pixels) if pixels.dtype.kind == "c" else pixels, None, choices)
        return stored(pixels, size, notes=notes | fill_notes)

    return Pages(count, (lengths[1], lengths[0]), decode)
