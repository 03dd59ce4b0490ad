"""Our own experiments on ArCL, which tell the method from its circumstances. docs/hypotheses.md has their reasons."""

from __future__ import annotations

from dataclasses import replace

from augwise.experiments.arcl import PAPER, SHIFTED, cifar_simclr, shifted_cells
from augwise.experiments.design import Cell, Experiment, Gains, Grid, Probe, Run
from augwise.experiments.scales import Scale, in_epochs
from augwise.models.backbones.plain import PLAIN

_SOURCE = f"Our controls for {PAPER}"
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


def length(scale: Scale) -> Experiment:
    simclr = cifar_simclr(scale)
    longest, grids = simclr.options["epochs"], []
    lengths = sorted({max(1, longest // divisor) for divisor in (25, 5, 1)})
    for epochs in lengths:
        runs = _rivals(simclr.but(epochs=epochs))
        published = {_SIMCLR: SHIFTED["cifar10"][256, 2], _ARCL: SHIFTED["cifar10"][256, _VIEWS]}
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
    finished = cifar_simclr(scale)
    longest = finished.options["epochs"]
    # The paper continues a run of 800 epochs for 50.
    plain_epochs, further, middle = (max(1, longest // divisor) for divisor in (10, 16, 5))
    plain = finished.but(backbone=PLAIN, optimizer="sgd", lr=0.06, epochs=plain_epochs)
    continued, base, hard = (
        replace(finished.but(epochs=further), init=finished),
        finished.but(epochs=middle),
        "hard views",
    )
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
    cells = shifted_cells(scale, run, run.data, published)
    carried = tuple(replace(probe, arguments=(*probe.arguments, "clean_probe")) for probe in cells["mean"].probes)
    return {_CLEAN: cells["original"], _SHIFTED: cells["mean"], _CARRIED: Cell(run, carried)}


def _alignments(run: Run) -> dict[str, Cell]:
    probe = Probe(run.data, "worst_pair", (run.options["policy"], _VIEWS_MEASURED))
    return {_WORST: Cell(run, (probe,)), _WORST_PROJECTED: Cell(run, (replace(probe, projected=True),))}
