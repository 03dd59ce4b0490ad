"""Drift and the update at other laboratories: python benchmarks/shift.py MODEL DATA OUT

Run benchmarks/other_labs.py with the same arguments first: this takes its classifier and its folders. Logistic
regression on frozen DINOv2 gets the same labels. Accuracies are balanced unless they are called plain.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from new_images import arrays, balanced_accuracy, embedder_for
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import augwise
from augwise.classifiers.targets import labelled_rows
from augwise.data.imageset import Labels
from augwise.drift.detection import detect_drift
from augwise.prediction.fitting import Embedded, fit
from augwise.prediction.selection import choose
from augwise.sources import open_catalog

CHANGES = ["clean", "cool", "JPEG", "dark"]
NEW_LABELS = 25
NO_VIEWS = augwise.Policy.parse("none")
LABORATORIES = ["bccd", "jtsc"]


def show(title, values):
    print(f"{title:<44}" + "".join(f"{value:>8}" for value in values), flush=True)


def percent(shares):
    return [f"{100 * share:.0f}" for share in shares]


def names_of(catalog):
    return np.array(catalog.columns[catalog.target_name])


def logistic_regression(encoder, labelled, folders):
    features = embedder_for(encoder, labelled).features
    mean = features.mean(dim=0)
    probe = LogisticRegression(C=30, max_iter=1000).fit(normalize(features - mean), names_of(labelled))
    for folder in folders.values():
        answers = probe.predict(normalize(embedder_for(encoder, folder).features - mean))
        yield balanced_accuracy(answers, names_of(folder))


def updated(shipped, embedded, truth, chosen_by):
    """As `predict --update --robust none`, from the labels of the images that have a `chosen_by`."""
    labels = Labels.from_names([name if how else None for name, how in zip(truth, chosen_by, strict=True)])
    return fit(embedded, labels, shipped.classifier, chosen_by=chosen_by, robust=NO_VIEWS, encoder=shipped.encoder)


def answers_of(fitted, embedded):
    classifier = fitted.classifier
    return np.array(classifier.info.classes)[classifier.decide(classifier(embedded.features))]


def label_at_random(shipped, embedded, truth, seed):
    drawn = np.random.RandomState(seed).permutation(len(truth)) < NEW_LABELS
    return np.where(drawn, "random", "").tolist()


def label_as_suggested(shipped, embedded, truth, seed):
    """In one round, as `suggest --fit` gives them."""
    chosen_by = [""] * len(truth)
    start = updated(shipped, embedded, truth, chosen_by)
    for choice in choose(embedded.features, None, np.arange(len(truth)), NEW_LABELS, classifier=start.fit, seed=seed):
        chosen_by[choice.image] = choice.chosen_by
    return chosen_by


def update(shipped, name, folder, draws):
    truth = names_of(folder)
    embedded = Embedded.of(embedder_for(shipped.encoder, folder))
    alone = updated(shipped, embedded, truth, [""] * len(truth))
    print(f"\n{name}: {balanced_accuracy(answers_of(alone, embedded), truth):.0%} after an update without labels")
    common = np.isin(truth, [each for each in set(truth) if (truth == each).sum() >= 5])
    for label in (label_at_random, label_as_suggested):
        rows = []
        for seed in range(draws):
            chosen_by = label(shipped, embedded, truth, seed)
            fitted = updated(shipped, embedded, truth, chosen_by)
            rest = np.array(chosen_by) == ""
            right = answers_of(fitted, embedded) == truth
            recalls = [right[rest & (truth == each)].mean() for each in set(truth[common & rest])]
            expected = fitted.classifier.info.expected
            accuracy = right[rest].mean()
            rows.append([np.mean(recalls), accuracy, expected.accuracy, expected.low <= accuracy <= expected.high])
        balanced, accuracy, promised, inside = np.mean(rows, axis=0)
        print(
            f"  {NEW_LABELS} labels, {label.__name__.removeprefix('label_').replace('_', ' ')}: {balanced:.1%}. "
            f"Plain accuracy {accuracy:.0%}, expected {promised:.0%}, in its interval in {inside:.0%} of {draws} draws",
            flush=True,
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--baseline", default="hf:facebook/dinov2-small", help="or none")
    parser.add_argument("--baseline-size", type=int)
    parser.add_argument("--draws", type=int, default=20)
    arguments = parser.parse_args()

    folders = {name: open_catalog(arguments.out / "new" / name) for name in (*CHANGES, *LABORATORIES)}
    shipped = augwise.load(arguments.model, classifier=arguments.out / "fitted.classifier.safetensors")
    reference = shipped.classifier.reference
    found = {name: arrays(shipped, folder) for name, folder in folders.items()}
    answers = {name: np.array(shipped.classes)[each[2].argmax(dim=1)] for name, each in found.items()}
    drifts = {name: detect_drift(reference, *each) for name, each in found.items()}
    show("", folders)
    show("predict", percent(balanced_accuracy(answers[name], names_of(folder)) for name, folder in folders.items()))
    show("  drift reported", ["yes" if drift.detected else "no" for drift in drifts.values()])
    show("  unfamiliar", percent(reference.unfamiliar(*each[:2]).float().mean() for each in found.values()))
    for name, drift in drifts.items():
        print(f"  {name}:", *drift.causes, *drift.notes)
    for name in LABORATORIES:
        update(shipped, name, folders[name], arguments.draws)
    if arguments.baseline != "none":
        train = open_catalog(arguments.data / "blood/train", arguments.out / "labels.csv")
        labelled = train.subset(labelled_rows(train.target()).tolist(), labelled=True)
        frozen = augwise.load(arguments.baseline, size=arguments.baseline_size)
        show("frozen, with logistic regression", percent(logistic_regression(frozen, labelled, folders)))


if __name__ == "__main__":
    main()
