"""The files below a folder, or in a zip or tar archive, before anything is made of them."""

from __future__ import annotations

import io
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from augwise.data.cache import cache_folder
from augwise.data.catalog import File
from augwise.data.decode.rasters import SIDECAR_SUFFIXES
from augwise.errors import AugwiseError, InputError
from augwise.progress import Notice, amount
from augwise.storage.files import atomic_writer
from augwise.storage.run import is_run
from augwise.storage.scratch import cache_limit

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_IGNORED_FOLDERS = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir"}
# The list of entries is held in memory, and so is each file while it is decoded.
_MOST_ENTRIES = 5_000_000
_MOST_ENTRY_BYTES = 1e9
_MOST_UNPACKED_BYTES = 500e9
# Past this many bytes, an archive may unpack to no more than this many times its size.
_ANY_RATIO_BYTES = 1e9
_MOST_RATIO = 200
_ENCRYPTED = 0x1  # a flag of an entry in a zip
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, NotImplementedError)


@dataclass(frozen=True)
class Folder:
    """The files that lie directly in one folder."""

    prefix: str  # of their paths below DATA
    levels: tuple[str, ...]  # the names that may be of a split or a class
    names: list[str]
    file: Callable[[str], File]  # by its name
    stamp: Callable[[str], str]  # by its name; it changes when the file does
    damage: tuple[str, ...] = ()  # notices that its archive is not whole


def printable(name: str) -> str:
    """A file name need not be valid UTF-8."""
    if name.isascii():
        return name
    return name.encode(errors=sys.getfilesystemencodeerrors()).decode(errors="backslashreplace")


def first_bytes(file: File, count: int) -> bytes:
    """Nothing, if it cannot be read."""
    with suppress(OSError):
        if not isinstance(file, Path) or file.is_file():  # a pipe would never answer
            with file.open("rb") as stream:
                return stream.read(count)
    return b""


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_FOLDERS


def list_folder(root: Path) -> tuple[list[Folder], list[Notice]]:
    """The folders, sorted, and notices. Each is entered once, by its real name if it has one."""
    found = []
    notices: list[Notice] = []
    real_root = root.resolve()
    seen = set(real_root.parents)
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            notices.append(
                Notice("folder-unreadable", f"Cannot list {folder}: {error.strerror}. Its images are left out.")
            )
            continue
        names = []
        for entry in entries:
            if _is_clutter(entry.name):
                continue
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                names.append(entry.name)
            elif not is_run(Path(entry)):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(Path(entry))
        if names:
            levels = folder.relative_to(root).parts
            place = real_root.joinpath(*levels)
            prefix = "".join(level + "/" for level in levels)
            found.append(Folder(prefix, levels, names, place.joinpath, stamper(place, names)))
    return sorted(found, key=lambda folder: folder.levels), notices


def stamper(folder: Path, names: Sequence[str]) -> Callable[[str], str]:
    """From an image's name to a stamp that changes when its file does, or one beside it that holds its pixels or
    speaks of them. `names` are those of the folder's files.
    """
    place = str(folder)
    companions = defaultdict(list)
    for name in names:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            companions[re.sub(r"(?i)(\.aux)?\.\w+$", "", name)].append(name)
        elif name.lower().endswith(".mrxs"):
            companions[name] += sorted(
                str(each.relative_to(folder)) for each in (folder / name).with_suffix("").glob("*")
            )
    if not companions:
        return partial(file_stamp, place)
    return lambda name: " ".join(file_stamp(place, each) for each in (name, *companions.get(name, ())))


def file_stamp(folder: str, name: str) -> str:
    path = f"{folder}/{name}"
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib would triple the time of a second start)
    except OSError:
        return path
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True, slots=True)
class Member:
    """A file in an archive. It is read into memory, so no name in an archive ever becomes a path on the disk."""

    archive: Path
    path: str
    size: int
    read: Callable[[], bytes]
    beside: Mapping[str, Member] = field(default_factory=dict, compare=False, repr=False)  # its folder's, by name

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def open(self, mode: str = "rb") -> IO[bytes]:
        if self.size > _MOST_ENTRY_BYTES:
            raise OSError(0, f"{amount(self.size)} is too much for one file of an archive; unpack it")
        try:
            return io.BytesIO(self.read())
        except _DAMAGE as error:
            raise OSError(0, f"the archive is damaged here: {error}") from None

    def with_name(self, name: str) -> Member:
        return self.beside.get(name) or Member(self.archive, "", 0, bytes)

    def is_file(self) -> bool:
        return bool(self.path)

    def __str__(self) -> str:
        return f"{self.archive}/{self.path}"


def archive_stem(name: str) -> str:
    """Without the suffix, or the number of a shard: `train` for train-00003-of-00008.tar.gz."""
    stem = name[: -len(max((suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), key=len))]
    return stem if name.lower().endswith(".zip") else re.sub(r"(^|[._-])\d+(-of-\d+)?$", "", stem) or "shard"


