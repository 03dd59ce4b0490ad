"""A network's outputs for views of images, batch by batch, with every core and every process of a job at work."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from augwise import distributed
from augwise.data.imageset import evenly_spaced
from augwise.data.pixels import Pixels
from augwise.device import Machine, keep_freed_memory, to_host_later
from augwise.models.backbones.joined import build_encoder
from augwise.models.encoder import Encoder
from augwise.models.framing import ONE_SQUARE, Framing, as_pixels, join_squares, split_squares
from augwise.models.spec import EncoderSpec
from augwise.models.weights import load_weights, skipping_init
from augwise.views.plan import Plan
from augwise.views.render import render

# Small images go in larger batches, to spread the cost of each call.
_PIXELS_PER_BATCH = 256 * 32 * 32
# An accelerator needs this many times more to be kept busy.
_ACCELERATED_BATCHES = 12
# Or so many views, up to this side, if its memory holds a large network's activations and the batches that wait.
_FULL_BATCH, _FULL_BATCH_SIDE = 256, 224
_BYTES_PER_PIXEL = 1000
# Each has two batches waiting on the GPU.
_MOST_RENDERING_THREADS = 8
# Jobs that are handed out for each thread, so that none waits for a slower one.
_JOBS_AHEAD = 2
# Half precision is tried on so many images. Fewer are not worth the trial.
_TRIAL_IMAGES = 64
# Of the spread between the images. Twice this changes 2 in 100 answers of a hard task, and not its accuracy.
_TOLERATED_ERROR = 0.03
WHOLE_IMAGE_REMEDY = "Give a lower --size, or --device cpu (a run continues with --resume)."

Network = Callable[[Tensor], Tensor]
Job = TypeVar("Job")

# A share has this many batches for each core, or for a GPU. It then takes far longer than sending it does.
_BATCHES_PER_SHARE = 8

Value = TypeVar("Value")


@dataclass(frozen=True)
class Views:
    """What a network is to see of the images at `indices`: the views of a `plan`, or one clean or changed view."""

    pixels_of: Callable[[np.ndarray], Pixels]
    indices: np.ndarray
    size: int
    framing: Framing
    plan: Plan | None = None
    change: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def per_image(self) -> int:
        return 1 if self.plan is None else self.plan.shape[1]

    def split(self, step: int) -> Generator[Views, None, None]:
        for first in range(0, len(self), step):
            part = slice(first, first + step)
            yield replace(self, indices=self.indices[part], plan=None if self.plan is None else self.plan[part])

    def packed(self) -> Views:
        """With its own pixels and no others, to be sent to another process."""
        return replace(self, pixels_of=self.pixels_of(self.indices).compact().select, indices=np.arange(len(self)))

    def render(self, device: torch.device) -> Tensor:
        """[image, channel, height, width], or under a plan [image, view, ...]. A strip's squares change alike."""
        pixels, squares = self.pixels_of(self.indices), self.framing.squares
        if self.plan is None:
            clean = self.framing.render(pixels, self.size, device)
            return join_squares(self.change(split_squares(clean, squares)), squares) if self.change else clean
        if squares == ONE_SQUARE:
            return render(pixels, self.plan, self.size, device)
        pixels = as_pixels(split_squares(self.framing.render(pixels, self.size), squares))
        plan = self.plan[np.arange(len(self)).repeat(math.prod(squares))]
        return join_squares(render(pixels, plan, self.size, device), squares)


