"""Accuracy and peak memory of the command with its defaults: python benchmarks/accuracy.py cifar10.npz OUT_FOLDER"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from common import hardware, remembered

RUNS = [("simclr", 10), *((method, 2) for method in ("simclr", "moco", "simsiam", "barlow", "align-uniform"))]


def train(data, out, method, minutes):
    options = [
        "--out",
        out,
        "--method",
        method,
        "--policy",
        "standard",
        "--pooling",
        "mean",
        "--minutes",
        str(minutes),
        "--overwrite",
        "--json",
        "--quiet",
    ]
    process = subprocess.Popen([sys.executable, "-m", "augwise", "train", data, *options], stdout=subprocess.PIPE)
    result = json.load(process.stdout)
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result | {"peak_gb": peak / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    print(hardware())
    for method, minutes in RUNS:
        run = arguments.out / f"{method}-{minutes}"
        result = remembered(run.with_suffix(".json"), partial(train, arguments.data, run, method, minutes))
        line = (
            "{method:<14} {train_seconds:4.0f} s  {epochs:5.1f} epochs  kNN {knn:.1%}  linear {linear:.1%}  "
            "untrained {untrained[knn]:.1%} and {untrained[linear]:.1%}  peak {peak_gb:.2f} GB"
        )
        print(line.format(**result), flush=True)


if __name__ == "__main__":
    main()
