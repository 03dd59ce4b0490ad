"""Each reading of a run as TensorBoard scalars."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from augwise.errors import import_extra
from augwise.training.loop import Listener


def require_tensorboard() -> ModuleType:
    return import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")


@contextmanager
def tensorboard_listener(folder: Path) -> Iterator[Listener]:
    writers: list[Any] = []

    def write(row: dict[str, float]) -> None:
        step = int(row.pop("step"))
        if not writers:  # it hides the later steps of an attempt that was killed
            writers.append(require_tensorboard().SummaryWriter(str(folder), purge_step=step, flush_secs=10))
        for name, value in row.items():
            writers[0].add_scalar(name, value, step)

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()
