"""Is the promise true after an update? python benchmarks/updates.py MODEL DATA OUT [--size 64] [--draws 20]

DATA has eurosat/, blood/, flowers/ and other-labs/. Each draw fits a classifier on random labels of training images,
and updates it as `predict --update --robust none` does, but draws the folds only once. Its interval is compared with
the accuracy on test images that were not labelled. No new label has a `chosen_by`. With `--design`, other training
images replace the test images.
"""

import argparse
import itertools
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from common import remembered

import augwise
from augwise.classifiers.metric import NeighbourMetric
from augwise.data.imageset import Labels
from augwise.device import Machine
from augwise.drift.statistics import measure_changed
from augwise.embeddings.embedder import Embedder, images_for
from augwise.prediction.fitting import Embedded, fit
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.views.policy import Policy

SETS = ("eurosat", "blood", "flowers")
LABORATORIES = ("bccd", "jtsc")
TRAINING_IMAGES, NEW_IMAGES = 600, 900
FITTED_IMAGES, FOLDER = 400, 300
FIRST_LABELS = (100, 300)  # the draws take turns
SITES = {
    "tinted": lambda views: (views * views.new_tensor([1.6, 0.9, 0.55]).view(3, 1, 1)).clamp(max=1),
    "dim and soft": lambda views: torch.nn.functional.avg_pool2d(0.7 * views**1.4, 3, 1, 1, count_include_pad=False),
}


@dataclass
class Images:
    features: torch.Tensor
    statistics: torch.Tensor
    names: np.ndarray
    embedder: Embedder

    @classmethod
    def of(cls, encoder, folder, part=slice(None), site=None):
        catalog, quiet = open_catalog(folder), Progress(quiet=True)
        rows = np.sort(np.random.RandomState(0).permutation(len(catalog.ids))[part])
        images = images_for(encoder.spec, catalog.subset(rows.tolist(), labelled=True), quiet)
        embedder = Embedder.of(encoder, images, Machine.choose(), quiet)
        names, rows = np.array(images.target.classes)[images.target.codes], np.arange(len(images))
        if site is None:
            return cls(embedder.features, Embedded.of(embedder).statistics, names, embedder)
        change = (site, SITES[site])
        return cls(embedder.changed(rows, *change), measure_changed(embedder, rows, *change), names, embedder)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, rows):
        return Images(self.features[rows], self.statistics[rows], self.names[rows], self.embedder)

    def shuffled(self, random):
        return self[random.permutation(len(self))]

    def first_of(self, classes, count):
        return np.concatenate([np.flatnonzero(self.names == name)[:count] for name in classes])

    @cached_property
    def embedded(self):
        metric = NeighbourMetric(self.features, None, None, self.embedder.network.parts, self.embedder.few_label_basis)
        return Embedded(self.features, self.statistics, metric, embedder=self.embedder)

    def fitted(self, labelled, prior=None):
        known = np.isin(np.arange(len(self)), labelled)
        labels = Labels.from_names(np.where(known, self.names, None).tolist()) if known.any() else None
        encoder = None if prior else self.embedder.network
        return fit(self.embedded, labels, prior, robust=Policy.parse("none"), encoder=encoder)

    def right(self, classifier):
        return np.array(classifier.info.classes)[classifier.decide(classifier(self.features))] == self.names


def outcome(prior, folder, labelled, later, watched=()):
    """`later` are images that the promise is about, and `watched` the classes whose recall is at stake."""
    fitted = folder.fitted(labelled, prior)
    right, before, expected = later.right(fitted.classifier), later.right(prior), fitted.classifier.info.expected
    found = {"new site": fitted.update.new_site, "withdrawn": expected is None, "before": before.mean()}
    found["after"] = right.mean()
    if len(watched):
        found["recall"] = right[np.isin(later.names, watched)].mean()
    if expected:
        found["holds"] = expected.low <= right.mean() <= expected.high
        found |= {"bias": expected.accuracy - right.mean(), "width": expected.high - expected.low}
    return {key: float(value) for key, value in found.items()}


