"""Does the forecast for twice the labels hold? python benchmarks/learning_curve.py blood=blood.npz ... [--draws 10]

Each file is written by `augwise embed`, and its test split is left out. Labels are drawn at random, and then as many
again. The forecast from the first half is compared with the accuracy from both, on the images that got no label.
`benchmarks/grades.py` does the same for grades and numbers.
"""

import argparse
from itertools import pairwise

import numpy as np
from promises import read

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.learning_curve import learning_curve
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.validation import expected_of
from augwise.data.imageset import NO_LABEL, Labels

COUNTS = (25, 50, 100, 200)


def one_draw(features, truth, metric, draw):
    """For each doubling: the forecast, the ends of its interval, and the accuracy that came."""
    ranks = np.random.RandomState(draw).permutation(len(features))
    labels = [Labels(truth.classes, np.where(ranks < count, truth.codes, NO_LABEL)) for count in COUNTS]
    others = np.flatnonzero(ranks >= COUNTS[-1])
    for fit, later in pairwise(fit_labels(features, each, metric=metric) for each in labels):
        twice = learning_curve(fit, expected_of(fit.evidence)).twice
        right = later.answers(features[others]) == later.target.truth(truth, others, later.classes)
        yield twice.value, twice.low, twice.high, float(right.float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_args()
    for name, path in (each.split("=") for each in options.sets):
        features, truth = read(path, noise=0)
        metric = NeighbourMetric(features)
        rows = [row for draw in range(options.draws) for row in one_draw(features, truth, metric, draw)]
        forecast, low, high, came = np.array(rows).T
        print(
            f"{name}: forecast {forecast.mean():.1%}, came {came.mean():.1%}, "
            f"off by {np.abs(forecast - came).mean():.1%}, interval {(high - low).mean():.1%} wide, "
            f"holds {((low <= came) & (came <= high)).sum()} of {len(rows)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
