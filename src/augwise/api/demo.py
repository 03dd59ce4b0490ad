from __future__ import annotations

import itertools
import os
from dataclasses import replace
from pathlib import Path

from augwise.advice.preparation import advice_for
from augwise.data import shapes
from augwise.data.sources import open_catalog
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.progress import Progress
from augwise.report.advice import advice_sentences
from augwise.runs.finalize import TrainResult, finish_encoder, score_and_report
from augwise.runs.job import Request, open_run
from augwise.storage.run import RunFolder
from augwise.training.options import read_options


@documented
def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    minutes: float = 1.0,
    device: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> TrainResult:
    """Advise, train and diagnose on generated shapes, and show which of their known factors the encoder kept.

    It needs no data and downloads nothing.

    Parameters
    ----------
    out : str or path, optional
        The run folder to write. By default it is the first unused one of runs/demo, runs/demo-2 and so on.
    minutes : float
        Train for about this long.

    Returns
    -------
    TrainResult
        As from `train`. Its `columns` have the accuracies for the shape, the colour and the orientation.

    Examples
    --------
    >>> result = augwise.demo(minutes=1)
    >>> report = result.report
    """
    if out is None:
        names = ("demo" if number == 1 else f"demo-{number}" for number in itertools.count(1))
        out = next(path for name in names if not (path := Path("runs", name)).exists() or overwrite)
    folder, progress = RunFolder(out), Progress(quiet)
    options = read_options(None, {"backbone": "tiny", "minutes": minutes, "device": device})
    Machine.for_training(options)  # refuses before the advisor's work
    folder.check_usable(False, overwrite)
    progress.say("First, the advisor looks for augmentations that suit the shapes.")
    advice, _ = advice_for(replace(open_catalog(shapes.NAME), notices=[]), {}, progress, options.seed)
    progress.say("\n".join(f"  {sentence}" for sentence in advice_sentences(advice)))
    progress.say("Then training follows that advice, and a diagnosis shows what the encoder kept.")
    if heads := advice.recommended.heads:
        options = options.model_copy(update={"method": advice.recommended.method, "heads": tuple(heads)})
    with open_run(Request(shapes.NAME, folder, options, overwrite=overwrite, quiet=quiet, advice=advice)) as run:
        position = run.fit()
        return score_and_report(finish_encoder(run.trainer, folder), run, position)
