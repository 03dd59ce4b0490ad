"""Make the next batch while the network works on this one, and keep count of the time spent waiting."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from augwise.methods.base import Batch


class BatchLoader:
    """Steps below `until` are made ahead, by a thread that decodes, pins and starts the copy to the device."""

    def __init__(self, make: Callable[[int], Batch], until: int, device: torch.device) -> None:
        self.seconds_waited = 0.0
        self._make, self._until = make, until
        self._ahead: dict[int, Future[Batch]] = {}
        # A new thread starts on the first GPU, and would pin its memory through that one.
        self._thread = ThreadPoolExecutor(
            1, initializer=partial(torch.cuda.set_device, device) if device.index else None
        )

    def take(self, step: int) -> Batch:
        started = time.perf_counter()
        batch = self._ahead[step].result() if step in self._ahead else self._make(step)
        self.seconds_waited += time.perf_counter() - started
        self._ahead = {step + 1: self._thread.submit(self._make, step + 1)} if step + 1 < self._until else {}
        return batch
