"""The built-in set: generated shapes whose three factors are known and independent."""

from __future__ import annotations

import colorsys
import itertools

import numpy as np
from PIL import Image, ImageDraw

from augwise.data.catalog import Catalog, Decoded
from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import stored
from augwise.progress import Notice

NAME = "shapes"
SIZE = 32

# Outlines within the unit circle's square, pointing up. None looks the same after a quarter or half turn.
_OUTLINES = {
    "triangle": [(0, -1), (0.7, 0.85), (-0.7, 0.85)],
    "arrow": [(0, -1), (0.85, 0), (0.28, 0), (0.28, 1), (-0.28, 1), (-0.28, 0), (-0.85, 0)],
    "tee": [(-0.9, -0.85), (0.9, -0.85), (0.9, -0.3), (0.3, -0.3), (0.3, 0.9), (-0.3, 0.9), (-0.3, -0.3), (-0.9, -0.3)],
    "cup": [(-0.8, -0.8), (-0.35, -0.8), (-0.35, 0.3), (0.35, 0.3), (0.35, -0.8), (0.8, -0.8), (0.8, 0.8), (-0.8, 0.8)],
    "dome": [(np.cos(angle), 0.55 - 1.2 * np.sin(angle)) for angle in np.linspace(0, np.pi, 12)],
    "chevron": [(0, -0.85), (1, 0.3), (0.6, 0.75), (0, 0), (-0.6, 0.75), (-1, 0.3)],
}  # fmt: skip
_HUES = {"red": 0.0, "yellow": 0.15, "green": 0.35, "blue": 0.6}
_QUARTER_TURNS = {"up": 0, "right": 1, "down": 2, "left": 3}
_REPEATS = {"train": 50, "test": 10}
_OVERSAMPLING = 4


def catalog_shapes() -> Catalog:
    combinations = list(itertools.product(_OUTLINES, _HUES, _QUARTER_TURNS))
    splits = [split for split, repeats in _REPEATS.items() for _ in range(repeats * len(combinations))]
    factors = combinations * sum(_REPEATS.values())

    def decode(index: int, image_size: int, choices: ReadChoices) -> Decoded:
        return stored(_draw(*factors[index], np.random.RandomState(index)), image_size)  # a frozen generator

    return Catalog(
        name=NAME,
        ids=[f"{split}/{index}" for index, split in enumerate(splits)],
        splits=splits,
        columns={
            column: [row[position] for row in factors]
            for position, column in enumerate(("shape", "colour", "orientation"))
        },
        decoder=decode,
        layout="generated images",
        notices=[
            Notice(
                "generated-images",
                "The 'shapes' images are generated, not real: their scores say nothing about your data.",
            )
        ],
    )


def _draw(shape: str, colour: str, orientation: str, random: np.random.RandomState) -> np.ndarray:
    """Place, size, tilt, shade, background and noise vary at random."""
    angle = _QUARTER_TURNS[orientation] * np.pi / 2 + random.uniform(-0.25, 0.25)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array(_OUTLINES[shape]) @ turn * random.uniform(0.24, 0.36) + random.uniform(0.38, 0.62, 2)
    canvas = Image.new("L", (SIZE * _OVERSAMPLING,) * 2)
    ImageDraw.Draw(canvas).polygon((corners * canvas.width).ravel().tolist(), fill=255)
    coverage = np.asarray(canvas.reduce(_OVERSAMPLING))[..., None] / 255

    hue = (_HUES[colour] + random.uniform(-0.03, 0.03)) % 1
    paint = np.array(colorsys.hsv_to_rgb(hue, random.uniform(0.45, 0.75), random.uniform(0.75, 1.0)))
    background = random.uniform(0.05, 0.3) + random.uniform(-0.03, 0.03, 3)
    image = coverage * paint + (1 - coverage) * background + random.normal(0, 0.02, (SIZE, SIZE, 1))
    return np.rint(image.clip(0, 1) * 255).astype(np.uint8)
