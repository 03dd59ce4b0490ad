"""Small things in large images: find the one place that matters, and show the encoder a window round it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import avg_pool2d

from augwise.models.framing import resized
from augwise.models.patches import Layered, Layout, PatchDistances

_PREFIX = "close_up."  # of its tensors, in the file of an encoder or a classifier
# Patches over this share of a map's top pull the window towards themselves.
_PULLING_SHARE = 0.4
# Then two patches of one thing that tie for the top lead to the same window, however they are rounded.
_CENTRING_STEPS = 3
_TINY = 1e-9


class CloseUpInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    # An object is what nearly every image has once, such as a white cell. A fault is the least usual place.
    finds: Literal["object", "fault"]
    layout: Layout
    window: int  # its side, in the pixels of the layout's shape
    # The object is small, may lie anywhere, and is all that stands out. So it is what the images are of.
    stands_out: bool = False

    def __str__(self) -> str:
        what = "the object that most images have once" if self.finds == "object" else "the least usual place"
        height, width = self.layout.shape
        return f"a close-up of {what} ({self.window} px of the image at {width} x {height} px)"


@dataclass(frozen=True, eq=False)
class CloseUp:
    """It has no network of its own, and reads the patches of the encoder that it was fitted with.

    Every step exports to ONNX.
    """

    info: CloseUpInfo
    tensors: dict[str, Tensor]  # an object's `direction` [feature], or a fault's `PatchDistances`

    @property
    def layout(self) -> Layout:
        return self.info.layout

    def views_and_maps(self, encoder: Layered, images: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Of whole images [N,C,H,W]: the close-ups [N,C,size,size], and the maps that placed them."""
        images = resized(images, self.layout.shape)
        maps = self.maps(self.layout.patches(encoder, images))
        return self.cut(images, self.corners(maps), size), maps

    def maps(self, patches: Tensor) -> Tensor:
        """[N, rows, columns] of patches [N, rows, columns, feature]. Each map's mean is 0."""
        tensors = {name: tensor.to(patches.device) for name, tensor in self.tensors.items()}
        if self.info.finds == "fault":
            return _centred(PatchDistances(**tensors)(patches))
        return blurred(_centred(patches @ tensors["direction"]))

    def corners(self, maps: Tensor) -> Tensor:
        """[N, (top, left)] of each window, which mean shift centres on the hottest thing."""
        shape = maps.new_tensor(self.layout.shape)
        places = (patch_places(*maps.shape[1:]).to(maps.device) + 0.5) * shape / maps.new_tensor(maps.shape[1:])
        heat = maps.flatten(1)
        pulls = (heat - _PULLING_SHARE * heat.amax(dim=1, keepdim=True)).clamp(min=0) + _TINY
        centres = places[heat.argmax(dim=1)]
        for _ in range(_CENTRING_STEPS):
            squares = (places - centres[:, None]).square().sum(dim=2)
            weights = pulls * (1 - squares / (self.info.window / 2) ** 2).clamp(min=0)
            centres = weights @ places / weights.sum(dim=1, keepdim=True)
        return (centres - self.info.window / 2).clamp(min=0).minimum(shape - self.info.window)

    def cut(self, images: Tensor, corners: Tensor, size: int) -> Tensor:
        """[N,C,size,size] of images in the layout's shape."""
        height, width = self.layout.shape
        rows = _resampling(corners[:, 0], self.info.window, height, size)[:, None]
        columns = _resampling(corners[:, 1], self.info.window, width, size)[:, None].transpose(2, 3)
        views = rows @ (images @ columns) if width > height else rows @ images @ columns
        return views.clamp(0, 1)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.info.model_dump_json().encode())
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:16]

    def stored_tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + name: tensor for name, tensor in self.tensors.items()}

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor], info: object) -> CloseUp | None:
        """Its `stored_tensors` are removed from a file's."""
        if info is None:
            return None
        own = {name.removeprefix(_PREFIX): tensors.pop(name) for name in list(tensors) if name.startswith(_PREFIX)}
        return cls(CloseUpInfo.model_validate(info), own)


def patch_places(rows: int, columns: int) -> Tensor:
    """[patch, (row, column)], row by row."""
    return (
        torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), 2).flatten(0, 1).float()
    )


def blurred(maps: Tensor) -> Tensor:
    """[..., rows, columns], so that a thing of several patches is hotter than a speck that looks like it."""
    return avg_pool2d(maps.flatten(0, -3)[:, None], 3, stride=1, padding=1).reshape(maps.shape)


def _centred(maps: Tensor) -> Tensor:
    return maps - maps.mean(dim=(1, 2), keepdim=True)


def _resampling(starts: Tensor, window: int, length: int, size: int) -> Tensor:
    """[N, size, length]: antialiased bicubic resizing of each window, as a matrix that every runtime computes alike."""
    step = window / size
    centres = starts[:, None] + (torch.arange(size, device=starts.device) + 0.5) * step
    pixels = torch.arange(length, device=starts.device) + 0.5
    distances = ((centres[:, :, None] - pixels).abs() / max(1, step)).clamp(max=2)
    near = (1.5 * distances - 2.5) * distances.square() + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = torch.where(distances < 1, near, far)
    return weights / weights.sum(dim=2, keepdim=True)
