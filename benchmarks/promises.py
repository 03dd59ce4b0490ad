"""Do predict's promises hold? python benchmarks/promises.py blood=blood.npz ... [--draws 20] [--labels 150]

Each file is written by `augwise embed`, and its test split is left out. The data set's own labels stand in for a
person's. Each promise is compared with the truth on the images that were not labelled. The thresholds are the first
class's, and `--noise` gives that share of the images a random label, as a task whose classes overlap would.
"""

import argparse

import numpy as np
import torch

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.validation import validate
from augwise.data.imageset import NO_LABEL, Labels
from augwise.prediction.decisions import largest_share
from augwise.prediction.selection import choose

MOST_IMAGES = 1200
ROUNDS = 3
ACCURACIES = (0.9, 0.95, 0.98)


def read(path, noise):
    file = np.load(path)
    random = np.random.RandomState(0)
    rows = random.permutation(np.flatnonzero((file["splits"] != "test") & (file["labels"] != "")))[:MOST_IMAGES]
    truth = Labels.from_names(file["labels"][rows].tolist())
    noisy = random.rand(len(rows)) < noise
    truth.codes[noisy] = random.permutation(truth.codes)[noisy]
    return torch.from_numpy(file["embeddings"][rows]).float(), truth


def fitted(features, truth, metric, count, suggested, draw):
    everything = np.arange(len(features))
    labels = Labels(truth.classes, np.full(len(features), NO_LABEL))
    ways = [""] * len(features)
    order = np.random.RandomState(draw).permutation(everything)
    for rows in np.array_split(order[:count], ROUNDS):
        choices = [(row, "random") for row in rows]
        if suggested:
            choices = choose(features, labels, everything, len(rows), chosen_by=ways, metric=metric, seed=draw)
        for row, way in choices:
            labels.codes[row] = truth.codes[row]
            ways[row] = way
    return fit_labels(features, labels, chosen_by=ways, metric=metric), labels.codes == NO_LABEL


def check(classifier, unlabelled, truth):
    probabilities = classifier.probabilities[unlabelled].numpy()
    validation = validate(classifier.evidence)
    names = np.array(truth.classes, dtype=object)[truth.codes[unlabelled]]
    right = np.array(classifier.classes)[probabilities.argmax(axis=1)] == names
    expected = validation.expected
    found = {
        "accuracy": [right.mean()],
        "bias": [expected.accuracy - right.mean()],
        "error": [abs(expected.accuracy - right.mean())],
        "interval holds": [expected.low <= right.mean() <= expected.high],
    }
    own = names == classifier.classes[0]
    for point in validation.operating_points[classifier.classes[0]]:
        reached = probabilities[:, 0] >= point.threshold
        for name, rate, true in (
            ("misses hold", point.misses, 1 - reached[own].mean()),
            ("false alarms hold", point.false_alarms, reached[~own].mean()),
        ):
            found.setdefault(name, []).append(rate.low - 1e-9 <= true <= rate.high + 1e-9)
    for accuracy in ACCURACIES:
        automatic = largest_share(validation.automatic_shares, accuracy)
        kept = probabilities.max(axis=1) >= automatic.confidence
        if automatic.share and kept.any():
            found.setdefault("min-accuracy holds", []).append(right[kept].mean() >= accuracy)
    return found


def show(title, draws):
    keys = dict.fromkeys(key for draw in draws for key in draw)
    values = {key: [value for draw in draws for value in draw.get(key, ())] for key in keys}
    print(f"{title}: " + ", ".join(f"{key} {100 * np.mean(each):.1f} ({len(each)})" for key, each in values.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--labels", type=int, default=150)
    parser.add_argument("--noise", type=float, default=0)
    arguments = parser.parse_args()
    everything = {"random": [], "suggested": []}
    for name, path in (each.split("=", 1) for each in arguments.sets):
        features, truth = read(path, arguments.noise)
        metric = NeighbourMetric(features)
        for way, all_draws in everything.items():
            draws = [
                check(*fitted(features, truth, metric, arguments.labels, way == "suggested", draw), truth)
                for draw in range(arguments.draws)
            ]
            show(f"{name}, {way}", draws)
            all_draws += draws
    for way, draws in everything.items():
        show(f"all, {way}", draws)


if __name__ == "__main__":
    main()
