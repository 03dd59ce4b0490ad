"""Embedding by all the processes of a job.

Rank 0 runs a verb as if it were alone, and sends the others the network and the pixels. So they need neither the
files nor a shared disk, and all that they make ends in rank 0's cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from augwise import distributed
from augwise.device import Machine
from augwise.embeddings.extraction import Extractor, Views, in_threads
from augwise.models.backbones.joined import build_encoder
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.models.weights import load_weights, skipping_init

# A share has this many batches for each core, or for a GPU. It then takes far longer than sending it does.
_BATCHES_PER_SHARE = 8

Value = TypeVar("Value")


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
    return in_threads(embed, views.split(batches * batch_size), processes, cores, extractor.machine)
