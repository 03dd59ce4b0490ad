"""Find some of the fitted images again, to show them beside new ones.

A classifier's file is shipped, so it names no folder and no image. A note in the cache of whoever fitted it does.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from augwise.data.choices import ReadOption
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.drift.reference import Reference
from augwise.embeddings.embedder import images_for
from augwise.errors import AugwiseError
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.sources import Data, open_catalog
from augwise.storage.files import read_model, write_json
from augwise.storage.scratch import cache_home, cache_limit, private_folder

# More than a page shows, since some may be moved or deleted.
_NOTED_IMAGES = 32


class _Note(BaseModel):
    data: str
    digests: dict[str, str]  # by the image's id


def remember_examples(reference: Reference, data: Data, images: ImageSet) -> None:
    """`images` are those of `data`, which the reference was fitted on."""
    if not isinstance(data, str | os.PathLike) or cache_limit() == 0:
        return
    chosen = evenly_spaced(np.arange(len(images)), _NOTED_IMAGES)
    note = _Note(
        data=str(Path(data).expanduser().resolve()),
        digests={images.ids[index]: _digest(images, index) for index in chosen},
    )
    with suppress(AugwiseError, OSError):  # without the note, a page only lacks the old images
        private_folder("fitted")
        write_json(_note_path(reference), "cache", note.model_dump())


def fitted_examples(
    reference: Reference, spec: EncoderSpec, read: ReadOption = None
) -> tuple[ImageSet, np.ndarray] | None:
    """Images, and the indices of those that are still as they were fitted on. None if no such image is found."""
    try:
        note = read_model(_note_path(reference), "cache", _Note)
        catalog = open_catalog(note.data, labels="none", read=read, like=spec.reading)
        noted = [index for index, name in enumerate(catalog.ids) if name in note.digests]
        if not noted:
            return None
        images = images_for(spec, catalog.subset(noted), Progress(quiet=True))
    except (AugwiseError, OSError):
        return None
    unchanged = np.flatnonzero([note.digests[name] == _digest(images, index) for index, name in enumerate(images.ids)])
    return (images, unchanged) if len(unchanged) else None


def forget_examples() -> None:
    """The notes name folders and files, so clearing the cache removes them too."""
    shutil.rmtree(_notes_folder(), ignore_errors=True)


def _notes_folder() -> Path:
    return cache_home() / "fitted"


def _digest(images: ImageSet, index: int) -> str:
    return images.digests[index].tobytes().hex()


def _note_path(reference: Reference) -> Path:
    summaries = reference.mean.numpy().tobytes() + reference.statistic_means.numpy().tobytes()
    return _notes_folder() / f"{hashlib.sha256(summaries).hexdigest()[:16]}.json"
