"""Carry out an experiment: one seed of every run, then more wherever a difference is near the noise.

Several processes may share the runs out among them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, groupby

import torch
from filelock import FileLock, Timeout

from augwise.adaptation import pretrained
from augwise.api.adapt import adapt
from augwise.api.finetune import finetune
from augwise.api.train import train
from augwise.data.checks import concerns
from augwise.data.imageset import ImageSet
from augwise.device import Machine, keep_freed_memory
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import AugwiseError
from augwise.experiments.datasets import DataSets
from augwise.experiments.design import SUPERVISED, Cell, Experiment, Probe, Run
from augwise.experiments.finetuning import FinetunedMeasures, labels_file, write_labels
from augwise.experiments.measures import Concatenated, Measures, projecting
from augwise.experiments.results import CellResult, Measured, ResultTable, Verdict, judge, near_the_noise
from augwise.experiments.workspace import Workspace
from augwise.methods.supervised import Supervised
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder
from augwise.progress import Progress
from augwise.runs.job import Request, finish_encoder, open_run
from augwise.runs.setup import Start, new_start
from augwise.sources import open_catalog
from augwise.storage.files import writing
from augwise.storage.run import RunFolder, is_run
from augwise.training.loop import Listener, fit
from augwise.training.options import read_options
from augwise.training.trainer import Trainer


@dataclass
class Runner:
    workspace: Workspace
    sets: DataSets
    device: str | None
    devices: int
    progress: Progress
    _images: dict[tuple[str, int], ImageSet] = field(default_factory=dict)

    def complete(self, run: Run, seed: int, probes: Sequence[Probe], label: str, wait: bool) -> bool:
        """Train and probe, as far as that is not done yet. False if another process is at it, and not waited for."""
        if self.workspace.is_complete(run, seed, probes):
            return True
        folder, others = self.workspace.run_folder(run, seed), {each for p in probes for each in p.seeds(seed)[1:]}
        needed = [(run.init, seed)] if run.init and not folder.encoder.exists() else []
        for other in needed + [(run, each) for each in sorted(others)]:
            if not self.complete(*other, (), f"{label}, weights that it needs", wait):
                return False
        with self._claimed(folder, wait) as ours:
            if ours:
                if not folder.encoder.exists():
                    if folder.scores.exists():  # they are of weights that are gone
                        self.workspace.set_aside(run, seed)
                    self.progress.say(f"{label}: {folder.path.name}")
                    self._train(run, seed)
                self._probe(run, seed, probes)
        return ours

    def retire_outdated(self, run: Run, seed: int) -> None:
        if self.workspace.outdated(run, seed):
            with self._claimed(self.workspace.run_folder(run, seed), wait=True):
                if changes := self.workspace.outdated(run, seed):  # another process may have come first
                    self.progress.notice(
                        "trained-again",
                        f"{run.name(seed)} is trained again, as a default has changed: {changes[0]}. "
                        f"The earlier run is now in {self.workspace.set_aside(run, seed)}.",
                    )

    def embedder(self, encoder: Encoder, data: str) -> Embedder:
        if (key := (data, encoder.spec.stored_side)) not in self._images:
            self._images[key] = images_for(encoder.spec, open_catalog(self.sets.ready(data)), self.progress)
        return Embedder.of(encoder, self._images[key], Machine.choose(self.device), self.progress, cached=False)

    @contextmanager
    def _claimed(self, folder: RunFolder, wait: bool) -> Iterator[bool]:
        lock = FileLock(folder.path / ".claim", timeout=-1 if wait else 0)
        with writing(folder.path), self.progress.if_slow(f"Waiting for the process that is at {folder.path}."):
            folder.path.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire()
        try:
            yield lock.is_locked
        except AugwiseError as error:
            hint = " Those flags are for the run's own train command, which --dry-run shows." * ("--" in str(error))
            raise type(error)(f"In {folder.path}: {error}{hint}") from None
        finally:
            lock.release()

    def _train(self, run: Run, seed: int) -> None:
        """Without the report, which would cost as much as a short run. `train --resume` adds it."""
        folder, data = self.workspace.run_folder(run, seed), self.sets.ready(run.data)
        if run.verb != "train":
            options = self.workspace.options(run, seed)
            options |= {"resume": True, "device": self.device, "quiet": self.progress.quiet}
            if run.verb == "adapt":
                adapt(data, folder.path, labels="none", **options)
            else:
                write_labels(self.sets)
                finetune(pretrained.DEFAULT_MODEL, data, folder.path, labels=labels_file(self.sets), **options)
            return
        options = {} if is_run(folder.path) else self.workspace.options(run, seed)
        options["device"] = self.device
        if self.devices > 1 and run.options["method"] != SUPERVISED:
            train(data, folder.path, resume=True, devices=self.devices, quiet=self.progress.quiet, **options)
            return
        with self._training_bar(run.options["epochs"]) as listener:
            if run.options["method"] == SUPERVISED:
                given, quiet = read_options(None, options | {"method": None}), Progress(quiet=True)
                trainer = supervised_trainer(new_start(data, given, quiet))
                fit(trainer, folder, quiet, given.checkpoint_seconds, [listener])
                finish_encoder(trainer, folder)
                return
            request = Request(data, folder, read_options(None, options), resume=True, quiet=True, callback=listener)
            with open_run(request) as opened:
                opened.fit()
                finish_encoder(opened.trainer, folder)
        about_data = {notice.code for notice in concerns(opened.trainer.images)}  # every run would repeat these
        for notice in opened.progress.notices:
            about = run.data if notice.code in about_data else folder.path.name
            self.progress.notice(notice.code, f"{about}: {notice}")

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
        folder, scores = self.workspace.run_folder(run, seed), self.workspace.scores(run, seed)
        left = sorted((probe for probe in probes if str(probe) not in scores), key=_what_is_probed)
        if run.verb != "train":
            adapted = FinetunedMeasures(as_encoder(folder.path), self.sets, Machine.choose(self.device))
            for probe in left:
                self.workspace.add_score(run, seed, probe, getattr(adapted, probe.measure)(*probe.arguments))
            return
        for _, (first, *rest) in groupby(left, key=_what_is_probed):
            encoders = [as_encoder(self.workspace.run_folder(run, s).path, first.heads) for s in first.seeds(seed)]
            parts = [self.embedder(encoder, first.data) for encoder in encoders]
            embedder = Concatenated.joining(parts) if first.width > 1 else parts[0]
            measures = Measures(encoders[0], projecting(embedder, folder) if first.projected else embedder)
            for probe in (first, *rest):
                self.workspace.add_score(run, seed, probe, getattr(measures, probe.measure)(*probe.arguments))


def supervised_trainer(start: Start) -> Trainer:
    """On the batches and with the optimiser that a run would have."""
    assert start.images.target is not None
    codes = torch.from_numpy(start.images.target.codes)
    method = Supervised(start.encoder, codes, int(codes.max()) + 1)
    return Trainer(method, start.images, start.record.recipe, start.machine)


def _what_is_probed(probe: Probe) -> tuple[str, str, bool, int]:
    return probe.data, probe.heads or "", probe.projected, probe.width


def run_experiment(
    experiment: Experiment, runner: Runner, most_seeds: int, every_stored: bool = False
) -> tuple[list[ResultTable], list[Verdict]]:
    """With `every_stored`, a seed that is already there counts, whether or not it would have been run."""
    seeds, probes = {}, probes_by_run(experiment)

    def stored(run: Run) -> int:
        return next(seed for seed in count(1) if not runner.workspace.is_complete(run, seed, probes[run.name(0)]))

    for run in reversed(experiment.runs()):  # a run is judged while the one that it starts from is still there
        own = range(max(most_seeds, stored(run)))
        for seed in sorted({*own, *(each for probe in probes[run.name(0)] for s in own for each in probe.seeds(s))}):
            runner.retire_outdated(run, seed)
        seeds[run.name(0)] = max(most_seeds if experiment.noisy else 1, stored(run) if every_stored else 1)

    def measured(cell: Cell) -> Measured:
        return runner.workspace.measured(cell, seeds[cell.run.name(0)])

    def entry(cell: Cell) -> CellResult:
        found, published = measured(cell), cell.published and round(cell.published / 100, 4)
        return CellResult(
            ours=round(found.mean, 5), seeds=[round(value, 5) for value in found.values], published=published
        )

    while True:
        _complete(experiment, runner, seeds)
        near = [cell for claim in experiment.claims for cell in near_the_noise(claim, measured)]
        if not (more := {cell.run.name(0): most_seeds for cell in near if seeds[cell.run.name(0)] < most_seeds}):
            break
        runner.progress.say(f"{len(more)} of the runs lie near the noise, and get {most_seeds} seeds.")
        seeds |= more
    tables = [
        ResultTable(
            title=grid.title,
            rows={name: {column: entry(cell) for column, cell in row.items()} for name, row in grid.rows.items()},
            published_columns=dict(grid.published_columns),
        )
        for grid in experiment.grids
    ]
    return tables, [judge(claim, measured) for claim in experiment.claims]


def probes_by_run(experiment: Experiment) -> dict[str, list[Probe]]:
    probes: dict[str, dict[Probe, None]] = {run.name(0): {} for run in experiment.runs()}
    for cell in experiment.cells():
        probes[cell.run.name(0)] |= dict.fromkeys(cell.probes)
    return {name: list(found) for name, found in probes.items()}


def _complete(experiment: Experiment, runner: Runner, seeds: Mapping[str, int]) -> None:
    """A run that another process is at is passed over, and waited for at the end."""
    probes = probes_by_run(experiment)
    jobs = [(run, seed, probes[run.name(0)]) for run in experiment.runs() for seed in range(seeds[run.name(0)])]
    jobs = [job for job in sorted(jobs, key=lambda job: job[1]) if not runner.workspace.is_complete(*job)]
    labelled = [(*job, f"Run {number} of {len(jobs)}") for number, job in enumerate(jobs, start=1)]
    for job in [job for job in labelled if not runner.complete(*job, wait=False)]:
        runner.complete(*job, wait=True)
