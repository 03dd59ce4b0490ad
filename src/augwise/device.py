"""Every choice that depends on the hardware: the device, the precision, the memory layout and how data gets there."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from augwise import distributed
from augwise.errors import InputError, TrainingError, unknown

CPU = torch.device("cpu")
# What a step's activations may take on a CPU. Larger batches are no faster there.
_CPU_ACTIVATION_BYTES = 2 << 30
# The numbers of three options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_THREAD_HEAP_BYTES = 64 << 20  # glibc unmaps a thread's empty heap, unless it is to keep so much in reserve
_PRECISIONS = ("float32", "bfloat16", "float16")
_UNUSABLE_GPU = "This machine has an NVIDIA GPU that torch cannot use. Update its driver, or install a torch for it."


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

    @property
    def compile(self) -> bool: ...


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    channels_last: bool
    processes: int = 1
    micro_batch: int | None = None
    compiles: bool = False
    notice: str | None = None  # why a faster device was passed over
    # `precision` is that of training. None lets a GPU embed in float16 wherever a trial finds it harmless.
    embedding_precision: str | None = "float32"

    @classmethod
    def choose(cls, device: str | None = None, precision: str | None = None) -> Machine:
        chosen = _find_device(device)
        precision = precision or _fast_precision(chosen)
        # cuDNN gains from channels-last only with tensor cores, and MPS not at all.
        channels_last = chosen.type == "cpu" or (chosen.type == "cuda" and precision != "float32")
        notice = None
        if device is None and _has_unusable_gpu():
            notice = f"{_UNUSABLE_GPU} Until then the CPU does the work."
        has_half = chosen.type == "cuda" and _fast_precision(chosen) != "float32"
        return cls(chosen, precision, channels_last, notice=notice, embedding_precision=None if has_half else "float32")

    @classmethod
    def for_embedding(cls, device: str | None, precision: str | None) -> Machine:
        machine = cls.choose(device)
        if precision is None:
            return machine
        if precision not in _PRECISIONS:
            raise unknown("precision", precision, _PRECISIONS)
        if machine.device.type == "cpu" and precision not in ("float32", machine.precision):
            slower = f"This processor would be slower in {precision}, so it embeds in float32."
            return replace(machine, notice=machine.notice or slower)
        return replace(machine, embedding_precision=precision)

    @classmethod
    def for_job(cls, device: str | None, devices: int, precision: str | None = None) -> Machine:
        """Under torchrun, each process takes the GPU of its local rank."""
        machine = cls.choose(device, precision)
        processes = 1
        if distributed.launched():
            processes = int(os.environ["WORLD_SIZE"])
            if machine.device.type == "cuda":
                machine = cls.choose(f"cuda:{os.environ.get('LOCAL_RANK', '0')}", precision)
        divisible = machine.device.type in ("cpu", "cuda") and ":" not in (device or "")
        if max(processes, devices) > 1 and not divisible:
            raise InputError(f"Several processes cannot share {machine.device}. Give --device cuda or cpu.")
        if machine.device.type == "cuda" and not distributed.launched() and devices > torch.cuda.device_count():
            raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Give no more --devices than that.")
        return replace(machine, processes=processes)

    @classmethod
    def for_training(cls, options: Placement) -> Machine:
        machine = cls.for_job(options.device, options.devices, options.precision)
        return replace(machine, micro_batch=options.micro_batch, compiles=options.compile)

    def __str__(self) -> str:
        place = str(self.device)
        if self.device.type == "cpu":
            place += f", {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        elif self.device.type == "cuda":
            place += f" ({torch.cuda.get_device_name(self.device)})"
        place = f"{self.processes} processes, each {place}" if self.processes > 1 else place
        parts = f", {self.micro_batch} images at a time" if self.micro_batch else ""
        parts += ", compiled" * self.compiles
        return f"{place}, {self.precision}, channels {'last' if self.channels_last else 'first'}{parts}"

    @property
    def accelerated(self) -> bool:
        return is_accelerator(self.device)

    @property
    def runtime(self) -> str:
        """What makes the embeddings. A float16 that has passed its trial rounds no more than TF32 does."""
        asked_for = "" if self.embedding_precision in (None, "float32") else f" in {self.embedding_precision}"
        return f"torch on {self.device.type}{asked_for}"

    @property
    def replays(self) -> bool:
        """Whether a training step is captured as a CUDA graph. float16 reads back whether its gradients overflowed."""
        plain = self.processes == 1 and self.micro_batch is None and self.precision != "float16"
        return self.device.type == "cuda" and plain and os.environ.get("AUGWISE_CUDA_GRAPHS") != "0"

    def prefetches(self, decoded: bool) -> bool:
        """Whether a thread should make the next batch, of images that are `decoded` already or are not."""
        # A CPU that only renders has no core to spare, and MPS takes no work from a second thread.
        return self.device.type == "cuda" or (self.device.type == "cpu" and not decoded)

    def keeps_pixels(self, size: int) -> bool:
        """Whether a data set of `size` bytes should stay on the device."""
        return self.accelerated and size <= self.activation_budget() // 2

    def activation_budget(self) -> int:
        """In bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory // 2
        return torch.mps.recommended_max_memory() // 3 if self.device.type == "mps" else _CPU_ACTIVATION_BYTES

    def make_current(self) -> None:
        """A new thread or process starts on the first GPU, and would pin its memory through that one."""
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)

    def joined(self) -> AbstractContextManager[None]:
        """Meet the job's other processes, if it has any."""
        if distributed.launched():
            self.make_current()
        return distributed.joined("nccl" if self.device.type == "cuda" else None)

    def place(self, module: torch.nn.Module) -> None:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        module.to(self.device, memory_format=layout)  # type: ignore[call-overload]

    @contextmanager
    def autocast(self) -> Iterator[None]:
        dtype = None if self.precision == "float32" else getattr(torch, self.precision)
        # A graph must cast the weights itself, and not read a cast from before its capture.
        cached = not self.replays
        with torch.autocast(self.device.type, dtype, dtype is not None, cached), safe_convolutions():
            yield

    def autotuning(self) -> AbstractContextManager[None]:
        """cuDNN times its algorithms and takes the fastest, unless the caller has asked torch to repeat its results."""
        repeatable = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        tuned = self.device.type == "cuda" and not repeatable
        return _setting(torch.backends.cudnn, "benchmark", True) if tuned else nullcontext()

    def inference(self, precision: str = "float32") -> AbstractContextManager[Any]:
        """The fastest matrix products of this precision."""
        if precision != "float32":
            return replace(self, precision=precision).autocast()
        if self.device.type == "cuda":
            return _setting(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        on_x86 = self.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return _LinearByOneDNN() if on_x86 and torch.backends.mkldnn.is_available() else nullcontext()

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")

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
        if self.accelerated:
            with self._selected() as backend:
                backend.synchronize()

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Torch's generators start from `seed`, and are the caller's again afterwards."""
        devices = [self.device] if self.accelerated else []
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            self.seed(seed)
            yield

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.accelerated:
            with self._selected() as backend:
                backend.manual_seed(seed)

    @contextmanager
    def _selected(self) -> Iterator[Any]:
        """`torch.cuda` or the like, whose functions then act on this device."""
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            yield torch.get_device_module(self.device)


def is_accelerator(device: torch.device) -> bool:
    """Its memory is apart from the host's, and a call to it costs more than a little arithmetic."""
    return device.type != "cpu"


@cache
def runs_triton(device: torch.device) -> bool:
    """Triton needs a GPU from Ampere on, and builds its launcher with a C compiler and Python's headers."""
    if device.type != "cuda" or os.environ.get("AUGWISE_TRITON") == "0" or not find_spec("triton"):
        return False
    builds = shutil.which(os.environ.get("CC", "gcc")) and Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(builds) and torch.cuda.get_device_capability(device)[0] >= 8


def with_float64(device: torch.device) -> torch.device:
    """The device itself, or the CPU if it cannot compute in float64."""
    return CPU if device.type == "mps" else device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host, without waiting for the device where that is safe."""
    if device.type == "cuda":  # only pinned memory is kept alive during an asynchronous copy
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy. On CUDA the function waits for it alone, and not for the work that is enqueued after it."""
    if tensor.device.type != "cuda":
        return tensor.cpu
    pinned = tensor.to(CPU, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return pinned.clone()  # results pile up, and pinned memory is scarce

    return wait


def safe_convolutions() -> AbstractContextManager[Any]:
    """Under a CPU's autocast, a convolution whose input is smaller than its kernel is computed in float32.

    With bfloat16 instructions, torch 2.14 gives a 3x3 kernel on a 1x1 input a wrong weight gradient, often NaN, and
    every ResNet has such a layer at 16 px. The rule asks only about shapes, so it is the same on every processor.
    """
    return _SmallInputsInFloat32() if torch.is_autocast_enabled("cpu") else nullcontext()


class _SmallInputsInFloat32(TorchFunctionMode):
    """It watches the function, since many of timm's layers call that without being an `nn.Conv2d`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.conv2d and torch.is_autocast_enabled("cpu"):
            return self._convolve(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    @staticmethod
    def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        if input.shape[-2] >= weight.shape[-2] and input.shape[-1] >= weight.shape[-1]:
            return torch.conv2d(input, weight, bias, *args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            output = torch.conv2d(
                input.float(), weight.float(), bias if bias is None else bias.float(), *args, **kwargs
            )
        return output.to(torch.get_autocast_dtype("cpu"))


class _LinearByOneDNN(TorchFunctionMode):
    """torch gives a linear layer to MKL, which on AMD's processors is slower than oneDNN's 1x1 convolution."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs and args[0].ndim > 2 and args[1].ndim == 2:
            return self._linear(*args)
        return function(*args, **kwargs or {})

    @staticmethod
    def _linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if tokens.dtype != torch.float32:
            return torch.nn.functional.linear(tokens, weight, bias)
        grid = tokens.reshape(1, -1, 1, tokens.shape[-1]).movedim(-1, 1)
        # Not torch.conv2d, which goes back to MKL in a thread that has one core.
        outputs = torch.mkldnn_convolution(grid, weight[..., None, None], bias, (0, 0), (1, 1), (1, 1), 1)
        return outputs.movedim(1, -1).reshape(*tokens.shape[:-1], -1)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's large arrays to the system, to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)


def _device_counts() -> dict[str, int]:
    """By type, the fastest first. A type that a plug-in has added to torch is used only when it is asked for."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if (other := torch.accelerator.current_accelerator()) and other.type not in counts:
        counts[other.type] = torch.get_device_module(other).device_count()
    return counts


def _has_unusable_gpu() -> bool:
    """torch counts the GPUs without starting their driver, so it also counts those whose driver is too old."""
    return torch.cuda.device_count() > 0 and not torch.cuda.is_available()


def _find_device(name: str | None) -> torch.device:
    counts = _device_counts()
    if name is None:
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = name.partition(":")
    if kind not in counts:
        raise unknown("device", name, counts)
    if kind == "cuda" and _has_unusable_gpu():
        raise InputError(f"{_UNUSABLE_GPU} Or leave out --device.")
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
