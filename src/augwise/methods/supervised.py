"""Learning from given targets. These are no methods of `train`, whose scores rely on training never seeing a label."""

from __future__ import annotations

import math

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from augwise.data.imageset import NO_LABEL
from augwise.methods.base import Batch, ManyViewSettings, Method
from augwise.models.encoder import Encoder


class Supervised(Method):
    """A linear head learns the classes `codes` [image], together with the encoder."""

    codes: Tensor

    def __init__(self, encoder: Encoder, codes: Tensor, classes: int) -> None:
        super().__init__(encoder, ManyViewSettings(views=1, head_dim=classes))
        self.register_buffer("codes", codes, persistent=False)

    def build_projector(self) -> nn.Module:
        head = nn.Linear(self.encoder.dim, self.settings.head_dim)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)  # a random head's first gradients would only damage the features
        return head

    def loss(self, batch: Batch) -> Tensor:
        logits = self.project(batch.views)[:, 0]
        return cross_entropy(logits.float(), self.codes[batch.ids], ignore_index=NO_LABEL)

    def chance(self, batch_size: int) -> float:
        return math.log(self.settings.head_dim)


class Distillation(Method):
    """The encoder learns to give another model's embeddings, `targets` [image, feature]."""

    targets: Tensor

    def __init__(self, encoder: Encoder, targets: Tensor) -> None:
        super().__init__(encoder, ManyViewSettings(views=1))
        self.register_buffer("targets", targets, persistent=False)

    def build_projector(self) -> nn.Module:
        return nn.Identity()

    def loss(self, batch: Batch) -> Tensor:
        embeddings = self.project(batch.views)[:, 0]
        return 1 - cosine_similarity(embeddings.float(), self.targets[batch.ids]).mean()

    def chance(self, batch_size: int) -> float:
        return 1.0
