"""The experiments of Zhao, Du, Wang, Yao and Huang (2023), with their published figures, and our controls."""

from __future__ import annotations

import statistics
from dataclasses import replace

from augwise.evaluation.protocols import DOMAINS
from augwise.experiments.datasets import AGREEING, INDEPENDENT
from augwise.experiments.design import (
    LONG_FINE_TUNING,
    Cell,
    Experiment,
    Gains,
    Grid,
    Order,
    Probe,
    Run,
    Scale,
    in_epochs,
)
from augwise.models.backbones.plain import PLAIN

_PAPER = "Zhao et al. 2023"

# By batch size and views, 2 being SimCLR: the five domains, then the original images.
_ON_SHIFTED = {
    "cifar10": {
        (256, 2): (86.36, 83.21, 86.93, 86.42, 86.13, 86.76),
        (256, 4): (88.68, 86.77, 89.01, 88.70, 88.31, 88.95),
        (256, 6): (88.95, 87.18, 89.54, 88.92, 88.61, 89.11),
        (512, 2): (88.62, 86.27, 88.96, 88.56, 88.37, 88.81),
        (512, 4): (89.97, 88.06, 90.48, 89.91, 89.59, 90.20),
        (512, 6): (90.24, 89.54, 90.69, 90.43, 90.07, 90.69),
        (512, 8): (90.44, 88.96, 90.98, 90.63, 90.31, 90.84),
    },
    "cifar100": {
        (256, 2): (51.65, 47.55, 53.17, 52.05, 51.36, 52.75),
        (256, 4): (53.76, 49.80, 55.68, 54.19, 52.96, 54.83),
        (256, 6): (54.13, 50.74, 55.74, 54.75, 53.46, 55.29),
        (512, 2): (52.28, 48.09, 53.45, 52.58, 51.53, 53.12),
        (512, 4): (53.40, 50.16, 54.92, 53.77, 52.61, 54.20),
        (512, 6): (54.00, 50.57, 56.24, 55.04, 53.77, 55.60),
        (512, 8): (54.59, 50.85, 55.74, 54.62, 53.21, 55.96),
    },
}

_TARGETS = {
    **{"aircraft": "Aircraft", "caltech101": "Caltech101", "cars": "Cars", "cifar10": "CIFAR-10"},
    **{"cifar100": "CIFAR-100", "dtd": "DTD", "flowers102": "Flowers", "food101": "Food", "pets": "Pets"},
}
_CPU_TARGETS = {"cifar100": "CIFAR-100", "eurosat": "EuroSAT", "flowers": "flowers"}
_PER_CLASS = ("aircraft", "caltech101", "flowers102", "pets")
# By epochs from scratch, further epochs and ArCL's views, 0 being MoCo: ImageNet, then the nine targets.
_LINEAR = {
    (200, 0, 0): (67.72, 40.02, 86.59, 37.41, 90.90, 72.43, 73.88, 87.97, 66.97, 80.00),
    # As printed. The printed mean suggests that 71.71 should be 74.71.
    (200, 0, 2): (68.04, 42.34, 87.92, 36.45, 92.29, 71.71, 74.68, 89.00, 67.87, 81.42),
    (200, 0, 3): (68.74, 43.21, 88.26, 38.27, 92.49, 75.02, 74.68, 89.61, 68.31, 81.64),
    (200, 0, 4): (68.92, 41.65, 88.42, 38.77, 92.70, 75.73, 75.43, 88.95, 68.63, 81.60),
    (800, 0, 0): (70.68, 41.79, 87.92, 39.31, 92.28, 74.90, 73.88, 90.07, 68.95, 83.30),
    (800, 50, 0): (70.64, 41.00, 87.63, 39.01, 92.27, 75.14, 74.31, 88.31, 68.57, 83.69),
    (800, 50, 2): (69.70, 44.29, 89.79, 42.15, 93.07, 76.70, 74.20, 90.40, 70.94, 83.68),
    (800, 50, 3): (69.80, 44.57, 89.48, 42.11, 93.29, 77.33, 74.63, 91.13, 71.16, 84.23),
    (800, 50, 4): (69.80, 44.62, 89.66, 42.88, 93.22, 76.83, 75.00, 91.59, 71.35, 83.99),
    (800, 100, 0): (70.64, 41.65, 87.64, 39.31, 92.12, 75.03, 73.94, 89.53, 68.31, 83.55),
    (800, 100, 2): (70.26, 41.86, 89.52, 40.21, 92.64, 75.73, 74.04, 88.97, 70.06, 84.31),
    (800, 100, 3): (70.92, 43.87, 89.36, 42.37, 93.30, 76.93, 72.93, 90.50, 71.14, 84.03),
    (800, 100, 4): (69.42, 45.55, 89.61, 41.91, 93.55, 77.05, 74.04, 91.17, 70.93, 85.48),
}
_FINE_TUNED = {
    (200, 0, 0): (None, 83.18, 82.66, 84.47, 95.51, 72.54, 70.43, 94.99, 77.39, 86.12),
    (200, 0, 2): (None, 81.09, 83.93, 86.54, 95.88, 76.18, 70.69, 94.44, 76.78, 86.98),
    (200, 0, 3): (None, 84.79, 85.61, 85.39, 96.56, 78.81, 70.59, 95.84, 80.71, 87.91),
    (200, 0, 4): (None, 84.88, 86.19, 85.90, 96.35, 78.62, 70.69, 95.77, 80.46, 88.00),
    (800, 0, 0): (None, 83.56, 82.54, 85.09, 95.89, 71.81, 69.95, 95.26, 76.81, 88.83),
    (800, 50, 0): (None, 83.15, 84.50, 85.90, 96.13, 72.58, 70.16, 94.44, 79.34, 86.12),
    (800, 50, 2): (None, 86.05, 87.38, 87.28, 96.33, 79.39, 72.18, 95.89, 81.36, 89.03),
    (800, 50, 3): (None, 84.03, 87.64, 86.34, 96.88, 80.98, 72.87, 96.14, 81.90, 89.20),
    (800, 50, 4): (None, 84.19, 88.42, 86.67, 96.68, 81.17, 73.09, 95.90, 81.70, 89.52),
    (800, 100, 0): (None, 83.18, 84.50, 84.27, 96.01, 72.14, 70.27, 95.53, 78.23, 88.73),
    (800, 100, 2): (None, 84.45, 86.84, 87.20, 96.40, 78.40, 71.91, 95.93, 80.54, 88.56),
    (800, 100, 3): (None, 85.94, 86.85, 87.34, 96.36, 79.75, 71.44, 96.00, 81.48, 88.26),
    (800, 100, 4): (None, 85.65, 88.50, 86.39, 96.91, 81.29, 73.35, 96.17, 81.82, 89.30),
}
# Steps, and the rate. That did best on validation images, and choosing it for each run would cost five times as much.
_CPU_FINE_TUNING = (80, 0.05)

