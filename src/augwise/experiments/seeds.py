"""Carry out an experiment: one seed of every run, then more wherever a difference is near the noise."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

from augwise.experiments.design import Cell, Experiment, Probe, Run
from augwise.experiments.results import CellResult, ResultTable, Verdict
from augwise.experiments.runner import Runner
from augwise.experiments.verdicts import Measured, judge, near_the_noise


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
        seeds[run.name(0)] = stored(run) if every_stored else 1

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
