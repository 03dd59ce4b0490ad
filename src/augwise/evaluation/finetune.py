"""Train a copy of the encoder on the labels, by Nesterov SGD at a learning rate that is chosen on validation images."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from augwise.classifiers.intervals import Estimate
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.scores import Task, mean_per_class
from augwise.models.encoder import Encoder
from augwise.models.statistics import measure_batch_norm
from augwise.progress import Advance
from augwise.training.optimizers import lr_factor
from augwise.views.draw import Draw, shuffled
from augwise.views.policy import Policy
from augwise.views.render import render

LEARNING_RATES = (0.001, 0.01, 0.05, 0.25)
_UNTUNED_LR, _BATCH_SIZE, _WEIGHT_DECAY = 0.01, 64, 1e-4
# No flips and no colour: either may be what the labels are about.
_POLICY = Policy.parse("crop(scale=0.6)")


class FinetuneScores(Estimate):
    mean_per_class: float
    steps: int
    lr: float
    validation: dict[str, float]  # each learning rate's accuracy


def finetune(encoder: Encoder, embedder: Embedder, task: Task, steps: int, lr: float | None = None) -> FinetuneScores:
    split, validation = task.split, {}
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
    """The parameters that are frozen in `encoder` stay frozen."""
    machine, batch_size = embedder.machine, min(_BATCH_SIZE, len(fit))
    epochs = range(math.ceil(steps * batch_size / len(fit)))
    batches = np.concatenate([shuffled(fit, f"finetune/{epoch}") for epoch in epochs])[: steps * batch_size]
    with machine.seeded(0), torch.enable_grad():
        encoder, head = copy.deepcopy(encoder), nn.Linear(encoder.dim, task.classes)
        encoder.family.finish_training(encoder.backbone, None)  # training mode skips what that fitted
        nn.init.zeros_(head.weight)  # a random head's first gradients would only damage the features
        machine.place(network := nn.Sequential(encoder, head).train())
        optimizer = torch.optim.SGD(network.parameters(), peak_lr, 0.9, weight_decay=_WEIGHT_DECAY, nesterov=True)
        scaler = machine.scaler()
        for step, indices in enumerate(batches.reshape(steps, -1)):
            pixels = embedder.images.batch(indices)
            views = render(pixels, _POLICY.sample(Draw(0, step, pixels.shapes), 1), embedder.size, machine.device)
            with machine.autocast():
                loss = cross_entropy(network(views[:, 0]), task.codes[indices].to(machine.device))
            optimizer.param_groups[0]["lr"] = peak_lr * lr_factor(step, steps)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            advance()
    measure_batch_norm(encoder, embedder.images, machine.device)
    return network.eval()
