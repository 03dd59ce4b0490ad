"""Which part of an image an encoder sees, and how that is resized to its input: a square, or a row of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from augwise.data.pixels import Pixels
from augwise.device import CPU, is_accelerator
from augwise.views.ops import Crop
from augwise.views.plan import Plan
from augwise.views.render import render
from augwise.views.renderers.torch.transfer import send_together, signed

# Of a longer image, the central square's surroundings alone are resized.
LONGEST_RATIO = 8

Squares = tuple[int, int]  # how many lie down an image, and across it
ONE_SQUARE = (1, 1)
# An image is a strip from this ratio of its sides. Photographs and most parts stay below it.
_STRIP_RATIO = 3
_MOST_SQUARES = 64  # this bounds the time and the memory of one image


@dataclass(frozen=True)
class Framing:
    """`fraction` of the central square, or with `squash` of the whole image, whose aspect ratio is then lost."""

    fraction: float = 1.0
    squash: bool = False
    interpolation: str = "bilinear"
    # A strip keeps its detail in several. The text of a framing is part of stored fingerprints, so this stays out.
    squares: Squares = field(default=ONE_SQUARE, repr=False)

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
        """Floats 0..1 [image, channel, height, width], not augmented. Each of the `squares` has this size."""
        if self.squares != ONE_SQUARE:
            return _each_resized(pixels, lambda images: as_strip(images, self.squares, size), device)
        if self.interpolation == "bilinear":
            return render(pixels, Plan({"crop": self.boxes(pixels.shapes)}), size, device)[:, 0]
        return _each_resized(pixels, lambda images: self._bicubic(images, size), device)

    def _bicubic(self, image: Tensor, size: int) -> Tensor:
        """Resized and then cropped, as timm and transformers do: a small image has no exact box in its own pixels."""
        side = int(size / self.fraction + 1e-6)
        if self.squash:
            shape = [side, side]
        else:
            short = min(image.shape[2:])
            for axis, length in enumerate(image.shape[2:], start=2):  # a very thin image would grow without bound
                kept = min(length, LONGEST_RATIO * short)
                image = image.narrow(axis, (length - kept) // 2, kept)
            shape = [length * side // short for length in image.shape[2:]]
        image = resized(image, shape)
        top, left = ((length - size) // 2 for length in shape)
        return image[..., top : top + size, left : left + size]


def render_whole(pixels: Pixels, shape: Sequence[int]) -> Tensor:
    """Floats 0..1 [image, channel, height, width]: all of each image, resized bicubically."""
    return _each_resized(pixels, lambda images: resized(images, shape), CPU)


def squares_for(shapes: np.ndarray, size: int) -> Squares:
    """For images of these heights and widths: one square, or as many as keep the detail along a strip."""
    lengths = shapes.max(axis=1)
    ratio = np.median(lengths / shapes.min(axis=1))
    if ratio < _STRIP_RATIO:
        return ONE_SQUARE
    count = int(np.clip(round(min(ratio, np.median(lengths) / size)), 1, _MOST_SQUARES))
    return (count, 1) if np.mean(shapes[:, 0] > shapes[:, 1]) > 0.5 else (1, count)


def lies_across(shape: Sequence[int], squares: Squares) -> bool:
    """Whether an image of this height and width is tall while the squares form a row, or the other way round."""
    return (shape[0] - shape[1]) * (squares[0] - squares[1]) < 0


def as_strip(images: Tensor, squares: Squares, size: int) -> Tensor:
    """Whole images [N,C,H,W], resized to fill the squares. They are transposed if they lie across them."""
    if lies_across(images.shape[2:], squares):
        images = images.transpose(2, 3)
    return resized(images, [count * size for count in squares])


def split_squares(strips: Tensor, squares: Squares) -> Tensor:
    """[N, ..., H, W] to [N * square, ..., size, size]."""
    down, across = squares
    grid = strips.unflatten(-1, (across, -1)).unflatten(-3, (down, -1))
    return grid.movedim((-4, -2), (1, 2)).flatten(0, 2)


def join_squares(pieces: Tensor, squares: Squares) -> Tensor:
    """It undoes `split_squares`."""
    grid = pieces.unflatten(0, (-1, *squares)).movedim((1, 2), (-4, -2))
    return grid.flatten(-2, -1).flatten(-3, -2)


def as_pixels(images: Tensor) -> Pixels:
    """Of floats 0..1 [N,C,H,W]. They get 16 bits, as 8 would round them away from what an exported file computes."""
    white = np.iinfo(np.uint16).max
    return Pixels.from_array((images.movedim(1, -1) * white).round().numpy().astype(np.uint16))


def _each_resized(pixels: Pixels, resize: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """`resize` takes floats 0..1 [N,C,H,W]. An accelerator gets the integers in one copy, and a call for each shape."""
    low, high = np.array([pixels.range.low, pixels.range.high], np.float32)
    if not is_accelerator(device):
        units = (((pixels.image(index) - low) / (high - low)).clip(0, 1) for index in range(len(pixels)))
        return torch.cat([resize(torch.from_numpy(unit).permute(2, 0, 1)[None]) for unit in units])
    groups = [np.flatnonzero((pixels.shapes == shape).all(axis=1)) for shape in np.unique(pixels.shapes, axis=0)]
    arrays = [signed(np.stack([pixels.image(index) for index in group.tolist()])) for group in groups]
    stacks, (black, span, order) = send_together([arrays, [low, high - low, np.concatenate(groups).argsort()]], device)
    values = (stack.int() & 0xFFFF if stack.dtype == torch.int16 else stack for stack in stacks)
    return torch.cat([resize(((each - black) / span).clamp(0, 1).permute(0, 3, 1, 2)) for each in values])[order]


def resized(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Floats 0..1 [N,C,*shape], by antialiased bicubic interpolation."""
    if tuple(images.shape[2:]) == tuple(shape):
        return images
    return interpolate(images, list(shape), mode="bicubic", antialias=True).clamp(0, 1)
