"""Grades and numbers beside ridge regression: python benchmarks/grades.py [LEAVES] [--cells 300] [--draws 30]

LEAVES has `train/` and `test/`, and the tables `train.csv` and `test.csv` with a column `severity`. Labels are drawn at
random from the first, and the second is scored. The cells are generated, and those that get no label are scored.
`RidgeCV` is given the model's usual embeddings, and then those that `predict` uses. No views are learnt from.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import RidgeCV
from sklearn.metrics import cohen_kappa_score

import augwise
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.learning_curve import learning_curve
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.validation import validate
from augwise.data.imageset import Labels
from augwise.data.scale import Numbers, Scale
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.progress import Progress
from augwise.sources import open_catalog

SIDE = 256
PENALTIES = np.logspace(-7, 3, 21)


def draw_cells(random):
    """Stained nuclei that clump and overlap, under a lamp and a focus that vary. Counts are skewed, around 30."""
    count = random.poisson(np.exp(random.normal(3.4, 0.8)))
    rows, columns = np.mgrid[:SIDE, :SIDE]
    clumps = random.uniform(0, SIDE, (1 + count // 8, 2))
    size = random.uniform(4, 7)
    light = np.zeros((SIDE, SIDE))
    for _ in range(count):
        row, column = (clumps[random.integers(len(clumps))] + random.normal(0, 25, 2)) % SIDE
        radii = size * random.uniform(0.75, 1.3, 2)
        inside = ((rows - row) / radii[0]) ** 2 + ((columns - column) / radii[1]) ** 2 < 1
        light = np.maximum(light, inside * random.uniform(0.4, 1))
    haze = gaussian_filter(random.normal(size=light.shape), 30) * 4 + random.uniform(0.05, 0.2)
    image = gaussian_filter(light, random.uniform(0.6, 2)) * random.uniform(0.5, 1) + haze
    image = image[..., None] * [0.3, 0.5, 1] + random.normal(0, 0.03, (SIDE, SIDE, 3))
    return (255 * image.clip(0, 1)).astype(np.uint8), count


def embedded(encoder, data, table=None):
    """The features, and the table's values."""
    quiet = Progress(quiet=True)
    images = images_for(encoder.spec, open_catalog(data, table), quiet)
    values = table and np.array(images.target.classes, float)[images.target.codes]
    return Embedder.of(encoder, images, Machine.choose("cpu"), quiet).features, values


def fitted(features, values, rows, scale, metric):
    names = np.full(len(values), None)
    names[rows] = [f"{value:g}" for value in values[rows]]
    return fit_labels(features, Numbers.on(scale, Labels.from_names(names)), metric=metric)


def scores(predicted, truth, scale):
    if scale.grades is None:
        return {"error": np.abs(predicted.clip(0) - truth).mean()}
    grades = predicted.round().clip(truth.min(), truth.max())
    return {"error": np.abs(grades - truth).mean(), "kappa": cohen_kappa_score(grades, truth, weights="quadratic")}


def one_draw(features, values, order, count, scale, metric, test, usual):
    """`usual` is the length of the model's usual embedding, with which a row of features ends."""
    new, truth = test or (features[order[2 * count :]], values[order[2 * count :]])
    rows = order[:count]
    found = {}
    for name, columns in {"usual embeddings": slice(-usual, None), "same features": slice(None)}.items():
        ridge = RidgeCV(PENALTIES).fit(features[rows, columns].double(), values[rows])
        found[f"RidgeCV, {name}"] = scores(ridge.predict(new[:, columns].double()), truth, scale)
    fit = fitted(features, values, rows, scale, metric)
    expected = validate(fit.evidence).expected
    low, high = (end.numpy() for end in fit.target.interval(fit.logits(new)))
    own = found["augwise"] = scores(fit.answers(new).numpy(), truth, scale)
    own |= {"intervals hold": ((low <= truth) & (truth <= high)).mean(), "expected error": expected.error}
    own["its interval holds"] = expected.low <= own["error"] <= expected.high
    twice = learning_curve(fit, expected).twice
    error = scores(fitted(features, values, order[: 2 * count], scale, metric).answers(new).numpy(), truth, scale)
    found["twice the labels"] = error | {"forecast": twice.value, "holds": twice.low <= error["error"] <= twice.high}
    return found


def report(title, features, values, scale, test, usual, options):
    started, metric = time.process_time(), NeighbourMetric(features)
    orders = (np.random.RandomState(draw).permutation(len(values)) for draw in range(options.draws))
    draws = [one_draw(features, values, order, options.labels, scale, metric, test, usual) for order in orders]
    print(f"\n{title}: {options.draws} draws of {options.labels} labels, {time.process_time() - started:.0f} CPU s")
    for name, figures in draws[0].items():
        columns = {figure: [float(draw[name][figure]) for draw in draws] for figure in figures}
        print(f"  {name:<28}", ", ".join(f"{k} {np.mean(v):.3f} (sd {np.std(v):.3f})" for k, v in columns.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leaves", nargs="?", type=Path)
    parser.add_argument("--cells", type=int, default=300)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--draws", type=int, default=30)
    options = parser.parse_args()
    model = augwise.load(options.model)
    encoder = model.for_measuring()
    if options.leaves:
        train, test = (embedded(encoder, options.leaves / s, options.leaves / f"{s}.csv") for s in ("train", "test"))
        scale = Scale(grades={f"{value:g}": value for value in np.unique(train[1])})
        report("Leaves", *train, scale, test, model.dim, options)
    if options.cells:
        random = np.random.default_rng(1)
        images, counts = zip(*(draw_cells(random) for _ in range(options.cells)), strict=True)
        features, _ = embedded(encoder, np.stack(images))
        report("Cells", features, np.array(counts, float), Scale(), None, model.dim, options)


if __name__ == "__main__":
    main()
