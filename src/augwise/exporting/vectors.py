"""Test vectors: image files, and what the exported file gives for them when they are read rightly."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from augwise.exporting.masks import MASK
from augwise.exporting.onnx_file import Outputs
from augwise.exporting.preprocessing import PixelInput
from augwise.models.spec import EncoderSpec
from augwise.storage.files import stamp

INDEX = "vectors.json"
_OWN_NAMES = re.compile(r"vectors\.json|small\.bin|(photograph|turned)\.jpg|(small|large|own-\d)\.(png|tif)")

_SMALL = (96, 128)  # it is written as raw numbers too
PHOTOGRAPH = (768, 1024)  # large enough that every usual model shrinks it
_CANDIDATES = 4  # of which the one whose answers suffer most from a slip is kept
_SHAPES = 6  # in each picture
_TURNED_CLOCKWISE = 6  # the EXIF orientation of a phone that was held upright
# JPEG decoders differ by a step or two of 8 bits, which may move an answer this far.
_PROBABILITY_TOLERANCE = 0.01
_RELATIVE_TOLERANCE = 0.02  # of the largest value of any other output
_INT8_TOLERANCE = 4  # times as much, since a rounding that tips is passed on to every later layer


def files_in(folder: Path) -> list[Path]:
    """Those of an earlier export, without any that the user has put there since."""
    return [file for file in folder.glob("*") if _OWN_NAMES.fullmatch(file.name)]


class Vector(NamedTuple):
    name: str
    content: bytes
    pixels: np.ndarray  # [height, width, channel], decoded and upright


@dataclass(frozen=True)
class VectorMaker:
    spec: EncoderSpec
    given: PixelInput
    tensor_of: Callable[[np.ndarray], np.ndarray]  # from an image in RGB order to the file's input
    run: Callable[[np.ndarray], Outputs]
    int8: bool = False

    def files(self, header: dict[str, Any], own_images: Sequence[np.ndarray] = ()) -> dict[str, bytes]:
        """The contents of the folder, by name."""
        vectors = self._generated() + [self._lossless(f"own-{n}", image) for n, image in enumerate(own_images, 1)]
        outputs = [self._outputs(vector.pixels) for vector in vectors]
        tolerances = self._tolerances(outputs)
        entries = [self._entry(vector, found, tolerances) for vector, found in zip(vectors, outputs, strict=True)]

        tensor = self.tensor_of(vectors[0].pixels)
        entries[0]["tensor"] = {"file": "small.bin", "dtype": tensor.dtype.name, "shape": tensor.shape}
        files = {vector.name: vector.content for vector in vectors}
        files["small.bin"] = tensor.astype(tensor.dtype.newbyteorder("<")).tobytes()
        files[INDEX] = stamp("export", header | {"tolerances": tolerances, "vectors": entries}).encode()
        return files

    def picture(self, shape: tuple[int, int], seed: int = 0) -> np.ndarray:
        """Striped patches on a sloping ground, in the model's range. It changes when turned or given other colours."""
        random = np.random.default_rng(seed)
        channels = self.given.channels
        rows, columns = (np.linspace(0, 1, length, dtype=np.float32)[:, None] for length in shape)
        y = rows[:, None]
        x = columns[None]
        unit = np.broadcast_to(random.random(channels) * (1 - y) + random.random(channels) * y, (*shape, channels))
        for _ in range(_SHAPES):
            top, left = random.random(2)
            inside = np.hypot(y - top, x - left) < random.uniform(0.15, 0.45)
            stripes = np.sin((x if seed % 2 else y) * random.uniform(20, 90))
            unit = np.where(inside, random.random(channels) * (0.7 + 0.3 * stripes), unit)
        return self._in_range(unit)

    def _in_range(self, unit: np.ndarray) -> np.ndarray:
        dtype = np.dtype(self.given.dtype)
        value_range = self.spec.value_range
        if dtype == np.uint8 or value_range is None:
            values = unit * (1 if dtype.kind == "f" else np.iinfo(dtype).max)
        else:
            # The range is of the encoder's channels, which need not be the file's.
            own = np.arange(self.given.channels) * self.spec.channels // self.given.channels
            low, high = np.array([value_range.low, value_range.high])[:, own]
            values = low + unit * (high - low)
        return (values if dtype.kind == "f" else values.clip(0, np.iinfo(dtype).max)).astype(dtype)

    @property
    def _is_photograph(self) -> bool:
        return self.given.dtype == "uint8" and self.given.channels in (1, 3)

    def _generated(self) -> list[Vector]:
        pictures = [self.picture(_SMALL, seed) for seed in range(_CANDIDATES)]
        by_colours = self._most_changed(pictures, _with_channels_reversed) if self.given.channels > 1 else 0
        small = self._lossless("small", pictures[by_colours])
        if not self._is_photograph:
            return [small, self._lossless("large", self.picture(PHOTOGRAPH))]
        by_turning = self._most_changed(pictures, np.rot90)
        upright = _jpeg("photograph.jpg", self.picture(PHOTOGRAPH, by_colours), turned=False)
        return [small, upright, _jpeg("turned.jpg", self.picture(PHOTOGRAPH, by_turning), turned=True)]

    def _most_changed(self, pictures: Sequence[np.ndarray], slip: Callable[[np.ndarray], np.ndarray]) -> int:
        """By the first output, which is the one that a program is sure to compare."""

        def change(picture: np.ndarray) -> float:
            right, wrong = (next(iter(self._outputs(each).values())) for each in (picture, slip(picture)))
            return float(np.abs(right - wrong).max())

        return int(np.argmax([change(picture) for picture in pictures]))

    def _lossless(self, stem: str, pixels: np.ndarray) -> Vector:
        content = io.BytesIO()
        if self._is_photograph:
            _as_picture(pixels).save(content, "PNG")
            return Vector(f"{stem}.png", content.getvalue(), pixels)
        if self.given.channels == 1:
            tifffile.imwrite(content, pixels[..., 0], compression="zlib")
        else:
            photometric = "rgb" if self.given.channels == 3 else "minisblack"
            tifffile.imwrite(content, pixels, photometric=photometric, planarconfig="contig", compression="zlib")
        return Vector(f"{stem}.tif", content.getvalue(), pixels)

    def _outputs(self, image: np.ndarray) -> Outputs:
        """Without a mask, which is too long to list, and whose areas stand for it."""
        return {name: values[0] for name, values in self.run(self.tensor_of(image)).items() if name != MASK}

    def _tolerances(self, outputs: Sequence[Outputs]) -> dict[str, float]:
        """By output, the largest difference in any of its numbers that is no mistake."""
        tolerances = {}
        for name in [name for name, values in outputs[0].items() if values.dtype.kind == "f"]:
            largest = max(float(np.abs(each[name]).max()) for each in outputs)
            tolerance = _PROBABILITY_TOLERANCE if name == "probabilities" else _RELATIVE_TOLERANCE * largest
            tolerances[name] = float(f"{tolerance * (_INT8_TOLERANCE if self.int8 else 1):.2g}")
        return tolerances

    def _entry(self, vector: Vector, expected: Outputs, tolerances: dict[str, float]) -> dict[str, Any]:
        """`catches` lists the slips that were tried on this image, and that moved an output beyond its tolerance."""
        slips = {}
        if self.given.channels == 3:
            slips["channel order"] = _with_channels_reversed(vector.pixels)
        if vector.name == "turned.jpg":
            slips["EXIF orientation"] = np.rot90(vector.pixels)
        catches = []
        for slip, pixels in slips.items():
            found = self._outputs(pixels)
            if any(np.abs(found[name] - expected[name]).max() > most for name, most in tolerances.items()):
                catches.append(slip)
        numbers = {name: _listed(values) for name, values in expected.items()}
        return {"file": vector.name, "shape": vector.pixels.shape, "catches": catches} | numbers


def _with_channels_reversed(image: np.ndarray) -> np.ndarray:
    return image[..., ::-1]


def _as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _jpeg(name: str, upright: np.ndarray, turned: bool) -> Vector:
    content = io.BytesIO()
    exif = Image.Exif()
    if turned:
        exif[ExifTags.Base.Orientation] = _TURNED_CLOCKWISE
    # Colours keep their full resolution, since decoders restore that in different ways.
    _as_picture(np.rot90(upright) if turned else upright).save(content, "JPEG", quality=90, subsampling=0, exif=exif)
    decoded = np.asarray(ImageOps.exif_transpose(Image.open(content)))
    return Vector(name, content.getvalue(), decoded.reshape(upright.shape))


def _listed(values: np.ndarray) -> Any:
    return (values.astype(float).round(6) if values.dtype.kind == "f" else values).tolist()
