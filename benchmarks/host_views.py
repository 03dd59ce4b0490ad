"""What the views of a step cost the host of a GPU, without one: PYTHONPATH=tests python benchmarks/host_views.py

The host draws a plan, packs it, sends it and launches kernels. The time until it sends is measured. The calls are
counted on the tests' simulated device, which has no Triton, whose fused kernels would make them fewer.
"""

import time
from contextlib import suppress
from unittest import mock

import numpy as np
from common import build_trainer, hardware, show
from simulated_device import counts

from augwise.device import Machine, keep_freed_memory
from augwise.sources import open_catalog

BATCH, SIZE, STEPS, ROUNDS = 512, 32, 16, 20


def milliseconds_until_sent(loader, step):
    with mock.patch("augwise.views.renderers.torch.transfer.to_device", side_effect=InterruptedError):
        started = time.thread_time()
        with suppress(InterruptedError):
            loader.take(step)
        return 1000 * (time.thread_time() - started)


def build_loader():
    images = np.random.default_rng(0).integers(0, 256, (STEPS * BATCH, SIZE, SIZE, 3), np.uint8)
    options = {"backbone": "tiny", "size": SIZE, "view_sizes": (SIZE,), "batch_size": BATCH, "epochs": 100}
    with mock.patch.object(Machine, "activation_budget", return_value=1 << 30):
        return build_trainer(open_catalog(images), device="sim", precision="float32", **options).loader


if __name__ == "__main__":
    print(hardware())
    keep_freed_memory()
    loader = build_loader()
    assert len(loader._steps_with(0)) == STEPS
    milliseconds = [milliseconds_until_sent(loader, STEPS * number) / STEPS for number in range(ROUNDS)]
    counts.clear()
    with mock.patch.object(Machine, "prefetches", return_value=False):
        loader.take(0)
    figures = {"milliseconds until they are sent": milliseconds, "calls of the device": [counts.total() / STEPS]}
    show(f"A step of {BATCH} images, with two views of each", figures, digits=2)
