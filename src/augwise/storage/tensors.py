"""Tensors in safetensors files. Nothing is ever unpickled."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from augwise.errors import InputError
from augwise.storage.files import stamp, unstamp, write_bytes

_METADATA_KEY = "augwise"
_CONTENTS: dict[str | None, str] = {
    None: "plain weights",
    "encoder": "an encoder",
    "export": "an exported encoder",
    "checkpoint": "a training checkpoint",
    "classifier": "a classifier",
    "detector": "an anomaly detector",
    "segmenter": "a segmenter",
}
_USES: dict[str | None, str] = {
    None: "To start from them, give augwise train --init with --backbone.",
    "encoder": "Give it as MODEL.",
    "export": "Give its folder as MODEL.",
    "checkpoint": "Give its run folder as MODEL.",
    "classifier": "Give it to predict --fit or export --classifier, beside the MODEL that it was fitted on.",
    "detector": "Give it to anomalies --fit or export --classifier, beside the MODEL that it was fitted on.",
    "segmenter": "Give it to segment --fit or export --classifier, beside the MODEL that it was fitted on.",
}


def write_tensors(path: Path, kind: str, tensors: Mapping[str, torch.Tensor], info: Mapping[str, Any]) -> None:
    # Cloned, because safetensors refuses tensors that share memory.
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    write_bytes(path, save(plain, {_METADATA_KEY: stamp(kind, info)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    with _opened(path) as file:
        header = (file.metadata() or {}).get(_METADATA_KEY, "")
    if (found := format_of(path)) != kind:
        raise InputError(
            f"{path} holds {_CONTENTS.get(found, found)}, not {_CONTENTS[kind]}. {_USES.get(found, '')}".strip()
        )
    info, tensors = unstamp(kind, header, path), read_plain_tensors(path)
    if kind in ("encoder", "checkpoint") and json.loads(header)["version"] == 1:
        tensors = _with_heads_in_the_backbone(tensors)
    return tensors, info


def read_info(path: Path) -> dict[str, Any]:
    """What a file in any of augwise's formats holds beside its tensors. Nothing, if it is in none."""
    with _opened(path) as file:
        header = (file.metadata() or {}).get(_METADATA_KEY, "")
    kind = format_of(path)
    return unstamp(kind, header, path) if kind in _CONTENTS and kind else {}


def read_plain_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Of any safetensors file."""
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}


def format_of(path: Path) -> str | None:
    """Which of augwise's formats the file is in, if any."""
    with _opened(path) as file:
        found = re.search(r'"format": "augwise\.(\w+)"', (file.metadata() or {}).get(_METADATA_KEY, ""))
    return found and found[1]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        if path.suffix != ".safetensors" and path.is_file():
            raise InputError(f"{path} is not a safetensors file. {_instead_of(path)}") from None
        raise InputError(f"Cannot read {path} as safetensors: {error}. Restore it from a copy.") from None


def _instead_of(path: Path) -> str:
    """A verb saves what it fitted beside its table, which is easily given in its place."""
    for kind in ("classifier", "detector", "segmenter"):
        saved = path.with_suffix(f".{kind}.safetensors")
        if saved.is_file():
            return f"Give the {kind} that was saved beside it: {saved}."
    return "Give the file ending in .safetensors that augwise wrote, such as the classifier that predict saves."


def _with_heads_in_the_backbone(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Version 1 kept the last stages of looc++ beside an encoder's backbone."""
    owners = {name.partition("backbone.")[0] for name in tensors if "backbone." in name}
    for owner in [owner for owner in owners if any(name.startswith(f"{owner}heads.") for name in tensors)]:
        for old, new in (("backbone.", "backbone.base."), ("heads.", "backbone.heads.")):
            tensors = {re.sub(f"^{re.escape(owner + old)}", owner + new, name): each for name, each in tensors.items()}
    return tensors
