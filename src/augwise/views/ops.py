"""The augmentation ops: their settings, and how each samples its column of a plan."""

from __future__ import annotations

import math
import re
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from augwise.data.pixels import MAX_CHANNELS
from augwise.errors import unknown
from augwise.storage.files import STORED
from augwise.views.draw import Draw, uniform_after
from augwise.views.formulas import BRIGHTNESS, CONTRAST, HUE, NOISE_TABLE_SIZE, SATURATION

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, le=100)]
Spread = Annotated[float, Field(ge=0, le=2)]
Quality = Annotated[int, Field(ge=1, le=100)]

# The sides that a view may have.
SMALLEST_SIZE = 8
LARGEST_SIZE = 4096
_CROP_ATTEMPTS = 10


def _row(*fields: tuple[object, ...]) -> np.dtype:
    return np.dtype([("on", np.bool_), *fields], align=True)


def _between(low: float, high: float, uniform: np.ndarray) -> np.ndarray:
    return low + (high - low) * uniform


class Op(BaseModel):
    """An op applies to a view with probability `p`. `row` is the record it samples for each view."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: ClassVar[str]
    row: ClassVar[np.dtype] = _row()
    numbers_per_view: ClassVar[int] = 0
    # The channel counts on which the op means anything.
    channels: ClassVar[range] = range(1, MAX_CHANNELS + 1)
    # Without a compiled kernel, the CPU's renderer computes the op, and those after it, with torch.
    has_kernel: ClassVar[bool] = True
    # The settings that are the low end of a range, each with that of its high end.
    range_ends: ClassVar[dict[str, str]] = {}

    p: Fraction = 0.5

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for low, high in self.range_ends.items():
            if (value := getattr(self, low)) > getattr(self, high):
                raise ValueError(f"{self.name}'s {low} ({value:g}) is above its {high}. Lower {low}.")
        return self

    def sample(self, draw: Draw, views: int) -> np.ndarray:
        """[image, view] records."""
        uniform = uniform_after(draw.states(self.name, views), range(1 + self.numbers_per_view))
        rows = np.zeros(uniform.shape[1:], self.row)
        rows["on"] = uniform[0] < self.p
        self._fill(rows, uniform[1:], draw.shapes)
        return rows

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        """Set the op's parameters from [number, image, view] uniform numbers."""

    def __str__(self) -> str:
        changed = self.model_dump(exclude_defaults=True)
        settings = [f"{key}={_shortest(changed[key])}" for key in sorted(changed, key=lambda key: key == "p")]
        return f"{self.name}({','.join(settings)})" if settings else self.name


def _shortest(value: float | str) -> str:
    return value if isinstance(value, str) else repr(float(value)).removesuffix(".0")


class Crop(Op):
    """A box of `scale` to `max_scale` of the area, its sides at most `ratio` to one, resized to a square.

    With `side`, the box is instead a square of that many of the file's own pixels.
    """

    name = "crop"
    row = _row(("top", np.int32), ("left", np.int32), ("height", np.int32), ("width", np.int32))
    range_ends: ClassVar = {"scale": "max_scale"}

    p: Fraction = 1.0
    scale: Annotated[float, Field(gt=0, le=1)] = 0.08
    max_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    ratio: Annotated[float, Field(ge=1, le=10)] = 4 / 3
    side: Annotated[int, Field(ge=2, le=LARGEST_SIZE)] | None = None

    @classmethod
    def central(cls, shapes: np.ndarray, views: int, fraction: float = 1.0) -> np.ndarray:
        """The box of a view that is not cropped at random: the central square."""
        side = np.maximum(1, np.rint(shapes.min(axis=1, keepdims=True) * fraction))
        rows = np.zeros((len(shapes), views), cls.row)
        rows["height"] = rows["width"] = side
        rows["top"] = (shapes[:, :1] - side) // 2
        rows["left"] = (shapes[:, 1:] - side) // 2
        return rows

    def sample(self, draw: Draw, views: int) -> np.ndarray:
        """As torchvision: the first of ten boxes that fits, else the largest central one of a legal ratio."""
        states = draw.states(self.name, views)
        full = np.repeat(draw.shapes.T[..., None], views, axis=2).astype(np.float64)  # [axis, image, view]
        if self.side is None:
            sides, found = self._first_to_fit(states, full, range(1))
            again = ~found  # few need the other attempts
            sides[:, again], found[again] = self._first_to_fit(states[again], full[:, again], range(1, _CROP_ATTEMPTS))
            sides = np.where(found, sides, np.minimum(full, np.rint(full[::-1] * self.ratio)))
        else:
            sides, found = np.minimum(self.side, np.minimum(full, full[::-1])), np.ones(states.shape, bool)
        uniform, slack = uniform_after(states, range(3)), full - sides
        rows = np.zeros(states.shape, self.row)
        rows["on"] = uniform[0] < self.p
        rows["height"], rows["width"] = sides
        rows["top"], rows["left"] = np.where(found, uniform[1:] * (slack + 1), slack / 2)
        if self.p < 1:
            off = ~rows["on"]
            rows[off] = self.central(draw.shapes, views)[off]
        return rows

    def _first_to_fit(self, states: np.ndarray, full: np.ndarray, attempts: range) -> tuple[np.ndarray, np.ndarray]:
        """Its sides [axis, ...], and whether any of these attempts fits into the `full` sides."""
        uniform = uniform_after(states, range(3 + 2 * attempts.start, 3 + 2 * attempts.stop))
        area = full[0] * full[1] * _between(self.scale, self.max_scale, uniform[::2])
        aspect = np.exp(math.log(self.ratio) * (2 * uniform[1::2] - 1))
        sides = np.rint(np.sqrt([area / aspect, area * aspect]))  # [axis, attempt, ...]
        fits = np.asarray(((sides > 0) & (sides <= full[:, None])).all(axis=0))
        if len(attempts) == 1:
            return sides[:, 0], fits[0]
        first = fits.argmax(axis=0)[None]
        return np.take_along_axis(sides, first[None], axis=1)[:, 0], np.take_along_axis(fits, first, axis=0)[0]


