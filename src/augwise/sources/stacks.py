"""Replace each volume, video or other file of several pages by those pages, whose group is the file."""

from __future__ import annotations

import posixpath
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from augwise.data.catalog import Catalog, Decoded, File, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import BandFiles, explaining_damage, open_pages
from augwise.data.decode.planes import Pages
from augwise.data.decode.video import MOST_FRAMES, VIDEO_SUFFIXES
from augwise.data.imageset import Skipped
from augwise.data.parallel import WORKERS, in_threads
from augwise.data.parts import Part, Stack, has_pages, stack_of
from augwise.errors import InputError, listing
from augwise.labels.columns import column_name
from augwise.labels.groups import mirror_the_classes
from augwise.progress import Notice, Progress
from augwise.sources.cutting import in_parts

_USUAL_FRAMES = 16
_NEVER_STACKS = (".jpg", ".jpeg", ".bmp")


def with_stacks_cut(catalog: Catalog, progress: Progress) -> Catalog:
    """A video always is. Any other file stays one image, unless `pages=all` or `frames=N` asks for its pages."""
    choices = catalog.choices
    file_of = catalog.origin.file if catalog.origin else None
    asked = choices.pages == "all" or bool(choices.frames and not choices.pages)
    candidates = [
        index
        for index, path in enumerate(catalog.ids)
        if _is_video(path) or (asked and not path.lower().endswith(_NEVER_STACKS))
    ]
    if file_of is None or not candidates:
        return catalog

    def listed(index: int) -> list[Part] | Skipped:
        try:
            return _pages_of(file_of(index), catalog.ids[index], choices)
        except UnreadableError as error:
            return Skipped(catalog.ids[index], str(error))

    cuts: dict[int, list[Part]] = {}
    refused = []
    count = 0
    with (
        warnings.catch_warnings(action="ignore"),
        progress.task("Listing pages", len(candidates)) as advance,
        closing(in_threads(listed, candidates)) as results,
    ):
        for index, found in zip(candidates, results, strict=True):
            if not isinstance(found, Skipped):
                cuts |= {index: found} if found else {}
                count += len(found)
            elif _is_video(found.path):  # any other file is named when it is decoded
                refused.append(found)
                cuts[index] = []
            if count > MOST_FRAMES:
                raise InputError(f"{catalog.name} has over {MOST_FRAMES:,} pages. Take fewer with --read frames=N.")
            advance()
    if not cuts:
        return catalog
    if choices.tile not in (None, "none"):
        raise InputError(f"The pages of {catalog.name} cannot be cut into tiles. Give --read tile=none.")
    return _with_pages(_without(catalog, refused), cuts, file_of).with_notices(*_notices(catalog, cuts))


