"""The runs of one scale, and what is known of them so far."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from augwise.experiments.design import Cell, Probe, Run
from augwise.experiments.measures import Score
from augwise.experiments.verdicts import Measured
from augwise.models.backbones.tiny import TINY
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder


class _Scores(BaseModel):
    probes: dict[str, Score]


@dataclass(frozen=True)
class Workspace:
    folder: Path
    seed_spread: float

    def run_folder(self, run: Run, seed: int) -> RunFolder:
        return RunFolder(self.folder / run.name(seed))

    def options(self, run: Run, seed: int) -> dict[str, Any]:
        # The papers average their features, and score a policy that flips as they score one that does not.
        pooling = {"pooling": "mean"} if run.options["backbone"] == TINY else {}
        return {**run.options, **pooling, "seed": seed} | (
            {"init": self.run_folder(run.init, seed).path} if run.init else {}
        )

    def scores(self, run: Run, seed: int) -> dict[str, Score]:
        path = self.run_folder(run, seed).scores
        return read_model(path, "scores", _Scores).probes if path.exists() else {}

    def add_score(self, run: Run, seed: int, probe: Probe, score: Score) -> None:
        scores = _Scores(probes=self.scores(run, seed) | {str(probe): score})
        write_json(self.run_folder(run, seed).scores, "scores", scores.model_dump())

    def measured(self, cell: Cell, seeds: int) -> Measured:
        stored = (self.scores(cell.run, seed) for seed in range(seeds))
        by_seed = [[scores[str(probe)] for probe in cell.probes] for scores in stored]
        variances = [score.value * (1 - score.value) / score.images for score in by_seed[0] if score.images]
        # Probes of one set share their test images, so only other sets narrow a mean.
        sets = len({probe.data for probe in cell.probes})
        return Measured(
            [statistics.fmean(score.value for score in scores) for scores in by_seed],
            statistics.fmean(variances) / sets if variances else None,
            self.seed_spread,
        )

    def is_complete(self, run: Run, seed: int, probes: Sequence[Probe]) -> bool:
        return self.run_folder(run, seed).encoder.exists() and self.scores(run, seed).keys() >= set(map(str, probes))
