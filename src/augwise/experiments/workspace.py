"""The runs of one scale, and what is known of them so far."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from augwise.experiments import defaults
from augwise.experiments.design import Cell, Probe, Run
from augwise.experiments.measures import Score
from augwise.experiments.verdicts import Measured
from augwise.models.backbones.tiny import TINY
from augwise.runs.record import record_of
from augwise.storage.files import read_model, write_json, writing
from augwise.storage.run import RunFolder


class _Scores(BaseModel):
    probes: dict[str, Score] = {}
    # The defaults that the run was trained and probed under. The first release stored none.
    training: dict[str, str] = {}
    probing: dict[str, str] = {}


@dataclass(frozen=True)
class Workspace:
    folder: Path
    seed_spread: float

    def run_folder(self, run: Run, seed: int) -> RunFolder:
        return RunFolder(self.folder / run.name(seed))

    def options(self, run: Run, seed: int) -> dict[str, Any]:
        # The papers average their features, and score a policy that flips as they score one that does not.
        pooling = {"pooling": "mean"} if run.options.get("backbone") == TINY else {}
        return {**run.options, **pooling, "seed": seed} | (
            {"init": self.run_folder(run.init, seed).path} if run.init else {}
        )

    def scores(self, run: Run, seed: int) -> dict[str, Score]:
        """None of them, if a probe's default has changed since."""
        stored = self._stored(run, seed)
        return {} if defaults.changed(stored.probing, defaults.of_probing()) else stored.probes

    def add_score(self, run: Run, seed: int, probe: Probe, score: Score) -> None:
        scores = _Scores(
            probes=self.scores(run, seed) | {str(probe): score},
            training=self._stored(run, seed).training or self._defaults(run, seed),
            probing=defaults.of_probing(),
        )
        write_json(self.run_folder(run, seed).scores, "scores", scores.model_dump(exclude_none=True))

    def measured(self, cell: Cell, seeds: int) -> Measured:
        stored = (self.scores(cell.run, seed) for seed in range(seeds))
        by_seed = [[scores[str(probe)] for probe in cell.probes] for scores in stored]
        variances = [variance for score in by_seed[0] if (variance := score.sampling_variance) is not None]
        # Probes of one set share their test images, so only other sets narrow a mean.
        sets = len({probe.data for probe in cell.probes})
        return Measured(
            [statistics.fmean(score.value for score in scores) for scores in by_seed],
            statistics.fmean(variances) / sets if variances else None,
            self.seed_spread,
        )

    def is_complete(self, run: Run, seed: int, probes: Sequence[Probe]) -> bool:
        """Scores count without their weights, so that they can be shared. With no probes, the weights are wanted."""
        if not probes:
            return self.run_folder(run, seed).encoder.exists()
        return self.scores(run, seed).keys() >= set(map(str, probes))

    def outdated(self, run: Run, seed: int) -> list[str]:
        """The defaults that have changed since the run, or the one that it starts from, was begun."""
        record = record_of(self.run_folder(run, seed).path)
        stored = (defaults.of_recipe(record.recipe) if record else {}) | self._stored(run, seed).training
        if not stored:
            return []
        inherited = self.outdated(run.init, seed) if run.init else []
        return defaults.changed(stored, self._defaults(run, seed)) or inherited

    def set_aside(self, run: Run, seed: int) -> Path:
        """Returns where its files went. The folder stays, as another process may be waiting on its lock."""
        folder = self.run_folder(run, seed).path
        places = (self.folder.with_name("superseded") / f"{folder.name}-{number}" for number in count(1))
        with writing(place := next(place for place in places if not place.exists())):
            place.mkdir(parents=True)
            for file in folder.glob("[!.]*"):
                file.rename(place / file.name)
        return place

    def _defaults(self, run: Run, seed: int) -> dict[str, str]:
        return defaults.of_adapting() if run.verb == "adapt" else defaults.of_training(self.options(run, seed))

    def _stored(self, run: Run, seed: int) -> _Scores:
        path = self.run_folder(run, seed).scores
        return read_model(path, "scores", _Scores) if path.exists() else _Scores()
