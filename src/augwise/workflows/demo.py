from __future__ import annotations

import itertools
import os
from pathlib import Path

from augwise.data import shapes
from augwise.workflows.train import TrainResult, train


def demo(
    out: str | os.PathLike[str] | None = None, *, minutes: float = 1.0, overwrite: bool = False, quiet: bool = False
) -> TrainResult:
    """Train on the built-in generated shapes, and show which of their known factors the encoder kept.

    Without `out`, the run goes to the first unused of runs/demo, runs/demo-2 and so on.
    """
    if out is None:
        names = ("demo" if number == 1 else f"demo-{number}" for number in itertools.count(1))
        out = next(path for name in names if not (path := Path("runs", name)).exists() or overwrite)
    return train(shapes.NAME, out, backbone="tiny", minutes=minutes, overwrite=overwrite, quiet=quiet)
