"""Answers for groups in which a tenth of the images show the class, from 40 labels of groups or those of their images.

    python benchmarks/groups.py MODEL blood [--test]

A group is 30 cells. In the groups of a class, 3 are of that kind, and all others are of the kinds that are no class.
The scored groups are drawn from training images that no labelled group has, or with --test from the test split.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import hardware

import augwise
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.pooling import members_of
from augwise.classifiers.validation import expected_of
from augwise.data.imageset import Labels
from augwise.prediction.fitting import Embedded, fit
from augwise.prediction.groups import fit_with_groups

LABELLED, SCORED, IMAGES, SHOWING = 40, 400, 30, 3
NONE = "none"


def draw_groups(random, kinds, pool, classes, count):
    """[group, image] of rows, and each group's label. No image is in two groups, as long as the pool lasts."""
    shown = {name: np.resize(random.permutation(pool[kinds[pool] == name]), (count, SHOWING)) for name in classes}
    rows = np.resize(random.permutation(pool[~np.isin(kinds[pool], classes)]), (count, IMAGES))
    labels = np.resize([NONE, *classes], count)
    for name in classes:
        rows[labels == name, :SHOWING] = shown[name][: (labels == name).sum()]
    return rows, labels


def trial(encoder, features, kinds, is_test, classes, seed, on_test):
    random = np.random.default_rng(seed)
    training = np.flatnonzero(~is_test)
    rows, labels = draw_groups(random, kinds, training, classes, LABELLED)
    others = np.flatnonzero(is_test) if on_test else np.setdiff1d(training, rows)
    scored, truth = draw_groups(random, kinds, others, classes, SCORED)

    rows, numbers = rows.ravel(), np.arange(LABELLED).repeat(IMAGES)
    metric = NeighbourMetric(features[rows], None, numbers, encoder.parts, encoder.few_label_basis)
    embedded = Embedded(features[rows], torch.zeros(len(rows), 0), metric, numbers)
    groups = Labels.from_names(numbers.astype(str).tolist())
    of_groups = Labels.from_names(labels[numbers].tolist())
    of_images = Labels.from_names(np.where(np.isin(kinds[rows], classes), kinds[rows], NONE).tolist())

    def outcome(classifier):
        logits, pooling = classifier.logits(features[scored.ravel()]), classifier.info.pooling
        if pooling is None:
            pooled = logits.view(SCORED, IMAGES, -1).mean(dim=1)
        else:
            pooled = pooling.logits(logits, members_of(np.arange(SCORED).repeat(IMAGES)))
        confidence, answers = pooled.softmax(dim=1).max(dim=1)
        return np.mean(np.array(classifier.info.classes)[answers] == truth), float(confidence.mean())

    classifier = fit_with_groups(embedded, of_groups, groups).classifier
    accuracy, confidence = outcome(classifier)
    expected = expected_of(classifier.info.pooling.evidence.restored())
    return {
        "labels of images": outcome(fit_with_groups(embedded, of_images, groups).classifier)[0],
        "labels of groups": accuracy,
        "the mean alone": outcome(fit(embedded, of_groups).classifier)[0],
        "expected": expected.accuracy,
        "interval holds": expected.low <= accuracy <= expected.high,
        "confidence": confidence,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--draws", type=int, default=1)
    arguments = parser.parse_args()
    print(hardware())
    encoder = augwise.load(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        stored = dict(np.load(augwise.embed(arguments.model, arguments.data, Path(folder, "all.npz"), quiet=True).out))
    features, kinds, is_test = torch.from_numpy(stored["embeddings"]), stored["labels"], stored["splits"] == "test"
    names = sorted(set(kinds.tolist()))
    for title, tasks in (("one kind", [[name] for name in names]), ("three kinds", [names[:6:2], names[1:6:2]])):
        results = []
        for number, classes in enumerate(tasks):
            for draw in range(arguments.draws):
                results.append(trial(encoder, features, kinds, is_test, classes, [number, draw], arguments.test))
                print(" ", "+".join(classes), *(f"{value:.1%}" for value in results[-1].values()), flush=True)
        print(f"{title}:", "; ".join(f"{key} {np.mean([each[key] for each in results]):.1%}" for key in results[0]))


if __name__ == "__main__":
    main()
