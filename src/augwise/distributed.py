"""The processes of one job. Outside `joined`, there is one, and every function here does the obvious."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from augwise.errors import AugwiseError, LostProcessError

Value = TypeVar("Value")
Helper = Callable[[Any], Any]  # it sends a request to another process, and waits for the answer

RENDEZVOUS = "AUGWISE_RENDEZVOUS"
# Rank 0 may decode for hours while the others wait. In a step, a long silence means that a machine is gone.
_PATIENCE = timedelta(days=2)
_STEP_PATIENCE = timedelta(minutes=10)
_BUCKET_BYTES = 16 << 20
_STDOUT = 1  # its file descriptor
GO_ON = "Give the command again, and if it makes a run, with --resume and without --overwrite."


@dataclass(frozen=True)
class _World:
    rank: int = 0
    size: int = 1
    waiting: Any = None  # the groups: on the host with patience, on the host in a step, and on the devices
    host: Any = None
    devices: Any = None
    helpers: tuple[Helper, ...] = ()


_world = _World()


def rank() -> int:
    return _world.rank


def size() -> int:
    return _world.size


def is_main_process() -> bool:
    """Rank 0 alone decides, reports and writes, so the machines need share no file system."""
    return _world.rank == 0


def helpers() -> tuple[Helper, ...]:
    """Within `run_with_helpers`, one for each other process. Each takes one request at a time."""
    return _world.helpers


def launched() -> bool:
    """By torchrun or the like."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def joined(device_backend: str | None = None) -> Iterator[None]:
    """Tensors on the host travel by gloo, and those on a device by `device_backend`."""
    if not launched():
        yield
        return
    with _contact(), _without_stdout():
        if own := not dist.is_initialized():
            place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
            dist.init_process_group("gloo", os.environ.get(RENDEZVOUS), _STEP_PATIENCE, **place)  # type: ignore[arg-type]
        waiting = dist.new_group(backend="gloo", timeout=_PATIENCE)
        host = dist.new_group(backend="gloo", timeout=_STEP_PATIENCE)
        devices = dist.new_group(backend=device_backend, timeout=_STEP_PATIENCE) if device_backend else host
    try:
        with _as(_World(dist.get_rank(), dist.get_world_size(), waiting, host, devices)):
            yield
    finally:
        if own:
            dist.destroy_process_group()


@contextmanager
def _without_stdout() -> Iterator[None]:
    """The gloo of torch 2.9 reports each connection there, past Python's streams, which would spoil --json."""
    sys.stdout.flush()
    with open(os.dup(_STDOUT)) as kept, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), _STDOUT)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), _STDOUT)


@contextmanager
def _as(world: _World) -> Iterator[None]:
    global _world
    previous, _world = _world, world
    try:
        yield
    finally:
        _world = previous


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if "nccl" in str(error).lower():  # its advice is on the later lines, and the fault is often not a lost process
            raise LostProcessError(f"The GPUs could not exchange data: {' '.join(str(error).split())}") from None
        cause = str(error).splitlines()[0].rpartition("] ")[2][:120]
        raise LostProcessError(f"Another process of this job is gone ({cause}). {GO_ON}") from None


