"""The errors that users are meant to read, and the phrases they share."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class AugwiseError(Exception):
    """A failure whose message names the cause and the remedy. The shell shows no traceback for it."""


class InputError(AugwiseError, ValueError):
    """The user's mistake: an option, a file or a folder. The shell exits with status 2."""


class MissingDataError(InputError):
    """A public data set is not at hand, and cannot be downloaded."""


class ModelUnavailableError(InputError):
    """A pretrained model is not at hand, and cannot be downloaded."""


class TrainingError(AugwiseError, RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""


class LostProcessError(TrainingError):
    """Another process of the job has ended. Its own error, if it had one, is the cause."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The refusal of a name, with the nearest known one or else the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return InputError(f"Unknown {kind} '{name}'. Did you mean '{nearest[0]}'?")
    return InputError(f"Unknown {kind} '{name}'. Choose from: {listing(choices, most=30)}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs the '{extra}' extra. Install it: pip install 'augwise[{extra}]'.") from None


def require_within(option: str, value: int, low: int, high: float = math.inf) -> None:
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"The option '{option}' cannot be {value!r}: it should be {limits}.")


def listing(names: Iterable[object], most: int = 5) -> str:
    items = [str(name) for name in names]
    if len(items) <= most + 1:  # "and 1 more" is as long as the name that it hides
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most:,} more"


def validated(model: type[Model], values: Mapping[str, Any], kind: str) -> Model:
    """Build a pydantic model, turning its first complaint into one plain sentence."""
    for name in values:
        if name not in model.model_fields:
            raise unknown(kind, name, model.model_fields)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "value_error":
            raise InputError(str(problem["ctx"]["error"])) from None
        demand = problem["msg"].replace("Input", "it", 1)
        raise InputError(f"The {kind} '{problem['loc'][0]}' cannot be {problem['input']!r}: {demand}.") from None
