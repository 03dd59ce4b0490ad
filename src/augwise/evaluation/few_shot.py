"""A linear probe from a few labelled images per class, over repeated draws of them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.intervals import Estimate, mean_interval, student
from augwise.classifiers.linear import few_label_probe
from augwise.evaluation.scores import Task
from augwise.views.draw import shuffled

TRIALS = 10
# Fixed, because tuning it would use more labels than the shots.
_PENALTY = 0.1


class FewShotScores(Estimate):
    """The interval is over the draws of labelled images."""

    untrained: float
    trials: int = TRIALS


def few_shot(task: Task, untrained: Task, shots: int) -> FewShotScores:
    """A class with fewer images than `shots` gives all it has."""
    accuracies = trial_accuracies(task, shots)
    low, high = mean_interval(accuracies, student(TRIALS - 1))
    return FewShotScores(
        accuracy=float(accuracies.mean()),
        low=low,
        high=high,
        test_images=len(task.truth),
        untrained=float(trial_accuracies(untrained, shots).mean()),
    )


def support(task: Task, shots: int, trial: int) -> np.ndarray:
    order = shuffled(task.split.fit, f"few-shot/{trial}")
    codes = task.codes[order].numpy()
    return np.concatenate([order[codes == code][:shots] for code in np.unique(codes)])


def trial_accuracies(task: Task, shots: int) -> Tensor:
    draws, queries = (support(task, shots, trial) for trial in range(TRIALS)), task.features[task.split.test]
    probes = (
        few_label_probe(task.features[rows], task.codes[rows], _PENALTY, None, task.recorrelation) for rows in draws
    )
    return torch.tensor([task.share_right(probe.predict(queries)) for probe in probes], dtype=torch.float64)
