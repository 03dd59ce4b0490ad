"""Files that are whole or absent, and that say which format they are in."""

from __future__ import annotations

import errno
import json
import os
import tomllib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
from pydantic import ValidationError

from augwise.errors import AugwiseError, InputError, Model

# A change that older readers would misread raises its format's number, and older files are migrated as they are read.
FORMAT_VERSIONS = {
    "policy": 1,
    "config": 1,
    "run": 2,
    "results": 1,
    "figures": 1,
    "holdout": 1,
    "checkpoint": 2,
    "encoder": 4,
    "embeddings": 1,
    "cache": 1,
    "adaptation": 2,
    "finetuning": 1,
    "export": 4,
    "classifier": 4,
    "detector": 2,
    "segmenter": 1,
    "labels": 1,
    "scores": 1,
    "fingerprints": 1,
    "reproduction": 1,
}

PARTIAL_SUFFIX = ".partial"
# The validation context of a file that augwise wrote. It may name an op of the user's that is not registered now.
STORED = "stored"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write `path`."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"Cannot write {path}: its name is too long. Choose a shorter one.") from None
        raise AugwiseError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or check the permissions, then try again (a run continues with --resume)."
        ) from None


@contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once all of it is on the disk."""
    partial = path.with_name(f"{_partial_stem(path)}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(path)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _partial_stem(path: Path) -> str:
    """Short, since the file's own name may be as long as a name can be."""
    return f".augwise-{zlib.crc32(os.fsencode(path.name)):08x}"


def _remove_abandoned(path: Path) -> None:
    """What a killed writer of this file left."""
    for leftover in path.parent.glob(f"{_partial_stem(path)}.*{PARTIAL_SUFFIX}"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(leftover.suffixes[-2][1:])):
                leftover.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)


def require_writable(folder: Path, option: str) -> None:
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write to. Choose another {option}.")


def stamp(kind: str, content: Mapping[str, Any]) -> str:
    header = {"format": f"augwise.{kind}", "version": FORMAT_VERSIONS[kind]}
    return json.dumps(header | dict(content), indent=2, allow_nan=False) + "\n"


def unstamp(kind: str, text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
        found, version = content.pop("format"), int(content.pop("version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        found, version = None, 0
    if found != f"augwise.{kind}":
        raise InputError(f"{path} is damaged, or is no augwise {kind} file. Restore it from a copy.")
    _require_known_version(kind, version, path)
    return content


def _require_known_version(kind: str, version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise InputError(
            f"{path} has format version {version!r}; this augwise reads up to {FORMAT_VERSIONS[kind]}. Upgrade augwise."
        )


def write_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    write_bytes(path, stamp(kind, content).encode())


def read_model(path: Path, kind: str, model: type[Model]) -> Model:
    try:
        return model.model_validate(unstamp(kind, path.read_bytes(), path), context=STORED)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it from a copy.") from None
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{place}'. Restore it from a copy.") from None


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """A file that people write by hand. Without a `version` it is version 1."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the {kind} file {path}: {cause}. Give a TOML file in UTF-8.") from None
    _require_known_version(kind, content.pop("version", 1), path)
    return content
