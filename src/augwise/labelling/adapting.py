"""The model that is adapted behind the page: which run folder it has, and whether it beats the pretrained one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from augwise.data.choices import ReadChoices
from augwise.errors import InputError
from augwise.labelling.learner import Guesses
from augwise.runs.adaptation import AdaptRecord
from augwise.storage.run import RunFolder

FEWEST_LABELS = 20  # with fewer, one lucky image would decide


@dataclass
class Adapting:
    """The default model, and the arguments of `adapt`. Its runs are `runs/adapted`, `runs/adapted-2` and so on."""

    pretrained: str
    folder: Path
    arguments: Mapping[str, Any]
    finished: str | None = None  # the run, once there is one

    def attempts(self) -> Iterator[dict[str, Any]]:
        """The arguments that go on with each unfinished run of these images, and last those of a new run."""
        for run in _runs_in(self.folder):
            if _is_of(run, self.arguments["data"], self.arguments) and not run.encoder.exists():
                yield {
                    "data": self.arguments["data"],
                    "device": self.arguments["device"],
                    "out": run.path,
                    "resume": True,
                }
        free = next(path for path in _run_paths(self.folder) if not path.exists())
        yield {**self.arguments, "from_": self.pretrained, "out": free}


def finished_run(folder: Path, data: str | os.PathLike[str], given: Mapping[str, Any]) -> Path | None:
    """One that was adapted to this folder of images, even if it held others then."""
    return next((run.path for run in _runs_in(folder) if run.encoder.exists() and _is_of(run, data, given)), None)


def _run_paths(folder: Path) -> Iterator[Path]:
    return (folder / "runs" / (f"adapted-{number}" if number > 1 else "adapted") for number in itertools.count(1))


def _runs_in(folder: Path) -> list[RunFolder]:
    """The latest first."""
    return [RunFolder(path) for path in itertools.takewhile(Path.exists, _run_paths(folder))][::-1]


def _is_of(run: RunFolder, data: str | os.PathLike[str], given: Mapping[str, Any]) -> bool:
    """It was adapted to `data`, under the `size`, `frame` and `read` that are given."""
    with suppress(InputError):
        record = AdaptRecord.read(run)
        same_place = Path(record.data).expanduser().resolve() == Path(data).expanduser().resolve()
        return same_place and _choices(given).items() <= _choices(record.options.model_dump()).items()
    return False


def _choices(options: Mapping[str, Any]) -> dict[str, Any]:
    read = ReadChoices.parse(options["read"]).model_dump(exclude={"task"})
    choices = read | {name: options[name] for name in ("size", "frame")}
    return {name: value for name, value in choices.items() if value is not None}


@dataclass(frozen=True)
class Comparison:
    labels: int
    accuracy: float  # of the model in use. Of a number or a grade, it is minus the mean error
    rival_accuracy: float
    rival_wins: bool

    @classmethod
    def of(cls, current: Guesses, rival: Guesses) -> Comparison | None:
        """None until enough labels are cross-validated under both.

        The Brier score decides, since it tells two models apart with fewer labels than the accuracy does. The rival
        must lead by a standard error, so that chance does not change the model back and forth.
        """
        own, other = _held_out_scores(current), _held_out_scores(rival)
        shared = sorted(own.keys() & other.keys())
        if len(shared) < FEWEST_LABELS:
            return None
        right, errors = np.array([own[image] for image in shared]).T
        rival_right, rival_errors = np.array([other[image] for image in shared]).T
        gains = errors - rival_errors
        leads = gains.mean() > gains.std(ddof=1) / np.sqrt(len(gains))
        wins = leads and rival_right.sum() >= right.sum()
        return cls(len(shared), float(right.mean()), float(rival_right.mean()), bool(wins))


def _held_out_scores(guesses: Guesses) -> dict[int, tuple[float, float]]:
    """By image: whether its held-out answer is right, and its Brier score. Of a value: minus its error, and that."""
    fit = guesses.fitted.fit
    held_out = fit.held_out
    probabilities = fit.target.probabilities(held_out.logits[:, 0])
    if held_out.info.link:
        errors = (fit.target.decide(probabilities) - held_out.truth).abs()
        right = -errors
    else:
        right = fit.target.score(fit.target.decide(probabilities), held_out.truth)
        errors = (probabilities - held_out.marks.float()).square().sum(dim=1)
    images = guesses.embedded.images[fit.held_out_rows].tolist()
    return dict(zip(images, zip(right.tolist(), errors.tolist(), strict=True), strict=True))
