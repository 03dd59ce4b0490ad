"""Train under each policy, to judge the advice by: python benchmarks/advice_truth.py DATA [STUDY...]

Each result is appended to results/advice/STUDY.jsonl, and one that is there is not run again. Several copies of the
script share the work; give each OMP_NUM_THREADS=1.
"""

import argparse
import base64
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import build_trainer
from filelock import FileLock, Timeout

from augwise.embeddings.embedder import Embedder
from augwise.evaluation.knn import knn_predict
from augwise.models.statistics import measure_statistics
from augwise.progress import Progress
from augwise.sources import open_catalog

RESULTS = Path(__file__).parent / "results" / "advice"
CROP = "crop(scale=0.2)"
STANDARD = f"{CROP}+flip+jitter+gray+blur"
CHOSEN = [
    STANDARD,
    f"{CROP}+jitter+gray+blur",
    f"{CROP}+gray+blur",
    f"{CROP}+blur",
    CROP,
    f"{CROP}+jitter(strength=1)",
    f"{CROP}+jitter(strength=0.125)",
    "jitter+gray",
    f"{CROP}+flip+rotate+jitter+gray",
    f"{CROP}+flip+rotate",
    "crop(scale=0.6)+flip+jitter+gray",
    f"{CROP}+flip+rotate+jitter(strength=0.25)",
    "flip+blur",
]
# At random from the advisor's search space.
DRAWN = [
    "crop(scale=0.4)+jitter(strength=0.125)+gray+solarize+blur",
    "crop(scale=0.2)+flip+jitter(strength=1)",
    "crop(scale=0.2)+texture+jitter(strength=0.125)+gray+blur+noise",
    "crop+flip+rotate+texture+stain+blur+noise",
    "crop(scale=0.2)+flip+rotate+jitter(strength=1)+gamma+gray+noise",
    "crop(scale=0.6)+flip+vflip+rotate+tilt+gamma+blur",
    "crop(scale=0.2)+flip+rotate+texture+stain+gain+gray+blur",
    "crop(scale=0.6)+gain+dropout+solarize+noise",
]
POLICIES = CHOSEN + DRAWN
FILES = {name: f"{name}.npz" for name in ("cifar10", "mnist", "fashion", "cifar100")}
SHORT = {"steps": 500, "batch_size": 64}
_LARGE = SHORT | {"size": 96, "batch_size": 32}
_PLAIN = SHORT | {"backbone": "plain", "optimizer": "adamw", "lr": 2e-3, "temperature": 0.2}
# Each study's policies and training. Its name starts with that of its data.
STUDIES = {
    **dict.fromkeys(("cifar10", "eurosat", "flowers", "mnist", "fashion", "cifar100"), (POLICIES, SHORT)),
    "blood": (CHOSEN, SHORT),
    "flowers-96px": (CHOSEN, _LARGE),
    "blood-96px": (CHOSEN, _LARGE),
    **dict.fromkeys(("eurosat-plain", "blood-plain", "cifar10-plain"), (CHOSEN, _PLAIN)),
}
# Five policies that span the flowers' range.
CHECKED = [CHOSEN[index] for index in (0, 4, 6, 10, 12)]
CHECKS = {
    "flowers-long": (CHECKED, SHORT | {"steps": 5000}),
    "flowers-pretrained": (CHECKED, {"init": "timm:resnet18.a1_in1k", "size": 64, "steps": 120, "batch_size": 32}),
}
_BANK, _K = 10_000, 20


def data_of(study, folder):
    name = study.partition("-")[0]
    return folder / FILES.get(name, name)


def read_results(study):
    path = RESULTS / f"{study}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def hits_of(row):
    """For each test image, whether kNN got it right."""
    return np.unpackbits(np.frombuffer(base64.b64decode(row["hits"]), np.uint8), count=row["test_images"])


def train(catalog, steps, **options):
    trainer = build_trainer(catalog, **options, pooling=None if options.keys() & {"init", "backbone"} else "mean")
    trainer.recipe = trainer.recipe.model_copy(update={"steps": steps})
    for step in range(steps):
        trainer.step(step)
    images, encoder = trainer.images, trainer.method.encoder
    measure_statistics(encoder, images)
    embedder, codes = Embedder.of(encoder, images, trainer.machine, Progress(True)), torch.tensor(images.target.codes)
    bank, test = np.random.RandomState(0).permutation(images.indices("train"))[:_BANK], images.indices("test")
    known, unknown = (embedder.clean(part, lambda *_: None) for part in (bank, test))
    hits = (knn_predict(known, codes[bank], unknown, _K) == codes[test]).numpy()
    # The advisor's constants are chosen on this cross-validated score, and never on the test images.
    folds = [torch.arange(len(bank)) % 5 == fold for fold in range(5)]
    right = sum(int((knn_predict(known[~f], codes[bank][~f], known[f], _K) == codes[bank][f]).sum()) for f in folds)
    return {
        "validation": round(right / len(bank), 4),
        "knn": round(float(hits.mean()), 4),
        "test_images": len(test),
        "hits": base64.b64encode(np.packbits(hits)).decode(),
    }


def run_once(study, data, policy, seed, settings):
    claim = hashlib.sha256(f"{study} {policy} {seed}".encode()).hexdigest()[:16]
    try:
        with FileLock(Path(tempfile.gettempdir(), f"augwise-{claim}.lock"), timeout=0):
            if not any((row["policy"], row["seed"]) == (policy, seed) for row in read_results(study)):
                row = {"policy": policy, "seed": seed} | train(open_catalog(data), policy=policy, seed=seed, **settings)
                with (RESULTS / f"{study}.jsonl").open("a") as file:
                    file.write(json.dumps(row) + "\n")
                print(study, seed, policy, row["validation"], flush=True)
    except Timeout:
        pass


def searched_policies(study):
    """What `--policy auto` chose with labels and without, once advice.py has run."""
    paths = (RESULTS / f"{study}-{kind}.json" for kind in ("scores", "clusters"))
    return [json.loads(path.read_text())["auto"] for path in paths if path.exists()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", default=[*STUDIES, *CHECKS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds:
        for study in arguments.studies:
            policies, settings = (STUDIES | CHECKS)[study]
            # The larger grids have two seeds.
            for policy in policies + searched_policies(study) if seed == 0 or policies == POLICIES else ():
                run_once(study, data_of(study, arguments.data), policy, seed, settings)


if __name__ == "__main__":
    main()
