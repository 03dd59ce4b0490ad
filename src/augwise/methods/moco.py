from __future__ import annotations

from torch import Tensor

from augwise import losses
from augwise.methods.base import Batch
from augwise.methods.momentum import MomentumMethod, MomentumSettings


class MoCo(MomentumMethod):
    """Each view picks its partner's key, made by a slow copy, from a queue of old keys (He et al. 2020)."""

    Settings = MomentumSettings

    def loss(self, batch: Batch) -> Tensor:
        queries, keys = self.queries(batch.views), self.keys(batch.views)  # [image, view, feature]
        ids = batch.ids.repeat_interleave(2)
        self.enqueue_after_step(keys.flatten(0, 1), ids)
        partners = keys.flip(1).flatten(0, 1)
        return losses.info_nce(
            queries.flatten(0, 1), partners, self.queue.keys, self.settings.temperature, self.queue.owned_by(ids)
        )
