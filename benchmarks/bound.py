"""Does Theorem 1 ever apply to real images? python benchmarks/bound.py DATA

Two classes are its easiest case, so every pair of classes is tried, under several policies. The perfect encoder sends
each view of one class to a point, and of the other to the opposite point. The trained one is SimCLR's.
"""

import argparse
import tempfile
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from advice_truth import data_of
from common import remembered

import augwise
from augwise import theory
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.models.registry import as_encoder
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.views.render import render, render_clean

RESULTS = Path(__file__).parent / "results" / "bound"
SETS = ("mnist", "fashion", "eurosat", "cifar10")
POLICIES = ("crop(scale=0.6)+jitter(strength=0.125)", "standard")
IMAGES, VIEWS, EPOCHS = 50, 16, 5
_QUANTILES = (0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 1)


def sampled(data, policy):
    """The views of a few training images of each class, their embeddings, and the classes."""
    quiet = Progress(quiet=True)
    with tempfile.TemporaryDirectory() as folder:
        augwise.train(data, Path(folder, "run"), policy=policy, epochs=EPOCHS, pooling="mean", quiet=True)
        encoder = as_encoder(Path(folder, "run"))
    images = images_for(encoder.spec, open_catalog(data), quiet)
    embedder, codes, train = (
        Embedder.of(encoder, images, Machine.choose(), quiet),
        images.target.codes,
        images.indices("train"),
    )
    chosen = np.concatenate([train[codes[train] == code][:IMAGES] for code in np.unique(codes[train])])
    pixels, plan = images.batch(chosen), embedder.plan(chosen, augwise.Policy.parse(policy), VIEWS - 1)
    views = torch.cat([render_clean(pixels, embedder.size)[:, None], render(pixels, plan, embedder.size)], dim=1)
    z = torch.cat([embedder.features_of(chosen)[:, None], embedder.planned(chosen, plan)], dim=1)
    return views, z, torch.from_numpy(codes[chosen]), images.target.classes


def bounds(data, policy):
    views, z, codes, classes = sampled(data, policy)
    distances, found = theory.augmented_distance(views), {}
    for first, second in combinations(codes.unique().tolist(), 2):
        rows = (codes == first) | (codes == second)
        within, side = distances[rows][:, rows], (codes[rows] == first).long()
        same = side[:, None] == side
        curve = theory.concentration_curve(within, side, np.quantile(within[same.triu(1)].numpy(), _QUANTILES))
        poles = (2.0 * side - 1)[:, None, None].expand(-1, VIEWS, 1)
        found[f"{classes[first]} and {classes[second]}"] = {
            "perfect": summary(theory.error_bound(poles, side, curve, 2 / max(float(within[~same].min()), 1e-9))),
            "trained": summary(theory.error_bound(z[rows], side, curve, theory.lipschitz(views[rows], z[rows]))),
        }
    return found


def summary(bound):
    return {"bound": bound.error_bound, "rho": round(bound.rho, 3), "error": round(bound.measured_error, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    print(
        "| Data | Policy | Encoder | Pairs with a bound | Least rho | Of the pair | Bound |", "|---" * 7 + "|", sep="\n"
    )
    for name in SETS:
        for number, policy in enumerate(POLICIES):
            pairs = remembered(RESULTS / f"{name}-{number}.json", partial(bounds, data_of(name, data), policy))
            for encoder in ("perfect", "trained"):
                pair, best = min(((pair, each[encoder]) for pair, each in pairs.items()), key=lambda it: it[1]["rho"])
                met = sum(each[encoder]["bound"] is not None for each in pairs.values())
                bound = "" if best["bound"] is None else f"{best['bound']:.0%}"
                print(f"| {name} | `{policy}` | {encoder} | {met} of {len(pairs)} | {best['rho']} | {pair} | {bound} |")


if __name__ == "__main__":
    main()
