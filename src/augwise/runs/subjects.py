"""What can be diagnosed: an encoder that knows how its images are prepared, or a bare function of images."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.sources import typical_side
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, require_within
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.runs.probing import Heads, Model, as_encoder, images_for, model_name
from augwise.runs.summaries import describe_encoder
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE
from augwise.views.policy import Policy, stored_side

Function = Callable[[Tensor], Any]

_LARGEST_DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Subject:
    name: str
    network: Function
    size: int
    machine: Machine

    @classmethod
    def of(
        cls, model: Model | Function, catalog: Catalog, heads: Heads, size: int | None, device: str | None
    ) -> Subject:
        if isinstance(model, str | os.PathLike | Encoder):
            encoder = as_encoder(model, heads, size)
            return cls(model_name(model), encoder, encoder.spec.size, Machine.choose(device))
        if not callable(model) or heads is not None:
            raise InputError("Give a run folder, timm:NAME, or a function of images. Only a looc++ run takes `heads`.")
        size = min(max(typical_side(catalog), SMALLEST_SIZE), _LARGEST_DEFAULT_SIZE) if size is None else size
        require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
        # A function's weights cannot be moved, so it gets images on the CPU unless it asks for another device.
        machine = Machine.choose(device or (None if isinstance(model, nn.Module) else "cpu"))
        network = copy.deepcopy(model).eval().to(machine.device) if isinstance(model, nn.Module) else model
        return cls(getattr(model, "__name__", type(model).__name__), network, size, machine)

    def __str__(self) -> str:
        return describe_encoder(self.network) if isinstance(self.network, Encoder) else f"{self.name} at {self.size} px"

    def read(self, catalog: Catalog, policy: Policy, progress: Progress) -> ImageSet:
        if isinstance(self.network, Encoder):
            return images_for(self.network.spec, catalog, progress)
        return load_images(catalog, stored_side(policy, self.size), progress)

    def embedder(self, images: ImageSet, progress: Progress) -> Embedder:
        if isinstance(self.network, Encoder):
            return Embedder.of(self.network, images, self.machine, progress)
        return Embedder(partial(_features_from, self.network), images, self.size, 1.0, self.machine, progress)


def _features_from(network: Function, views: Tensor) -> Tensor:
    output = network(views)
    if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != views.shape[:1]:
        found = f"shape {list(output.shape)}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise InputError(f"For {len(views)} images the model returned {found}. Return a tensor or an array [N,D].")
    return torch.as_tensor(output).reshape(len(views), -1)
