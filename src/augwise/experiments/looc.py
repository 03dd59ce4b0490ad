"""The experiments of Xiao, Wang, Efros and Darrell (2021), with their published figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from augwise.experiments.design import LONG_FINE_TUNING, SUPERVISED, Cell, Experiment, Grid, Picture, Probe, Run, Scale

_PAPER = "Xiao et al. 2021"
_ROTATING = "moco-v2+rotate"
_WIDE = "MoCo, as wide"
_ABOUT_WIDE = " To be as wide as LooC++, MoCo has one run for each space, with their features side by side."
_OWN = "ImageNet-100"
_NATURE = "iNat-1k"
_BIRDS = "CUB-200"
_FIVE = "Flowers-102, 5-shot"
_TEN = "Flowers-102, 10-shot"
_CORRUPTED = "ImageNet-100, corrupted"


def rotation(scale: Scale) -> Experiment:
    moco = _moco(scale)
    optimising = {name: value for name, value in moco.options.items() if name not in _CONTRASTIVE}
    runs = {
        "supervised": (Run(moco.data, {**optimising, "method": SUPERVISED, "policy": "crop+flip"}), 72.3, 83.7, 95.7),
        "MoCo": (moco, 61.1, 81.0, 95.2),
        "MoCo + rotation": (moco.but(policy=_ROTATING), 43.3, 79.4, 94.1),
        "MoCo + one rotation for query and key": (moco.but(policy=_ROTATING, share="rotate"), 45.5, 78.1, 94.3),
        "LooC + rotation": (moco.but(heads="rotate"), 65.2, 80.2, 95.5),
    }
    probes = {
        "rotation": Probe(moco.data, "rotation", (scale.pick(paper=50_000, cpu=2500),)),
        "top-1": Probe(moco.data, "linear"),
        "top-5": Probe(moco.data, "linear", ("top5",)),
    }
    rows = {row: _cells(run, probes, published) for row, (run, *published) in runs.items()}
    grid = Grid(f"{_source(scale)}, linear", rows, scale.pick(paper={}, cpu=dict.fromkeys(probes, _OWN)))
    supervised, plain, rotated, shared, looc = runs
    claims = [
        grid.order("Rotated views make MoCo worse at telling rotations", "rotation", plain, rotated),
        grid.order("So does one rotation for query and key", "rotation", plain, shared),
        grid.order("Rotated views make MoCo worse at telling classes", "top-1", plain, rotated),
        grid.order("LooC tells rotations better than MoCo with rotated views", "rotation", looc, rotated),
        grid.order("LooC tells rotations better than plain MoCo", "rotation", looc, plain),
        grid.order("LooC tells classes better than MoCo with rotated views", "top-1", looc, rotated),
        grid.order("Supervised training tells rotations better than MoCo", "rotation", supervised, plain),
    ]
    recipe = f"{_recipe(scale)} The supervised run is as long, with crops and flips."
    return Experiment(f"{_PAPER}, Table 1", recipe, [grid], claims)


def transfer(scale: Scale) -> Experiment:
    moco = _moco(scale)
    runs = {
        "MoCo": (moco, 36.2, 36.7, 67.9, 77.3, 81.0),
        "LooC color": (moco.but(heads="color"), 41.2, 40.1, 68.2, 77.6, 81.1),
        "LooC rotation": (moco.but(heads="rotate"), 40.0, 38.8, 70.1, 79.3, 80.2),
        "LooC color, rotation": (moco.but(heads="color,rotate"), 44.0, 39.6, 70.9, 80.8, 79.2),
        "LooC++ color, rotation": (moco.but(method="looc++", heads="color,rotate"), 46.1, 39.3, 68.1, 78.8, 81.2),
    }
    probes, names = _columns(scale, _NATURE, _BIRDS, _FIVE, _TEN, _OWN)
    rows = {row: _cells(run, probes, published) for row, (run, *published) in runs.items()}
    grid = Grid("Linear", rows | _as_wide(scale, probes, 3), names)
    (nature, birds, _, ten, own), (plain, colour, turning, both, plus) = probes, runs
    claims = [
        grid.order(f"On {nature}, the colour head beats MoCo", nature, colour, plain),
        grid.order(f"On {nature}, the rotation head beats MoCo", nature, turning, plain),
        grid.order(f"On {nature}, both heads beat MoCo", nature, [both, plus], plain),
        grid.order(f"On {birds}, the colour head beats MoCo", birds, colour, plain),
        grid.order(f"Both heads beat MoCo on {ten}", ten, both, plain),
        grid.order(f"On {own}, LooC++ beats LooC", own, plus, both),
    ]
    picture = Picture("retrieval", probes[nature].data, {row: runs[row][0] for row in (plain, both)})
    grids = [grid]
    recipe = _recipe(scale)
    if scale.name == "long":
        tuning = {nature: replace(probes[nature], measure="fine_tuned", arguments=LONG_FINE_TUNING)}
        grids.append(tuned := Grid("Fine-tuned", {row: _cells(runs[row][0], tuning, [None]) for row in (plain, both)}))
        claims += [
            *(
                grid.order(f"Added: on {name}, LooC++ beats MoCo as wide", name, plus, _WIDE)
                for name in (nature, ten, own)
            ),
            tuned.order(f"Added: fine-tuned on {nature}, both heads beat MoCo", nature, both, plain),
        ]
        recipe += _ABOUT_WIDE + " Fine-tuning takes {:,} steps of 64 images, at a rate of {}.".format(*LONG_FINE_TUNING)
    return Experiment(f"{_PAPER}, Table 2", recipe, grids, claims, picture)


def heads(scale: Scale) -> Experiment:
    run = _moco(scale).but(method="looc++", heads="color,rotate,texture")
    kept = {
        "space 0 alone": ("none", 78.5, 38.5, 68.6, 77.6, 48.0),
        "with color": ("color", 79.7, 42.9, 69.1, 79.5, 47.1),
        "with rotation": ("rotate", 81.5, 41.4, 70.5, 80.0, 52.6),
        "with texture": ("texture", 80.3, 43.0, 70.4, 80.5, 44.1),
        "with all three": ("color,rotate,texture", 82.2, 45.9, 71.0, 81.9, 48.0),
    }
    probes, names = _columns(scale, _OWN, _NATURE, _FIVE, _TEN, _CORRUPTED)
    rows = {
        row: _cells(run, {column: replace(probe, heads=spaces) for column, probe in probes.items()}, published)
        for row, (spaces, *published) in kept.items()
    }
    grid = Grid("Linear", rows | _as_wide(scale, probes, 4), names)
    (own, nature, _, ten, corrupted), (alone, *single, every) = probes, kept
    claims = [
        *(
            grid.order(f"On {name}, all the heads beat space 0 alone", name, every, alone)
            for name in (own, nature, ten)
        ),
        grid.order(f"On {nature}, any one head adds to space 0", nature, single, alone),
        grid.order("Under corruptions, the rotation head adds to space 0", corrupted, "with rotation", alone),
    ]
    recipe = (
        f"One LooC++ run, probed with some of its heads. {_recipe(scale)} "
        "The texture op and the corruptions are augwise's own, not style transfer and ImageNet-C."
    )
    if scale.name == "long":
        claims += [
            grid.order(f"Added: on {name}, all the heads beat MoCo as wide", name, every, _WIDE)
            for name in (own, nature)
        ]
        recipe += _ABOUT_WIDE
    return Experiment(f"{_PAPER}, Table 5", recipe, [grid], claims)


_CONTRASTIVE = ("heads", "temperature", "momentum", "queue_size", "head_width")


def _moco(scale: Scale) -> Run:
    """With one query, as in the paper."""
    own: Mapping[str, object] = scale.pick(paper={"schedule": "drops", "queue_size": 16384}, cpu={})
    options = {**scale.imagenet, "epochs": scale.length(paper=500, cpu=3), **own}
    options |= {"method": "looc", "heads": "none", "policy": "moco-v2"}
    return Run(scale.pick(paper="imagenet100", cpu="cifar10"), options)


def _as_wide(scale: Scale, probes: Mapping[str, Probe], spaces: int) -> dict[str, dict[str, Cell]]:
    """The control for the features that LooC++ adds with each space."""
    cells = {column: Cell(_moco(scale), (replace(probe, width=spaces),)) for column, probe in probes.items()}
    return {_WIDE: cells} if scale.name == "long" else {}


def _source(scale: Scale) -> str:
    return scale.pick(paper=_OWN, cpu="CIFAR-10")


def _recipe(scale: Scale) -> str:
    options = _moco(scale).options
    return f"On {_source(scale)}, {scale.describe(options, options['epochs'])}"


def _columns(scale: Scale, *wanted: str) -> tuple[dict[str, Probe], dict[str, str]]:
    """The probes by the titles of their columns, and the paper's titles for those that stand in for its data."""
    own, flowers = _moco(scale).data, scale.pick(paper="flowers102", cpu="flowers")
    columns = {
        _OWN: ("CIFAR-10", Probe(own, "linear")),
        _NATURE: ("EuroSAT", Probe(scale.pick(paper="inat1k", cpu="eurosat"), "linear")),
        _BIRDS: ("flowers", Probe(scale.pick(paper="cub200", cpu="flowers"), "linear")),
        _FIVE: ("flowers, 5-shot", Probe(flowers, "few_shot", (5,))),
        _TEN: ("flowers, 10-shot", Probe(flowers, "few_shot", (10,))),
        _CORRUPTED: ("CIFAR-10, corrupted", Probe(own, "corrupted", (scale.pick(paper=5000, cpu=1000),))),
    }
    titles = {scale.pick(paper=name, cpu=columns[name][0]): name for name in wanted}
    return {title: columns[name][1] for title, name in titles.items()}, scale.pick(paper={}, cpu=titles)


def _cells(run: Run, probes: Mapping[str, Probe], published: Sequence[float | None]) -> dict[str, Cell]:
    return {column: Cell(run, (probes[column],), figure) for column, figure in zip(probes, published, strict=True)}