def run_on_rank0(work: Callable[[], Value]) -> Value:
    """Rank 0 does the work as if it were alone. Every process gets its result, or its error."""
    if size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main_process():
        try:
            with _as(_World()):
                outcome[0] = work()
        except AugwiseError as error:
            outcome[1] = error
    with _contact():
        dist.barrier(_world.waiting)
        dist.broadcast_object_list(outcome, 0, _world.waiting, torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def run_with_helpers(work: Callable[[], Value], answer: Callable[[Any], Any]) -> Value:
    """As `run_on_rank0`, but meanwhile the other processes `answer` what the work asks of its `helpers`."""
    world = _world
    others = range(1, world.size)
    if not is_main_process():
        _answer_rank0(answer)

    def dismiss() -> None:
        for other in others:
            _send(None, other, world.waiting)

    finished: list[Value] = []

    def work_with_helpers() -> Value:
        try:
            with _as(_World(helpers=tuple(partial(_ask, world, other) for other in others))):
                finished.append(work())
        except AugwiseError:
            dismiss()
            raise
        dismiss()
        return finished[0]

    try:
        return run_on_rank0(work_with_helpers)
    except LostProcessError:
        if not finished:
            raise
        return finished[0]  # its files are written, so a helper that was lost meanwhile has cost nothing


def _ask(world: _World, other: int, request: Any) -> Any:
    _send(request, other, world.waiting)
    reply = _receive(other, world.host)
    if isinstance(reply, AugwiseError):
        raise reply
    return reply


def _answer_rank0(answer: Callable[[Any], Any]) -> None:
    while (request := _receive(0, _world.waiting)) is not None:
        try:
            reply = answer(request)
        except AugwiseError as error:
            reply = error
        _send(reply, 0, _world.host)


def _send(value: Any, receiver: int, group: Any) -> None:
    with _contact():
        dist.send_object_list([value], receiver, group, torch.device("cpu"))


def _receive(sender: int, group: Any) -> Any:
    values: list[Any] = [None]
    with _contact():
        dist.recv_object_list(values, sender, group, torch.device("cpu"))
    return values[0]


def share(count: int) -> slice:
    """This process's part of `count` items. The parts differ in length by one at most."""
    return slice(count * rank() // size(), count * (rank() + 1) // size())


def anyone(flag: bool) -> bool:
    return flag if size() == 1 else any(_counts(int(flag)))


def all_gather(tensor: Tensor) -> Tensor:
    """Every process's rows, in rank order. They may differ in number.

    If each process then computes the loss of the whole batch, the mean of their parameter gradients
    is the gradient that one process would get.
    """
    return tensor if size() == 1 else _AllGather.apply(tensor)


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over the processes."""
    if size() > 1:
        _start_averaging(tensors)()


@contextmanager
def averaging_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Average the gradients of the block's backward pass. The last layers' travel while it goes on."""
    if size() == 1:
        yield
        return
    buckets = _buckets([parameter for parameter in parameters if parameter.requires_grad][::-1])
    ready: set[int] = set()
    under_way: list[Callable[[], None]] = []

    def start_next_bucket() -> None:
        under_way.append(_start_averaging([each.grad for each in buckets[len(under_way)] if each.grad is not None]))

    def arrived(parameter: Tensor) -> None:
        ready.add(id(parameter))
        # Strictly in turn, since every process must send the same bucket at the same time.
        while len(under_way) < len(buckets) and ready.issuperset(map(id, buckets[len(under_way)])):
            start_next_bucket()

    with ExitStack() as hooks:
        for parameter in chain(*buckets):
            hooks.callback(parameter.register_post_accumulate_grad_hook(arrived).remove)
        yield
    while len(under_way) < len(buckets):  # held up by a parameter that the loss does not use
        start_next_bucket()
    for finish in under_way:
        finish()


def _buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    starts = accumulate((tensor.nbytes for tensor in tensors), initial=0)
    runs = groupby(zip(starts, tensors, strict=False), key=lambda pair: pair[0] // _BUCKET_BYTES)
    return [[tensor for _, tensor in run] for _, run in runs]


def _start_averaging(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Returns the function that waits for the means and writes them back."""
    if not tensors:
        return lambda: None
    total = torch.cat([tensor.flatten() for tensor in tensors])
    with _contact():
        work = dist.all_reduce(total, group=_group(total), async_op=True)

    def finish() -> None:
        with _contact():
            work.wait()
        for tensor, part in zip(tensors, total.div_(size()).split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    return finish


def _group(tensor: Tensor) -> Any:
    return _world.host if tensor.is_cpu else _world.devices


def _summed(tensor: Tensor) -> Tensor:
    with _contact():
        dist.all_reduce(tensor, group=_group(tensor))
    return tensor


def _counts(own: int) -> list[int]:
    """Exchanged on the host, so that no device is waited for."""
    return _summed(own * (torch.arange(size()) == rank())).tolist()


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.counts = _counts(len(tensor))
        padded = tensor.new_zeros(max(ctx.counts), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in ctx.counts]
        with _contact():
            dist.all_gather(parts, padded, _group(tensor))
        return torch.cat([part[:count] for part, count in zip(parts, ctx.counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on these rows: slicing before summing would drop the others' share.
        return _summed(gradient.clone(memory_format=torch.contiguous_format)).split(ctx.counts)[rank()]
