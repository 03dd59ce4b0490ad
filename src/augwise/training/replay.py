"""Capture a training step once as a CUDA graph and replay it, so that the GPU does not wait for Python.

A capture freezes every value that was read from Python, and would then train wrongly in silence. So the first replays
are compared with ordinary steps, and training goes on without the graph if they differ.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from augwise.methods.base import Batch

# The optimisers make their state in the first step, and cuDNN and torch.compile choose their kernels.
_ORDINARY_STEPS = 3
_COMPARED_STEPS = 2
STEPS_TO_SETTLE = _ORDINARY_STEPS + _COMPARED_STEPS
# Two ordinary steps differ a little too, since a GPU adds in any order. These are shares of the loss and of the update.
_LOSS_TOLERANCE = 0.01
_UPDATE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Learnt:
    """What a step leaves on the device."""

    loss: Tensor
    outputs: dict[str, list[Tensor]]  # of the encoder and of the projector


Work = Callable[[], Learnt]


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, work: Work) -> Learnt:
        """It also does the work once. Each replay writes to the tensors that this returns."""
        with self._on_own_stream():
            # A step that reads back cannot be captured, and is refused here, where the failure leaves no damage.
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
            try:
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    return work()
            except RuntimeError:
                # A capture that fails leaves the generator believing that it still goes on.
                generator = torch.cuda.default_generators[torch.cuda.current_device()]
                generator.graphsafe_set_state(generator.clone_state())
                raise

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)


class Replay:
    """Takes the steps of `learn`, which must change nothing but the tensors that `state` lists, and those in place."""

    def __init__(
        self,
        learn: Callable[[Batch], Learnt],
        state: Callable[[], list[Tensor]],
        device: torch.device,
        before_capture: Callable[[], None],
    ) -> None:
        self.failure: str | None = None  # why the steps are ordinary ones after all
        self.replayed = 0
        self._learn = learn
        self._state = state
        self._device = device
        self._before_capture = before_capture
        self.forget()

    def forget(self) -> None:
        """For when the state is other tensors than those that were captured."""
        self._kind: Hashable = None
        self._steps = 0
        self._captured: tuple[CudaGraph, Batch, Learnt] | None = None

    def step(self, batch: Batch, phase: Hashable, reset: Callable[[], None]) -> Learnt:
        """A new `phase`, like a new shape of the views, gets a new graph. `reset` clears any gradients, and starts the
        step's random numbers again.
        """
        kind = (phase, *(tensor.shape for tensor in _tensors_of(batch)))
        if kind != self._kind:
            self.forget()
            self._kind = kind
        self._steps += 1
        if self.failure or self._steps <= _ORDINARY_STEPS:
            return self._learn(batch)
        if self._steps > STEPS_TO_SETTLE:
            self.replayed += 1
            return self._replay(batch)
        return self._compare(batch, reset)

    def _replay(self, batch: Batch) -> Learnt:
        assert self._captured is not None
        graph, captured, learnt = self._captured
        for own, given in zip(_tensors_of(captured), _tensors_of(batch), strict=True):
            own.copy_(given)
        graph.replay()
        return replace(learnt, loss=learnt.loss.clone())

    def _compare(self, batch: Batch, reset: Callable[[], None]) -> Learnt:
        """Both ways from the same state. The ordinary step comes last, and is the one that counts."""
        state = self._state()
        before = [tensor.clone() for tensor in state]

        def start_again() -> None:
            for tensor, saved in zip(state, before, strict=True):
                tensor.copy_(saved)
            reset()

        try:
            if self._captured is None:
                self._capture(batch)
                start_again()
            replayed_loss = self._replay(batch).loss
            replayed = [tensor.clone() for tensor in state]
            start_again()
            learnt = self._learn(batch)
        except RuntimeError as error:  # which includes a lack of memory for the graph beside an ordinary step
            self.failure = str(error).strip().splitlines()[0]
        else:
            same_loss = torch.isclose(replayed_loss, learnt.loss, rtol=_LOSS_TOLERANCE, atol=_LOSS_TOLERANCE**2)
            if not (same_loss and _same_update(before, replayed, state)):
                self.failure, self._captured = "a replay differed from an ordinary step", None
            return learnt
        self._captured = None
        start_again()
        return self._learn(batch)

    def _capture(self, batch: Batch) -> None:
        self._before_capture()
        local_views = None if batch.local_views is None else batch.local_views.clone()
        own = replace(batch, views=batch.views.clone(), ids=batch.ids.clone(), local_views=local_views)
        graph = CudaGraph(self._device)
        self._captured = graph, own, graph.capture(lambda: self._learn(own))


def _tensors_of(batch: Batch) -> list[Tensor]:
    return [tensor for tensor in (batch.views, batch.ids, batch.local_views) if tensor is not None]


def _same_update(before: list[Tensor], replayed: list[Tensor], ordinary: list[Tensor]) -> bool:
    """Counters must be equal. The rest is judged together, since a gradient that is all rounding has any sign."""
    difference = update = 0.0
    for start, first, second in zip(before, replayed, ordinary, strict=True):
        if not second.is_floating_point() or second.ndim == 0:
            if not torch.equal(first, second):
                return False
        else:
            difference += float((first - second).square().sum())
            update += float((second - start).square().sum())
    return difference <= _UPDATE_TOLERANCE**2 * update
