"""What a run logs beside its loss, since a falling loss can hide a collapse, and the log for TensorBoard."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.errors import import_extra
from augwise.methods.base import Method
from augwise.theory import effective_rank

_MOST_ROWS = 256
_LOW_SPREAD = 0.05  # below this, all embeddings point nearly one way
_LOW_RANK = 3.0  # below this, they lie nearly in a plane
_LOGGED_STEPS_IN_A_ROW = 3
_FEWEST_IMAGES_FOR_RANK = 8

# It is given the metrics of each logged step.
Listener = Callable[[dict[str, float]], object]


def spread(embeddings: Tensor) -> float:
    """The RMS distance of the unit embeddings from their mean: 0 if all point one way, at most 1."""
    unit = normalize(embeddings.double())
    return float((unit - unit.mean(dim=0)).square().sum(dim=1).mean().sqrt())


@contextmanager
def recording(method: Method) -> Iterator[dict[str, list[Tensor]]]:
    """The outputs of the encoder and of the projector, as the method computes them anyway."""
    outputs: dict[str, list[Tensor]] = {"encoder": [], "projector": []}
    with ExitStack() as hooks:
        for name, kept in outputs.items():
            hook = method.get_submodule(name).register_forward_hook(
                lambda module, inputs, output, kept=kept: kept.append(output.detach())
            )
            hooks.callback(hook.remove)
        yield outputs


def embedding_metrics(outputs: Mapping[str, list[Tensor]]) -> dict[str, float]:
    embeddings, projections = (
        torch.cat(outputs[name])[:_MOST_ROWS].flatten(1).cpu() for name in ("encoder", "projector")
    )
    return {"spread": spread(embeddings), "projection_spread": spread(projections), "rank": effective_rank(embeddings)}


def collapse_warning(history: Sequence[Mapping[str, float]], batch_size: int) -> str | None:
    def collapsed(row: Mapping[str, float]) -> bool:
        low_rank = row["rank"] < _LOW_RANK and batch_size >= _FEWEST_IMAGES_FOR_RANK
        return low_rank or min(row["spread"], row["projection_spread"]) < _LOW_SPREAD

    if len(history) < _LOGGED_STEPS_IN_A_ROW or not all(map(collapsed, history[-_LOGGED_STEPS_IN_A_ROW:])):
        return None
    return (
        "The embeddings are collapsing: different images get nearly the same one. Try a lower --lr, "
        "a larger --batch-size or --method simclr, and check with augwise preview that the views differ."
    )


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
