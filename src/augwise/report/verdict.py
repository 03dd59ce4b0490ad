"""Scores in plain words, for the page and the terminal alike."""

from __future__ import annotations

import math
from collections.abc import Mapping

from augwise.classifiers.metrics import wilson
from augwise.evaluation.scores import Accuracy, ColumnScores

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


def change(trained: float, untrained: float, images: float) -> int:
    """+1 or -1 if the difference is outside Newcombe's 95% interval for two shares; else 0."""
    lower, higher = sorted((trained, untrained))
    noise = math.hypot(higher - wilson(higher, images)[0], wilson(lower, images)[1] - lower)
    return 0 if higher - lower <= noise else 1 if trained > untrained else -1


def verdict(columns: Mapping[str, ColumnScores], before: Accuracy | None = None) -> list[str]:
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
        f"{scores.test_images:,} {'cross-validated' if scores.cross_validated else 'test'} images "
        f"by {PROTOCOL_TITLES[protocol]}; an untrained network gets {untrained:.1%}.",
        {
            1: f"That is a gain of {points}, more than sampling noise.",
            0: f"The difference of {points} is within sampling noise. More training or another --policy may help.",
            -1: f"Training lost {points}. The views may erase what tells the classes apart: try a milder --policy.",
        }[change(trained, untrained, scores.evidence)],
    ]
    if scores.pretrained and change(trained, untrained, scores.evidence) < 1:
        sentences[1] = "So the pretrained weights add little on these images. augwise adapt learns what they lack."
    if scores.multilabel and scores.multilabel.auroc is not None:
        sentences = [
            f"Over {len(scores.multilabel.findings)} findings, the mean AUROC is {scores.multilabel.auroc:.3f} and the "
            f"mean average precision {scores.multilabel.average_precision:.3f}.",
            f"The exact set of findings is right for {trained:.1%} by {PROTOCOL_TITLES[protocol]}; an untrained "
            f"network gets {untrained:.1%}.",
        ]
    if before is not None:  # a gain over random weights would be the earlier training's
        sentences[1] = against_start(scores, before)[0]
    for name, other in others:
        trained, untrained = accuracies(other)[protocol]
        effect = ("weakened", "made no clear difference to", "strengthened")[
            1 + change(trained, untrained, other.evidence)
        ]
        sentences.append(f"Training {effect} {name}: {trained:.1%}, against {untrained:.1%} untrained.")
    return sentences


def against_start(scores: ColumnScores, before: Accuracy) -> tuple[str, bool]:
    """A sentence that compares a run with the weights it started from, and whether training made them worse."""
    pairs = {name: (getattr(before, name), getattr(scores, name)) for name in ("knn", "linear")}
    moves = ", and ".join(
        f"from {old:.1%} to {new:.1%} by {PROTOCOL_TITLES[name]}" for name, (old, new) in pairs.items()
    )
    if sum(new - old for old, new in pairs.values()) >= 0:
        return f"From its starting weights the accuracy went {moves}.", False
    clear = any(change(new, old, scores.evidence) < 0 for old, new in pairs.values())
    return (
        f"Training made the starting weights worse{'' if clear else ', though within sampling noise'}: {moves}. "
        "Use them as they are, or try a lower --lr or a milder --policy."
    ), True
