"""Train a copy of the encoder on the labels, by Nesterov SGD at a learning rate that is chosen on validation images."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from augwise.classifiers.metrics import Estimate
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.scores import Task, mean_per_class
from augwise.methods.supervised import Supervised
from augwise.models.encoder import Encoder
from augwise.models.statistics import measure_batch_norm
from augwise.progress import Advance
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy

LEARNING_RATES = (0.001, 0.01, 0.05, 0.25)
_UNTUNED_LR = 0.01  # for when there are no validation images to choose by
_BATCH_SIZE = 64
_WEIGHT_DECAY = 1e-4
# No flips and no colour: either may be what the labels are about.
_POLICY = Policy.parse("crop(scale=0.6)")


class FinetuneScores(Estimate):
    mean_per_class: float
    steps: int
    lr: float
    validation: dict[str, float]  # each learning rate's accuracy


def finetune(encoder: Encoder, embedder: Embedder, task: Task, steps: int, lr: float | None = None) -> FinetuneScores:
    split = task.split
    validation: dict[float, float] = {}
    candidates = LEARNING_RATES if len(split.tune) and lr is None else ()
    with embedder.progress.task("Fine-tuning", steps * (len(candidates) + 1)) as advance:

        def predict(fit: np.ndarray, queries: np.ndarray, peak_lr: float) -> Tensor:
            network = _trained(encoder, embedder, task, fit, peak_lr, steps, advance)
            return replace(embedder, network=network).clean(queries).argmax(dim=1)

        for peak_lr in candidates:
            correct = predict(split.tune_fit, split.tune, peak_lr) == task.codes[split.tune]
            validation[peak_lr] = Estimate.of(correct).accuracy
        best = max(validation, key=validation.__getitem__, default=lr or _UNTUNED_LR)
        predictions = predict(split.fit, split.test, best)
    return FinetuneScores.of(
        predictions == task.truth,
        task.group_ids_of(split.test),
        mean_per_class=mean_per_class(predictions, task.truth),
        steps=steps,
        lr=best,
        validation={str(peak_lr): accuracy for peak_lr, accuracy in validation.items()},
    )


def _trained(
    encoder: Encoder, embedder: Embedder, task: Task, fit: np.ndarray, peak_lr: float, steps: int, advance: Advance
) -> nn.Module:
    """From images to logits. The parameters that are frozen in `encoder` stay frozen."""
    encoder = copy.deepcopy(encoder)
    encoder.spec = encoder.spec.model_copy(update={"fixed_statistics": False})  # they are measured again below
    encoder.family.finish_training(encoder.backbone, None)  # training mode skips what that fitted
    recipe = Recipe(
        method="supervised",
        method_settings={},
        policy=str(_POLICY),
        view_sizes=(embedder.size,),
        batch_size=min(_BATCH_SIZE, len(fit)),
        steps=steps,
        optimizer="nesterov",
        lr=peak_lr,
        weight_decay=_WEIGHT_DECAY,
        seed=0,
    )
    with embedder.machine.seeded(0):
        method = Supervised(encoder, task.codes, task.classes)
    trainer = Trainer(method, embedder.images, recipe, embedder.machine, fit)
    with torch.enable_grad():
        for step in range(steps):
            trainer.step(step)
            advance()
    measure_batch_norm(encoder, embedder.images, embedder.machine.device)
    return nn.Sequential(encoder, method.projector).eval()
