"""kNN accuracy against training time, beside lightly: python benchmarks/accuracy_curve.py DATA/cifar10.npz OUT

Every contender is SimCLR in the machine's fastest precision, and is scored by `augwise.evaluate` on the test images.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from common import build_trainer, hardware, remembered
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from matplotlib.figure import Figure
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import augwise
from augwise.device import Machine
from augwise.models.heads import mlp
from augwise.models.statistics import measure_statistics
from augwise.sources import open_catalog
from augwise.training.optimizers import build_optimizers, lr_factor

MINUTES, BATCH, SCHEDULE_STEPS = (0.5, 1, 2), 256, 1000


def by_augwise(data, out, minutes, source=None):
    """`source` is the src folder of another version."""
    options = ["--out", out / "run", "--policy", "standard", "--minutes", str(minutes), "--overwrite", "--json"]
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    command = [sys.executable, "-m", "augwise", "train", data, *options, "--quiet"]
    result = json.loads(subprocess.check_output(command, env=environment))
    return result["train_seconds"], result["knn"]


def train_with_lightly(data, model, transform, loss, optimizers, minutes, scheduled):
    machine, pictures = Machine.choose(), [Image.fromarray(image) for image in np.load(data)["train_images"]]

    def views(batch):
        return torch.stack([torch.stack(transform(picture)) for picture in batch], dim=1).flatten(0, 1)

    loader = DataLoader(pictures, BATCH, shuffle=True, drop_last=True, num_workers=os.cpu_count(), collate_fn=views)
    machine.place(model.train())
    started = time.perf_counter()
    while True:
        for batch in loader:
            if (done := (time.perf_counter() - started) / 60 / minutes) >= 1:
                return 60 * minutes * done
            with machine.autocast():
                projections = model(batch.to(machine.device))
            loss(*projections.float().chunk(2)).backward()
            share = lr_factor(int(done * SCHEDULE_STEPS), SCHEDULE_STEPS) if scheduled else 1
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * share
                optimizer.step()
                optimizer.zero_grad()


def by_lightlys_example(data, minutes):
    """The settings of its SimCLR example for CIFAR-10: torchvision's ResNet-18, and plain SGD."""
    torch.manual_seed(0)
    backbone, transform = torchvision.models.resnet18(), SimCLRTransform(input_size=32, gaussian_blur=0.0)
    backbone.fc = nn.Identity()
    model = nn.Sequential(backbone, SimCLRProjectionHead(512, 512, 128))
    optimizers = [torch.optim.SGD(model.parameters(), 0.06)]
    seconds = train_with_lightly(data, model, transform, NTXentLoss(), optimizers, minutes, scheduled=False)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return seconds, augwise.evaluate(nn.Sequential(normalise, backbone), data, protocol="knn", quiet=True).knn


def by_lightly_on_tiny(data, minutes):
    """With augwise's policy, optimiser, schedule and last layer too, at 32 px."""
    trainer = build_trainer(open_catalog(data))
    encoder, recipe = trainer.method.encoder, trainer.recipe
    model = nn.Sequential(encoder, mlp(encoder.dim, 256, 128))
    transform = SimCLRTransform(input_size=32, min_scale=0.2, cj_strength=0.5, normalize=None)
    optimizers = build_optimizers(recipe.optimizer, model, recipe.lr, recipe.weight_decay)
    seconds = train_with_lightly(data, model, transform, NTXentLoss(0.2), optimizers, minutes, scheduled=True)
    measure_statistics(encoder, trainer.images, trainer.machine.device)
    return seconds, augwise.evaluate(encoder, data, protocol="knn", quiet=True).knn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--earlier", metavar="SRC", help="the src folder of an earlier version, to run beside this one")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    contenders = {
        "augwise": partial(by_augwise, data, out),
        "lightly on augwise's network": partial(by_lightly_on_tiny, data),
        "lightly's example": partial(by_lightlys_example, data),
    }
    if arguments.earlier:
        contenders["the earlier augwise"] = partial(by_augwise, data, out / "earlier", source=arguments.earlier)
    print(hardware())
    axes = Figure(figsize=(5.6, 3.4), layout="constrained").subplots()
    for name, train in contenders.items():
        points = [remembered(out / f"{name}, {minutes}.json", partial(train, minutes)) for minutes in MINUTES]
        print(f"{name:<30}", "  ".join(f"{seconds:.0f} s: {knn:.1%}" for seconds, knn in points), flush=True)
        axes.plot([seconds for seconds, _ in points], [100 * knn for _, knn in points], "o-", label=name)
    axes.set(xlabel="seconds of training", ylabel="kNN accuracy, %", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    axes.figure.savefig(out / "accuracy.png", dpi=150)


if __name__ == "__main__":
    main()
