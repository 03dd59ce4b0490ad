from __future__ import annotations

import math
from typing import Self

from pydantic import model_validator
from torch import Tensor, nn

from augwise import losses
from augwise.methods.base import Batch
from augwise.methods.momentum import KeyQueue, MomentumMethod, MomentumSettings
from augwise.models.heads import Spaces, mlp
from augwise.views.draw import Draw
from augwise.views.ops import ops_named
from augwise.views.plan import Plan
from augwise.views.policy import Policy


class LooCSettings(MomentumSettings):
    heads: tuple[str, ...] = ("color", "rotate")
    temperature: float = 0.2
    head_width: int = 2048

    @model_validator(mode="after")
    def _heads_have_something_to_tell_apart(self) -> Self:
        shared = {op for name in self.share for op in ops_named(name)}
        for head in self.heads:
            if shared.issuperset(ops_named(head)):
                raise ValueError(f"With --share {head}, the head '{head}' has nothing to learn. Choose other --heads.")
        return self

    def view_count(self) -> int:
        return 2 + len(self.heads)

    def required_ops(self) -> tuple[str, ...]:
        return self.share + self.heads


class LooC(MomentumMethod):
    """MoCo with one more embedding space per head, which stays sensitive to that head's op (Xiao et al. 2021)."""

    Settings = LooCSettings
    settings: LooCSettings

    def build_projector(self) -> nn.Module:
        features = self.encoder.dim // (1 + len(self.encoder.spec.heads))
        heads = [mlp(features, self.settings.head_width, self.settings.head_dim) for _ in range(self.spaces)]
        return Spaces(heads, apart=bool(self.encoder.spec.heads))

    def build_queue(self) -> KeyQueue:
        return KeyQueue(self.settings.queue_size, self.spaces, self.settings.head_dim)

    @property
    def spaces(self) -> int:
        return 1 + len(self.settings.heads)

    def plan(self, policy: Policy, draw: Draw) -> Plan:
        """The views are the query, key 0, then key i, which has the query's parameters for head i's op."""
        plan = super().plan(policy, draw)
        for view, head in enumerate(self.settings.heads, start=2):
            for op in head.split("+"):  # `adapt` gives one head all its ops of colour
                plan = plan.sharing(op, [view])
        return plan

    def loss(self, batch: Batch) -> Tensor:
        queries = self.queries(batch.views[:, :1])[:, 0]  # [image, space, feature]
        keys = self.keys(batch.views[:, 1:]).transpose(1, 2)  # [image, space, key, feature]
        self.enqueue_after_step(keys.diagonal(dim1=1, dim2=2).transpose(1, 2), batch.ids)  # key i to queue i
        queues = self.queue.keys.transpose(0, 1)  # [space, entry, feature]
        return losses.looc(queries, keys, queues, self.settings.temperature, self.queue.owned_by(batch.ids))

    def chance(self, batch_size: int) -> float:
        queue = self.settings.queue_size
        return (math.log(1 + queue) + (self.spaces - 1) * math.log(self.spaces + queue)) / self.spaces
