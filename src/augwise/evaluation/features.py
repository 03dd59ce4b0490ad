"""Embed every image once, for all the probes to share."""

from __future__ import annotations

import copy

import numpy as np
import torch
from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.models.encoder import Encoder
from augwise.progress import Advance
from augwise.training.machine import Machine
from augwise.views.render import render_clean

_PIXELS_PER_BATCH = 256 * 32 * 32


@torch.no_grad()
def extract(encoder: Encoder, images: ImageSet, machine: Machine, advance: Advance) -> Tensor:
    """float32 [image, feature] on the CPU. It works on a copy, so that no probe can change the encoder."""
    spec = encoder.spec
    encoder = copy.deepcopy(encoder).eval()
    machine.place(encoder)
    batch_size = max(8, _PIXELS_PER_BATCH // spec.size**2) * (1 if machine.device.type == "cpu" else 8)
    features = torch.empty(len(images), encoder.dim)
    for first in range(0, len(images), batch_size):
        indices = np.arange(first, min(first + batch_size, len(images)))
        views = render_clean(images.batch(indices), spec.size, spec.crop_fraction, machine.device)
        features[first : first + batch_size] = encoder(views)
        advance(len(indices))
    return features
