"""What augwise has written is never data, wherever in DATA it lies. Nor are the runs of YOLO."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from augwise.data.imageset import evenly_spaced
from augwise.data.names import is_yolo_run
from augwise.sources.files import Folder, first_bytes
from augwise.sources.scenes import MAP_SUFFIX
from augwise.storage.outputs import bears_mark
from augwise.storage.scratch import cache_home

# These make the whole of their folder an output: a run of `train`, one of `adapt`, and an export's test vectors.
_RECORDS = ("run.json", "adaptation.json", "vectors.json")
_OTHER_MARKS = {".json": b'"format": "augwise.', ".npz": b"embeddings.npy"}
_MARKED_SUFFIXES = (".png", ".tif", ".csv", *_OTHER_MARKS)
_MARK_WITHIN = 4096
# To open every file of a large data set would delay each start.
_MOST_OPENED = 2000
_LEAST_OPENED = 5  # of each kind in each folder


def without_outputs(folders: Sequence[Folder], root: Path) -> list[Folder]:
    """DATA itself may be such a folder, as when `predict` is tried on the test vectors."""
    whole = [folder.prefix for folder in folders if folder.prefix and _has_a_record(folder)]
    if (top := root.resolve()) in (cache := cache_home().resolve()).parents:
        whole.append(cache.relative_to(top).as_posix() + "/")
    kept = [folder for folder in folders if not (folder.prefix.startswith(tuple(whole)) or is_yolo_run(folder.levels))]
    share = _MOST_OPENED / max(1, sum(len(folder.names) for folder in kept))
    return [replace(folder, names=_foreign_names(folder, share)) for folder in kept]


def _has_a_record(folder: Folder) -> bool:
    return any(name in folder.names and _is_marked(folder, name) for name in _RECORDS)


def _foreign_names(folder: Folder, share: float) -> list[str]:
    """This share of each kind of file is looked at, and all of that kind if one turns out to be an output."""
    kinds = defaultdict(list)
    for name in folder.names:
        if name.endswith(_MARKED_SUFFIXES):
            kinds[name.rpartition(".")[2], "preview" in name].append(name)
    own: set[str] = set()
    for names in kinds.values():
        sample = evenly_spaced(np.arange(len(names)), max(_LEAST_OPENED, int(share * len(names))))
        if any(_is_marked(folder, names[index]) for index in sample):
            own.update(name for name in names if _is_marked(folder, name))
    return [name for name in folder.names if name not in own and MAP_SUFFIX not in name]


def _is_marked(folder: Folder, name: str) -> bool:
    suffix = name[name.rindex(".") :]
    start = first_bytes(folder.file(name), _MARK_WITHIN)
    return _OTHER_MARKS[suffix] in start if suffix in _OTHER_MARKS else bears_mark(suffix, start)
