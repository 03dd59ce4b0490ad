"""The defaults that a run and its scores depend on. A run's name holds only the options that were given."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from augwise.device import Machine
from augwise.experiments.design import SUPERVISED
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.training.options import read_options
from augwise.training.recipe import Recipe, choose_recipe, training_policy
from augwise.views.policy import Policy

# The modules whose constants shape the weights, beyond what a recipe records, and those whose constants shape a score.
_TRAINING = ("training.optimizers", "models.statistics", "models.backbones.tiny", "models.backbones.plain")
_ADAPTING = ("adaptation.survey", "adaptation.policy", "adaptation.plan", "adaptation.projection")
_PROBING = (
    "classifiers.linear",
    "evaluation.knn",
    "evaluation.shift",
    "evaluation.finetune",
    "evaluation.few_shot",
    "evaluation.corruptions",
    "experiments.measures",
)
_SIZE = 32
_PLAIN = (int, float, tuple, range, dict, Policy)


def of_training(given: Mapping[str, Any]) -> dict[str, str]:
    """For the options of a run. Its images are not needed, as an experiment sets the batch size."""
    options = read_options(None, {**given, "method": None} if given["method"] == SUPERVISED else given)
    size, quiet = options.size or _SIZE, Progress(quiet=True)
    spec = EncoderSpec(backbone=given["backbone"], channels=1, size=size, stored_side=size, mean=(0,), std=(1,))
    policy = training_policy(options, quiet)
    recipe = choose_recipe(options, policy, Encoder(spec), given["batch_size"], Machine.choose("cpu"), quiet)
    return of_recipe(recipe) | {f"op {op.name}": repr(op) for op in policy.ops} | _constants(_TRAINING)


def of_recipe(recipe: Recipe) -> dict[str, str]:
    settings = recipe.model_dump(mode="json", include={"policy", "view_sizes", "optimizer", "lr", "weight_decay"})
    return {name: str(value) for name, value in (settings | recipe.method_settings).items()}


def of_adapting() -> dict[str, str]:
    return _constants(_ADAPTING)


def of_probing() -> dict[str, str]:
    return _constants(_PROBING)


def changed(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [f"{name} is {now[name]}, not {value}" for name, value in stored.items() if now.get(name, value) != value]


def _constants(modules: tuple[str, ...]) -> dict[str, str]:
    """Read from the modules themselves, so that a new constant cannot be forgotten here."""
    return {
        f"{module.rpartition('.')[2]} {name.strip('_').lower()}": repr(value)
        for module in modules
        for name, value in vars(import_module(f"augwise.{module}")).items()
        if name.isupper() and isinstance(value, _PLAIN) and " at 0x" not in repr(value)
    }
