"""Which part of an image an encoder sees, and how that is resized to its square input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from augwise.data.pixels import Pixels
from augwise.views.ops import Crop
from augwise.views.plan import Plan
from augwise.views.render import CPU, render

# Of a longer image, the central square's surroundings alone are resized.
LONGEST_RATIO = 8


@dataclass(frozen=True)
class Framing:
    """`fraction` of the central square, or with `squash` of the whole image, whose aspect ratio is then lost."""

    fraction: float = 1.0
    squash: bool = False
    interpolation: str = "bilinear"

    def boxes(self, shapes: np.ndarray) -> np.ndarray:
        """The `crop` records [image, 1]."""
        boxes = Crop.central(shapes, 1, self.fraction)
        if self.squash:
            for axis, (start, length) in enumerate((("top", "height"), ("left", "width"))):
                boxes[length][:, 0] = np.maximum(1, np.rint(shapes[:, axis] * self.fraction))
                boxes[start] = (shapes[:, axis, None] - boxes[length]) // 2
        return boxes

    def applied_to(self, plan: Plan, shapes: np.ndarray) -> Plan:
        """The views that are not cropped at random are framed as the clean image is."""
        boxes = plan.columns["crop"]
        return Plan(plan.columns | {"crop": np.where(boxes["on"], boxes, self.boxes(shapes))})

    def render(self, pixels: Pixels, size: int, device: torch.device = CPU) -> Tensor:
        """Floats 0..1 [image, channel, size, size], not augmented."""
        if self.interpolation == "bilinear":
            return render(pixels, Plan({"crop": self.boxes(pixels.shapes)}), size, device)[:, 0]
        return torch.cat([self._bicubic(pixels, index, size) for index in range(len(pixels))]).to(device)

    def _bicubic(self, pixels: Pixels, index: int, size: int) -> Tensor:
        """Resized and then cropped, as timm and transformers do: a small image has no exact box in its own pixels."""
        image = _as_floats(pixels, index)
        side = int(size / self.fraction + 1e-6)
        if self.squash:
            shape = [side, side]
        else:
            short = min(image.shape[2:])
            for axis, length in enumerate(image.shape[2:], start=2):  # a very thin image would grow without bound
                kept = min(length, LONGEST_RATIO * short)
                image = image.narrow(axis, (length - kept) // 2, kept)
            shape = [length * side // short for length in image.shape[2:]]
        image = _resized(image, shape)
        top, left = ((length - size) // 2 for length in shape)
        return image[..., top : top + size, left : left + size]


def render_whole(pixels: Pixels, shape: Sequence[int]) -> Tensor:
    """Floats 0..1 [image, channel, height, width]: all of each image, resized bicubically."""
    return torch.cat([_resized(_as_floats(pixels, index), shape) for index in range(len(pixels))])


def _as_floats(pixels: Pixels, index: int) -> Tensor:
    """0..1 [1, channel, height, width]"""
    low, high = np.array([pixels.range.low, pixels.range.high], np.float32)
    unit = ((pixels.image(index) - low) / (high - low)).clip(0, 1)
    return torch.from_numpy(unit).permute(2, 0, 1)[None]


def _resized(image: Tensor, shape: Sequence[int]) -> Tensor:
    return interpolate(image, list(shape), mode="bicubic", antialias=True).clamp_(0, 1)
