"""Train a copy of the whole encoder on the labels: Nesterov SGD, cosine decay, the rate chosen on validation."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from augwise.embeddings.embedder import Embedder
from augwise.evaluation.intervals import Estimate
from augwise.evaluation.scores import Task, mean_per_class
from augwise.models.encoder import Encoder
from augwise.models.statistics import measure_batch_norm
from augwise.progress import Advance
from augwise.training.optimizers import lr_factor
from augwise.views.draw import Draw, shuffled
from augwise.views.policy import Policy
from augwise.views.render import render

RATES = (0.001, 0.01, 0.05, 0.25)
_UNTUNED_RATE, _BATCH_SIZE, _WEIGHT_DECAY = 0.01, 64, 1e-4
# No flips and no colour: either may be what the labels are about.
_POLICY = Policy.parse("crop(scale=0.6)")


class FinetuneScores(Estimate):
    mean_per_class: float
    steps: int
    lr: float
    validation: dict[str, float]  # each rate's accuracy


def finetune(encoder: Encoder, embedder: Embedder, task: Task, steps: int, lr: float | None = None) -> FinetuneScores:
    split, validation = task.split, {}
    rates = RATES if len(split.tune) and lr is None else ()
    with embedder.progress.task("Fine-tuning", steps * (len(rates) + 1)) as advance:

        def predict(fit: np.ndarray, queries: np.ndarray, rate: float) -> Tensor:
            network = _trained(encoder, embedder, task, fit, rate, steps, advance)
            return replace(embedder, network=network).clean(queries).argmax(dim=1)

        for rate in rates:
            validation[rate] = Estimate.of(predict(split.tune_fit, split.tune, rate) == task.codes[split.tune]).accuracy
        best = max(validation, key=validation.__getitem__, default=lr or _UNTUNED_RATE)
        predictions = predict(split.fit, split.test, best)
    return FinetuneScores.of(
        predictions == task.truth,
        task.group_ids_of(split.test),
        mean_per_class=mean_per_class(predictions, task.truth),
        steps=steps,
        lr=best,
        validation={str(rate): accuracy for rate, accuracy in validation.items()},
    )


def _trained(
    encoder: Encoder, embedder: Embedder, task: Task, fit: np.ndarray, rate: float, steps: int, advance: Advance
) -> nn.Module:
    machine, batch_size = embedder.machine, min(_BATCH_SIZE, len(fit))
    epochs = range(math.ceil(steps * batch_size / len(fit)))
    batches = np.concatenate([shuffled(fit, f"finetune/{epoch}") for epoch in epochs])[: steps * batch_size]
    with machine.seeded(0), torch.enable_grad():
        encoder, head = copy.deepcopy(encoder).requires_grad_(), nn.Linear(encoder.dim, task.classes)
        encoder.family.finish_training(encoder.backbone, None)  # training mode skips what that fitted
        nn.init.zeros_(head.weight)  # a random head's first gradients would only damage the features
        machine.place(network := nn.Sequential(encoder, head).train())
        optimizer = torch.optim.SGD(network.parameters(), rate, 0.9, weight_decay=_WEIGHT_DECAY, nesterov=True)
        scaler = machine.scaler()
        for step, indices in enumerate(batches.reshape(steps, -1)):
            pixels = embedder.images.batch(indices)
            views = render(pixels, _POLICY.sample(Draw(0, step, pixels.shapes), 1), embedder.size, machine.device)
            with machine.autocast():
                loss = cross_entropy(network(views[:, 0]), task.codes[indices].to(machine.device))
            optimizer.param_groups[0]["lr"] = rate * lr_factor(step, steps)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            advance()
    measure_batch_norm(encoder, embedder.images, machine.device)
    return network.eval()
