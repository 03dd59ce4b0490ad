"""What a program must do before it calls an exported file, for the file's metadata and for its card."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

from augwise.data.choices import ReadChoices
from augwise.exporting.onnx_file import FLOATS
from augwise.exporting.preprocessing import PIXELS, PixelInput, Sizes
from augwise.models.backbones.huggingface import PREFIX
from augwise.models.backbones.timm import FOLDER
from augwise.models.spec import EncoderSpec


def for_pixels(spec: EncoderSpec, given: PixelInput) -> list[str]:
    return [
        f"The input '{PIXELS}' is the decoded image: {given.dtype} [N, height, width, {given.channels}], "
        f"{_channels(given.channels, given.bgr)}, of any height and width.",
        *_decoding(spec, given),
        "Do not resize, crop, scale or normalise it. The file does all that.",
    ]


def for_floats(spec: EncoderSpec, given: PixelInput, sizes: Sizes) -> list[str]:
    height, width = sizes
    framing = spec.framing
    if spec.frame == "whole":
        part = "the whole image, without cropping it or keeping its shape,"
    else:
        part = f"the middle {framing.fraction:g} of " + ("each side" if framing.squash else "the central square")
    if spec.value_range is None:
        scaling = "Divide the values by 255."
    else:
        scaling = (
            f"Map each channel from {list(spec.value_range.low)} to {list(spec.value_range.high)} onto 0 to 1, "
            "and clip it."
        )
    steps = [
        f"The input '{FLOATS}' is float32 from 0 to 1, [N, {spec.channels}, {height}, {width}], "
        f"{_channels(spec.channels, False)}.",
        *_decoding(spec, given),
        f"If the short side is over {spec.stored_side} px, first shrink the image to that, by bilinear interpolation.",
        f"Resize {part} to {height} rows and {width} columns by {framing.interpolation} interpolation.",
        "Antialias when you resize, as Pillow does. OpenCV's INTER_LINEAR and INTER_CUBIC do not, and change answers.",
        scaling,
    ]
    if given.channels != spec.channels:
        how = "Repeat channels" if given.channels < spec.channels else "Average runs of neighbouring channels"
        steps.append(f"{how}, to make {spec.channels} of the image's {given.channels}.")
    return [*steps, "Do not subtract a mean or divide by a deviation. The file does that."]


def settings_for_pixels(spec: EncoderSpec, given: PixelInput) -> dict[str, Any]:
    """Nothing that the file applies itself is listed, since a reader would apply it again."""
    return {
        "input": "pixels",
        "dtype": given.dtype,
        "channels": given.channels,
        "channel_order": channel_order(given.channels, given.bgr),
        "read": _read_choices(spec),
    }


def settings_for_floats(spec: EncoderSpec, sizes: Sizes) -> dict[str, Any]:
    own = {"channels", "stored_side", "frame", "interpolation", "value_range", "heads"}
    return spec.model_dump(mode="json", include=own) | {
        "input": "floats",
        "size": sizes[0] if sizes[0] == sizes[1] else sizes,
        "backbone": public_name(spec.backbone),
        "crop_fraction": spec.framing.fraction,
        "crop_mode": "squash" if spec.framing.squash else "center",
        "channel_order": channel_order(spec.channels, False),
        "read": _read_choices(spec),
    }


def channel_order(channels: int, bgr: bool) -> str:
    if channels == 3:
        return "BGR" if bgr else "RGB"
    return "gray" if channels == 1 else "as in the file"


def public_name(backbone: str) -> str:
    """Without the path of a folder on this machine."""
    place = PurePath(backbone.removeprefix(PREFIX).removeprefix(FOLDER))
    return place.name if place.is_absolute() or backbone.startswith(FOLDER) else backbone


def _read_choices(spec: EncoderSpec) -> str:
    """Without `jpeg`, which says how augwise saves time, and is nothing that another program should copy."""
    choices = ReadChoices.parse(spec.reading.choices if spec.reading else None)
    return str(choices.model_copy(update={"jpeg": None}))


def _channels(channels: int, bgr: bool) -> str:
    if channels != 3:
        return "gray" if channels == 1 else "with the channels in the file's order"
    return "in BGR order, as OpenCV reads it" if bgr else "in RGB order (OpenCV reads BGR, so convert it)"


def _decoding(spec: EncoderSpec, given: PixelInput) -> list[str]:
    choices = _read_choices(spec)
    steps = ["Turn it upright as its EXIF orientation says. Phones store most photographs on their side."]
    if given.channels == 3 and given.dtype == "uint8" and "icc=ignore" not in choices:
        steps.append("If it has an ICC colour profile, as the Display P3 photographs of phones do, convert it to sRGB.")
    if given.channels in (1, 3):
        steps.append("Lay a transparent image over white.")
    if given.dtype == "float32":
        steps.append("Keep the values in the file's units, after DICOM's rescaling. Give NaN where there is no data.")
    if choices:
        steps.append(f"The fitted images were read with --read {choices}. Read yours in the same way.")
    return steps
