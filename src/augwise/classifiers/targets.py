"""What is the same for one class per image and for several findings per image.

`targets` are class numbers [image], or booleans [image, finding].
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from augwise.data.imageset import NO_LABEL, Findings, ImageSet, Labels


def labelled_rows(labels: Labels | Findings | None, without: np.ndarray | None = None) -> np.ndarray:
    if labels is None:
        return np.zeros(0, np.int64)
    rows = np.flatnonzero(labels.known if isinstance(labels, Findings) else labels.codes != NO_LABEL)
    return rows if without is None else np.setdiff1d(rows, without)


def labels_of(images: ImageSet, multilabel: bool = False) -> Labels | Findings | None:
    """For a `multilabel` classifier, a table in which no image has two findings still holds findings."""
    if images.findings is None and images.target is not None and multilabel:
        codes = images.target.codes
        present = codes[:, None] == np.arange(len(images.target.classes))
        return Findings(images.target.classes, present, codes != NO_LABEL)
    return images.findings or images.target


def own_test(images: ImageSet) -> np.ndarray:
    """The user's test split, which is only ever scored. One that augwise held out is learnt from like any other."""
    return np.flatnonzero((images.splits == "test") & (not images.held_out))


def classes_among(labels: Labels | Findings, rows: np.ndarray) -> list[str]:
    """Those that occur in these rows, in their own order."""
    if isinstance(labels, Findings):
        codes = np.flatnonzero(labels.present[rows].any(axis=0))
    else:
        codes = np.unique(labels.codes[rows])
    return [labels.classes[code] for code in codes]


def targets_of(labels: Labels | Findings, rows: np.ndarray, classes: list[str]) -> Tensor:
    """In the order of `classes`. A label that is not among them becomes -1, and such a finding is left out."""
    place_of = {name: place for place, name in enumerate(classes)}
    places = np.array([place_of.get(name, NO_LABEL) for name in labels.classes], np.int64)
    if isinstance(labels, Labels):
        return torch.from_numpy(places[labels.codes[rows]])
    present = np.zeros((len(rows), len(classes)), bool)
    shared = places != NO_LABEL
    present[:, places[shared]] = labels.present[rows][:, shared]
    return torch.from_numpy(present)


def differ(targets: Tensor) -> bool:
    return bool((targets != targets[:1]).any())


def strata(targets: Tensor) -> np.ndarray:
    """[image]: its class, or its rarest finding. Folds that share these out evenly leave no class out."""
    if targets.ndim == 1:
        return targets.numpy()
    rarity = targets / targets.sum(dim=0).clamp(min=1)
    return ((rarity.argmax(dim=1) + 1) * targets.any(dim=1)).numpy()


def as_marks(answers: Tensor, class_count: int) -> Tensor:
    """Booleans [..., class], from class numbers [...] or from such booleans."""
    return answers if answers.dtype == torch.bool else answers[..., None] == torch.arange(class_count)


def probabilities_of(logits: Tensor, multilabel: bool) -> Tensor:
    return logits.sigmoid() if multilabel else logits.softmax(dim=-1)


def answers_of(logits: Tensor, multilabel: bool) -> Tensor:
    return logits > 0 if multilabel else logits.argmax(dim=-1)


def are_right(logits: Tensor, targets: Tensor) -> Tensor:
    """[..., image], from `logits` [..., image, class]. Of several findings, every one must be right."""
    if targets.ndim == 2:
        return ((logits > 0) == targets).all(dim=-1)
    return logits.argmax(dim=-1) == targets


def confidence_of(probabilities: Tensor, multilabel: bool) -> Tensor:
    """The probability that the likeliest answer is wholly right."""
    if multilabel:
        return probabilities.maximum(1 - probabilities).prod(dim=-1)
    return probabilities.amax(dim=-1)


def log_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """[..., image], from `logits` [..., image, class]."""
    if targets.ndim == 2:
        smoothed = targets * (1 - smoothing) + smoothing / 2
        return (softplus(logits) - logits * smoothed).sum(dim=-1)
    own = logits[..., torch.arange(len(targets)), targets]
    return logits.logsumexp(dim=-1) - (1 - smoothing) * own - smoothing * logits.mean(dim=-1)


def taking_turns(classes: np.ndarray) -> np.ndarray:
    """The places in `classes` [row]: the first of each class, then the second of each, and so on."""
    by_class = classes.argsort(kind="stable")
    turns = np.empty(len(classes), np.int64)
    turns[by_class] = np.arange(len(classes)) - classes[by_class].searchsorted(classes[by_class])
    return turns.argsort(kind="stable")
