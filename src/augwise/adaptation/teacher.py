"""The pretrained model that `adapt` starts from, and that the advisor asks when labels are few."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.errors import InputError
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.encoder import Encoder
from augwise.progress import Progress

DEFAULT_TEACHER = "hf:facebook/dinov2-small"
Bands = str | Sequence[int] | None


def parse_bands(bands: Bands) -> tuple[int, ...] | None:
    if bands is None:
        return None
    words = re.findall(r"[^\s,]+", bands) if isinstance(bands, str) else list(map(str, bands))
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise InputError(f"The option 'bands' cannot be {bands!r}. Give band numbers from 1 up, such as 4,3,2.")
    return tuple(map(int, words))


def with_inner_layers(teacher: Encoder, images: ImageSet, bands: tuple[int, ...] | None, progress: Progress) -> Encoder:
    """An encoder of these images, whose features are the teacher's embedding and then its pooled inner layers."""
    wanted, channels = teacher.spec.channels, images.channels
    if bands is None:
        # Sensors list their bands from blue upwards, and a teacher takes red first.
        spread = (np.arange(wanted) + 0.5) * channels // wanted + 1
        bands = tuple(map(int, spread if channels <= wanted else spread[::-1]))
        if channels > wanted:
            progress.notice(
                f"The pretrained model sees bands {','.join(map(str, bands))} of the {channels}. "
                "To name its red, green and blue, give augwise adapt --bands."
            )
    elif len(bands) != wanted or max(bands) > channels:
        raise InputError(f"--bands needs {wanted} numbers from 1 to {channels}, the bands of {images.name}.")
    network = Joined(teacher, [band - 1 for band in bands], None, {})
    return joined_encoder(network, channels, images.value_range)
