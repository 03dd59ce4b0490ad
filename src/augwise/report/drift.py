"""Drift in sentences, and as old and new images side by side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.drift.results import Drift
from augwise.report.pictures import Thumbnail, whole_picture

_SHOWN = 8


@dataclass(frozen=True)
class Example:
    thumbnail: Thumbnail
    path: str
    size: str  # of the file, in pixels


@dataclass(frozen=True)
class SideBySide:
    """What the template drift.html shows, as its variable `side_by_side`."""

    old: list[Example]  # empty if they are no longer where they were
    new: list[Example]


def drift_sentences(drift: Drift, consequence: str = "so its expected accuracy does not hold") -> list[str]:
    """The alarm and its causes, or else the notes."""
    if not drift.detected:
        return drift.notes
    return [f"Drift: these images differ from those that it was fitted on, {consequence}.", *drift.causes]


def side_by_side(old: tuple[ImageSet, np.ndarray] | None, new: ImageSet, unfamiliar: np.ndarray) -> SideBySide:
    """`old` is from `fitted_examples`. `unfamiliar` flags the new images, of which only a part may have changed."""
    flagged = np.flatnonzero(unfamiliar)
    many_flagged = len(flagged) >= max(_SHOWN, len(new) // 10)
    changed = flagged if many_flagged else np.arange(len(new))
    return SideBySide(_examples(*old) if old else [], _examples(new, changed))


def _examples(images: ImageSet, candidates: np.ndarray) -> list[Example]:
    indices = evenly_spaced(candidates, _SHOWN)
    pixels = images.batch(indices)
    examples = []
    for place, index in enumerate(indices):
        height, width = images.native_shapes[index]
        examples.append(Example(Thumbnail.of(whole_picture(pixels, place)), images.ids[index], f"{width} x {height}"))
    return examples
