from __future__ import annotations

import itertools
import os
from dataclasses import replace
from pathlib import Path

from augwise.api.advise import advice_for
from augwise.api.train import TrainResult, train_as_given
from augwise.data import shapes
from augwise.data.sources import open_catalog
from augwise.progress import Progress
from augwise.report.advice import advice_sentences
from augwise.storage.run import RunFolder
from augwise.training.options import read_options


def demo(
    out: str | os.PathLike[str] | None = None, *, minutes: float = 1.0, overwrite: bool = False, quiet: bool = False
) -> TrainResult:
    """Advise, train and diagnose on the built-in generated shapes, and show which of their known factors were kept.

    Without `out`, the run goes to the first unused of runs/demo, runs/demo-2 and so on.
    """
    if out is None:
        names = ("demo" if number == 1 else f"demo-{number}" for number in itertools.count(1))
        out = next(path for name in names if not (path := Path("runs", name)).exists() or overwrite)
    run, progress = RunFolder(out), Progress(quiet)
    options = read_options(None, {"backbone": "tiny", "minutes": minutes})
    run.check_usable(False, overwrite)
    progress.say("First, the advisor looks for augmentations that suit the shapes.")
    advice, _ = advice_for(replace(open_catalog(shapes.NAME), notices=[]), {}, progress, options.seed)
    progress.say("\n".join(f"  {sentence}" for sentence in advice_sentences(advice)))
    progress.say("Then training follows that advice, and a diagnosis shows what the encoder kept.")
    if heads := advice.recommended.heads:
        options = options.model_copy(update={"method": advice.recommended.method, "heads": tuple(heads)})
    return train_as_given(shapes.NAME, run, options, False, overwrite, quiet, advice=advice)
