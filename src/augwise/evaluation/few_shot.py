"""A classifier from a few labelled images per class, over repeated draws of them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.intervals import Estimate, mean_interval, student
from augwise.evaluation.learners import Learner, ShippedClassifier
from augwise.evaluation.scores import Task
from augwise.views.draw import shuffled

TRIALS = 10


class FewShotScores(Estimate):
    """The interval is over the draws of labelled images."""

    untrained: float
    trials: int = TRIALS


def few_shot(trained: ShippedClassifier, untrained: ShippedClassifier, shots: int) -> FewShotScores:
    """A class with fewer images than `shots` gives all it has."""
    accuracies = trial_accuracies(trained.task, trained, shots)
    low, high = mean_interval(accuracies, student(TRIALS - 1))
    return FewShotScores(
        accuracy=float(accuracies.mean()),
        low=low,
        high=high,
        test_images=len(trained.task.truth),
        untrained=float(trial_accuracies(untrained.task, untrained, shots).mean()),
    )


def support(task: Task, shots: int, trial: int) -> np.ndarray:
    order = shuffled(task.split.fit, f"few-shot/{trial}")
    codes = task.codes[order].numpy()
    return np.concatenate([order[codes == code][:shots] for code in np.unique(codes)])


def trial_accuracies(task: Task, learner: Learner, shots: int) -> Tensor:
    queries = task.features[task.split.test]
    predictors = (learner.from_few(support(task, shots, trial)) for trial in range(TRIALS))
    return torch.tensor([task.share_right(predict(queries)) for predict in predictors], dtype=torch.float64)
