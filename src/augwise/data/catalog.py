"""What a source of images holds, before any of them is decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from augwise.data.choices import ReadChoices
from augwise.data.imageset import Labels, Skipped
from augwise.data.parts import Part
from augwise.data.region import Region
from augwise.data.scale import Scale
from augwise.errors import require_within
from augwise.progress import Notice, Progress

Value = TypeVar("Value")
Columns = dict[str, list[str | None]]
Lookup = Callable[[str], list[str | None] | None]

FULL_SIZE = 1 << 20  # as the side to decode to: no image is shrunk
SPLIT_NAMES = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "unlabeled": "unlabeled",
    "unlabelled": "unlabeled",
}


class File(Protocol):
    """A path, or a file in an archive."""

    @property
    def name(self) -> str: ...

    def open(self, mode: str) -> IO[Any]: ...

    def with_name(self, name: str) -> File: ...

    def is_file(self) -> bool: ...


@dataclass(frozen=True)
class Metadata:
    """What only the reading of labels needs. A source fills it, and it is empty once the labels are settled."""

    files: dict[str, File] = field(default_factory=dict)  # those in DATA that may hold labels, by their path
    lookup: Lookup = field(default=lambda name: None)  # a further column, read only if it is asked for
    titles: tuple[str, ...] = ()  # of such columns, among which the group is looked for
    classes: frozenset[str] = frozenset()  # names such as those of folders, each one class whatever it holds
    headers: dict[str, str] = field(default_factory=dict)  # the columns' names as written, if they are of tables

    def with_lookup(self, lookup: Lookup, titles: Iterable[str] = ()) -> Metadata:
        return replace(self, lookup=lambda name: lookup(name) or self.lookup(name), titles=(*titles, *self.titles))

    def of_images(self, indices: Sequence[int]) -> Metadata:
        return replace(self, lookup=lambda name: (values := self.lookup(name)) and [values[each] for each in indices])


@dataclass(frozen=True)
class Vocabulary:
    """What a program has said of a column that it wrote. These names are never split, joined or converted."""

    classes: frozenset[str] = frozenset()
    multilabel: bool = False


class Note(IntFlag):
    """What decoding chose to do with a file, which the user is told."""

    NONE = 0
    FIRST_PAGE = 1
    BEST_PAGE = 2
    PAGES_AS_BANDS = 4
    ALPHA_AS_BAND = 8
    ALPHA_AS_TRANSPARENCY = 16
    NO_DATA = 32
    SCALED = 256
    OUTLINE = 512
    MIDDLE_PAGE = 1024
    FIRST_VOLUME = 4096
    # These two go without saying, but a model that is fitted on such files remembers them.
    TRANSPARENCY = 64
    COLOUR_PROFILE = 128


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # [height, width, channel]: uint8, uint16 or float32
    native_shape: tuple[int, int]
    notes: Note = Note.NONE
    peak: float = 0.0  # the largest value before shrinking, of an image that is deeper than 8 bits
    fill: float = float("nan")  # the value that its file declares for no data


class UnreadableError(Exception):
    """One image cannot be used. The message is the reason."""


@dataclass(frozen=True)
class Origin:
    """How the cache knows a source, and its images."""

    name: str
    stamp: Callable[[int], str]  # of an image; it changes when the image does
    whole: bool = True  # the catalogue lists every image of the source
    file: Callable[[int], File] | None = None  # of an image, if each has its own

    def subset(self, kept: list[int]) -> Origin:
        file = self.file
        return Origin(self.name, lambda index: self.stamp(kept[index]), False, file and (lambda n: file(kept[n])))


@dataclass(frozen=True)
class Catalog:
    name: str
    ids: list[str]
    splits: list[str]
    # Per column, each image's class name or None. The first column is the default target.
    columns: Columns
    # (index, the short side to shrink to, how to read) -> the image, or UnreadableError.
    decoder: Callable[[int, int, ReadChoices], Decoded]
    notices: list[Notice] = field(default_factory=list)
    origin: Origin | None = None  # None if the images are not worth caching
    groups: list[str | None] | None = None
    group_name: str | None = None  # the column that they come from
    chosen_by: list[str] | None = None  # how each image came to be labelled, or "" if its table does not say
    held_out: bool = False  # the test split is augwise's, not the user's
    strict: bool = False  # an unreadable file is refused, not skipped
    # Of a multi-label task: each image's findings, or None if it has no label.
    findings: list[tuple[str, ...] | None] | None = None
    scale: Scale | None = None  # if the target is a number or a grade
    separator: str = "|"  # between the findings in the target's cells
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)  # by column
    tabular: bool = False  # the columns are a table's, so some may hold no labels
    metadata: Metadata = field(default_factory=Metadata)
    layout: str = ""  # how the source was understood, in words
    choices: ReadChoices = field(default_factory=ReadChoices)  # the user's, or those of a saved model
    left_out: list[Skipped] = field(default_factory=list)  # image files that are not among `ids`
    parts: list[Part | None] | None = None  # if files were cut up: where each image lies in its own
    ignore: Region | None = None  # what a model is not shown of them. `decode` still gives it, for the eye

    def decode(self, index: int, image_size: int) -> Decoded:
        return self.decoder(index, image_size, self.choices)

    @property
    def cache_name(self) -> str | None:
        """A cache holds the pixels of one way of reading one source."""
        ignored = f" (ignore={self.ignore.name})" if self.ignore else ""
        return self.origin.name + self.choices.suffix() + ignored if self.origin else None

    @property
    def target_name(self) -> str | None:
        return next(iter(self.columns), None)

    def with_notices(self, *notices: Notice) -> Catalog:
        return replace(self, notices=[*self.notices, *notices])

    def target(self) -> Labels | None:
        return next((Labels.from_names(names) for names in self.columns.values()), None)

    def group_ids(self) -> np.ndarray | None:
        return None if self.groups is None else Labels.from_names(self.groups).group_ids()

    def subset(self, kept: list[int], labelled: bool = False) -> Catalog:
        def some(values: list[Value]) -> list[Value]:
            return [values[index] for index in kept]

        return replace(
            self,
            ids=some(self.ids),
            splits=some(self.splits),
            columns={name: some(labels) for name, labels in self.columns.items() if labelled},
            decoder=lambda index, image_size, choices: self.decoder(kept[index], image_size, choices),
            origin=self.origin and self.origin.subset(kept),
            groups=some(self.groups) if self.groups and labelled else None,
            chosen_by=some(self.chosen_by) if self.chosen_by and labelled else None,
            findings=some(self.findings) if self.findings and labelled else None,
            metadata=self.metadata.of_images(kept),
            parts=self.parts and some(self.parts),
        )


def random_order(count: int, seed: int) -> np.ndarray:
    """Every sample is the start of this order, so a larger one finds the embeddings of a smaller one in the cache."""
    return np.random.default_rng(seed % 2**32).permutation(count)


def sampled(catalog: Catalog, count: int | None, seed: int, progress: Progress, keep_labelled: bool = False) -> Catalog:
    """`count` random images, or all without a `count`. With `keep_labelled`, every labelled image joins them."""
    if count is None:
        return catalog
    require_within("sample", count, 1)
    kept = set(random_order(len(catalog.ids), seed)[:count].tolist())
    if keep_labelled:
        labels = catalog.findings or next(iter(catalog.columns.values()), [])
        kept |= {index for index, label in enumerate(labels) if label is not None}
    if len(kept) == len(catalog.ids):
        return catalog
    progress.notice(
        "sample", f"This covers a sample of {len(kept):,} of the {len(catalog.ids):,} images in {catalog.name}."
    )
    return catalog.subset(sorted(kept), labelled=True)
