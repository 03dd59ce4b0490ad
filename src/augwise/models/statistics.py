"""The parts of an encoder that are measured on images, not learnt by gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from augwise.data.imageset import ImageSet
from augwise.models.backbones.tiny import TINY
from augwise.models.encoder import Encoder
from augwise.models.framing import Framing
from augwise.models.spec import EncoderSpec
from augwise.views.draw import shuffled
from augwise.views.render import CPU

_MOST_IMAGES, _MOST_FEATURES, _IMAGES_PER_BATCH, _BASELINE_SIZE = 1024, 4096, 64, 32
# Pixel statistics need few images, and these are held at once.
_MOST_PIXELS = 1024 * 32 * 32
_PIXELS_PER_BATCH = _IMAGES_PER_BATCH * 224 * 224


def channel_statistics(images: ImageSet, size: int) -> dict[str, Any]:
    """The `mean` and `std` of an EncoderSpec."""
    std, mean = torch.std_mean(_clean_sample(images, size), dim=(0, 2, 3))
    return {"mean": tuple(mean.tolist()), "std": tuple(std.clamp(min=0.01).tolist())}


def untrained_encoder(spec: EncoderSpec, images: ImageSet) -> Encoder:
    """Random weights, with whatever the backbone takes from the data before training."""
    encoder = Encoder(spec.model_copy(update={"fixed_statistics": False}))
    encoder.family.start_training(encoder.backbone, lambda: encoder.normalise(_clean_sample(images, spec.size)))
    return encoder


def measure_batch_norm(encoder: Encoder, images: ImageSet, device: torch.device = CPU) -> None:
    """Set the BatchNorm statistics to those of training images as they are embedded: whole and unchanged."""
    batches = _clean_batches(images, encoder.spec.size, _MOST_IMAGES, encoder.spec.framing)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for backbones with dropout
        update_bn((batch for batch in batches if len(batch) > 1), encoder.to(device), device)


@torch.no_grad()
def measure_statistics(encoder: Encoder, images: ImageSet, device: torch.device = CPU) -> None:
    """All that an encoder takes from the images once its weights are final. It is left in evaluation mode."""
    if not encoder.eval().spec.fixed_statistics:
        measure_batch_norm(encoder, images, device)
    batches = _clean_batches(images, encoder.spec.size, _MOST_FEATURES, encoder.spec.framing)
    encoder.family.finish_training(encoder.backbone, lambda: torch.cat([encoder(each.to(device)) for each in batches]))


def untrained_baseline(encoder: Encoder, images: ImageSet, device: torch.device = CPU) -> Encoder:
    """With its statistics measured, an untrained network is a fair baseline, not a broken one."""
    spec = encoder.spec if encoder.family.own_baseline else tiny_spec(images, min(encoder.spec.size, _BASELINE_SIZE))
    measure_statistics(untrained := untrained_encoder(spec, images), images, device)
    return untrained


def tiny_spec(images: ImageSet, size: int, seed: int = 0) -> EncoderSpec:
    statistics = channel_statistics(images, size)
    return EncoderSpec(
        backbone=TINY, channels=images.channels, size=size, stored_side=size, frame="whole", seed=seed, **statistics
    )


def hold_fixed_statistics(network: nn.Module) -> None:
    """In a network that trains: the encoders whose statistics are fixed normalise by them, as in evaluation."""
    for encoder in network.modules():
        if isinstance(encoder, Encoder) and encoder.spec.fixed_statistics:
            for layer in encoder.modules():
                if getattr(layer, "track_running_stats", False):
                    layer.training = False


def _at_once(size: int) -> int:
    """A run on crops or in micro-batches may have no room for many whole images."""
    return max(2, min(_IMAGES_PER_BATCH, _PIXELS_PER_BATCH // size**2))


def _clean_sample(images: ImageSet, size: int) -> Tensor:
    return torch.cat(list(_clean_batches(images, size, max(_at_once(size), _MOST_PIXELS // size**2), Framing())))


def _clean_batches(images: ImageSet, size: int, most: int, framing: Framing) -> Iterator[Tensor]:
    """Training images, shuffled so that a batch mixes the classes."""
    indices = images.training_indices if len(images.training_indices) > 1 else np.arange(len(images))
    sample = shuffled(indices, "statistics")[:most]
    for part in np.array_split(sample, max(1, len(sample) // _at_once(size))):
        yield framing.render(images.batch(part), size)
