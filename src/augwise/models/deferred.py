"""An encoder whose network is built only when it is needed, which it is not if its embeddings are cached.

Importing timm alone takes as long as importing torch. So the cache keeps a note of what a MODEL turned out to be, which
holds for as long as the model's files and the libraries that read them stay as they are.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from torch import Tensor, nn

from augwise._version import __version__
from augwise.errors import AugwiseError
from augwise.models.backbones.base import Part
from augwise.models.backbones.joined import family_of
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.storage.files import read_model, write_json
from augwise.storage.scratch import cache_home, cache_limit, private_folder

_FOLDER = "models"


class Note(BaseModel):
    """All that is asked of an encoder that embeds nothing."""

    files: dict[str, list[int]]
    spec: EncoderSpec
    dim: int
    parts: list[Part]
    num_layers: int
    fingerprint: str


def note_path(*request: object) -> Path:
    """Of the note on a MODEL with its options."""
    versions = [__version__, os.environ.get("HF_HOME"), os.environ.get("HF_HUB_CACHE")]
    for library in ("timm", "transformers"):
        with suppress(PackageNotFoundError):
            versions.append(version(library))
    return cache_home() / _FOLDER / f"{hashlib.sha256(json.dumps([request, versions]).encode()).hexdigest()[:16]}.json"


def write_note(paths: list[Path], encoder: Encoder, files: list[Path]) -> None:
    """`files` are those whose change could make it another encoder."""
    if not files or encoder.close_up or encoder.few_label_basis is not None or not cache_limit():
        return
    with suppress(AugwiseError, OSError):
        note = Note(
            files={str(file): _state(file) for file in files},
            spec=encoder.spec,
            dim=encoder.dim,
            parts=encoder.parts,
            num_layers=encoder.num_layers,
            fingerprint=encoder.fingerprint(),
        )
        private_folder(_FOLDER)
        for path in paths:
            write_json(path, "cache", note.model_dump(mode="json"))


def read_note(path: Path) -> Note | None:
    with suppress(AugwiseError, OSError, ValueError):
        note = read_model(path, "cache", Note)
        if all(_state(Path(file)) == state for file, state in note.files.items()):
            return note
    return None


def remove_notes() -> None:
    for path in cache_home().glob(f"{_FOLDER}/*.json"):
        path.unlink(missing_ok=True)


def _state(file: Path) -> list[int]:
    found = file.stat()
    return [found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns]


class DeferredEncoder(Encoder):
    """Whatever reaches for the network builds it. Moves to a device or a layout wait until then."""

    def __init__(self, note: Note, path: Path, open_model: Callable[[], Encoder]) -> None:
        nn.Module.__init__(self)
        self._prepare(note.spec)
        self.dim = note.dim
        self._note = note
        self._path = path
        self._open_model = open_model
        self._moves: list[Callable[[Tensor], Tensor]] = []
        self.eval()

    @property
    def _is_built(self) -> bool:
        return "backbone" in self._modules

    def _build(self) -> None:
        if self._is_built:
            return
        encoder = self._open_model()
        if encoder.fingerprint() != self._note.fingerprint:
            self._path.unlink(missing_ok=True)
            raise AugwiseError(f"{self.spec.backbone} has changed since it was last used. Give the command again.")
        for move in self._moves:
            encoder._apply(move)
        self._modules["backbone"] = encoder.backbone.train(self.training)

    def __getattr__(self, name: str) -> Any:
        if name == "backbone":
            self._build()
        return family_of(self.spec) if name == "family" else super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self._is_built:
            self._moves.append(fn)
        return super()._apply(fn, recurse)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        self._build()
        return super().named_modules(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        self._build()
        return super().state_dict(*arguments, **options)

    @property
    def parts(self) -> list[Part]:
        return self._note.parts if self.dim == self._note.dim else super().parts

    @property
    def num_layers(self) -> int:
        return self._note.num_layers

    @property
    def cacheable(self) -> bool:
        return True

    @property
    def few_label_basis(self) -> None:
        return None

    def fingerprint(self) -> str:
        as_noted = self.spec == self._note.spec and not self.measures
        return self._note.fingerprint if as_noted else super().fingerprint()

    def has_fingerprint(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint() or super().has_fingerprint(fingerprint)
