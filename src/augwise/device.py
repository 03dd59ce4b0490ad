"""What this machine is good at: the device, the precision and the memory layout."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from augwise import distributed
from augwise.errors import InputError, TrainingError, unknown

_DEVICE_TYPES = ("cpu", "cuda", "mps")
# What a step's activations may take on a CPU. Larger batches are no faster there.
_CPU_ACTIVATION_BYTES = 2 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Placement(Protocol):
    """The options of a run that say where it is carried out."""

    @property
    def device(self) -> str | None: ...

    @property
    def precision(self) -> str | None: ...

    @property
    def devices(self) -> int: ...

    @property
    def micro_batch(self) -> int | None: ...


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    channels_last: bool
    processes: int = 1
    micro_batch: int | None = None

    @classmethod
    def choose(cls, device: str | None = None, precision: str | None = None) -> Machine:
        chosen = _find_device(device)
        precision = precision or _fast_precision(chosen)
        # cuDNN gains from channels-last only with tensor cores, and MPS not at all.
        return cls(chosen, precision, chosen.type == "cpu" or (chosen.type == "cuda" and precision != "float32"))

    def __str__(self) -> str:
        place = str(self.device)
        if self.device.type == "cpu":
            place += f", {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        elif self.device.type == "cuda":
            place += f" ({torch.cuda.get_device_name(self.device)})"
        place = f"{self.processes} processes, each {place}" if self.processes > 1 else place
        parts = f", {self.micro_batch} images at a time" if self.micro_batch else ""
        return f"{place}, {self.precision}, channels {'last' if self.channels_last else 'first'}{parts}"

    @classmethod
    def for_training(cls, options: Placement) -> Machine:
        """Under torchrun, each process takes the GPU of its local rank."""
        machine, processes = cls.choose(options.device, options.precision), 1
        if distributed.launched():
            processes = int(os.environ["WORLD_SIZE"])
            if machine.device.type == "cuda":
                machine = cls.choose(f"cuda:{os.environ.get('LOCAL_RANK', '0')}", options.precision)
        if max(processes, options.devices) > 1 and (machine.device.type == "mps" or ":" in (options.device or "")):
            raise InputError(f"Several processes cannot share {machine.device}. Give --device cuda or cpu.")
        if machine.device.type == "cuda" and options.devices > torch.cuda.device_count():
            raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Give no more --devices than that.")
        return replace(machine, processes=processes, micro_batch=options.micro_batch)

    def place(self, module: torch.nn.Module) -> None:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        module.to(self.device, memory_format=layout)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        reduced = self.precision != "float32"
        return torch.autocast(self.device.type, getattr(torch, self.precision) if reduced else None, reduced)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")

    def activation_budget(self) -> int:
        """In bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory // 2
        return torch.mps.recommended_max_memory() // 3 if self.device.type == "mps" else _CPU_ACTIVATION_BYTES

    @contextmanager
    def explaining_memory(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            # Only CUDA raises a type of its own for this.
            if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
                raise TrainingError(f"{what} do not fit in the memory of {self.device}. {remedy}") from None
            raise

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Torch's generators start from `seed`, and are the caller's again afterwards."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            torch.default_generator.manual_seed(seed)
            for device in devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield


def _find_device(name: str | None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name is None:
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = name.partition(":")
    if kind not in _DEVICE_TYPES:
        raise unknown("device", name, _DEVICE_TYPES)
    if not (index or "0").isdecimal() or int(index or 0) >= counts[kind]:
        raise InputError(f"This machine has no device '{name}' that torch can use. Leave out --device.")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def _fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    # Without these instructions bfloat16 is emulated, and slower than float32.
    native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "bfloat16" if native else "float32"


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's large arrays to the system, to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
