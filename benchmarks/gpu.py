"""SimCLR on this machine's best device, beside lightly and the network alone: python benchmarks/gpu.py [cifar10.npz]

Speed does not depend on what the images show, so they are noise. With CIFAR-10, it also trains for three minutes.
"""

import argparse
import copy
import itertools
import os
import tempfile
from functools import partial

import numpy as np
import torch
from common import build_trainer, hardware, interleaved, rate, show
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import augwise
from augwise.sources import open_catalog

# The backbone, the view's size and the image's.
SETTINGS = (("resnet18", 32, 32), ("resnet50", 224, 256))
BATCHES_OF_IMAGES = 8


class Pictures:
    """Decoded already, as augwise's are."""

    def __init__(self, images, size):
        self.pictures = [Image.fromarray(image) for image in images]
        self.transform = SimCLRTransform(input_size=size, min_scale=0.2, cj_strength=0.5, normalize=None)

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        return self.transform(self.pictures[index])


def lightly_step(trainer, images, size):
    """The same network, precision and layout, with a worker for every core."""
    machine, batch_size, pictures = trainer.machine, trainer.recipe.batch_size, Pictures(images, size)
    model = copy.deepcopy(nn.Sequential(trainer.method.encoder, trainer.method.projector))
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.06, momentum=0.9), NTXentLoss(0.5)
    sampler = RandomSampler(pictures, num_samples=100_000 * batch_size)
    loader = DataLoader(
        pictures, batch_size, sampler=sampler, num_workers=os.cpu_count(), pin_memory=machine.accelerated
    )

    def step(views):
        with machine.autotuning():
            with machine.autocast():
                views = torch.cat([each.to(machine.device, non_blocking=True) for each in views])
                loss = criterion(*model(views).chunk(2))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, loader


def images_per_second(step, inputs, warm_up, trainer, seconds):
    def work(steps):
        for _ in range(steps):
            step(next(remaining))
        trainer.machine.synchronize()
        return steps * trainer.recipe.batch_size

    remaining = iter(inputs)
    work(warm_up)
    return rate(partial(work, 10 if trainer.machine.accelerated else 1), seconds)


def compare(backbone, size, side, batch_size, seconds):
    images = np.random.default_rng(0).integers(0, 256, (BATCHES_OF_IMAGES * batch_size, side, side, 3), np.uint8)
    trainer = build_trainer(open_catalog(images), backbone=backbone, size=size, batch_size=batch_size, epochs=100_000)
    ready, steps = trainer.batch(0), itertools.count()

    def alone(step):
        with trainer.machine.autotuning():
            trainer.learn(ready, step)

    contenders = {
        "augwise": (trainer.step, steps, 3),
        "the network alone": (alone, steps, 3),
        "lightly": (*lightly_step(trainer, images, size), 2 * os.cpu_count()),  # drains what was fetched ahead
    }
    measures = {name: partial(images_per_second, *each, trainer, seconds) for name, each in contenders.items()}
    ours, ceiling, theirs = show(f"{backbone} at {size} px, images a second", interleaved(measures, rounds=3)).values()
    print(f"  {ours / ceiling:.0%} of the network alone, {ours / theirs:.1f}x lightly")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", nargs="?")
    parser.add_argument("--batch-size", type=int, help="by default 512 at 32 px, and 128 at 224 px")
    parser.add_argument("--seconds", type=float, default=4)
    arguments = parser.parse_args()
    print(hardware())
    for backbone, size, side in SETTINGS:
        compare(backbone, size, side, arguments.batch_size or (512 if size == 32 else 128), arguments.seconds)
    if arguments.cifar10:
        with tempfile.TemporaryDirectory() as out:
            result = augwise.train(arguments.cifar10, out, policy="standard", minutes=3)
        print(f"\n{result.epochs:.0f} epochs in {result.train_seconds:.0f} s: kNN {result.knn:.1%}")


if __name__ == "__main__":
    main()
