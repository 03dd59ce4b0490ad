"""What an experiment is: at one scale, tables whose cells name a run and a measurement, and claims about them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

Value = TypeVar("Value")

SUPERVISED = "supervised"
_SEED_STRIDE = 100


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


@dataclass(frozen=True)
class Run:
    """A run of `train`, `adapt` or `finetune`, less its seed."""

    data: str
    options: Mapping[str, Any]
    init: Run | None = None
    verb: Literal["train", "adapt", "finetune"] = "train"

    def name(self, seed: int) -> str:
        """The same settings give the same name, so experiments share their runs."""
        settings = json.dumps([self.data, self.options, self.init and self.init.name(seed)], sort_keys=True)
        kind = self.options.get("method", self.verb)
        return f"{self.data}-{kind}-{hashlib.sha256(settings.encode()).hexdigest()[:6]}-seed{seed}"

    def but(self, **options: Any) -> Run:
        return replace(self, options={**self.options, **options})


@dataclass(frozen=True)
class Probe:
    """One number about an encoder: a function of `measures`, and what to call it with."""

    data: str
    measure: str
    arguments: tuple[Any, ...] = ()
    heads: str | None = None
    projected: bool = False  # of the projection head's output, and not of the features
    width: int = 1  # the features of so many seeds of the run, side by side

    def __str__(self) -> str:
        of = [self.heads, "projected" * self.projected, f"width {self.width}" * (self.width > 1)]
        return " ".join(map(str, [self.data, self.measure, *self.arguments, *filter(None, of)]))

    def seeds(self, seed: int) -> range:
        """The further ones are far from any that a table has."""
        return range(seed, seed + self.width * _SEED_STRIDE, _SEED_STRIDE)


@dataclass(frozen=True)
class Cell:
    """The mean of its probes."""

    run: Run
    probes: tuple[Probe, ...]
    published: float | None = None  # in %


@dataclass(frozen=True)
class Grid:
    title: str
    rows: Mapping[str, Mapping[str, Cell]]
    # Where the paper has other data in a column: its name for that column.
    published_columns: Mapping[str, str] = field(default_factory=dict)

    def column(self, name: str, *rows: str) -> dict[str, Cell]:
        return {row: self.rows[row][name] for row in rows or self.rows}

    def order(self, text: str, column: str, *tiers: str | Sequence[str], falling: bool = False) -> Order:
        return Order(text, [self.column(column, *([t] if isinstance(t, str) else t)) for t in tiers], falling)


@dataclass(frozen=True)
class Order:
    """The claim that each tier's cells beat the next tier's."""

    text: str
    tiers: Sequence[Mapping[str, Cell]]
    falling: bool = False  # lower is better

    def cells(self) -> list[Cell]:
        return [cell for tier in self.tiers for cell in tier.values()]


@dataclass(frozen=True)
class Correlation:
    """The claim that two columns rise together."""

    text: str
    first: Sequence[Cell]
    second: Sequence[Cell]

    def cells(self) -> list[Cell]:
        return [*self.first, *self.second]


@dataclass(frozen=True)
class Picture:
    """Of the test images under each run: maps of their embeddings, or their nearest training images."""

    kind: Literal["maps", "retrieval"]
    data: str
    runs: Mapping[str, Run]


@dataclass(frozen=True)
class Gains:
    """One row's lead over each of the others, against the length of training. Each table is of one length."""

    row: str
    columns: Sequence[str]
    epochs: Sequence[int]


@dataclass(frozen=True)
class Experiment:
    source: str  # the paper and its table
    recipe: str  # in a few sentences, with where it departs from the paper's
    grids: Sequence[Grid]
    claims: Sequence[Order | Correlation]
    picture: Picture | None = None
    gains: Gains | None = None  # charted in place of the tables' differences
    noisy: bool = False  # seeds spread by far more than the scale assumes, so every run gets all of them

    def cells(self) -> Iterator[Cell]:
        return (cell for grid in self.grids for row in grid.rows.values() for cell in row.values())

    def runs(self) -> list[Run]:
        """Each once, and after the run that it starts from."""
        runs = [cell.run for cell in self.cells()] + list(self.picture.runs.values() if self.picture else ())
        return list({run.name(0): run for each in runs for run in (each.init, each) if run}.values())

    def data(self) -> dict[str, bool]:
        """Each set, and whether it is needed. One that is only probed may be left out, unless it is all there is."""
        probed = [probe.data for cell in self.cells() for probe in cell.probes]
        trained = dict.fromkeys((run.data for run in self.runs()), True)
        return dict.fromkeys(probed, len(set(probed)) == 1) | trained

    def without(self, missing: Collection[str]) -> Experiment:
        """Less the cells, and the claims, that need only these sets. A mean goes on with the others."""

        def kept(cells: Mapping[str, Cell]) -> dict[str, Cell]:
            left = {name: tuple(p for p in cell.probes if p.data not in missing) for name, cell in cells.items()}
            return {
                name: cell if left[name] == cell.probes else Cell(cell.run, left[name])
                for name, cell in cells.items()
                if left[name]
            }

        grids = [replace(grid, rows={name: kept(row) for name, row in grid.rows.items()}) for grid in self.grids]
        claims = [replace(c, tiers=list(map(kept, c.tiers))) if isinstance(c, Order) else c for c in self.claims]
        return replace(
            self,
            grids=[grid for grid in grids if any(grid.rows.values())],
            claims=[claim for claim in claims if claim.cells()],
            picture=None if self.picture and self.picture.data in missing else self.picture,
        )
