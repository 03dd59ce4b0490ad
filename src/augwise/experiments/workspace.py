"""The runs of one scale, in their folders. Several processes may fill them at once."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from augwise.data.imageset import ImageSet
from augwise.data.sources import open_catalog
from augwise.evaluation.embedder import Embedder
from augwise.experiments.datasets import DataSets
from augwise.experiments.design import SUPERVISED, Cell, Probe, Run
from augwise.experiments.measures import Measures, Score
from augwise.experiments.supervised import supervised_trainer
from augwise.experiments.verdicts import Measured
from augwise.models.encoder import Encoder, load
from augwise.progress import Progress
from augwise.storage.files import read_model, write_json, writing
from augwise.storage.run import RunFolder, is_run
from augwise.training.loop import Listener, fit
from augwise.training.machine import Machine, keep_freed_memory
from augwise.training.options import read_options
from augwise.workflows.conclusion import finish_encoder
from augwise.workflows.planning import new_start
from augwise.workflows.probing import images_for
from augwise.workflows.train import fitted, train


class _Scores(BaseModel):
    probes: dict[str, Score]


@dataclass
class Workspace:
    folder: Path
    sets: DataSets
    device: str | None
    devices: int
    progress: Progress
    _images: dict[tuple[str, int], ImageSet] = field(default_factory=dict)

    def run_folder(self, run: Run, seed: int) -> RunFolder:
        return RunFolder(self.folder / run.name(seed))

    def options(self, run: Run, seed: int) -> dict[str, Any]:
        return {**run.options, "seed": seed} | ({"init": self.run_folder(run.init, seed).path} if run.init else {})

    def scores(self, run: Run, seed: int) -> dict[str, Score]:
        path = self.run_folder(run, seed).path / "scores.json"
        return read_model(path, "scores", _Scores).probes if path.exists() else {}

    def measured(self, cell: Cell, seeds: int) -> Measured:
        by_seed = [[self.scores(cell.run, seed)[str(probe)] for probe in cell.probes] for seed in range(seeds)]
        variances = [score.value * (1 - score.value) / score.images for score in by_seed[0] if score.images]
        # Probes of one set share their test images, so only other sets narrow a mean.
        sets = len({probe.data for probe in cell.probes})
        return Measured(
            [statistics.fmean(score.value for score in scores) for scores in by_seed],
            statistics.fmean(variances) / sets if variances else None,
        )

    def is_complete(self, run: Run, seed: int, probes: Sequence[Probe]) -> bool:
        return self.run_folder(run, seed).encoder.exists() and self.scores(run, seed).keys() >= set(map(str, probes))

    def complete(self, run: Run, seed: int, probes: Sequence[Probe], label: str, wait: bool) -> bool:
        """Train and probe, as far as that is not done yet. False if another process is at it, and not waited for."""
        if run.init and not self.complete(run.init, seed, (), f"{label}, its starting weights", wait):
            return False
        folder = self.run_folder(run, seed)
        if self.is_complete(run, seed, probes):
            return True
        with self._claimed(folder, wait) as ours:
            if ours:
                if not folder.encoder.exists():
                    self.progress.say(f"{label}: {folder.path.name}")
                    self._train(run, seed)
                self._probe(run, seed, probes)
        return ours

    def embedder(self, encoder: Encoder, data: str) -> Embedder:
        if (key := (data, encoder.spec.stored_side)) not in self._images:
            self._images[key] = images_for(encoder.spec, open_catalog(self.sets.ready(data)), False, self.progress)
        return Embedder.of(encoder, self._images[key], Machine.choose(self.device), self.progress)

    @contextmanager
    def _claimed(self, folder: RunFolder, wait: bool) -> Iterator[bool]:
        lock = FileLock(folder.path / ".claim", timeout=-1 if wait else 0)
        with writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _train(self, run: Run, seed: int) -> None:
        """Without the report, which would cost as much as a short run. `train --resume` adds it."""
        folder, data = self.run_folder(run, seed), self.sets.ready(run.data)
        options = {} if is_run(folder.path) else self.options(run, seed)
        options["device"] = self.device
        if self.devices > 1 and run.options["method"] != SUPERVISED:
            train(data, folder.path, resume=True, devices=self.devices, quiet=self.progress.quiet, **options)
            return
        with self._training_bar(run.options["epochs"]) as listener:
            if run.options["method"] == SUPERVISED:
                given, quiet = read_options(None, options | {"method": None}), Progress(quiet=True)
                trainer = supervised_trainer(new_start(data, given, quiet))
                fit(trainer, folder, given.checkpoint_seconds, [listener], quiet)
                finish_encoder(trainer, folder)
                return
            with fitted(data, folder, read_options(None, options), True, False, True, listener) as (trainer, *_, said):
                finish_encoder(trainer, folder)
        for notice in said.notices:
            self.progress.notice(f"{folder.path.name}: {notice}")

    @contextmanager
    def _training_bar(self, epochs: int) -> Iterator[Listener]:
        shown = 0

        def listener(row: dict[str, float]) -> None:
            nonlocal shown
            if (done := round(1000 * row["epoch"] / epochs)) > shown:
                advance(done - shown, f"loss {row['loss']:.3g}")
                shown = done

        with self.progress.task("Training", 1000) as advance:
            yield listener

    def _probe(self, run: Run, seed: int, probes: Sequence[Probe]) -> None:
        keep_freed_memory()
        folder, scores = self.run_folder(run, seed), self.scores(run, seed)
        left = sorted((probe for probe in probes if str(probe) not in scores), key=lambda p: (p.data, p.heads or ""))
        for (data, heads), group in groupby(left, key=lambda probe: (probe.data, probe.heads)):
            encoder = load(folder.path, heads)
            measures = Measures(encoder, self.embedder(encoder, data))
            for probe in group:
                scores[str(probe)] = getattr(measures, probe.measure)(*probe.arguments)
                write_json(folder.path / "scores.json", "scores", _Scores(probes=scores).model_dump())
