"""Simulated labelling: python benchmarks/labelling.py OUT blood=blood.npz ... [--frozen blood=dinov2.npz ...]

Each file is written by `augwise embed` or adaptation.py. The data set's own labels stand in for a person's. They are
chosen among the training images, and accuracy is of the test split, or without one of a quarter that is set aside.
The expected accuracy is compared with the truth on the training images that are still unlabelled.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import hardware, remembered
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.validation import expected_of
from augwise.data.imageset import NO_LABEL, Labels
from augwise.prediction.selection import choose

ROUNDS, SCORED, ESTIMATED = (25, 50, 100, 150, 225, 300), (50, 150, 300), 150
RARE_SHARE, RARE_CLASSES = 0.02, 2


class Images:
    def __init__(self, features, names, test):
        self.features, self.names, self.test = torch.from_numpy(features).float(), names, np.flatnonzero(test)
        self.truth, self.train = Labels.from_names(names.tolist()), np.flatnonzero(~test)

    @classmethod
    def read(cls, path):
        file = np.load(path)
        test = file["splits"] == "test"
        if not test.any():
            test = np.random.default_rng(0).random(len(test)) < 0.25
        known = file["labels"] != ""
        return cls(file["embeddings"][known], file["labels"][known], test[known])

    def unbalanced(self):
        """The smallest classes are thinned to 2% of the images each."""
        codes = self.truth.codes
        rare = np.bincount(codes).argsort(kind="stable")[: min(RARE_CLASSES, codes.max())]
        kept = ~np.isin(codes, rare)
        count = round(kept.sum() * RARE_SHARE / (1 - RARE_SHARE * len(rare)))
        for code in rare:
            kept[np.random.default_rng(0).permutation(np.flatnonzero(codes == code))[:count]] = True
        return Images(self.features[kept].numpy(), self.names[kept], np.isin(np.flatnonzero(kept), self.test))

    def drawn(self, draw):
        return np.random.default_rng(draw).permutation(self.train)[: ROUNDS[-1]]


def loop(images, metric, draw, suggested, scored):
    """One person's rounds of labelling, with the classifier and the figures that `predict` would give."""
    codes, features = images.truth.codes, images.features[images.train]
    truth = codes[images.train]
    labels, how, order = Labels(images.truth.classes, np.full(len(truth), NO_LABEL)), [""] * len(truth), []
    found = {"accuracy": {}, "by logistic regression": {}}
    for count in [count for count in ROUNDS if count <= scored[-1]]:
        if suggested:
            everything = np.arange(len(truth))
            choices = choose(features, labels, everything, count - len(order), chosen_by=how, metric=metric, seed=draw)
        else:
            choices = [(row, "random") for row in images.train.searchsorted(images.drawn(draw))[len(order) : count]]
        for row, way in choices:
            labels.codes[row], how[row] = truth[row], way
            order.append(row)
        if count not in scored:
            continue
        said = np.full(len(codes), truth[order[0]])  # until a second class turns up
        fit = None
        if len(set(truth[order])) > 1:
            fit = fit_labels(features, labels, chosen_by=how, metric=metric, repeats=1)
            places = np.array([labels.classes.index(name) for name in fit.classes])
            said = places[fit.logits(images.features).argmax(dim=1).numpy()]
        found["accuracy"][count] = np.mean((said == codes)[images.test])
        found["by logistic regression"][count] = regression_accuracy(images, images.train[order])
        if fit and count == ESTIMATED:
            found["expected"] = expected_of(fit.evidence).model_dump(include={"accuracy", "low", "high"})
            found["unlabelled"] = np.mean((said[images.train] == truth)[labels.codes == NO_LABEL])
            found["cross-validated"] = Outcomes(fit.evidence).of_labels.accuracy
    # A class that never turns up counts as found at the last label.
    found["labels to find"] = [
        int(np.append(truth[order], code).tolist().index(code)) + 1 for code in set(truth.tolist())
    ]
    return found


def regression_accuracy(images, rows):
    """Of scikit-learn's classifier, from the labels of these images."""
    unit = torch.nn.functional.normalize(images.features - images.features[images.train].mean(dim=0)).numpy()
    codes = images.truth.codes
    if len(set(codes[rows])) == 1:
        return np.mean(codes[rows[0]] == codes[images.test])
    return (
        LogisticRegression(C=30, max_iter=1000)
        .fit(unit[rows], codes[rows])
        .score(unit[images.test], codes[images.test])
    )


