"""`embed` beside the bare network, transformers' pipeline and timm: python benchmarks/embedding.py DATA

DATA is a folder of images. All four run DINOv2-S at 224 px in float32, on every core. Each is timed once its model is
loaded, from the files to the embeddings, and `embed` starts with an empty cache. The bare network reads no file: it is
one process on each core, fed ready-made batches. timm's network has the same architecture, and random weights.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from common import hardware, interleaved, show
from timm.data import ImageDataset, create_transform

import augwise
from augwise.device import Machine, keep_freed_memory
from augwise.sources import open_catalog

NAME = "facebook/dinov2-small"
SIZE = 224
PEER_BATCH_SIZE = 16
BARE_BATCH_SIZE = 4


def per_second(count, work):
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def run_bare(count, start, seconds):
    """Under augwise's own settings for the allocator and for matrix products, so that it is a ceiling."""
    torch.set_num_threads(1)
    keep_freed_memory()
    encoder = augwise.load(f"hf:{NAME}")
    batch = torch.rand(BARE_BATCH_SIZE, 3, SIZE, SIZE)
    with torch.no_grad(), Machine.choose("cpu").inference():
        encoder(batch)
        start.wait()
        started = time.perf_counter()
        for _ in range(count // BARE_BATCH_SIZE):
            encoder(batch)
        seconds.put(time.perf_counter() - started)


def bare(count):
    context = multiprocessing.get_context("spawn")
    cores = torch.get_num_threads()
    each = count // cores // BARE_BATCH_SIZE * BARE_BATCH_SIZE
    start, seconds = context.Barrier(cores), context.Queue()
    processes = [context.Process(target=run_bare, args=(each, start, seconds)) for _ in range(cores)]
    for process in processes:
        process.start()
    return sum(each / seconds.get() for _ in processes)


def by_augwise(encoder, folder, count):
    with tempfile.TemporaryDirectory() as home:
        os.environ["AUGWISE_CACHE"] = f"{home}/cache"
        return per_second(count, partial(augwise.embed, encoder, folder, f"{home}/e.npz", device="cpu", quiet=True))


def by_pipeline(pipeline, files):
    return per_second(len(files), partial(pipeline, list(map(str, files)), batch_size=PEER_BATCH_SIZE, pool=True))


@torch.inference_mode()
def by_timm(model, folder):
    images = ImageDataset(str(folder), transform=create_transform(SIZE, crop_pct=1.0, interpolation="bicubic"))
    loader = torch.utils.data.DataLoader(images, PEER_BATCH_SIZE, num_workers=1)
    return per_second(len(images), lambda: [model(batch) for batch, _ in loader])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(hardware())
    chosen = np.random.default_rng(0).permutation(open_catalog(given.data).ids)[: given.images]
    pipeline = transformers.pipeline("image-feature-extraction", NAME, device="cpu")
    model = timm.create_model("vit_small_patch14_dinov2", img_size=SIZE, num_classes=0).eval()
    with tempfile.TemporaryDirectory() as folder:
        files = [
            shutil.copyfile(given.data / path, Path(folder, f"{number}{Path(path).suffix}"))
            for number, path in enumerate(chosen)
        ]
        contenders = {
            "augwise embed": partial(by_augwise, augwise.load(f"hf:{NAME}"), folder, len(files)),
            "the bare network": partial(bare, len(files)),
            "transformers' pipeline": partial(by_pipeline, pipeline, files),
            "timm with a DataLoader": partial(by_timm, model, folder),
        }
        ours, ceiling, *_ = show("Images a second", interleaved(contenders, given.rounds), digits=1).values()
    print(f"  {ours / ceiling:.0%} of the bare network")


if __name__ == "__main__":
    main()
