"""Tensors in safetensors files. Nothing is ever unpickled."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from augwise.errors import InputError
from augwise.storage.files import stamp, unstamp, write_bytes

_METADATA_KEY = "augwise"


def write_tensors(path: Path, kind: str, tensors: Mapping[str, torch.Tensor], info: Mapping[str, Any]) -> None:
    # Cloned, because safetensors refuses tensors that share memory.
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    write_bytes(path, save(plain, {_METADATA_KEY: stamp(kind, info)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            info = unstamp(kind, (file.metadata() or {}).get(_METADATA_KEY, ""), path)
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, info
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}. Restore it from a copy.") from None
