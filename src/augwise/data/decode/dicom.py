"""DICOM, through pydicom: rescaled values, in which brighter is always more."""

from __future__ import annotations

from contextlib import suppress
from typing import IO, Any

import imagecodecs
import numpy as np

from augwise.data.catalog import Decoded, File, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import from_stack, is_fill, require_bounded, stored, with_channel_axis, without
from augwise.errors import import_extra


def is_dicom(head: bytes, named_so: bool = False) -> bool:
    """Old files lack the preamble, and start with their first tag."""
    return head[128:132] == b"DICM" or (named_so and head[:2] in (b"\x02\0", b"\x08\0"))


def _pydicom() -> Any:
    return import_extra("pydicom", "dicom", "Reading DICOM files")


def decode_dicom(stream: IO[bytes], size: int, choices: ReadChoices) -> Decoded:
    pydicom = _pydicom()
    dataset = pydicom.dcmread(stream, force=True, defer_size="1 MB")
    if "Rows" not in dataset:
        raise UnreadableError("a DICOM file without an image")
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

    pixels, stack_notes = from_stack(frame, _frames(dataset), choices.pages)
    return stored(pixels, size, notes=notes | stack_notes)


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