def _is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def _pages_of(file: File, name: str, choices: ReadChoices) -> list[Part]:
    """None of a file that holds one picture. Frames are taken from the middles of equal stretches."""
    if isinstance(file, BandFiles):
        return []
    with explaining_damage(), ExitStack() as stack:
        pages = open_pages(file, choices, stack)
    if pages.count == 1 and not _is_video(name):
        return []
    if pages.count > MOST_FRAMES:
        raise UnreadableError(f"it has over {MOST_FRAMES:,} pages")
    takes_all = choices.pages == "all" and not (choices.frames and pages.times is not None)
    count = pages.count if takes_all else min(pages.count, choices.frames or _USUAL_FRAMES)
    numbers = ((2 * np.arange(count) + 1) * pages.count // (2 * count)).tolist()
    times = {} if pages.times is None else dict(zip(numbers, pages.times[numbers].tolist(), strict=True))
    parent = Stack(name, *pages.shape, times)
    return [Part(parent, 0, 0, *pages.shape, number) for number in numbers]


def _without(catalog: Catalog, refused: list[Skipped]) -> Catalog:
    if not refused:
        return catalog
    reasons = listing(f"{file.path} ({file.reason})" for file in refused)
    if len(refused) == len(catalog.ids):
        raise InputError(f"No video in {catalog.name} can be read: {reasons}.")
    if catalog.strict:
        raise InputError(f"Cannot read {reasons}. Or leave out --strict to skip such files.")
    notice = Notice("videos-skipped", f"Skipped {len(refused):,} of the videos: {reasons}.")
    return replace(catalog, left_out=[*catalog.left_out, *refused]).with_notices(notice)


def _notices(catalog: Catalog, cuts: dict[int, list[Part]]) -> list[Notice]:
    names = [catalog.ids[index] for index, pages in cuts.items() if pages]
    text = f"Read as {sum(map(len, cuts.values())):,} slices or frames: {listing(names, 3)}."
    if not catalog.choices.frames and catalog.choices.pages != "all":
        text += f" A video gives {_USUAL_FRAMES}. For another number, give --read frames=N or pages=all."
    return [Notice("pages", text)] if names else []


def _with_pages(catalog: Catalog, cuts: dict[int, list[Part]], file_of: Callable[[int], File]) -> Catalog:
    reader = _Reader(file_of, {index: pages[-1].page for index, pages in cuts.items() if pages})
    cut = in_parts(catalog, cuts, reader.decode, "slices or frames")
    files = [part.parent.name if part else None for part in cut.parts or ()]
    return replace(cut, metadata=cut.metadata.with_lookup({"file": files}.get))


class _Reader:
    """Keeps a file open from one page to the next, so that a volume is unpacked once and a video played once."""

    def __init__(self, file_of: Callable[[int], File], last_pages: dict[int, int | None]) -> None:
        self._file_of = file_of
        self._last_pages = last_pages
        self._idle: dict[tuple[int, ReadChoices], tuple[Pages, ExitStack]] = {}  # the latest last
        self._broken: dict[int, tuple[int, str]] = {}  # by file, the page from which it fails, and why
        self._lock = threading.Lock()

    def decode(self, index: int, part: Part, size: int, choices: ReadChoices) -> Decoded:
        assert part.page is not None
        first_lost, reason = self._broken.get(index, (MOST_FRAMES, ""))
        if part.page >= first_lost:
            raise UnreadableError(reason)
        with self._lock:  # a thread has the open file to itself
            pages, stack = self._idle.pop((index, choices), (None, ExitStack()))
        try:
            with explaining_damage():
                pages = pages or open_pages(self._file_of(index), choices, stack)
                return pages.decode(part.page, size)
        except UnreadableError as error:
            if pages is None or not _is_video(part.parent.name):  # a video mends at its next key frame
                self._broken[index] = (part.page, str(error))
            raise
        finally:
            if pages is None or part.page == self._last_pages[index]:
                stack.close()
            else:
                self._keep((index, choices), pages, stack)

    def _keep(self, key: tuple[int, ReadChoices], pages: Pages, stack: ExitStack) -> None:
        with self._lock:
            if key in self._idle:
                self._idle.pop(key)[1].close()
            self._idle[key] = (pages, stack)
            if len(self._idle) > WORKERS:
                self._idle.pop(next(iter(self._idle)))[1].close()


def with_pages_grouped(catalog: Catalog, group: str | None) -> Catalog:
    """By their file, or a DICOM slice by its series, wherever nothing names a wider group such as the patient."""
    if column_name(group or "") == "none":
        return catalog
    files = catalog.metadata.lookup("file") if has_pages(catalog.parts) else None
    series = _dicom_series(catalog) if catalog.choices.pages == "all" else None
    if not (files or series):
        return catalog
    nothing: list[str | None] = [None] * len(catalog.ids)
    names = zip(catalog.groups or nothing, files or nothing, series or nothing, strict=True)
    catalog = replace(catalog, groups=[named or file or own for named, file, own in names])
    if catalog.group_name is not None:
        return catalog
    name = "file" if files else "series"
    text = f"The pages of a {name} stay on one side of every split, so the scores are for a new one."
    labels = next(iter(catalog.columns.values()), nothing)
    if any(labels) and mirror_the_classes(catalog.groups or [], labels):
        text += f" Each class has only one {name}, which is too few for that: add more."
    return replace(catalog, group_name=name).with_notices(Notice("grouped-by-file", text))


def _dicom_series(catalog: Catalog) -> list[str | None] | None:
    """A series that has a folder to itself goes by that folder's name."""
    uids = catalog.metadata.lookup("seriesinstanceuid")
    if uids is None:
        return None
    parts = catalog.parts or [None] * len(uids)
    uids = [None if stack_of(part) else uid for uid, part in zip(uids, parts, strict=True)]
    homes = {(uid, posixpath.dirname(path)) for uid, path in zip(uids, catalog.ids, strict=True) if uid}
    folder_of = dict(homes)
    if not homes or len(folder_of) == len(uids) - uids.count(None):
        return None
    if len(homes) == len(folder_of) == len(set(folder_of.values()) - {""}):
        return [uid and folder_of[uid] for uid in uids]
    return uids
