"""LooC and ArCL against their baselines, three seeds each: python benchmarks/papers.py DATA_FOLDER OUT_FOLDER [STUDY...]

DATA_FOLDER holds cifar10.npz, eurosat/ and flowers/. Finished runs are kept, so the benchmark can be stopped and
started again, and several copies can share the work. Nothing here is timed: steps.py measures what a step costs.
"""

import argparse
import statistics
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import remembered
from filelock import FileLock, Timeout

import augwise
from augwise.evaluation.shift import DOMAINS

SEEDS = (0, 1, 2)
MOCO = {"method": "looc", "heads": "none"}  # one query, as in the LooC paper
ROTATING = "standard+rotate"


@dataclass
class Study:
    data: str
    common: dict
    variants: dict
    protocols: tuple = ()


COLOUR = {"MoCo": MOCO, "LooC color": {"method": "looc", "heads": "color"}}
STUDIES = {
    "eurosat": Study("eurosat", {"epochs": 15}, COLOUR),
    "flowers": Study("flowers", {"epochs": 25}, COLOUR),
    "shapes": Study(
        "shapes",
        {"epochs": 12, "policy": ROTATING},
        {"MoCo": MOCO, "LooC color+rotate": {"method": "looc", "heads": "color,rotate"}},
    ),
    "rotation": Study(
        "cifar10.npz",
        {"epochs": 4},
        {
            "MoCo": MOCO,
            "MoCo + rotate": MOCO | {"policy": ROTATING},
            "LooC rotate": {"method": "looc", "heads": "rotate"},
        },
        ("rotation",),
    ),
    "arcl": Study(
        "cifar10.npz",
        {"epochs": 2},
        {
            "SimCLR": {},
            "ArCL m=4": {"method": "arcl"},
            "AAL m=4": {"method": "aal"},
            "SimCLR, twice the epochs": {"epochs": 4},
        },
        ("shift",),
    ),
}


def measure(data, run, options, protocols):
    result = augwise.train(data, run, resume=True, quiet=True, **options)
    scores = {}
    for name, column in result.columns.items():
        prefix = f"{name} " * (len(result.columns) > 1)
        scores |= {f"{prefix}kNN": column.knn, f"{prefix}linear": column.linear}
    if protocols:
        evaluation = augwise.evaluate(
            run, data, protocol=protocols, sample=5000 if "shift" in protocols else None, quiet=True
        )
        scores |= {"rotation": evaluation.rotation} if evaluation.rotation else {}
        scores |= {name: evaluation.shift[name].accuracy for name in DOMAINS if evaluation.shift}
    return scores


def run_study(name, study, data_folder, out):
    data = study.data if study.data == "shapes" else data_folder / study.data
    for variant, options in study.variants.items():
        seeds = []
        for seed in SEEDS:
            run = out / name / variant / str(seed)
            run.parent.mkdir(parents=True, exist_ok=True)
            chosen = study.common | options | {"seed": seed}
            if "init" in chosen:
                chosen["init"] = out / chosen["init"] / str(seed)
            with suppress(Timeout), FileLock(run.with_suffix(".lock"), timeout=0):
                seeds.append(remembered(run.with_suffix(".json"), partial(measure, data, run, chosen, study.protocols)))
        if len(seeds) == len(SEEDS):
            by_score = {key: [100 * scores[key] for scores in seeds] for key in seeds[0]}
            cells = [
                f"{key} {statistics.mean(all_):.1f} ± {statistics.stdev(all_):.1f}" for key, all_ in by_score.items()
            ]
            print(f"{name:<9}{variant:<30}", " | ".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    arguments = parser.parse_args()
    for name in arguments.studies:
        run_study(name, STUDIES[name], arguments.data, arguments.out)


if __name__ == "__main__":
    main()
