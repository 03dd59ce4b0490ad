"""Training, embedding and the main path on this machine's best device: python benchmarks/gpu.py [cifar10.npz]

Each figure is added to --out as soon as it is measured. Speed does not depend on what the images show, so they are
generated. With CIFAR-10, it also trains for two minutes with the defaults.
"""

import argparse
import copy
import itertools
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from common import build_trainer, hardware, interleaved, rate, show
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from PIL import Image
from timm.data import ImageDataset, create_transform
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import augwise
from augwise.device import Machine
from augwise.sources import open_catalog
from augwise.training.replay import STEPS_TO_SETTLE

BATCHES_OF_IMAGES = 8
EMBEDDED_SIZE = 224
FILE_SIZE = 128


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


def steps(size, batch_size, seconds, **options):
    """The ceiling replays the step on a ready batch, and so leaves out the views."""
    images = np.random.default_rng(0).integers(0, 256, (BATCHES_OF_IMAGES * batch_size, size, size, 3), np.uint8)
    options |= {"size": size, "view_sizes": (size,), "batch_size": batch_size, "epochs": 100_000}
    trainer = build_trainer(open_catalog(images), **options)
    ready = trainer.batch(0)
    numbers = itertools.count(trainer.recipe.steps // 2)  # by then no weight is frozen

    def on_a_ready_batch(step):
        with trainer.machine.autotuning():
            trainer.learn(ready, step)

    contenders = {
        "augwise": (trainer.step, numbers, STEPS_TO_SETTLE),
        "on a ready batch": (on_a_ready_batch, numbers, 1),
        "lightly": (*lightly_step(trainer, images, size), 2 * os.cpu_count()),  # drains what was fetched ahead
    }
    measures = {name: partial(images_per_second, *each, trainer, seconds) for name, each in contenders.items()}
    found = show("Images a second", interleaved(measures, rounds=2))
    return found | {"replayed": bool(trainer.replay and trainer.replay.replayed)}


def write_files(folder, count):
    """JPEGs of smooth noise, in two classes that differ in colour."""
    random = np.random.default_rng(0)
    for index in range(count):
        coarse = random.integers(0, 180, (16, 16, 3), np.uint8)
        coarse[..., index % 2] += 60
        (folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(coarse).resize((FILE_SIZE, FILE_SIZE), Image.Resampling.BICUBIC)
        picture.save(folder / "ab"[index % 2] / f"{index}.jpg", quality=90)


def seconds_of(work):
    started = time.perf_counter()
    work()
    Machine.choose().synchronize()
    return time.perf_counter() - started


def embedding(model, files, count, work):
    """timm's network has DINOv2-S's architecture, and random weights."""
    machine = Machine.choose()
    encoder = augwise.load(model, size=EMBEDDED_SIZE)
    peer = timm.create_model("vit_small_patch14_dinov2", img_size=EMBEDDED_SIZE, num_classes=0).eval()
    peer.to(machine.device)
    batch_size = min(256, count)

    @torch.no_grad()
    def through(network, batches):
        with machine.inference("float16" if machine.accelerated else "float32"):
            return [network(batch.to(machine.device, non_blocking=True)) for batch in batches]

    def by_augwise(cache):
        os.environ["AUGWISE_CACHE"] = str(work / cache)
        augwise.embed(encoder, files, work / "embeddings.npz", quiet=True)

    by_augwise("warm-up")
    found = {"augwise, from the files": seconds_of(partial(by_augwise, "cache"))}
    # Other weights have no cached embeddings, and find the pixels cached.
    next(encoder.parameters()).data.add_(1e-3)
    found["augwise, from the cache"] = seconds_of(partial(by_augwise, "cache"))

    images = ImageDataset(str(files), transform=create_transform(EMBEDDED_SIZE, crop_pct=1.0, interpolation="bicubic"))
    loader = DataLoader(images, batch_size, num_workers=max(1, os.cpu_count() - 2), pin_memory=machine.accelerated)
    ready = torch.rand(batch_size, 3, EMBEDDED_SIZE, EMBEDDED_SIZE, device=machine.device)
    for network in (peer, encoder.to(machine.device)):
        through(network, [ready])
    found["timm with a DataLoader"] = seconds_of(partial(through, peer, (batch for batch, _ in loader)))
    batches = count // batch_size
    found["the bare network"] = seconds_of(partial(through, encoder, [ready] * batches)) * count / batches / batch_size
    return show("Images a second", {name: [count / seconds] for name, seconds in found.items()})


def main_path(model, files, work, minutes):
    run, table = work / "adapted", work / "predictions.csv"
    classifier = table.with_suffix(".classifier.safetensors")
    verbs = {
        "adapt": partial(augwise.adapt, files, run, from_=model, method="simclr", minutes=minutes, labels="none"),
        "predict": partial(augwise.predict, run, files, table),
        "export": partial(augwise.export, run, work / "classifier.onnx", classifier=classifier),
    }
    return show("Seconds", {name: [seconds_of(partial(verb, quiet=True))] for name, verb in verbs.items()}, digits=1)


def two_minutes(cifar10, work):
    result = augwise.train(cifar10, work / "trained", policy="standard", minutes=2)
    return {"epochs": result.epochs, "seconds": result.train_seconds, "knn": result.knn, "linear": result.linear}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", nargs="?")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--model", default="hf:facebook/dinov2-small", help="DINOv2-S, or a folder that holds it")
    parser.add_argument("--batch-size", type=int, help="in place of each network's own, for a small device")
    parser.add_argument("--images", type=int, default=9600, help="to embed")
    parser.add_argument("--minutes", type=float, help="of adapt")
    parser.add_argument("--seconds", type=float, default=2, help="of each timing of steps")
    given = parser.parse_args()
    figures = {"hardware": hardware(), "augwise": augwise.__version__}

    def record(name, measure):
        print(f"\n== {name}")
        figures[name] = measure()
        given.out.write_text(json.dumps(figures, indent=2))

    def timed_steps(size, batch_size, **options):
        return partial(steps, size, given.batch_size or batch_size, given.seconds, **options)

    print(figures["hardware"])
    record("tiny at 32 px", timed_steps(32, 512, backbone="tiny"))
    record("ResNet-18 at 32 px", timed_steps(32, 512, backbone="resnet18", optimizer="sgd"))
    record("the same under Muon", timed_steps(32, 512, backbone="resnet18", optimizer="muon"))
    record("DINOv2-S at 112 px", timed_steps(112, 64, init=given.model))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_files(work / "files", given.images)
        record("embedding", partial(embedding, given.model, work / "files", given.images, work))
        record("the main path", partial(main_path, given.model, work / "files", work, given.minutes))
        if given.cifar10:
            record("two minutes on CIFAR-10", partial(two_minutes, given.cifar10, work))


if __name__ == "__main__":
    main()