_SIMCLR_ON_STACKED = 85.6
_STACKED = {"ArCL": {3: 86.0, 4: 87.2, 5: 87.3, 6: 88.4}, "AAL": {3: 85.4, 4: 86.1, 5: 86.3, 6: 85.8}}

_SOURCE = f"Our controls for {_PAPER}"
_SIMCLR = "SimCLR"
_ARCL = "ArCL"
_AAL = "AAL"
_LONGER = "SimCLR, twice as long"
_CLEAN = "clean"
_SHIFTED = "shifted"
_CARRIED = "shifted, clean probe"
_WORST = "worst pair"
_WORST_PROJECTED = "worst pair, projected"
_VIEWS = 4
_VIEWS_MEASURED = 8
_COLUMNS = (
    f" ArCL has {_VIEWS} views, and so takes up to twice SimCLR's time. Shifted is the mean of the five domains, with a"
    " probe for each, or with that of the clean images."
)


def _cifar_simclr(scale: Scale) -> Run:
    epochs = scale.length(paper=500, cpu=3)
    return Run("cifar10", {**scale.cifar, "method": "simclr", "policy": "concentration", "epochs": epochs})


def shift(scale: Scale) -> Experiment:
    if scale.name == "gpu":
        return _shift_in_three_runs(scale)
    simclr, batches = _cifar_simclr(scale), scale.pick(paper=(256, 512), cpu=(256,))
    epochs = simclr.options["epochs"]
    # The cost follows the views, but at the cpu scale's small batch a step with four costs 5/3 of one with two.
    longer = scale.pick(paper=2 * epochs, cpu=-(-epochs * 5 // 3), long=2 * epochs)
    grids, claims = [], list[Order]()
    for data, batch in ((data, batch) for data in _ON_SHIFTED for batch in batches):
        base = scale.pick(paper=simclr.but(batch_size=batch, lr=0.06), cpu=simclr)
        published = {views: figures for (size, views), figures in _ON_SHIFTED[data].items() if size == batch}
        arcl = {f"ArCL, {views} views": views for views in published if 2 < views <= scale.pick(8, 8, long=4)}
        rows = {
            "SimCLR": _shifted_cells(scale, base, data, published[2]),
            **{
                row: _shifted_cells(scale, base.but(method="arcl", views=m), data, published[m])
                for row, m in arcl.items()
            },
            "AAL, 4 views": _shifted_cells(scale, base.but(method="aal", views=4), data),
            f"SimCLR, {longer} epochs": _shifted_cells(scale, base.but(epochs=longer), data),
        }
        where = _TARGETS[data] + scale.pick(paper=f" at a batch of {batch}", cpu="")
        grids.append(grid := Grid(f"{where}, linear", rows))
        (four, *more), (*_, aal, equal) = arcl, rows
        claims += [
            grid.order(f"On shifted {where}, ArCL beats SimCLR", "mean", list(arcl), "SimCLR"),
            *[grid.order(f"On shifted {where}, more views are better", "mean", more, four)] * bool(more),
            grid.order(f"Added: on shifted {where}, ArCL beats AAL", "mean", four, aal),
            grid.order(f"Added: on shifted {where}, ArCL beats SimCLR given its time", "mean", four, equal),
        ]
    described = scale.describe({**scale.cifar, **scale.pick(paper={"batch_size": "256 or 512"}, cpu={})}, epochs)
    recipe = (
        f"On CIFAR-10, {described} The probe is refitted on each domain, and the mean is over the five. "
        f"{longer} epochs of SimCLR take about as long as ArCL with 4 views."
        + scale.pick(paper="", cpu=" A domain's probe learns from 5,000 images. The published batch is 256.")
    )
    return Experiment(f"{_PAPER}, Table 2", recipe, grids, claims)


def _shift_in_three_runs(scale: Scale) -> Experiment:
    simclr, published = _cifar_simclr(scale), _ON_SHIFTED["cifar10"]
    epochs = simclr.options["epochs"]
    longer = f"SimCLR, {2 * epochs} epochs"
    rows = {
        "SimCLR": _shifted_cells(scale, simclr, "cifar10", published[256, 2]),
        "ArCL, 4 views": _shifted_cells(scale, simclr.but(method="arcl", views=4), "cifar10", published[256, 4]),
        longer: _shifted_cells(scale, simclr.but(epochs=2 * epochs), "cifar10"),
    }
    grid = Grid("CIFAR-10, linear", rows)
    claims = [
        grid.order("On shifted CIFAR-10, ArCL beats SimCLR", "mean", "ArCL, 4 views", "SimCLR"),
        grid.order("Added: on shifted CIFAR-10, ArCL beats SimCLR given its time", "mean", "ArCL, 4 views", longer),
    ]
    return Experiment(f"{_PAPER}, Table 2", f"On CIFAR-10, {scale.describe(scale.cifar, epochs)}", [grid], claims)


def _shifted_cells(scale: Scale, run: Run, data: str, published: tuple[float, ...] = ()) -> dict[str, Cell]:
    shifted = tuple(Probe(data, "shifted", (domain, scale.pick(paper=None, cpu=5000))) for domain in DOMAINS)
    probes: dict[str, tuple[Probe, ...]] = {domain: (probe,) for domain, probe in zip(DOMAINS, shifted, strict=True)}
    probes |= {"mean": shifted, "original": (Probe(data, "linear"),)}
    figures = (*published[:5], statistics.mean(published[:5]), published[5]) if published else [None] * 7
    return {name: Cell(run, probes[name], figure) for name, figure in zip(probes, figures, strict=True)}


def transfer(scale: Scale) -> Experiment:
    source, targets = scale.pick(paper=("imagenet", _TARGETS), cpu=("cifar10", _CPU_TARGETS))
    main = scale.length(paper=200, cpu=2)
    short, long = max(1, main // 4), max(2, main // 2)
    epochs = scale.pick(paper={200: main, 800: 4 * main, 50: short, 100: long}, cpu={200: main, 800: main, 50: short})
    recipe = {**scale.imagenet, "policy": "moco-v2", **scale.pick(paper={"queue_size": 65536}, cpu={})}
    moco = Run(source, {**recipe, "method": "looc", "heads": "none"})  # MoCo v2 has one query

    def run(first: int, further: int, views: int) -> Run:
        method = Run(source, {**recipe, "method": "moco-arcl", "views": views}) if views else moco
        if further:
            return replace(method.but(epochs=epochs[further]), init=moco.but(epochs=epochs[first]))
        return method.but(epochs=epochs[first])

    def row(first: int, further: int, views: int) -> str:
        length = f"{epochs[first]}+{epochs[further]}" if further else epochs[first]
        return f"ArCL, {views} views, {length} epochs" if views else f"MoCo, {length} epochs"

    keys = [key for key in _LINEAR if key[1] in (0, *epochs) and (key != (800, 0, 0) or scale.name == "paper")]
    own = scale.pick(paper="ImageNet", cpu="CIFAR-10")
    tuning = scale.pick(paper=(5000, None), cpu=_CPU_FINE_TUNING, long=LONG_FINE_TUNING)
    grids, claims = [], []
    for title, measure, table in (("Linear", "linear", _LINEAR), ("Fine-tuned", "fine_tuned", _FINE_TUNED)):
        probes = {
            data: Probe(data, measure, (*tuning * (measure != "linear"), *["mean_per_class"] * (data in _PER_CLASS)))
            for data in (source, *targets)
        }
        rows = {}
        for key in keys:
            first, *others = table[key]
            published = dict(zip(_TARGETS, others, strict=True))
            rows[row(*key)] = {
                own: Cell(run(*key), (probes[source],), first),
                **{name: Cell(run(*key), (probes[data],), published.get(data)) for data, name in targets.items()},
                "mean": Cell(run(*key), tuple(probes[data] for data in targets), sum(filter(None, others)) / 9),
            }
        grids.append(grid := Grid(title, rows, scale.pick(paper={}, cpu={own: "ImageNet", "mean": "its nine sets"})))
        for first, further in dict.fromkeys(key[:2] for key in keys if key[2]):
            how = f"continuing for {in_epochs(epochs[further])}" if further else "from scratch"
            arcl = [row(first, further, views) for views in (2, 3, 4)]
            text = f"{title}, {how}: ArCL transfers better than MoCo"
            claims.append(grid.order(text, "mean", arcl, row(first, further, 0)))
    tuned = scale.pick(paper="at the best of four rates on validation images", cpu=f"at a rate of {tuning[1]}")
    text = (
        f"On {own}, {scale.describe(recipe, epochs[200])} The mean leaves out {own}, and is of the figures as printed. "
        f"Fine-tuning takes {tuning[0]:,} steps of 64 images, {tuned}."
        + scale.pick(paper="", cpu=" The published rows are those of 200 epochs, and of 800+50.")
    )
    return Experiment(f"{_PAPER}, transfer from ImageNet", text, grids, claims)


def mnist_cifar(scale: Scale) -> Experiment:
    epochs, probes = scale.length(paper=500, cpu=2), (Probe(INDEPENDENT, "linear"),)
    simclr = Run(AGREEING, {**scale.cifar, "method": "simclr", "policy": "concentration", "epochs": epochs})
    rows = {"SimCLR": {"linear": Cell(simclr, probes, _SIMCLR_ON_STACKED)}}
    for method, figures in _STACKED.items():
        for views, figure in figures.items():
            run = simclr.but(method=method.lower(), views=views)
            rows[f"{method}, {views} views"] = {"linear": Cell(run, probes, figure)}
    grid, arcl = Grid("MNIST-CIFAR", rows), [row for row in rows if row.startswith("ArCL")]
    claims = [
        grid.order("ArCL beats SimCLR", "linear", arcl, "SimCLR"),
        grid.order("ArCL gains from more views, ties aside", "linear", *reversed(arcl)),
        *(grid.order(f"With {row[6:]}, ArCL beats AAL", "linear", row, row.replace("ArCL", "AAL")) for row in arcl),
    ]
    recipe = (
        "A digit 0 or 1 stands above an automobile or a truck, and the two are resized to a square. The digit agrees "
        "with the vehicle in pretraining, and is independent of it for the probe. "
        + scale.describe(scale.cifar, epochs)
    )
    return Experiment(f"{_PAPER}, Table 7", recipe, [grid], claims)


# Our own controls follow, which tell the method from its circumstances. Their reasons are in
# benchmarks/results/papers/hypotheses.md.


def length(scale: Scale) -> Experiment:
    simclr = _cifar_simclr(scale)
    longest, grids = simclr.options["epochs"], []
    lengths = sorted({max(1, longest // divisor) for divisor in (25, 5, 1)})
    for epochs in lengths:
        runs = _rivals(simclr.but(epochs=epochs))
        published = {_SIMCLR: _ON_SHIFTED["cifar10"][256, 2], _ARCL: _ON_SHIFTED["cifar10"][256, _VIEWS]}
        rows = {
            row: _accuracies(scale, run, published.get(row, ()) if epochs == longest else ()) | _alignments(run)
            for row, run in runs.items()
        }
        grids.append(Grid(in_epochs(epochs), rows))
    last = grids[-1]
    claims = [
        *(last.order(f"On {name} images, ArCL beats SimCLR", name, _ARCL, _SIMCLR) for name in (_SHIFTED, _CLEAN)),
        last.order("Added: on shifted images, ArCL beats AAL", _SHIFTED, _ARCL, _AAL),
        last.order("Added: on shifted images, ArCL beats SimCLR given its time", _SHIFTED, _ARCL, _LONGER),
        *(
            last.order(
                f"Added: ArCL's worst pair of {what} is the closest", column, _ARCL, [_SIMCLR, _AAL], falling=True
            )
            for what, column in (("features", _WORST), ("projections", _WORST_PROJECTED))
        ),
        last.order("Added: ArCL's clean probe serves the shifted domains better", _CARRIED, _ARCL, _SIMCLR),
    ]
    recipe = (
        f"On CIFAR-10, {scale.describe(scale.cifar, longest)} The claims are about that length.{_COLUMNS} The worst"
        f" pair is the largest squared distance among {_VIEWS_MEASURED} views of a test image, as a share of that"
        " between images: of the features, or of the projection head's output."
    )
    return Experiment(_SOURCE, recipe, grids, claims, gains=Gains(_ARCL, (_CLEAN, _SHIFTED, _CARRIED), lengths))


def controls(scale: Scale) -> Experiment:
    finished = _cifar_simclr(scale)
    longest = finished.options["epochs"]
    # The paper continues a run of 800 epochs for 50.
    plain_epochs, further, middle = (max(1, longest // divisor) for divisor in (10, 16, 5))
    plain = finished.but(backbone=PLAIN, optimizer="sgd", lr=0.06, epochs=plain_epochs)
    continued = replace(finished.but(epochs=further), init=finished)
    base = finished.but(epochs=middle)
    hard = "hard views"
    tables = {
        f"A plain network with SGD, {in_epochs(plain_epochs)}": _rivals(plain),
        f"{in_epochs(further)} more, after {longest} of SimCLR": {
            "before": finished,
            _SIMCLR: continued,
            _ARCL: _with(continued, "arcl"),
            _LONGER: _longer(continued),
        },
        f"The loss, {in_epochs(middle)}": {
            _SIMCLR: base,
            _ARCL: _with(base, "arcl"),
            hard: _with(base, "hard-views"),
            _LONGER: _longer(base),
        },
    }
    grids = on_plain, continuing, losses = [
        Grid(title, {row: _accuracies(scale, run) | _alignments(run) for row, run in runs.items()})
        for title, runs in tables.items()
    ]
    claims = [
        on_plain.order("Added: on a plain network with SGD, ArCL beats SimCLR", _SHIFTED, _ARCL, _SIMCLR),
        on_plain.order("Added: on the plain network, ArCL beats AAL", _SHIFTED, _ARCL, _AAL),
        on_plain.order("Added: on the plain network, ArCL beats SimCLR given its time", _SHIFTED, _ARCL, _LONGER),
        continuing.order("Added: continuing with ArCL beats SimCLR given its time", _SHIFTED, _ARCL, _LONGER),
        *(losses.order(f"Added: hard views beat {row}", _SHIFTED, hard, row) for row in (_ARCL, _SIMCLR)),
    ]
    recipe = (
        f"On CIFAR-10, {scale.describe(scale.cifar, longest)}{_COLUMNS} The claims are about the shifted domains. The"
        " plain network has four convolutions, full views, and the paper's head and temperature. Hard views is SimCLR's"
        " own loss on the worst pair."
    )
    return Experiment(_SOURCE, recipe, grids, claims)


def _rivals(simclr: Run) -> dict[str, Run]:
    return {_SIMCLR: simclr, _ARCL: _with(simclr, "arcl"), _AAL: _with(simclr, "aal"), _LONGER: _longer(simclr)}


def _with(run: Run, method: str) -> Run:
    return run.but(method=method, views=_VIEWS)


def _longer(run: Run) -> Run:
    return run.but(epochs=2 * run.options["epochs"])


def _accuracies(scale: Scale, run: Run, published: tuple[float, ...] = ()) -> dict[str, Cell]:
    cells = _shifted_cells(scale, run, run.data, published)
    carried = tuple(replace(probe, arguments=(*probe.arguments, "clean_probe")) for probe in cells["mean"].probes)
    return {_CLEAN: cells["original"], _SHIFTED: cells["mean"], _CARRIED: Cell(run, carried)}


def _alignments(run: Run) -> dict[str, Cell]:
    probe = Probe(run.data, "worst_pair", (run.options["policy"], _VIEWS_MEASURED))
    return {_WORST: Cell(run, (probe,)), _WORST_PROJECTED: Cell(run, (replace(probe, projected=True),))}
