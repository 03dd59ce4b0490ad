"""What cheaper arithmetic and fewer tokens cost a saved classifier: python benchmarks/shortcuts.py MODEL TRAIN OUT

MODEL is DINOv2, or a run adapted from it. TRAIN has a folder for each class. Classifiers are fitted on float32
embeddings of 50 and of 300 of its images, and answer for the others from the embeddings of each shortcut.
"""

import argparse
import copy
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import hardware
from torch import nn
from torch.nn.functional import avg_pool2d

import augwise
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.data.imageset import Labels
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.models.backbones.dinov2 import Dinov2
from augwise.progress import Progress
from augwise.sources import open_catalog

LABELS = (50, 300)
DRAWS = 10
CALIBRATED_IMAGES = 32


class Int8Linear(nn.Module):
    """SmoothQuant, with a scale for each token and for each output, calibrated on the same folder."""

    def __init__(self, layer, inputs):
        super().__init__()
        self.mean = inputs.mean(dim=0)
        peak = (inputs - self.mean).abs().amax(dim=0)
        self.smoothing = ((peak + 1e-8) / (layer.weight.abs().amax(dim=0) + 1e-8)).sqrt()
        weight = layer.weight * self.smoothing
        self.steps = weight.abs().amax(dim=1) / 127 + 1e-12
        self.integers = (weight / self.steps[:, None]).round().to(torch.int8)
        self.bias = layer.bias + layer.weight @ self.mean

    def forward(self, tokens):
        inputs = (tokens.flatten(0, 1) - self.mean).div_(self.smoothing)
        steps = inputs.abs().amax(dim=1, keepdim=True) / 127 + 1e-12
        sums = torch._int_mm(inputs.div_(steps).round_().to(torch.int8), self.integers.T)
        return sums.float().mul_(steps).mul_(self.steps).add_(self.bias).unflatten(0, tokens.shape[:2])


def in_int8(embedder):
    network, inputs = copy.deepcopy(embedder.network), {}
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0].flatten(0, 1)}))
    some = np.linspace(0, len(embedder.images) - 1, CALIBRATED_IMAGES).astype(int)
    network(embedder.framing.render(embedder.images.batch(some), embedder.size))
    for name, layer in layers.items():
        network.set_submodule(name, Int8Linear(layer, inputs[layer]))
    return replace(embedder, network=network)


def with_merged_tokens(embedder):
    """In the last third of the blocks, the MLP sees the mean of each 2 x 2 patches, and all four get its output."""

    def merged(mlp):
        def forward(tokens):
            side = round((tokens.shape[1] - 1) ** 0.5)
            grid = avg_pool2d(tokens[:, 1:].mT.unflatten(2, (side, side)), 2, ceil_mode=True)
            outputs = mlp(torch.cat([tokens[:, :1], grid.flatten(2).mT], dim=1))
            halves = torch.arange(side) // 2
            places = 1 + (halves[:, None] * grid.shape[-1] + halves).flatten()
            return torch.cat([outputs[:, :1], outputs[:, places]], dim=1)

        return forward

    network = copy.deepcopy(embedder.network)
    for model in [module for module in network.modules() if isinstance(module, Dinov2)]:
        for block in model.blocks[2 * len(model.blocks) // 3 :]:
            block.mlp.forward = merged(block.mlp.forward)
    return replace(embedder, network=network)


def with_fewer_patches(embedder):
    """One row and one column fewer."""
    return replace(embedder, size=embedder.size - 14)


def in_precision(precision):
    return lambda embedder: replace(embedder, machine=replace(embedder.machine, embedding_precision=precision))


SHORTCUTS = {
    "float32": in_precision("float32"),
    "bfloat16": in_precision("bfloat16"),
    "float16": in_precision("float16"),
    "int8": in_int8,
    "merged": with_merged_tokens,
    "smaller": with_fewer_patches,
}


@torch.no_grad()
def embedded(embedder, shortcut, file):
    """The embeddings and the processor's seconds, kept in a file so that a stopped benchmark goes on."""
    if not file.exists():
        embedder = SHORTCUTS[shortcut](embedder)
        started = time.process_time()
        torch.save((embedder.clean(np.arange(len(embedder.images))), time.process_time() - started), file)
    return torch.load(file)


def fitted_classifiers(features, parts, codes):
    metric = NeighbourMetric(features, parts=parts)
    for count in LABELS:
        for draw in range(DRAWS):
            known = np.random.default_rng(draw).permutation(len(codes)) < count
            labels = Labels(tuple(map(str, range(codes.max() + 1))), np.where(known, codes, -1))
            yield fit_labels(features, labels, metric=metric, classes=labels.classes, repeats=1), ~known


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train")
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int)
    parser.add_argument("--images", type=int, default=1200)
    parser.add_argument("--shortcuts", nargs="+", default=["bfloat16", "int8", "merged", "smaller"], choices=SHORTCUTS)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    print(hardware())

    encoder, progress = augwise.load(given.model, size=given.size), Progress(quiet=True)
    catalog = open_catalog(given.train)
    sample = np.sort(np.random.default_rng(0).permutation(len(catalog.ids))[: given.images])
    images = images_for(encoder.spec, catalog.subset(sample.tolist(), labelled=True), progress)
    embedder = Embedder.of(encoder, images, Machine.choose(), progress, cached=False)
    codes = images.target.codes
    exact, exact_seconds = embedded(embedder, "float32", given.out / "float32.pt")
    classifiers = list(fitted_classifiers(exact, encoder.parts, codes))

    def answers(features):
        """[classifier, image], with NaN for the images that it learnt from."""
        return np.stack([np.where(new, classifier.answers(features), np.nan) for classifier, new in classifiers])

    expected = answers(exact)
    asked = ~np.isnan(expected)
    print(f"float32 gets {(expected == codes)[asked].mean():.1%} right")
    for name in given.shortcuts:
        features, seconds = embedded(embedder, name, given.out / f"{name}.pt")
        found = answers(features)
        by_image = 100 * ((expected == codes).sum(axis=0) - (found == codes).sum(axis=0)) / asked.sum(axis=0).mean()
        margin = 1.96 * by_image.std() / len(by_image) ** 0.5
        error = (features - exact).norm() / (exact - exact.mean(dim=0)).norm()
        print(
            f"{name:<9} speed {exact_seconds / seconds:.2f}, loses {by_image.mean():.2f} ± {margin:.2f} points, "
            f"keeps {(found == expected)[asked].mean():.1%} of the answers, errs by {error:.3f} of the spread",
            flush=True,
        )


if __name__ == "__main__":
    main()