def rival_loop(images, draw):
    return {"accuracy": {count: regression_accuracy(images, images.drawn(draw)[:count]) for count in SCORED}}


def summary(loops, key, scored):
    accuracies = {count: 100 * np.array([each[key][str(count)] for each in loops]) for count in scored}
    return "  ".join(f"{count}: {each.mean():.1f} ± {each.std(ddof=1):.1f}" for count, each in accuracies.items())


def study(name, images, rival, out, draws, scored):
    metric = NeighbourMetric(images.features[images.train])
    arms = {
        "suggested labels": lambda draw: loop(images, metric, draw, True, scored),
        "random labels": lambda draw: loop(images, metric, draw, False, scored),
    }
    if rival:
        arms["frozen model"] = lambda draw: rival_loop(rival, draw)
    results = {}
    for arm, run in arms.items():
        for draw in range(draws):
            results.setdefault(arm, []).append(remembered(out / f"{name}, {arm}, {draw}.json", partial(run, draw)))
        line = summary(results[arm], "accuracy", scored)
        if "labels to find" in results[arm][0]:
            line += f"  every class found after {np.mean([max(each['labels to find']) for each in results[arm]]):.0f}"
            line += f"\n{'':24}{'  by scikit-learn':22}{summary(results[arm], 'by logistic regression', scored)}"
        print(f"{name:24}{arm:22}{line}", flush=True)
    return results


def show_estimates(title, loops):
    loops = [each for each in loops if "expected" in each]
    truth = np.array([each["unlabelled"] for each in loops])
    accuracy, low, high = (np.array([each["expected"][key] for each in loops]) for key in ("accuracy", "low", "high"))
    plain = np.array([each["cross-validated"] for each in loops])
    print(
        f"{title}, {len(loops)} loops at {ESTIMATED} labels: mean error {100 * abs(accuracy - truth).mean():.1f}, "
        f"bias {100 * (accuracy - truth).mean():+.1f}, interval {100 * (high - low).mean():.0f} wide and holding "
        f"{np.mean((low <= truth) & (truth <= high)):.0%}; plain cross-validation errs by "
        f"{100 * abs(plain - truth).mean():.1f}"
    )


def draw_curves(studies, path):
    figure = Figure(figsize=(3.4 * len(studies), 3.2), layout="constrained")
    for axes, (name, results) in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        lines = {
            "suggested labels": ("augwise, suggested labels", "#2563eb"),
            "random labels": ("augwise, random labels", "#93b4f5"),
            "frozen model": ("frozen DINOv2 with logistic regression, random labels", "#6b7280"),
        }
        for arm, (title, colour) in lines.items():
            means = [100 * np.mean([each["accuracy"][str(count)] for each in results[arm]]) for count in SCORED]
            axes.plot(SCORED, means, "o-", color=colour, label=title)
        axes.set(title=name, xlabel="labels", ylabel="accuracy, %", xticks=SCORED)
        axes.spines[["top", "right"]].set_visible(False)
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, frameon=False, fontsize=8, loc="outside lower center", ncols=min(3, len(studies)))
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--frozen", nargs="*", default=[], metavar="NAME=FILE", help="the same images, by the rival")
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    sets, frozen = (dict(each.split("=", 1) for each in pairs) for pairs in (arguments.sets, arguments.frozen))
    out, draws, studies, thinned = arguments.out, arguments.draws, {}, []
    print(hardware())
    for name, path in sets.items():
        images, rival = Images.read(path), Images.read(frozen[name]) if name in frozen else None
        studies[name] = study(name, images, rival, out, draws, SCORED)
        thinned.append(study(f"{name}, unbalanced", images.unbalanced(), None, out, draws, (ESTIMATED,)))
    for arm in ("suggested labels", "random labels"):
        show_estimates(arm, [each for results in (*studies.values(), *thinned) for each in results[arm]])
    if frozen:
        draw_curves({name: studies[name] for name in frozen}, out / "labelling.png")


if __name__ == "__main__":
    main()