class Flip(Op):
    """Mirror left and right."""

    name = "flip"


class VerticalFlip(Op):
    """Mirror top and bottom."""

    name = "vflip"


class Rotate(Op):
    """Turn counter-clockwise by 90, 180 or 270 degrees."""

    name = "rotate"
    row = _row(("turns", np.int32))
    numbers_per_view = 1

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["turns"] = np.where(rows["on"], 1 + 3 * uniform[0], 0)


class Tilt(Op):
    """Turn by any angle up to `degrees`, either way. The corners are filled by reflection."""

    name = "tilt"
    row = _row(("radians", np.float32))
    numbers_per_view = 1

    degrees: Annotated[float, Field(gt=0, le=180)] = 180.0

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["radians"] = math.radians(self.degrees) * (2 * uniform[0] - 1)


class Zoom(Op):
    """Show `scale` to `max_scale` of the view's area, from near its middle. Beyond the edge it is mirrored.

    The middle moves by up to `shift` of the side that is shown. Unlike a crop, it keeps a central object in view.
    """

    name = "zoom"
    row = _row(("side", np.float32), ("across", np.float32), ("down", np.float32))  # as shares of the view's side
    numbers_per_view = 3
    range_ends: ClassVar = {"scale": "max_scale"}

    p: Fraction = 1.0
    scale: Annotated[float, Field(gt=0, le=2)] = 0.5
    max_scale: Annotated[float, Field(gt=0, le=2)] = 1.3
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.1

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["side"] = np.exp(_between(math.log(self.scale), math.log(self.max_scale), uniform[0]) / 2)
        rows["across"], rows["down"] = rows["side"] * _between(-self.shift, self.shift, uniform[1:])


class Texture(Op):
    """Add a random 3x3 convolution whose taps sum to zero: fine detail changes, shapes and flat colours stay.

    With `source`, a folder of stylised copies of the images, show the copy instead.
    """

    name = "texture"
    row = _row(("strength", np.float32), ("start", np.int32), ("copy", np.bool_))
    numbers_per_view = 1

    strength: Annotated[float, Field(gt=0, le=10)] = 1.5
    source: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _printable(self) -> Self:
        if self.source is not None and set(self.source) & set("(),"):
            raise ValueError(f"texture's source '{self.source}' holds a comma or a bracket. Rename the folder.")
        return self

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        if self.source is None:
            rows["strength"] = self.strength * rows["on"]
            rows["start"] = NOISE_TABLE_SIZE * uniform[0]
        else:
            rows["copy"] = rows["on"]


class Stain(Op):
    """Scale and shift the haematoxylin, the eosin and the residue of an H&E slide (Tellez et al. 2018)."""

    name = "stain"
    row = _row(("scales", np.float32, (3,)), ("shifts", np.float32, (3,)))
    numbers_per_view = 6
    channels = range(3, 4)

    p: Fraction = 0.8
    strength: Fraction = 0.1

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        changes = self.strength * (2 * np.moveaxis(uniform, 0, -1) - 1)
        rows["scales"], rows["shifts"] = 1 + changes[..., :3], changes[..., 3:]


class Jitter(Op):
    """Brightness, contrast, saturation and hue in a random order. One that is unset follows `strength`."""

    name = "jitter"
    row = _row(("factors", np.float32, (4,)), ("order", np.int8, (4,)))
    numbers_per_view = 8

    p: Fraction = 0.8
    strength: Annotated[float, Field(ge=0, le=2.5)] = 0.5
    brightness: Spread | None = None
    contrast: Spread | None = None
    saturation: Spread | None = None
    hue: Annotated[float, Field(ge=0, le=0.5)] | None = None

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        blends = {BRIGHTNESS: self.brightness, CONTRAST: self.contrast, SATURATION: self.saturation}
        for kind, given in blends.items():
            spread = 0.8 * self.strength if given is None else given
            rows["factors"][..., kind] = _between(max(0.0, 1 - spread), 1 + spread, uniform[kind])
        hue = 0.2 * self.strength if self.hue is None else self.hue
        rows["factors"][..., HUE] = _between(-hue, hue, uniform[HUE])
        rows["order"] = np.moveaxis(uniform[4:], 0, -1).argsort(axis=-1)


