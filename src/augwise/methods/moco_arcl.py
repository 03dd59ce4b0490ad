from __future__ import annotations

import torch
from torch import Tensor

from augwise import losses
from augwise.methods.arcl import least_similar
from augwise.methods.base import Batch, ManyViewSettings
from augwise.methods.momentum import MomentumMethod, MomentumSettings


class MoCoArCL(MomentumMethod):
    """MoCo whose positive is each image's least similar query and key, of different views (Zhao et al. 2023)."""

    class Settings(MomentumSettings, ManyViewSettings):
        views: int = 4

    def loss(self, batch: Batch) -> Tensor:
        queries, keys = self.queries(batch.views), self.keys(batch.views)  # [image, view, feature]
        images = torch.arange(len(keys), device=keys.device)
        query, key = least_similar(queries, keys).unbind(dim=1)
        # The first view's key, since the worst ones are no fair sample of the views.
        self.enqueue_after_step(keys[:, 0], batch.ids)
        own = self.queue.owned_by(batch.ids)
        return losses.info_nce(
            queries[images, query], keys[images, key], self.queue.keys, self.settings.temperature, own
        )