def one_draw(training, usual, sites, laboratories, draw):
    random = np.random.RandomState(draw)
    old, usual = training.shuffled(random)[:FITTED_IMAGES], usual.shuffled(random)
    site = sites[draw // len(FIRST_LABELS) % len(sites)].shuffled(random)
    count = FIRST_LABELS[draw % len(FIRST_LABELS)]
    saved = old.fitted(np.arange(count)).classifier
    update = partial(outcome, saved)
    classes = random.permutation(saved.info.classes)
    lacking, others = np.split(classes, [max(1, len(classes) // 4)])

    there, later = site[:FOLDER], site[FOLDER:]
    found = {
        "new site, no labels": update(there, [], later),
        "new site, 25 random labels": update(there, np.arange(25), later),
        "new site, 8 labels of each class": update(there, there.first_of(classes, 8), later),
        "new site, a quarter of the classes without": update(there, there.first_of(others, 8), later, lacking),
        "new site, 18 mistakes": update(there, np.flatnonzero(~there.right(saved))[:18], later),
    }
    here, later = usual[:FOLDER], usual[FOLDER:]
    mistakes = here[~here.right(saved)]
    found["no labels"] = update(here, [], later)
    for size in (18, 50):
        found[f"a folder of up to {size} mistakes"] = update(mistakes[:size], np.arange(size), later)
    for size in (50, 250):
        found[f"{size} random labels"] = update(here, np.arange(size), later)

    new = classes[:1]
    without = old[old.names != new[0]]
    update = partial(outcome, without.fitted(np.arange(count)).classifier)
    alone = here[here.first_of(new, 30)]
    found["a new class alone, up to 30 labels"] = update(alone, np.arange(30), later, new)
    found["a new class among unlabelled images, 10 labels"] = update(here, here.first_of(new, 10), later, new)
    for name, laboratory in laboratories.items():
        cells = laboratory.shuffled(random)
        found[f"{name}, 25 random labels"] = outcome(saved, cells, np.arange(25), cells[25:])
    return found


def show(draws):
    columns = ("new site", "withdrawn", "holds", "bias", "width", "before", "after", "recall")
    print(f"{'in %':<48}{'draws':>6}" + "".join(f"{column:>10}" for column in columns))
    kinds = {kind: [draw[kind] for draw in draws if kind in draw] for kind in itertools.chain(*draws)}
    for kind, outcomes in (kinds | {"all": list(itertools.chain(*kinds.values()))}).items():
        values = [[each[column] for each in outcomes if column in each] for column in columns]
        cells = [f"{100 * np.mean(each):.1f}" if each else "" for each in values]
        print(f"{kind:<48}{len(outcomes):>6}" + "".join(f"{cell:>10}" for cell in cells))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int)
    parser.add_argument("--draws", type=int, default=20, help="for each set")
    parser.add_argument("--design", action="store_true")
    arguments = parser.parse_args()
    encoder, data, design = augwise.load(arguments.model, size=arguments.size), arguments.data, arguments.design

    runs = {}
    for name in SETS:
        training = Images.of(encoder, data / name / "train", slice(TRAINING_IMAGES))
        split, first = ("train", TRAINING_IMAGES) if design else ("test", 0)
        new = partial(Images.of, encoder, data / name / split, slice(first, first + NEW_IMAGES))
        real = LABORATORIES if name == "blood" and not design else ()
        laboratories = {lab: Images.of(encoder, data / "other-labs" / lab) for lab in real}
        runs[name] = partial(one_draw, training, new(), [new(site) for site in SITES], laboratories)
    turns = itertools.product(range(arguments.draws), SETS)
    draws = [remembered(arguments.out / f"{name}, {n}.json", partial(runs[name], n)) for n, name in turns]
    show(draws)


if __name__ == "__main__":
    main()
