"""The experiments of Huang, Yi, Zhao and Jiang (2023), with their published figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations

from augwise.experiments.design import Cell, Correlation, Experiment, Grid, Picture, Probe, Run, Scale

_PAPER = "Huang et al. 2023"
_OPS = {"crop": "crop", "blur": "blur(sigma=1,min_sigma=1)", "gray": "gray", "jitter": "jitter", "flip": "flip"}
_METHODS = {"SimCLR": "simclr", "Barlow Twins": "barlow", "MoCo": "moco", "SimSiam": "simsiam"}
_PROJECTED = "of the projections"
_DATA = {"CIFAR-10": "cifar10", "CIFAR-100": "cifar100"}

# The four methods on CIFAR-10, then on CIFAR-100.
_TABLE_1 = {
    "crop+blur+gray+jitter+flip": (89.76, 86.91, 90.12, 90.59, 57.74, 57.99, 64.19, 63.48),
    "crop+blur+gray+jitter": (88.48, 85.38, 89.69, 89.34, 55.43, 55.22, 62.50, 60.31),
    "crop+blur+gray": (83.50, 82.00, 86.78, 85.38, 45.10, 50.40, 57.04, 51.42),
    "crop+blur": (63.23, 67.83, 75.12, 63.27, 28.01, 34.11, 40.18, 26.26),
    "crop": (62.74, 67.77, 74.94, 61.47, 27.95, 34.05, 39.63, 25.90),
}
_TABLE_2 = {
    1: (82.75, 82.58, 86.68, 82.50, 46.67, 50.39, 58.50, 49.94),
    0.5: (78.76, 81.88, 84.30, 81.80, 40.21, 48.76, 55.08, 46.27),
    0.25: (76.37, 79.64, 82.76, 78.80, 36.67, 46.22, 52.09, 42.02),
    0.125: (74.23, 77.96, 81.20, 76.09, 34.75, 44.72, 49.43, 36.26),
}


def richness(scale: Scale) -> Experiment:
    grids = _by_method(scale, {row: (_policy(row), published) for row, published in _TABLE_1.items()})
    *rich, blurred, plain = _TABLE_1  # the paper's last two rows are a tie
    claims = [
        grid.order(f"{method} on {name}: more ops are better, ties aside", method, *rich, [blurred, plain])
        for name, grid in grids.items()
        for method in _METHODS
    ]
    shown = {"colour only": _run(scale, _policy("gray+jitter")), "all five ops": _run(scale, _policy(rich[0]))}
    maps = Picture("maps", "cifar10", shown)
    return Experiment(f"{_PAPER}, Table 1", _recipe(scale), list(grids.values()), claims, maps)


def strength(scale: Scale) -> Experiment:
    rows = {f"strength {level}": (f"crop+jitter(strength={level},p=1)", row) for level, row in _TABLE_2.items()}
    grids = _by_method(scale, rows)
    claims = [
        grid.order(f"{method} on {name}: stronger is better, ties aside", method, *rows)
        for name, grid in grids.items()
        for method in _METHODS
    ]
    recipe = f"{_recipe(scale)} The policy is crop and jitter, always applied."
    return Experiment(f"{_PAPER}, Table 2", recipe, list(grids.values()), claims)


def concentration(scale: Scale) -> Experiment:
    measures = {"1 - sigma": "dispersion", "nearest-centre error": "centre_error"}
    rows = {
        pair: {
            column: Cell(_run(scale, _policy(pair)), (Probe("cifar10", measure, (_policy(pair),)),))
            for column, measure in measures.items()
        }
        for pair in map("+".join, combinations(_OPS, 2))
    }
    for pair, cells in rows.items():
        cells["with clean centres"] = Cell(_run(scale, _policy(pair)), (Probe("cifar10", "clean_centre_error"),))
        if scale.name != "cpu":
            projected = {
                _PROJECTED: Probe("cifar10", "centre_error", (_policy(pair),), projected=True),
                "their alignment": Probe("cifar10", "worst_pair", (_policy(pair), 2), projected=True),
            }
            cells |= {column: Cell(_run(scale, _policy(pair)), (probe,)) for column, probe in projected.items()}
    grid, tiers = Grid("CIFAR-10", rows), ("crop+jitter", "crop+gray", ["crop+flip", "crop+blur"])
    claims = [
        grid.order(
            f"With crop, {column} ranks jitter, gray, then flip and blur, ties aside", column, *tiers, falling=True
        )
        for column in measures
    ]
    errors = {"the error": "nearest-centre error", "the projections' error": _PROJECTED}
    together = [
        Correlation(
            f"Over the ten pairs, {name} rises with 1 - sigma",
            *(list(grid.column(each).values()) for each in ("1 - sigma", column)),
        )
        for name, column in errors.items()
        if column in rows["crop+jitter"]
    ]
    recipe = (
        f"SimCLR: {scale.describe(scale.cifar, _epochs(scale))} Sigma is that of 1,000 training images with 8 views "
        "each, at the median unaugmented distance within classes. A centre is the mean over a class's views; a clean "
        "centre, which is ours, takes the unaugmented images instead. The paper gives a plot, and no figures."
    )
    if scale.name != "cpu":
        recipe += (
            " The projections are the head's output, which the loss aligns. Alignment is the squared distance between"
            " two views, as a share of that between two images."
        )
    return Experiment(f"{_PAPER}, the pairs of ops", recipe, [grid], [*claims, *together])


def _policy(ops: str) -> str:
    return "+".join(_OPS[name] for name in ops.split("+"))


def _epochs(scale: Scale) -> int:
    return scale.length(paper=800, cpu=2)


def _run(scale: Scale, policy: str, method: str = "simclr", data: str = "cifar10") -> Run:
    return Run(data, {**scale.cifar, "method": method, "policy": policy, "epochs": _epochs(scale)})


def _by_method(scale: Scale, rows: Mapping[str, tuple[str, Sequence[float]]]) -> dict[str, Grid]:
    def cells(data: str, policy: str, published: Sequence[float]) -> dict[str, Cell]:
        probe = Probe(data, "knn", (scale.pick(paper=200, cpu=20),))
        return {
            title: Cell(_run(scale, policy, method, data), (probe,), figure)
            for (title, method), figure in zip(_METHODS.items(), published, strict=False)
        }

    return {
        name: Grid(f"{name}, kNN", {row: cells(data, policy, all_[4 * i :]) for row, (policy, all_) in rows.items()})
        for i, (name, data) in enumerate(_DATA.items())
    }


def _recipe(scale: Scale) -> str:
    return (
        f"{scale.describe(scale.cifar, _epochs(scale))} kNN has {scale.pick(paper=200, cpu=20)} neighbours. "
        "Ours is of the last epoch, and the paper's of the best."
    )
