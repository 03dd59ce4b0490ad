"""The sizes at which an experiment runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Value = TypeVar("Value")


def in_epochs(count: int) -> str:
    return f"{count} epoch{'s' * (count != 1)}"


@dataclass(frozen=True)
class Scale:
    name: str
    # Options of `train` in place of the papers' two recipes.
    cifar: Mapping[str, Any]
    imagenet: Mapping[str, Any]
    # The standard deviation between seeds that is assumed of a run with one seed.
    seed_spread: float
    # Every set is cut to so many images of each split, at 32 px. None keeps the sets as they are.
    images: Mapping[str, int] | None = None
    # The length of every experiment's main runs. None leaves each experiment its own.
    epochs: int | None = None

    @property
    def is_for_gpus(self) -> bool:
        return self.name in ("paper", "gpu")

    def pick(self, paper: Value, cpu: Value, long: Value | None = None) -> Value:
        """The gpu scale is as the paper's. The long one is as the cpu scale wherever it has no value of its own."""
        if self.is_for_gpus:
            return paper
        return cpu if self.name == "cpu" or long is None else long

    def length(self, paper: int, cpu: int) -> int:
        return self.epochs or self.pick(paper, cpu)

    def caveat(self) -> str:
        departures = (
            " Unlike the paper's, a run warms up, spares norms and biases the weight decay, and measures BatchNorm"
            " again at its end. The recipes of ArCL and LooC could not be confirmed in every detail."
        )
        return self.pick(paper=departures, cpu="")

    def describe(self, options: Mapping[str, Any], epochs: int) -> str:
        training = f"{options['backbone']} trains for {in_epochs(epochs)} at a batch of {options['batch_size']}"
        if self.images is None:
            return f"{training}."
        return "{}. Each set is cut to at most {train:,} training and {test:,} test images of 32 px.".format(
            training, **self.images
        )


# Steps and rate: enough to pass the linear probe.
LONG_FINE_TUNING = (1000, 0.05)
_TINY = {"backbone": "tiny", "batch_size": 128}
_TINY_LONG = _TINY | {"batch_size": 256}
_MOCO_V2 = {"backbone": "resnet50", "size": 224, "batch_size": 256, "optimizer": "sgd", "lr": 0.03}
_MOCO_V2 |= {"weight_decay": 1e-4, "temperature": 0.2, "momentum": 0.999, "head_width": 2048}

# A method's own defaults complete the CIFAR recipe.
_CIFAR = {"backbone": "resnet18", "batch_size": 512, "optimizer": "sgd"}
_PUBLISHED_SPREAD = 0.02  # the largest that Huang et al. report

SCALES = {
    "cpu": Scale("cpu", _TINY, _TINY, 0.007, {"train": 10_000, "test": 5_000}),
    "long": Scale("long", _TINY_LONG, _TINY_LONG, 0.007, {"train": 20_000, "test": 5_000}, epochs=100),
    "paper": Scale("paper", _CIFAR, _MOCO_V2, _PUBLISHED_SPREAD),
    "gpu": Scale("gpu", _CIFAR | {"batch_size": 256, "lr": 0.06}, _MOCO_V2, _PUBLISHED_SPREAD, epochs=100),
}
