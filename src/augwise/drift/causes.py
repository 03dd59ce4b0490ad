"""What changed, in the words that a person would use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from augwise.drift.reference import HARMLESS_COST, ChangeInfo, Reference, predicted_shares
from augwise.drift.statistics import Statistic, channel_columns
from augwise.drift.unfamiliar import FLAGGED_ANYWAY
from augwise.progress import Notice

# How far a statistic must move before a person sees it. These only choose the words.
_VISIBLE = 0.04
_LESS_VISIBLE: dict[int, float] = {
    Statistic.BRIGHTNESS: 0.08,
    Statistic.CONTRAST: 0.15,
    Statistic.GRAIN: 0.08,
    Statistic.DIRECTION: 0.12,
    Statistic.SATURATION: 0.2,
}
# Beside a large change, one under this share of it is mostly its side effect.
_SIDE_EFFECT = 0.3
_MOST_LOOKS = 3
# A class's share is mentioned if it moved this far, and by this many standard errors.
_SHARE_CHANGE = 0.15
_SHARE_ERRORS = 3.0

_FRACTIONS = {
    1 / 20: "slightly",
    1 / 10: "a tenth",
    1 / 5: "a fifth",
    1 / 4: "a quarter",
    1 / 3: "a third",
}
# For a fall of each statistic, and for a rise.
_WORDS = {
    Statistic.CONTRAST: ("lower in contrast", "higher in contrast"),
    Statistic.EDGE_LIGHT: ("darker towards the edges", "darker in the middle"),
    Statistic.LEFT_LIGHT: ("darker on the left", "darker on the right"),
    Statistic.TOP_LIGHT: ("darker at the top", "darker at the bottom"),
    Statistic.SATURATION: ("paler in colour", "more vivid in colour"),
}
# The way in which red, green and blue move.
_CASTS = {
    "redder": (2, -1, -1),
    "greener": (-1, 2, -1),
    "bluer": (-1.5, -0.25, 1.75),
    "yellower": (1, 0.6, -1.6),
    "more purple": (1, -2, 1),
    "more blue-green": (-2, 1.25, 0.75),
}


def looks_of(differences: Tensor, clear: Tensor) -> list[str]:
    """Words that follow "The images are", the clearest first.

    `differences` are those of the mean statistics. `clear` marks those that are beyond chance.
    """
    visible = torch.tensor([_LESS_VISIBLE.get(column, _VISIBLE) for column in range(len(differences))])
    evidence = clear * differences.abs() / visible
    found = {_brightness(float(differences[Statistic.BRIGHTNESS])): float(evidence[Statistic.BRIGHTNESS])}
    for statistic, (fall, rise) in _WORDS.items():
        found[rise if differences[statistic] > 0 else fall] = float(evidence[statistic])

    detail = max(Statistic.SHARPNESS, Statistic.GRAIN, key=lambda statistic: float(evidence[statistic]))
    found["noisier or sharper" if differences[detail] > 0 else "less sharp"] = float(evidence[detail])

    # Blur and noise also change how much detail lies in each direction, if it was uneven.
    if evidence[Statistic.DIRECTION] > evidence[detail]:
        found["turned or streaked"] = float(evidence[Statistic.DIRECTION])

    colours = channel_columns(differences)[0]
    found[_colour(differences[colours], evidence[colours])] = float(evidence[colours].max())

    # Less contrast also evens out the light across an image.
    for statistic in (Statistic.EDGE_LIGHT, Statistic.LEFT_LIGHT, Statistic.TOP_LIGHT):
        if found.get("lower in contrast", 0) > evidence[statistic]:
            found.pop(_WORDS[statistic][bool(differences[statistic] > 0)])

    # Noise and a cast both put colour into an image that had little.
    if found.get("noisier or sharper", 0) >= 1 or evidence[colours].max() >= 1:
        found.pop("more vivid in colour", None)

    least = max(1, min(3, _SIDE_EFFECT * max(found.values())))
    clearest = sorted(found, key=lambda words: -found[words])[:_MOST_LOOKS]
    return [words for words in clearest if found[words] >= least]


def looks_sentence(looks: Sequence[str], subject: str = "The images") -> Notice:
    if looks:
        return Notice("looks", f"{subject} are {_listed(looks)}.")
    return Notice(
        "embeddings",
        f"{subject} do not clearly differ in light, colour or sharpness. The objects, their background, their "
        "position or the files' compression may have changed.",
    )


def frozen(share: float) -> Notice:
    return Notice(
        "frozen", f"{share:.0%} of the images show one and the same frame. The camera may be frozen or covered."
    )


def withstood(looks: Sequence[str], changes: Sequence[ChangeInfo], strengths: Tensor) -> str:
    named = looks or [changes[int(strengths.argmax())].name]
    return f"The images have changed ({_listed(named)}), but the classifier was tested on that and withstood it."


def like_known_change(change: ChangeInfo) -> Notice:
    cost = f"cost {100 * change.cost:.0f} points of accuracy"
    outcome = cost if change.cost > HARMLESS_COST else "it was not shown to withstand"
    return Notice("known-change", f'To the model they look like the tested change "{change.name}", which {outcome}.')


def stronger_than_tested(share: float) -> Notice:
    return Notice("stronger", f"{share:.0%} of the images have changed more strongly than anything that was tested.")


def unfamiliar_share(share: float) -> Notice:
    return Notice("unfamiliar", f"{share:.0%} of the images are unfamiliar, where about {FLAGGED_ANYWAY:.0%} is usual.")


def class_shares(reference: Reference, probabilities: Tensor) -> list[Notice]:
    """A sentence on the class whose share rose most, or else fell most, if that is beyond chance."""
    classes, before, images = reference.info.classes, reference.predicted_shares, len(probabilities)
    if not 0 < len(classes) == probabilities.shape[1]:
        return []
    now = predicted_shares(probabilities)
    pooled = (before + now) / 2
    clear = (now - before).abs() > (_SHARE_ERRORS * (pooled * (1 - pooled) / images).sqrt()).clamp(min=_SHARE_CHANGE)
    if not clear.any():
        return []
    changes = (now - before) * clear
    place = int(changes.argmax() if changes.max() > 0 else changes.argmin())
    sentence = f"The share of images predicted as {classes[place]} went from {before[place]:.0%} to {now[place]:.0%}."
    return [Notice("class-shares", sentence)]


def too_few_new(fewest: int) -> str:
    return f"It takes at least {fewest} different images to check whether they have changed."


def too_few_fitted(fewest: int) -> str:
    return f"Fewer than {fewest} images were fitted on, which is too few to check whether new ones have changed."


def _brightness(difference: float) -> str:
    factor = math.exp(difference)
    if factor > 1.8:
        return f"about {factor:.0f} times as bright"
    if factor > 1.42:
        return "half as bright again"
    if factor < 0.4:
        return "much darker"
    if factor < 0.58:
        return "half as bright"
    fraction = min(_FRACTIONS, key=lambda each: abs(each - abs(factor - 1)))
    return f"{_FRACTIONS[fraction]} {'brighter' if factor > 1 else 'darker'}"


def _colour(differences: Tensor, evidence: Tensor) -> str:
    if len(differences) == 3:
        return max(_CASTS, key=lambda name: float(torch.cosine_similarity(differences, torch.tensor(_CASTS[name]), 0)))
    band = int(evidence.argmax())
    return f"{_brightness(float(differences[band] - differences.median()))} in band {band + 1}"


def _listed(words: Sequence[str]) -> str:
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])}{',' * (len(words) > 2)} and {words[-1]}"
