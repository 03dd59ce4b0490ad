"""Predictions from 300 labels: python benchmarks/few_labels.py DATA/eurosat OUT

Small encoders beside supervised training, and what doubted labels are worth, with the classifier of `augwise predict`.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import hardware, remembered
from torch import nn

import augwise
from augwise.data.imageset import Labels
from augwise.data.sources import open_catalog
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.evaluation.suite import Suite
from augwise.models.statistics import measure_batch_norm, untrained_encoder
from augwise.prediction.fitting import Fit
from augwise.prediction.space import Space
from augwise.progress import Progress
from augwise.training.optimizers import build_optimizers, lr_factor
from augwise.views.draw import Draw, shuffled
from augwise.views.render import render

LABELS, DRAWS, QUIET = 300, 5, Progress(quiet=True)
PRETRAINED, PRETRAINED_SIZE, SUPERVISED_STEPS = "timm:resnet18.a1_in1k", 96, 400


def embedder_of(encoder, data):
    return Embedder.of(encoder, images_for(encoder.spec, open_catalog(data), QUIET), Machine.choose(), QUIET)


def drawn(images, draw, count=LABELS):
    return shuffled(images.indices("train"), f"labels/{draw}")[:count]


def fitted_on(embedder, known, codes=None):
    """As if only these training images had labels."""
    images, shown = embedder.images, np.full(len(embedder.images), -1)
    shown[known] = (images.target.codes if codes is None else codes)[known]
    return Fit.of(Space.of_images(embedder, ()), embedder.features, Labels(images.target.classes, shown))


def probed(embedder):
    rows, test = [], embedder.images.indices("test")
    for draw in range(DRAWS):
        fit = fitted_on(embedder, drawn(embedder.images, draw))
        accuracy = fit.score(embedder.images.target, test, None)[0].accuracy
        rows.append([accuracy, fit.expected.accuracy, fit.probabilities[test].amax(dim=1).mean().item()])
    return dict(zip(("test", "expected", "mean confidence"), np.transpose(rows).tolist(), strict=True))


def supervised(embedder, draw):
    """`tiny` from random weights on the labelled images alone, under the satellite preset."""
    images, policy, known = embedder.images, augwise.Policy.parse("satellite"), drawn(embedder.images, draw)
    encoder, codes = untrained_encoder(embedder.network.spec, images), torch.from_numpy(images.target.codes)
    embedder.machine.place(
        network := nn.Sequential(encoder, nn.Linear(encoder.dim, len(images.target.classes))).train()
    )
    optimizers = build_optimizers("muon", network, 0.05, 0.05)
    for step in range(SUPERVISED_STEPS):
        pixels = images.batch(batch := shuffled(known, f"step/{step}")[:64])
        views = render(pixels, policy.sample(Draw(draw, step, pixels.shapes), 1), embedder.size)[:, 0]
        nn.functional.cross_entropy(network(views), codes[batch], label_smoothing=0.1).backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * lr_factor(step, SUPERVISED_STEPS)
            optimizer.step()
            optimizer.zero_grad()
    measure_batch_norm(encoder, images)
    said = replace(embedder, network=network.eval()).clean(images.indices("test"), lambda *_: None).argmax(dim=1)
    return (said == codes[images.indices("test")]).double().mean().item()


def with_wrong_labels(embedder, draw):
    """With a tenth of the labels changed: the precision and the recall of the doubted ones."""
    known, codes, classes = (
        drawn(embedder.images, draw),
        embedder.images.target.codes.copy(),
        len(embedder.images.target.classes),
    )
    wrong = known[: LABELS // 10]
    codes[wrong] = (codes[wrong] + np.random.RandomState(draw).randint(1, classes, len(wrong))) % classes
    caught = np.isin(fitted_on(embedder, known, codes).doubted, wrong)
    return [caught.mean(), caught.sum() / len(wrong)]


def over_draws(measure, embedder, *names):
    found = np.array([measure(embedder, draw) for draw in range(DRAWS)]).reshape(DRAWS, -1)
    return dict(zip(names, found.T.tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    data, run = arguments.data, arguments.out / "run"
    print(hardware())
    # A preset, since the advisor would read more labels than the 300.
    remembered(
        arguments.out / "trained.json", lambda: augwise.train(data, run, policy="satellite", resume=True).to_dict()
    )
    ours = embedder_of(augwise.load(run), data)
    studies = {
        "our encoder": partial(probed, ours),
        "untrained": lambda: probed(Suite(ours.network, ours).untrained),
        "pretrained": lambda: probed(embedder_of(augwise.load(PRETRAINED).variant(size=PRETRAINED_SIZE), data)),
        "supervised": partial(over_draws, supervised, ours, "test"),
        "wrong labels": partial(over_draws, with_wrong_labels, ours, "precision", "recall"),
    }
    for name, study in studies.items():
        found = remembered(arguments.out / f"{name}.json", study)
        print(
            f"{name}:",
            "; ".join(f"{key} {100 * np.mean(v):.1f} ± {100 * np.std(v, ddof=1):.1f}" for key, v in found.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