class Gain(Op):
    """Multiply each channel by a factor of its own, within `strength` of 1."""

    name = "gain"
    row = _row(("factors", np.float32, (MAX_CHANNELS,)))
    numbers_per_view = MAX_CHANNELS

    p: Fraction = 0.8
    strength: Fraction = 0.2

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["factors"] = _between(1 - self.strength, 1 + self.strength, np.moveaxis(uniform, 0, -1))


class Gamma(Op):
    """Raise the values to a power between 1 + `strength` and its inverse.

    Each channel's power is then multiplied by a factor of its own, between 1 + `per_channel` and its inverse.
    """

    name = "gamma"
    row = _row(("power", np.float32), ("channel_powers", np.float32, (MAX_CHANNELS,)))
    numbers_per_view = 1 + MAX_CHANNELS

    strength: Spread = 0.5
    per_channel: Spread = 0.0

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["power"] = (1 + self.strength) ** (2 * uniform[0] - 1)
        factors = (1 + self.per_channel) ** (2 * np.moveaxis(uniform[1:], 0, -1) - 1)
        rows["channel_powers"] = rows["power"][..., None] * factors


class Gray(Op):
    """Set every channel to the luminance."""

    name = "gray"
    channels = range(2, MAX_CHANNELS + 1)

    p: Fraction = 0.2


class Dropout(Op):
    """Set each channel to 0 with probability `rate`, but never all of them."""

    name = "dropout"
    row = _row(("luck", np.float32, (MAX_CHANNELS,)))  # below 0, the channel is dropped
    numbers_per_view = MAX_CHANNELS
    channels = range(2, MAX_CHANNELS + 1)

    rate: Fraction = 0.2

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["luck"] = np.moveaxis(uniform, 0, -1) - self.rate


class Solarize(Op):
    """Invert the values at or above `threshold`."""

    name = "solarize"
    row = _row(("threshold", np.float32))

    p: Fraction = 0.2
    threshold: Fraction = 0.5

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["threshold"] = self.threshold


class Blur(Op):
    """A Gaussian of `min_sigma` to `sigma` pixels of the view."""

    name = "blur"
    row = _row(("sigma", np.float32))
    numbers_per_view = 1
    range_ends: ClassVar = {"min_sigma": "sigma"}

    sigma: Positive = 2.0
    min_sigma: Positive = 0.1

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["sigma"] = _between(self.min_sigma, self.sigma, uniform[0])


class Noise(Op):
    """Add Gaussian noise whose deviation is between 0 and `std`."""

    name = "noise"
    row = _row(("std", np.float32), ("start", np.int32))
    numbers_per_view = 2

    std: Fraction = 0.1

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["std"] = self.std * uniform[0]
        rows["start"] = NOISE_TABLE_SIZE * uniform[1]


class Jpeg(Op):
    """Save as JPEG, at a quality between `min_quality` and `quality`."""

    name = "jpeg"
    row = _row(("quality", np.int32))
    numbers_per_view = 1
    has_kernel = False  # it is matrix products, at which torch is as fast
    range_ends: ClassVar = {"min_quality": "quality"}

    min_quality: Quality = 20
    quality: Quality = 95

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["quality"] = _between(self.min_quality, self.quality + 1, uniform[0])


# In the order they apply. Rotation follows the flips, or a flip would swap 90 degrees with 270.
OPS: dict[str, type[Op]] = {
    op.name: op
    for stage in (
        (Crop, Flip, VerticalFlip, Rotate, Tilt, Zoom),
        (Texture, Stain, Jitter, Gain, Gamma, Gray, Dropout, Solarize),
        (Blur, Noise, Jpeg),
    )
    for op in stage
}

# Names for several ops at once.
GROUPS = {"color": ("jitter", "gray")}


def ops_named(name: str) -> tuple[str, ...]:
    return GROUPS.get(name, (name,))


def _read_names(given: object, info: ValidationInfo) -> object:
    if info.context == STORED or not isinstance(given, str | list | tuple):
        return given
    text = given if isinstance(given, str) else ",".join(map(str, given))
    names = re.findall(r"[^\s,+]+", text.lower().replace("colour", "color"))
    for name in names:
        if name not in (*GROUPS, *OPS, "none"):
            raise unknown("op", name, [*GROUPS, *OPS, "none"])
    return tuple(dict.fromkeys(name for name in names if name != "none"))


# From "color,rotate", a list of names, or "none".
OpNames = Annotated[tuple[str, ...], BeforeValidator(_read_names)]
