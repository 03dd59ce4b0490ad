"""Learning from given targets. These are no methods of `train`, whose scores rely on training never seeing a label."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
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


class TwoViews(Method):
    """A `head` and the encoder learn `marks` [image, class] from two views of each image.

    With `worst`, only the view with the higher loss is learnt from, which is ArCL's rule. Else both count alike.
    `losses` gives one for each row of logits [..., image, class], against the marks.
    """

    marks: Tensor
    must_spread = False  # two classes, or a number, need only one direction

    def __init__(
        self, encoder: Encoder, head: nn.Module, marks: Tensor, losses: Callable[[Tensor, Tensor], Tensor], worst: bool
    ) -> None:
        super().__init__(encoder, ManyViewSettings(views=2))
        self.projector = head
        self.register_buffer("marks", marks, persistent=False)
        self.losses = losses
        self.worst = worst

    def build_projector(self) -> nn.Module:
        return nn.Identity()

    def loss(self, batch: Batch) -> Tensor:
        views, marks = batch.views, self.marks[batch.ids]
        if self.worst:
            with torch.no_grad():  # so the backward pass is spent on one view
                harder = self._by_view(views, marks).argmax(dim=0)
            torch.clear_autocast_cache()  # its copies of the weights lack gradients
            views = views[torch.arange(len(views), device=views.device), harder][:, None]
        return self._by_view(views, marks).mean()

    def _by_view(self, views: Tensor, marks: Tensor) -> Tensor:
        """[view, image]"""
        return self.losses(self.project(views).float().transpose(0, 1), marks)

    def chance(self, batch_size: int) -> float:
        return float(self.losses(torch.zeros_like(self.marks), self.marks).mean())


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
