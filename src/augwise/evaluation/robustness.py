"""A classifier that was fitted on clean images, on corrupted test images."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from augwise.classifiers.intervals import Estimate
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.corruptions import GROUPS, SEVERITIES, SUITE, corrupt
from augwise.evaluation.learners import Learner
from augwise.evaluation.scores import Task
from augwise.views.draw import shuffled

_MOST_IMAGES = 1000


class GroupScores(Estimate):
    severities: list[float]
    corruptions: dict[str, list[float]]  # each by severity


class CorruptionScores(Estimate):
    """`accuracy` is the mean over all corruptions and severities; `clean` is of the same images unchanged."""

    suite: str
    clean: float
    groups: dict[str, GroupScores]


def corruption(embedder: Embedder, task: Task, learner: Learner, sample: int | None) -> CorruptionScores:
    test = shuffled(task.split.test, "corruption")[: sample or _MOST_IMAGES]
    random = torch.Generator().manual_seed(0)
    predict = learner.clean
    groups = {}
    everything = []

    def right(features: Tensor) -> Tensor:
        return predict(features) == task.codes[test]

    total = len(test) * len(SEVERITIES) * sum(map(len, GROUPS.values()))
    with embedder.progress.task("Corrupting", total) as advance:
        for group, corruptions in GROUPS.items():
            changes = [
                partial(corrupt, corruption=kind, level=level, random=random)
                for kind, levels in corruptions.items()
                for level in levels
            ]
            correct = torch.stack([right(embedder.clean(test, advance, change)) for change in changes], dim=1)
            table = correct.double().mean(dim=0).view(len(corruptions), -1)  # [corruption, severity]
            by_name = {kind.__name__: row for kind, row in zip(corruptions, table.tolist(), strict=True)}
            groups[group] = GroupScores.of(
                correct, task.group_ids_of(test), severities=table.mean(dim=0).tolist(), corruptions=by_name
            )
            everything.append(correct)
    clean = Estimate.of(right(task.features[test])).accuracy
    return CorruptionScores.of(
        torch.cat(everything, dim=1), task.group_ids_of(test), suite=SUITE, clean=clean, groups=groups
    )
