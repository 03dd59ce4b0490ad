"""SimCLR images a second against lightly, on one network at 32 px: python benchmarks/training.py cifar10.npz"""

import argparse
import itertools
import os
from functools import partial

import numpy as np
import torch
from common import hardware, interleaved, rate, show
from lightly.loss import NTXentLoss
from peers import lightly_transform
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from augwise.device import Machine, keep_freed_memory
from augwise.models.backbones.plain import plain_network
from augwise.models.heads import mlp
from augwise.progress import Progress
from augwise.runs.init_weights import starting_point
from augwise.sources import open_catalog
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy

SIZE, BATCH, FEATURES, SECONDS = 32, 256, 256, 4.0
THREADS = torch.get_num_threads()


def augwise_contenders(data, machine):
    options = Options(size=SIZE, view_sizes=SIZE, batch_size=BATCH, optimizer="adamw", epochs=1000)
    policy, progress = Policy.parse("standard"), Progress(quiet=True)
    images, encoder = starting_point(open_catalog(data), options, policy, machine, progress)
    encoder.backbone, encoder.dim = plain_network(3), FEATURES  # so that neither side gains from tiny's design
    recipe = choose_recipe(options, policy, encoder, len(images.training_indices), machine, progress)
    trainer, steps = Trainer(encoder, images, recipe, machine), itertools.count()
    ready = trainer.batch(0)

    def measure(step):
        def work():
            step(next(steps)).item()
            return BATCH

        torch.set_num_threads(THREADS)
        work()
        return rate(work, SECONDS)

    return {
        "augwise": partial(measure, trainer.step),
        "ready-made views": partial(measure, partial(trainer.learn, ready)),
    }


class Pictures(Dataset):
    """Decoded already, as augwise's are."""

    def __init__(self, images):
        self.pictures, self.transform = [Image.fromarray(image) for image in images], lightly_transform(SIZE)

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        return self.transform(self.pictures[index])


def lightly_rate(pictures, machine, workers, threads, seconds=SECONDS):
    """With the precision, layout and optimiser that augwise uses."""
    torch.set_num_threads(threads)
    model, criterion = nn.Sequential(plain_network(3), mlp(FEATURES, 256, 128)), NTXentLoss(0.2)
    machine.place(model)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, fused=True)
    sampler = torch.utils.data.RandomSampler(pictures, num_samples=1000 * BATCH)
    batches = iter(DataLoader(pictures, BATCH, sampler=sampler, num_workers=workers))

    def work():
        with machine.autocast():
            loss = criterion(*model(torch.cat(next(batches)).to(machine.device)).chunk(2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return BATCH

    for _ in range(2 + 2 * workers):  # starts the workers and drains what they fetched ahead
        work()
    return rate(work, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    data, machine = parser.parse_args().data, Machine.choose()
    keep_freed_memory()  # for lightly too
    print(hardware())
    pictures = Pictures(np.load(data)["train_images"])
    contenders = augwise_contenders(data, machine) | {
        f"lightly, {workers} workers, {threads} threads": partial(lightly_rate, pictures, machine, workers, threads)
        for workers, threads in itertools.product(sorted({0, 1, os.cpu_count()}), sorted({1, THREADS}))
    }
    medians = show("SimCLR images a second", interleaved(contenders, rounds=3))
    ours, ceiling = medians.pop("augwise"), medians.pop("ready-made views")
    print(f"  {ours / max(medians.values()):.2f}x lightly's best, {ours / ceiling:.0%} of ready-made views")


if __name__ == "__main__":
    main()
