"""The policies that the advisor searches, and how."""

from __future__ import annotations

from collections.abc import Callable

from augwise.views.ops import OPS
from augwise.views.policy import Policy, suited, without

# Each op's settings, from mild to strong. An op that is not listed, such as a user's, has its defaults alone.
_LEVELS = {
    "crop": ("scale=0.6", "scale=0.4", "scale=0.2", "scale=0.08"),
    "tilt": ("degrees=15", "degrees=180"),
    "jitter": ("strength=0.125", "strength=0.25", "strength=0.5", "strength=1"),
}
COMMON_OPS = ("gray", "jitter", "crop", "flip", "blur", "rotate")
STANDARD = Policy.parse("standard")
# For images that nothing is known about. It keeps colour and detail, which medical, satellite and industrial images
# need, and in short runs it was the best policy on satellite images and flowers.
SAFEST = Policy.parse("crop(scale=0.2)+jitter(strength=0.125)")
# Colour is kept by dropping gray and easing jitter together, which no single move may find.
_COLOUR_KEEPING = Policy.parse("crop(scale=0.2)+flip+jitter(strength=0.125)")
MOST_POLICIES = 70


def searched_ops() -> list[str]:
    """All but JPEG, whose blocks the proxy model's shrunk images are too small to show."""
    return [op for op in OPS if op != "jpeg"]


def levels(op: str) -> list[str]:
    return [f"{op}({setting})" for setting in _LEVELS.get(op, ("",))]


def with_term(policy: Policy, term: str) -> Policy:
    """The op that `term` spells takes the place of the policy's own."""
    (op,) = Policy.parse(term).ops
    return Policy.parse(f"{without(policy, op.name)}+{op}")


def search(score: Callable[[Policy], float], channels: int) -> Policy:
    """Change one op at a time, for as long as that helps and `MOST_POLICIES` allows."""
    scores: dict[Policy, float] = {}

    def best_of(policies: list[Policy]) -> Policy:
        for policy in policies:
            if policy not in scores and len(scores) < MOST_POLICIES:
                scores[policy] = score(policy)
        return max(scores, key=scores.__getitem__)

    best, previous = best_of([suited(start, channels) for start in (STANDARD, _COLOUR_KEEPING)]), None
    while best != previous:
        previous = best
        for op in dict.fromkeys([*COMMON_OPS, *searched_ops()]):
            if channels in OPS[op].channels:
                best = best_of([without(best, op), *(with_term(best, term) for term in levels(op))])
        if any(op.name == "gray" for op in best.ops):
            # Mild jitter can do the work of gray and keep the colour, but neither half of that swap gains alone.
            best = best_of([with_term(without(best, "gray"), term) for term in levels("jitter")[:2]])
    return best


def every_op(channels: int) -> Policy:
    """Each at a setting that the search tries."""
    return suited(Policy.parse("+".join([*(op for op in searched_ops() if op != "crop"), "crop(scale=0.2)"])), channels)
