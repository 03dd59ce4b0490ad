"""LooC and ArCL beyond the papers' tables: python benchmarks/methods.py DATA_FOLDER OUT_FOLDER [STUDY...]

DATA_FOLDER holds cifar10.npz, eurosat/ and flowers/. Results are kept, so the benchmark can be stopped and started
again, and several copies can share the work. Nothing here is timed: steps.py measures what a step costs.
"""

import argparse
import statistics
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import build_trainer, remembered
from filelock import FileLock, Timeout

from augwise.embeddings.embedder import Embedder
from augwise.evaluation.suite import Suite
from augwise.progress import Progress
from augwise.runs.job import finish_encoder
from augwise.sources import open_catalog
from augwise.storage.run import RunFolder


@dataclass
class Study:
    data: str
    common: dict
    variants: dict
    protocol: str = ""
    seeds: int = 3


CIFAR, ROTATING = "cifar10.npz", "standard+rotate"
# Every hue and every angle is equally likely, so a view says nothing of the original's.
ERASING = "crop(scale=0.5)+rotate(p=0.75)+jitter(hue=0.5,p=1)"
MOCO, LOOC = {"method": "looc", "heads": "none"}, {"method": "looc"}  # MoCo with one query, as in the LooC paper
ARCL = {"method": "arcl"}
COLOUR = {"MoCo": MOCO, "LooC color": LOOC | {"heads": "color"}}


def at_equal_time(epochs):
    """Four views cost about twice as much as two."""
    return {"ArCL": ARCL | {"epochs": epochs}, "SimCLR, twice the epochs": {"epochs": 2 * epochs}}


STUDIES = {
    "eurosat": Study("eurosat", {"epochs": 15}, COLOUR),
    "shapes": Study("shapes", {"epochs": 12, "policy": ROTATING}, {"MoCo": MOCO, "LooC": LOOC}),
    "erasing": Study(
        "shapes", {"epochs": 10, "batch_size": 64, "size": 16, "policy": ERASING}, {"MoCo": MOCO, "LooC": LOOC}
    ),
    "flowers": Study("flowers", {"epochs": 20}, COLOUR),
    "preselect": Study(
        CIFAR,
        ARCL | {"epochs": 1},
        {f"m={m}{', preselected' * on}": {"views": m, "preselect": on} for m in (6, 8) for on in (False, True)},
        protocol="knn",
        seeds=1,
    ),
    "colder": Study(CIFAR, {"temperature": 0.1}, at_equal_time(2), protocol="knn", seeds=1),
    "hotter": Study(CIFAR, {"temperature": 0.5}, at_equal_time(2), protocol="knn", seeds=1),
}


def measure(data, run, options, protocol):
    """The steps of `augwise.train` and `augwise.evaluate`, without the untrained twin and the report."""
    trainer, progress = build_trainer(open_catalog(data), pooling="mean", **options), Progress(quiet=True)
    for step in range(trainer.recipe.steps):
        trainer.step(step)
    encoder = finish_encoder(trainer, run)

    embedder = Embedder.of(encoder, trainer.images, trainer.machine, progress)
    tasks, scores = Suite(encoder, embedder).tasks, {}
    probes = ["knn"] if protocol == "knn" else ["knn", "linear"]
    for column, task in tasks.items():
        found = dict(task.scored(probes, k=20)[0])
        scores |= {f"{column} " * (len(tasks) > 1) + name: found[name] for name in probes}
    return scores


def run_study(name, study, data_folder, out):
    data = study.data if study.data == "shapes" else data_folder / study.data
    for variant, options in study.variants.items():
        seeds = []
        for seed in range(study.seeds):
            run, chosen = RunFolder(out / name / variant / str(seed)), study.common | options | {"seed": seed}
            run.path.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(run.path / ".lock", timeout=0):
                seeds.append(remembered(run.path / "scores.json", partial(measure, data, run, chosen, study.protocol)))
        if len(seeds) == study.seeds:
            cells = [f"{key} {summary([100 * scores[key] for scores in seeds])}" for key in seeds[0]]
            print(f"{name:<10}{variant:<26}", " | ".join(cells), flush=True)


def summary(values):
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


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