def list_archive(path: Path, prefix: str = "", above: tuple[str, ...] = ()) -> list[Folder]:
    """Its folders, sorted. `prefix` and `above` place an archive that lies below DATA."""
    try:
        members, damage = (_zip_members(path), []) if path.suffix.lower() == ".zip" else _tar_members(path)
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"Cannot read the archive {path}: {cause}. Copy or download it again.") from None
    by_folder: dict[tuple[str, ...], dict[str, Member]] = defaultdict(dict)
    for member in members:
        parts = [part for part in member.path.split("/") if part not in ("", ".", "..")]
        if parts and not any(map(_is_clutter, parts)):
            files = by_folder[tuple(parts[:-1])]
            files[parts[-1]] = replace(member, beside=files)
    if damage and not by_folder:
        raise InputError(f"Cannot read the archive {path}: it starts with no file. Copy or download it again.")
    folders = []
    stamp = file_stamp(str(path.resolve().parent), path.resolve().name)
    for levels, files in sorted(by_folder.items()):
        inner = "".join(level + "/" for level in levels)
        stamp_of = f"{stamp} {inner}".__add__
        folders.append(
            Folder(prefix + inner, above + levels, sorted(files), files.__getitem__, stamp_of, tuple(damage))
        )
    return folders


def _require_bounded(path: Path, entries: int, unpacked: int) -> None:
    if entries > _MOST_ENTRIES:
        raise InputError(f"{path} has over {_MOST_ENTRIES:,} entries. Unpack it, and give the folder.")
    if unpacked <= _ANY_RATIO_BYTES:
        return
    most = min(_MOST_UNPACKED_BYTES, _MOST_RATIO * path.stat().st_size)
    if unpacked > most:
        limit = amount(max(most, _ANY_RATIO_BYTES))
        raise InputError(f"{path} unpacks to over {limit}. If that is right, unpack it, and give the folder.")


def _zip_members(path: Path) -> list[Member]:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    _require_bounded(path, len(entries), sum(entry.file_size for entry in entries))
    if any(entry.flag_bits & _ENCRYPTED for entry in entries):
        raise InputError(f"{path} has a password. Unpack it, and give the folder.")
    return [
        Member(path, entry.filename.replace("\\", "/"), entry.file_size, partial(_read_entry, archive, entry))
        for entry in entries
    ]


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _tar_members(path: Path) -> tuple[list[Member], list[str]]:
    """The members, and notices."""
    with tarfile.open(path) as archive:
        stream: Any = archive.fileobj
        plain = _PlainTar(path) if isinstance(stream, io.BufferedReader) else _unpacked(path, stream)
    entries: dict[str, tuple[int, int]] = {}
    end = None
    with tarfile.open(plain.path, "r:") as archive, suppress(tarfile.ReadError):
        for count, entry in enumerate(archive, 1):
            _require_bounded(path, count, 0)
            if entry.isfile():
                entries[entry.name] = (entry.offset_data, entry.size)
            elif entry.islnk() and entry.linkname in entries:
                entries[entry.name] = entries[entry.linkname]
        end = archive.offset
    members = [Member(path, name, size, partial(plain.read, start, size)) for name, (start, size) in entries.items()]
    if end is not None and _ends_properly(plain, end):
        return members, []
    return members, [
        f"{path} seems to be cut short or damaged after its first {len(members):,} files, and any others are missing. "
        "Copy or download it again."
    ]


def _ends_properly(plain: _PlainTar, end: int) -> bool:
    """tarfile stops in silence at whatever is no header. A whole tar has two blank blocks there, padded to a record."""
    rest = plain.path.stat().st_size - end
    most = 2 * tarfile.BLOCKSIZE + -(end + 2 * tarfile.BLOCKSIZE) % tarfile.RECORDSIZE
    return tarfile.BLOCKSIZE <= rest <= most and not any(plain.read(end, rest))


@dataclass(frozen=True)
class _PlainTar:
    path: Path
    temporary: tempfile.TemporaryDirectory | None = None  # it lasts as long as this does

    def read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)


def _unpacked(path: Path, stream: IO[bytes]) -> _PlainTar:
    """A compressed tar can be read only from its start, so it is decompressed once, into the cache."""
    with ExitStack() as stack:
        folder = None
        temporary = None
        if cache_limit() > path.stat().st_size:
            with suppress(OSError, AugwiseError):
                folder = stack.enter_context(cache_folder(printable(str(path.resolve())), 0))
        if folder is None:
            temporary = tempfile.TemporaryDirectory()
            folder = Path(temporary.name)
        status = path.stat()
        plain = folder / f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}.tar"
        if not plain.exists():
            for outdated in folder.glob("*.tar"):
                outdated.unlink()
            _copy_bounded(path, stream, plain)
        return _PlainTar(plain, temporary)


def _copy_bounded(path: Path, stream: IO[bytes], plain: Path) -> None:
    room = shutil.disk_usage(plain.parent).free / 2
    stream.seek(0)
    with atomic_writer(plain) as file:
        while chunk := _next_chunk(stream):
            _require_bounded(path, 0, file.tell() + len(chunk))
            if file.tell() > room:
                raise InputError(f"There is no room to unpack {path}. Set AUGWISE_CACHE to a folder with more.")
            file.write(chunk)


def _next_chunk(stream: IO[bytes]) -> bytes:
    try:
        return stream.read(1 << 22)
    except OSError as error:  # which would pass for a failure to write
        raise tarfile.ReadError(error) from None
