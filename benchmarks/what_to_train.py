"""Which weights of DINOv2 to train, and by which loss: python benchmarks/what_to_train.py TRAIN OUT

TRAIN has a folder for each class. Each contender gets the arithmetic of `adapt`'s 200 steps on
900 of them, without labels. Logistic regression on the model's own embedding is then scored on 600 others.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from adaptation import few_label_accuracies
from common import hardware, remembered
from PIL import Image
from sklearn.preprocessing import normalize
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

import augwise
from augwise.device import Machine
from augwise.models.backbones.dinov2 import Dinov2

POLICY = (
    "crop(scale=0.3,ratio=1.15)+flip+vflip+rotate(p=0.75)+jitter(brightness=0.25,contrast=0.35,saturation=0.4,hue=0.08)"
    "+gain(strength=0.15)+gamma(strength=0.2,per_channel=0.3,p=0.8)+blur(sigma=1.2,p=0.25)+jpeg(quality=80,p=0.3)"
)
SEEN, SCORED = 900, 600
STEPS, VIEWS_PER_STEP = 200, 32
SIDE, VIEW_SIZE, SCORED_SIZE = 128, 70, 112
LAST_BLOCKS, RANK = 4, 8
# What is trained, the loss, and the learning rates that are tried.
CONTENDERS = [
    ("whole", "simclr", (1e-5,)),
    ("last blocks", "simclr", (2e-5, 1e-4)),
    ("low rank", "simclr", (3e-4, 1e-3)),
    ("whole", "diet", (1e-5, 3e-5)),
]
# The cost of a step. The forward pass, the inputs' gradients and the weights' gradients are a third each.
COSTS = {"whole": 1, "last blocks": (1 + 2 * LAST_BLOCKS / 12) / 3, "low rank": 2 / 3}


class LowRank(nn.Module):
    """LoRA (Hu et al. 2022)."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens):
        return self.layer(tokens) + self.up(self.down(tokens))


def unfreeze(encoder, part):
    encoder.requires_grad_(part == "whole")
    (model,) = (module for module in encoder.modules() if isinstance(module, Dinov2))
    if part == "last blocks":
        model.blocks[-LAST_BLOCKS:].requires_grad_(True)
    if part == "low rank":
        for name, layer in list(model.blocks.named_modules()):
            if isinstance(layer, nn.Linear):
                model.blocks.set_submodule(name, LowRank(layer))
    return [weight for weight in encoder.parameters() if weight.requires_grad]


def train(encoder, images, part, loss_name, rate, seed):
    if loss_name == "diet":  # each image is a class of its own (Balestriero 2023)
        views_each, head = 1, nn.Linear(encoder.dim, len(images), bias=False)
    else:
        views_each = 2
        head = nn.Sequential(nn.Linear(encoder.dim, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128))
    groups = [{"params": unfreeze(encoder, part), "lr": rate}, {"params": head.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.04)
    steps = round(STEPS / COSTS[part])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1, 2.5 - 2.5 * step / steps)
    )
    policy = augwise.Policy.parse(POLICY)
    machine = Machine.choose("cpu")
    for step in range(steps):
        rows = torch.randperm(len(images))[: VIEWS_PER_STEP // views_each]
        views = policy.views(images[rows], n_views=views_each, size=VIEW_SIZE, seed=seed * steps + step)
        with machine.autocast():
            embeddings = encoder(views.flatten(0, 1))
        outputs = head(embeddings.float())
        if loss_name == "diet":
            loss = cross_entropy(outputs, rows, label_smoothing=0.3)
        else:
            loss = augwise.losses.nt_xent(outputs.unflatten(0, (-1, 2)), temperature=0.2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def accuracies(encoder, images, labels):
    """From 50 and from 300 labels."""
    floats = interpolate(images.movedim(-1, 1) / 255, SCORED_SIZE, mode="bicubic", antialias=True).clamp(0, 1)
    with Machine.choose("cpu").inference():
        features = torch.cat([encoder(batch) for batch in floats.split(16)]).numpy()
    unit = normalize(features - features.mean(axis=0))
    return list(few_label_accuracies(unit, labels, test=np.arange(len(labels)) >= SEEN).values())


def trial(images, labels, part, loss_name, rate, seed):
    torch.manual_seed(seed)
    encoder = augwise.load("hf:facebook/dinov2-small", size=VIEW_SIZE)
    train(encoder, images[:SEEN], part, loss_name, rate, seed)
    return accuracies(encoder, images, labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    given = parser.parse_args()
    print(hardware())
    files = np.random.default_rng(0).permutation(sorted(given.train.glob("*/*")))[: SEEN + SCORED]
    images = torch.from_numpy(np.stack([Image.open(file).convert("RGB").resize((SIDE, SIDE)) for file in files]))
    labels = np.array([file.parent.name for file in files])
    for part, loss_name, rates in CONTENDERS:
        for rate in rates:
            name = f"{part}, {loss_name}, {rate}"
            run = partial(trial, images, labels, part, loss_name, rate)
            found = [remembered(given.out / f"{name}, {seed}.json", partial(run, seed)) for seed in given.seeds]
            print(f"{name:<32}", " / ".join(f"{100 * each:.1f}" for each in np.mean(found, axis=0)), flush=True)


if __name__ == "__main__":
    main()
