"""Scores in plain words, for the page and the terminal alike."""

from __future__ import annotations

import math
from collections.abc import Mapping

from augwise.evaluation.intervals import wilson
from augwise.evaluation.scores import ColumnScores

PROTOCOL_TITLES = {
    "knn": "nearest neighbours",
    "linear": "linear probe",
    "centers": "nearest class centre",
    "top5": "linear probe, top 5",
    "mean_per_class": "linear probe, mean per class",
}


def accuracies(scores: ColumnScores) -> dict[str, tuple[float, float]]:
    """For each protocol that was run: (this encoder, the untrained network)."""
    pairs = {name: (getattr(scores, name), getattr(scores.untrained, name)) for name in PROTOCOL_TITLES}
    if scores.mean_per_class is not None and math.isclose(scores.mean_per_class, scores.linear or 0):
        del pairs["mean_per_class"]  # the classes are balanced
    return {name: pair for name, pair in pairs.items() if pair[0] is not None}


def change(trained: float, untrained: float, images: int) -> int:
    """+1 or -1 if the difference is outside Newcombe's 95% interval for two shares; else 0."""
    lower, higher = sorted((trained, untrained))
    noise = math.hypot(higher - wilson(higher, images)[0], wilson(lower, images)[1] - lower)
    return 0 if higher - lower <= noise else 1 if trained > untrained else -1


def verdict(columns: Mapping[str, ColumnScores]) -> list[str]:
    """The headline first. The first column is the target."""
    if not columns:
        return [
            "There are no labels to score against, so no accuracy is claimed.",
            "Judge the encoder by its nearest neighbours: they should be alike in the way that you care about.",
        ]
    (target, scores), *others = columns.items()
    protocol, (trained, untrained) = next(iter(accuracies(scores).items()))
    points = f"{abs(trained - untrained) * 100:.1f} points"
    sentences = [
        f"The encoder gets the {'class' if target == 'label' else target} right for {trained:.1%} of "
        f"{scores.test_images:,} test images by {PROTOCOL_TITLES[protocol]}; "
        f"the same network untrained gets {untrained:.1%}.",
        {
            1: f"That is a gain of {points}, more than sampling noise.",
            0: f"The difference of {points} is within sampling noise. More training or another --policy may help.",
            -1: f"Training lost {points}. The views may erase what tells the classes apart: try a milder --policy.",
        }[change(trained, untrained, scores.test_images)],
    ]
    for name, other in others:
        trained, untrained = accuracies(other)[protocol]
        effect = ("weakened", "made no clear difference to", "strengthened")[
            1 + change(trained, untrained, other.test_images)
        ]
        sentences.append(f"Training {effect} {name}: {trained:.1%}, against {untrained:.1%} untrained.")
    return sentences
