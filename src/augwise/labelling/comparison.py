"""Whether another model's embeddings give a better classifier, by cross-validation on the same labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from augwise.classifiers.targets import are_right, as_marks
from augwise.labelling.learner import Guesses

FEWEST_LABELS = 20  # with fewer, one lucky image would decide


@dataclass(frozen=True)
class Comparison:
    labels: int
    accuracy: float  # of the model in use
    rival_accuracy: float
    rival_wins: bool

    @classmethod
    def of(cls, current: Guesses, rival: Guesses) -> Comparison | None:
        """None until enough labels are cross-validated under both.

        The Brier score decides, since it tells two models apart with fewer labels than the accuracy does. The rival
        must lead by a standard error, so that chance does not change the model back and forth.
        """
        own, other = _held_out_scores(current), _held_out_scores(rival)
        shared = sorted(own.keys() & other.keys())
        if len(shared) < FEWEST_LABELS:
            return None
        right, errors = np.array([own[image] for image in shared]).T
        rival_right, rival_errors = np.array([other[image] for image in shared]).T
        gains = errors - rival_errors
        leads = gains.mean() > gains.std(ddof=1) / np.sqrt(len(gains))
        wins = leads and rival_right.sum() >= right.sum()
        return cls(len(shared), float(right.mean()), float(rival_right.mean()), bool(wins))


def _held_out_scores(guesses: Guesses) -> dict[int, tuple[bool, float]]:
    """By image: whether its held-out answer is right, and its Brier score."""
    held_out = guesses.classifier.out_of_fold_
    right = are_right(held_out.logits[:, 0], held_out.targets)
    truth = as_marks(held_out.targets, len(guesses.classes)).float()
    errors = (held_out.probabilities[:, 0] - truth).square().sum(dim=1)
    images = guesses.embedded.images[held_out.rows].tolist()
    return dict(zip(images, zip(right.tolist(), errors.tolist(), strict=True), strict=True))
