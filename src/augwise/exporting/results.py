"""What an export reports."""

from __future__ import annotations

from pydantic import BaseModel

from augwise.data.pixels import PixelRange
from augwise.result import Result


class Int8(BaseModel):
    """How the quantised file compares with the float file."""

    layers: float  # the share of them that is quantised
    calibration_images: int
    images: int  # that were left out of the calibration
    agreement: float  # the share of those that get the same label from both
    speedup: float


class ExportResult(Result):
    out: str
    format: str
    input_shape: tuple[int, int, int]  # of an image as the encoder sees it
    dim: int
    value_range: PixelRange | None
    classes: list[str] | None = None
    bytes: int
    # The rest are of an ONNX file.
    input: str | None = None  # pixels or floats
    dtype: str | None = None
    channels: int | None = None
    channel_order: str | None = None
    outputs: list[str] | None = None
    milliseconds: float | None = None  # for one image, on this machine
    int8: Int8 | None = None
    weights: str | None = None  # the second file of a model above 2 GB
    card: str | None = None
    test_vectors: str | None = None
