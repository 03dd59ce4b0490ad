"""Settle a few policies by short real training of `tiny`, dropping the worse half at each of three stages."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch

from augwise.advice.results import Trial
from augwise.advice.scoring import Column
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.knn import Folded
from augwise.models.statistics import measure_statistics, tiny_spec, untrained_encoder
from augwise.progress import Progress
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy

STAGES = (160, 320, 500)  # the steps after which the worse half is dropped
_BATCH_SIZE = 64


def verify(
    policies: Mapping[str, Policy],
    images: ImageSet,
    column: Column,
    size: int,
    seed: int,
    machine: Machine,
    progress: Progress,
) -> list[Trial]:
    """The winner first. All start from the same weights, and see the same images in the same order."""
    start = untrained_encoder(tiny_spec(images, size, seed), images)
    count = len(images.training_indices)
    options, trainers = Options(batch_size=min(_BATCH_SIZE, count), seed=seed), {}
    for name, policy in policies.items():
        recipe = choose_recipe(options, policy, start, count, machine, progress).model_copy(
            update={"steps": STAGES[-1]}
        )
        trainers[name] = Trainer(copy.deepcopy(start), images, recipe, machine)
    fields = [max(min(2, len(policies)), math.ceil(len(policies) / 2**stage)) for stage in range(len(STAGES))]
    trials: dict[str, Trial] = {}
    with progress.task("Verifying", int(np.diff((0, *STAGES)) @ fields)) as advance:
        running = list(policies)
        for first, last, field in zip((0, *STAGES), STAGES, fields, strict=False):
            for name in (running := running[:field]):
                for step in range(first, last):
                    trainers[name].step(step)
                    advance()
                trials[name] = Trial(policy=name, steps=last, knn=cross_validated_knn(trainers[name], column))
            running.sort(key=lambda name: -trials[name].knn)
    return sorted(trials.values(), key=lambda trial: (-trial.steps, -trial.knn))


def cross_validated_knn(trainer: Trainer, column: Column) -> float:
    encoder, codes = copy.deepcopy(trainer.method.encoder), torch.from_numpy(column.codes)
    measure_statistics(encoder, trainer.images, trainer.machine.device)
    features = Embedder.of(encoder, trainer.images, trainer.machine, Progress(quiet=True), False).features[column.rows]
    return float((Folded(features, codes, column.group_ids).predictions("knn") == codes[:, None]).double().mean())