@dataclass(frozen=True)
class Extractor:
    network: Network
    machine: Machine
    stateless: bool  # several threads may call the network at once
    precision: str = "float32"

    def batch_size(self, views: Views) -> int:
        """In images."""
        pixels = _PIXELS_PER_BATCH
        if self.machine.accelerated:
            full = _FULL_BATCH * min(views.size, _FULL_BATCH_SIDE) ** 2
            pixels = max(pixels * _ACCELERATED_BATCHES, min(full, self.machine.activation_budget() // _BYTES_PER_PIXEL))
        return max(1, pixels // (views.per_image * math.prod(views.framing.squares) * views.size**2))

    def batches(self, views: Views) -> Generator[Tensor, None, None]:
        """Each batch in turn, as float32 on the CPU: [image, feature], or under a plan [image, view, feature]."""
        keep_freed_memory()
        with self.machine.explaining_memory(f"Images of {views.size} px", WHOLE_IMAGE_REMEDY):
            yield from self._on_accelerator(views) if self.machine.accelerated else self._on_cpu(views)

    def whole(self, views: Views) -> Tensor:
        return torch.cat(list(self.batches(views)))

    def in_half_if_harmless(self, views: Views) -> Extractor:
        """In float16, if that moves some of these clean views by little beside the distances between them."""
        if len(views) < _TRIAL_IMAGES:
            return self
        half = replace(self, precision="float16")
        sample = replace(views, indices=evenly_spaced(views.indices, _TRIAL_IMAGES))
        exact = self.whole(sample)
        error = (half.whole(sample) - exact).norm()
        return half if error <= _TOLERATED_ERROR * (exact - exact.mean(dim=0)).norm() else self

    def _on_cpu(self, views: Views) -> Generator[Tensor, None, None]:
        """Each core takes whole batches, from the pixels on. Cores that share a batch keep waiting for each other."""
        step = self.batch_size(views)
        cores = torch.get_num_threads()
        threads = min(cores, max(1, len(views) // step)) if self.stateless else 1

        def embed(batch: Views) -> Tensor:
            inputs = batch.render(self.machine.device)
            return self._collected(inputs, self._forward(inputs).float())

        return in_torch_threads(embed, views.split(step), threads, cores // threads, self.machine)

    def _on_accelerator(self, views: Views) -> Generator[Tensor, None, None]:
        device = self.machine.device
        threads = min(torch.get_num_threads(), _MOST_RENDERING_THREADS) if self.machine.prefetches(True) else 1
        batches = views.split(self.batch_size(views))
        under_way = None
        # The device is given the next batch before the host waits for this one, so it always has work.
        for inputs in in_torch_threads(lambda batch: batch.render(device), batches, threads, 1, self.machine):
            earlier, under_way = under_way, (inputs, to_host_later(self._forward(inputs).float()))
            if earlier:
                yield self._collected(earlier[0], earlier[1]())
        if under_way:
            yield self._collected(under_way[0], under_way[1]())

    def _forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad(), self.machine.inference(self.precision):
            return self.network(inputs.flatten(0, -4)).unflatten(0, inputs.shape[:-3])

    def _collected(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        if self.precision == "float16" and not outputs.isfinite().all():  # its range ends at 65,504
            return replace(self, precision="float32")._forward(inputs).float().cpu()
        return outputs


def in_torch_threads(
    work: Callable[[Job], Tensor], jobs: Iterable[Job], threads: int, cores_each: int, machine: Machine
) -> Generator[Tensor, None, None]:
    """The results in order. Only a few jobs are ahead, so memory stays bounded. With one thread, it is the caller's."""
    if threads == 1:
        yield from map(work, jobs)
        return

    def prepare_thread() -> None:
        machine.make_current()
        torch.get_num_threads()  # a thread's first call of torch takes over the latest number that any thread has set
        torch.set_num_threads(cores_each)

    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, "augwise-embedding", prepare_thread)
    running: deque[Future[Tensor]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > _JOBS_AHEAD * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


# Embedding by all the processes of a job.
#
# Rank 0 runs a verb as if it were alone, and sends the others the network and the pixels. So they need neither the
# files nor a shared disk, and all that they make ends in rank 0's cache.


@dataclass(frozen=True)
class _Share:
    views: Views
    precision: str
    # As it is stored. A process gets it with its first share of these views only.
    encoder: tuple[EncoderSpec, dict[str, Tensor]] | None


def with_helpers(work: Callable[[], Value], machine: Machine) -> Value:
    """Every process calls this. Rank 0 does the work, the others embed for it, and all get its result."""
    encoder = None

    def embed(share: _Share) -> Tensor:
        nonlocal encoder
        if share.encoder:
            spec, weights = share.encoder
            with skipping_init():
                encoder = build_encoder(spec).eval()
            load_weights(encoder.backbone, weights, "rank 0", "Install the same versions on every machine.")
            machine.place(encoder)
        assert encoder is not None
        return Extractor(encoder, machine, True, share.precision).whole(share.views)

    return distributed.run_with_helpers(work, embed)


def shared_batches(extractor: Extractor, encoder: Encoder, views: Views) -> Generator[Tensor, None, None]:
    """As `extractor.batches`. Whichever process is free takes the next share, so a faster one does more."""
    helpers = distributed.helpers()
    spec, weights = encoder.family.stored(encoder.spec, encoder.backbone)
    stored = (spec, {name: tensor.cpu() for name, tensor in weights.items()})

    def embedding_by(ask: distributed.Helper) -> Callable[[Views], Tensor]:
        unsent = [stored]
        return lambda part: ask(_Share(part.packed(), extractor.precision, unsent.pop() if unsent else None))

    free: SimpleQueue[Callable[[Views], Tensor]] = SimpleQueue()
    for process in (extractor.whole, *map(embedding_by, helpers)):
        free.put(process)

    def embed(part: Views) -> Tensor:
        process = free.get()
        try:
            return process(part)
        finally:
            free.put(process)

    processes = 1 + len(helpers)
    cores = torch.get_num_threads()
    batch_size = extractor.batch_size(views)
    most_batches = _BATCHES_PER_SHARE * (1 if extractor.machine.accelerated else cores)
    batches = min(most_batches, math.ceil(len(views) / batch_size / processes))
    return in_torch_threads(embed, views.split(batches * batch_size), processes, cores, extractor.machine)
