"""The pretrained model that `adapt` starts from: which bands it sees, and its inner layers."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.errors import InputError
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.encoder import Encoder
from augwise.progress import Progress

DEFAULT_MODEL = "hf:facebook/dinov2-small"
Bands = str | Sequence[int] | None


def parse_bands(bands: Bands) -> tuple[int, ...] | None:
    if bands is None:
        return None
    words = re.findall(r"[^\s,]+", bands) if isinstance(bands, str) else list(map(str, bands))
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise InputError(f"The option 'bands' cannot be {bands!r}. Give band numbers from 1 up, such as 4,3,2.")
    return tuple(map(int, words))


def bands_seen(model: Encoder, images: ImageSet, given: tuple[int, ...] | None, progress: Progress) -> list[int]:
    """For each of the model's channels, the band of the images that it is shown, counted from 0."""
    wanted = model.spec.channels
    channels = images.channels
    if given is not None:
        if len(given) != wanted or max(given) > channels:
            raise InputError(f"--bands needs {wanted} numbers from 1 to {channels}, the bands of {images.name}.")
        return [band - 1 for band in given]
    bands = [int(band) for band in (np.arange(wanted) + 0.5) * channels // wanted]
    if channels > wanted:
        bands.reverse()  # sensors list their bands from blue upwards, and a model takes red first
        progress.notice(
            "bands-chosen",
            f"The pretrained model sees bands {','.join(str(band + 1) for band in bands)} of the {channels}. "
            "To name its red, green and blue, give augwise adapt --bands.",
        )
    return bands


def on_bands(model: Encoder, images: ImageSet, bands: Sequence[int]) -> Encoder:
    """An encoder of these images that gives the model's own embedding. It shares the model's weights."""
    if list(bands) == list(range(images.channels)):
        return model
    return joined_encoder(Joined(model, bands, None, {}, layers=()), images)


def with_inner_layers(
    model: Encoder, images: ImageSet, bands: Sequence[int], specialist: Encoder | None = None
) -> Encoder:
    """An encoder of these images that gives the model's embedding, its pooled layers, and any specialist's features."""
    return joined_encoder(Joined(model, bands, specialist, {}), images)


def at_size(model: Encoder, size: int) -> Encoder | None:
    """A copy for images of this size. None if the network cannot take them."""
    try:
        return model.variant(size=size)
    except InputError:
        return None
