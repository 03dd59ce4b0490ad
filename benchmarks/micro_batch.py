"""The peak memory of one training step, by micro-batch: python benchmarks/micro_batch.py DATA/flowers"""

import multiprocessing
import resource
import sys

import torch
from common import build_trainer, hardware

from augwise.sources import open_catalog, sample_catalog


def step(data, micro_batch):
    options = {"backbone": "resnet18", "size": 96, "batch_size": 256, "micro_batch": micro_batch}
    trainer = build_trainer(sample_catalog(open_catalog(data), 256), **options)
    before = peak(trainer.machine.device)
    trainer.step(0)
    after = peak(trainer.machine.device)
    print(f"--micro-batch {micro_batch}: {before / 1e9:.2f} GB before the step, {after / 1e9:.2f} GB in it")


def peak(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    print(hardware(), flush=True)
    for size in (None, 64, 16):  # each in a new process, since a peak never falls
        process = multiprocessing.get_context("spawn").Process(target=step, args=(sys.argv[1], size))
        process.start()
        process.join()
