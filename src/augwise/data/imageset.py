"""The decoded images of one data set, with their ids, splits and label columns."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np

from augwise.data.parts import Parent, Part, has_pages
from augwise.data.pixels import PixelRange, Pixels
from augwise.data.reading import Conversion, Reading

NO_LABEL = -1
TRAINING_SPLITS = ("train", "unlabeled")
Column = TypeVar("Column")


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...]
    codes: np.ndarray  # [image] index into `classes`, or NO_LABEL

    @classmethod
    def from_names(cls, names: Sequence[str | None]) -> Labels:
        classes = tuple(sorted({name for name in names if name is not None}, key=_natural_order))
        code_of: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
        return cls(classes, np.array([code_of.get(name, NO_LABEL) for name in names], np.int64))

    def name(self, index: int) -> str | None:
        return None if self.codes[index] == NO_LABEL else self.classes[self.codes[index]]

    def group_ids(self) -> np.ndarray:
        """The codes, with a new one for each image that has none."""
        return np.where(self.codes == NO_LABEL, len(self.classes) + np.arange(len(self.codes)), self.codes)

    def among(self, indices: np.ndarray) -> np.ndarray:
        """Those of the images that have a label."""
        return indices[self.codes[indices] != NO_LABEL]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


@dataclass(frozen=True)
class Findings:
    """The labels of a multi-label task, in which an image has any number of the classes."""

    classes: tuple[str, ...]
    present: np.ndarray  # [image, class] bool
    known: np.ndarray  # [image] bool: it is labelled, perhaps with no class at all

    @classmethod
    def from_sets(cls, sets: Sequence[Collection[str] | None]) -> Findings:
        classes = tuple(sorted({name for found in sets for name in found or ()}, key=_natural_order))
        code_of = {name: code for code, name in enumerate(classes)}
        present = np.zeros((len(sets), len(classes)), bool)
        for index, found in enumerate(sets):
            present[index, [code_of[name] for name in found or ()]] = True
        return cls(classes, present, np.array([found is not None for found in sets], bool))

    def names(self, index: int) -> tuple[str, ...] | None:
        return tuple(self.classes[code] for code in np.flatnonzero(self.present[index])) if self.known[index] else None


def target_of(columns: Mapping[str, Column]) -> Column | None:
    """Whatever is kept by label column has the target first."""
    return next(iter(columns.values()), None)


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


class Store(Protocol):
    @property
    def shapes(self) -> np.ndarray: ...

    @property
    def channels(self) -> int: ...

    def select(self, indices: np.ndarray) -> Pixels: ...


@dataclass(frozen=True)
class ImageSet:
    """Hands out batches by index, so that callers need not know what stores the pixels."""

    name: str
    ids: list[str]
    splits: np.ndarray  # [image] "train", "val", "test" or "unlabeled"
    held_out: bool  # the test split is augwise's, not the user's
    columns: dict[str, Labels]  # the first is the target
    groups: Labels | None  # patients, slides or scenes
    group_name: str | None  # of their column
    chosen_by: list[str]  # [image] how it came to be labelled, or "" if no table says
    native_shapes: np.ndarray
    digests: np.ndarray  # [image] a hash of the decoded pixels
    keys: np.ndarray  # [image] a hash of the pixels and of how their values are converted, for caches
    value_range: PixelRange | None  # in the files' own units; None for 8-bit images
    conversion: Conversion  # it makes other files into pixels like these
    skipped: list[Skipped]  # every image file that has no pixels here
    # (index, short side) -> the image from its file, in the file's own channels and units, or UnreadableError.
    original: Callable[[int, int], np.ndarray]
    find_copies: Callable[[ImageSet], np.ndarray]  # gives `copy_ids`, once they are needed
    _store: Store
    # Of a multi-label task. `target` then has one class for each combination.
    findings: Findings | None = None
    parts: list[Part | None] | None = None  # if any are parts: where each lies in its parent
    whole: ImageSet | None = None  # the parents, if these were `cut` from images that are loaded themselves

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: np.ndarray) -> Pixels:
        return self._store.select(indices)

    def cut(self, boxes: np.ndarray, keys: np.ndarray, store: Store) -> ImageSet:
        """One part of each image, with its id and labels. `boxes` are as `Part.box`, and `store` makes the pixels."""
        places = boxes * np.tile(self.native_shapes, 2)
        parents = (Parent(name, *shape) for name, shape in zip(self.ids, self.native_shapes.tolist(), strict=True))
        parts: list[Part | None] = [Part(parent, *box) for parent, box in zip(parents, places.tolist(), strict=True)]
        shapes = np.rint(places[:, 2:]).astype(np.int64)
        return replace(self, parts=parts, whole=self, native_shapes=shapes, keys=keys, _store=store)

    @property
    def channels(self) -> int:
        return self._store.channels

    @property
    def reading(self) -> Reading:
        assert self.conversion.reading is not None
        return self.conversion.reading

    @property
    def target(self) -> Labels | None:
        return target_of(self.columns)

    @property
    def target_name(self) -> str | None:
        return next(iter(self.columns), None)

    def indices(self, *splits: str) -> np.ndarray:
        """A leaked image is in no split, so that nothing is scored on it."""
        return np.flatnonzero(np.isin(self.splits, splits) & ~self.leaked)

    @cached_property
    def copy_ids(self) -> np.ndarray:
        """[image]: a number that its copies share, also if resized, compressed again, flipped or turned."""
        return self.whole.copy_ids if self.whole else self.find_copies(self)

    @cached_property
    def leaked(self) -> np.ndarray:
        """[image] bool: it is kept for scoring, but a copy of it is learnt from or tuned on."""
        scored = np.isin(self.splits, ("val", "test"))
        return self.leaked_by(self.copy_ids) if scored.any() else scored

    def leaked_by(self, copy_ids: np.ndarray) -> np.ndarray:
        train, val, test = (self.splits == split for split in ("train", "val", "test"))
        in_train = np.isin(copy_ids, copy_ids[train])
        in_val = np.isin(copy_ids, copy_ids[val])
        return (val & in_train) | (test & (in_train | in_val))

    @property
    def training_indices(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits, TRAINING_SPLITS))  # none is leaked, so no search is needed

    @property
    def scored_indices(self) -> np.ndarray:
        """Without a test split, `val` takes its place."""
        return self.indices("test" if "test" in self.splits else "val")

    def split_counts(self) -> dict[str, int]:
        counts = {split: int((self.splits == split).sum()) for split in ("train", "val", "test", "unlabeled")}
        return {split: count for split, count in counts.items() if count}

    @property
    def shapes(self) -> np.ndarray:
        """[image, (height, width)] as stored."""
        return self._store.shapes

    @property
    def resident(self) -> bool:
        """A batch takes no work to fetch."""
        return isinstance(self._store, Pixels)

    @cached_property
    def group_ids(self) -> np.ndarray | None:
        """[image]: a number that a group's images share, as do copies. None if there are neither."""
        named = None if self.groups is None else self.groups.group_ids()
        parts = (self.whole or self).parts
        if named is not None and has_pages(parts):
            return _joined_if_mostly_copies(named, self.copy_ids)
        return group_ids_from(named, self.copy_ids, tiled=parts is not None)

    def group_ids_of(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self.group_ids is None else self.group_ids[indices]

    def fingerprint(self) -> str:
        """Changes with the pixels, their order, the splits or the labels; not with where the folder lies."""
        digest = hashlib.sha256(self.digests.tobytes() + " ".join(self.splits.tolist()).encode())
        if isinstance(self._store, Pixels) and self._store.copy_offset:
            digest.update(self._store.buffer[self._store.copy_offset :].data)
        for labels in filter(None, [*self.columns.values(), self.groups]):
            digest.update(labels.codes.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def group_ids_from(named: np.ndarray | None, copy_ids: np.ndarray, tiled: bool = False) -> np.ndarray | None:
    """[image]: the named groups, joined wherever images are copies, as equal `copy_ids` or digests say."""
    _, firsts, by_pixels = np.unique(copy_ids, return_index=True, return_inverse=True)
    if len(firsts) == len(copy_ids):
        return named
    if tiled and named is not None:
        # Flat sea or cloud is the same everywhere, and would join all the groups. So a copy moves to the first's.
        return named[firsts[by_pixels]]
    return by_pixels if named is None else _joined(named, by_pixels)


def _joined_if_mostly_copies(named: np.ndarray, copy_ids: np.ndarray) -> np.ndarray:
    """Blank pages are the same in every stack. So a group stays whole, and joins another only if it repeats that."""
    _, firsts, by_pixels = np.unique(copy_ids, return_index=True, return_inverse=True)
    groups, pictures = np.unique(np.column_stack([named, by_pixels]), axis=0).T
    pairs, shared = np.unique(np.column_stack([groups, named[firsts[pictures]]]), axis=0, return_counts=True)
    repeating, repeated = pairs[2 * shared > np.bincount(groups)[pairs[:, 0]]].T
    homes = np.arange(named.max() + 1)
    homes[repeating] = repeated
    return homes[named]


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[image]: groups that keep together whatever either of two groupings does."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    second = second + first.max() + 1
    count = second.max() + 1
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1][first].astype(np.int64)


def evenly_spaced(indices: np.ndarray, most: int) -> np.ndarray:
    """A bounded sample that reaches into every class folder."""
    return indices if len(indices) <= most else indices[np.linspace(0, len(indices) - 1, most).astype(np.int64)]
