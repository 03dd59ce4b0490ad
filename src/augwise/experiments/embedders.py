"""Two embeddings that only an experiment probes: a run's projections, and several runs' features side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from augwise.embeddings.embedder import Embedder
from augwise.models.backbones.tiny import Decorrelation
from augwise.models.encoder import Encoder
from augwise.runs.record import RunRecord
from augwise.storage.run import RunFolder
from augwise.storage.tensors import read_tensors


def projecting(embedder: Embedder, run: RunFolder) -> Embedder:
    """The function that the loss aligns: the backbone and its head as training left them, at the last view size."""
    record, (tensors, _) = RunRecord.read(run), read_tensors(run.checkpoint, "checkpoint")
    method = record.recipe.build_method(Encoder(record.encoder))
    method.load_state_dict({name: tensors[f"method/{name}"] for name in method.state_dict()})
    for layer in method.modules():
        if isinstance(layer, Decorrelation):  # a continued run inherits it, though the head has never seen it
            layer.reset()
    embedder.machine.place(network := nn.Sequential(method.encoder, method.projector).eval())
    return replace(embedder, network=network, size=record.recipe.view_sizes[-1])


@dataclass(frozen=True)
class Concatenated(Embedder):
    parts: Sequence[Embedder] = ()

    @classmethod
    def joining(cls, parts: Sequence[Embedder]) -> Embedder:
        def network(images: Tensor) -> Tensor:
            return torch.cat([part.network(images) for part in parts], dim=1)

        first = parts[0]
        return cls(network, first.images, first.size, first.framing, first.machine, first.progress, parts=parts)

    @cached_property
    def few_label_basis(self) -> Tensor | None:
        bases = [basis for part in self.parts if (basis := part.few_label_basis) is not None]
        return torch.block_diag(*bases) if bases else None
