"""The runs of one scale, their scores, and the defaults that both depend on.

A run's name holds only the options that were given, so the defaults are stored beside its scores.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from augwise.device import Machine
from augwise.experiments.design import SUPERVISED, Cell, Probe, Run
from augwise.experiments.measures import Score
from augwise.experiments.results import Measured
from augwise.models.backbones.tiny import TINY
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.runs.record import record_of
from augwise.storage.files import read_model, write_json, writing
from augwise.storage.run import RunFolder
from augwise.training.options import read_options
from augwise.training.recipe import Recipe, choose_recipe, training_policy
from augwise.views.policy import Policy

# The modules whose constants shape the weights, beyond what a recipe records, and those whose constants shape a score.
_TRAINING = ("training.optimizers", "models.statistics", "models.backbones.tiny", "models.backbones.plain")
_ADAPTING = ("adaptation.survey", "adaptation.policy", "adaptation.plan", "adaptation.projection")
_FINETUNING = ("finetuning.lesson", "finetuning.policy", "finetuning.plan", "finetuning.student")
_PROBING = (
    "classifiers.linear",
    "evaluation.knn",
    "evaluation.shift",
    "evaluation.finetune",
    "evaluation.few_shot",
    "evaluation.corruptions",
    "experiments.measures",
)
# Scores hold a constant under the name of the module that first had it.
_MOVED = {"evaluation.shift": "evaluation.protocols", "evaluation.few_shot": "evaluation.protocols"}
_SIZE = 32  # of an encoder whose run names none
_PLAIN = (int, float, tuple, range, dict, Policy)


class _Scores(BaseModel):
    probes: dict[str, Score] = {}
    # The defaults that the run was trained and probed under.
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
        return {} if _changed(stored.probing, _defaults_of_probing()) else stored.probes

    def add_score(self, run: Run, seed: int, probe: Probe, score: Score) -> None:
        scores = _Scores(
            probes=self.scores(run, seed) | {str(probe): score},
            training=self._stored(run, seed).training or self._defaults(run, seed),
            probing=_defaults_of_probing(),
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
        stored = (_defaults_of_recipe(record.recipe) if record else {}) | self._stored(run, seed).training
        if not stored:
            return []
        inherited = self.outdated(run.init, seed) if run.init else []
        return _changed(stored, self._defaults(run, seed)) or inherited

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
        if run.verb == "finetune":
            return _constants(_FINETUNING)
        return _defaults_of_adapting() if run.verb == "adapt" else _defaults_of_training(self.options(run, seed))

    def _stored(self, run: Run, seed: int) -> _Scores:
        path = self.run_folder(run, seed).scores
        return read_model(path, "scores", _Scores) if path.exists() else _Scores()


def _defaults_of_training(given: Mapping[str, Any]) -> dict[str, str]:
    """For the options of a run. Its images are not needed, as an experiment sets the batch size."""
    options = read_options(None, {**given, "method": None} if given["method"] == SUPERVISED else given)
    size, quiet = options.size or _SIZE, Progress(quiet=True)
    spec = EncoderSpec(backbone=given["backbone"], channels=1, size=size, stored_side=size, mean=(0,), std=(1,))
    policy = training_policy(options, quiet)
    recipe = choose_recipe(options, policy, Encoder(spec), given["batch_size"], Machine.choose("cpu"), quiet)
    return _defaults_of_recipe(recipe) | {f"op {op.name}": repr(op) for op in policy.ops} | _constants(_TRAINING)


def _defaults_of_recipe(recipe: Recipe) -> dict[str, str]:
    settings = recipe.model_dump(mode="json", include={"policy", "view_sizes", "optimizer", "lr", "weight_decay"})
    return {name: str(value) for name, value in (settings | recipe.method_settings).items()}


def _defaults_of_adapting() -> dict[str, str]:
    return _constants(_ADAPTING)


def _defaults_of_probing() -> dict[str, str]:
    return _constants(_PROBING)


def _changed(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [f"{name} is {now[name]}, not {value}" for name, value in stored.items() if now.get(name, value) != value]


def _constants(modules: tuple[str, ...]) -> dict[str, str]:
    """Read from the modules themselves, so that a new constant cannot be forgotten here."""
    return {
        f"{module.rpartition('.')[2]} {name.strip('_').lower()}": repr(value)
        for module in modules
        for name, value in vars(import_module(f"augwise.{_MOVED.get(module, module)}")).items()
        if name.isupper() and isinstance(value, _PLAIN) and " at 0x" not in repr(value)
    }
