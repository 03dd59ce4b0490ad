"""The measures in plain words, the most pressing first. The thresholds are rules of thumb of this project's."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from augwise.diagnosis.results import Cue, Diagnosis, Observation
from augwise.theory.measures import NO_MOVEMENT
from augwise.views.ops import ops_named
from augwise.views.policy import Policy

# For each kind of information: the op that erases it, and the LooC head that keeps it.
_KINDS = {"colour": ("gray", "color"), "orientation": ("rotate", "rotate")}
# Movements, as shares of the distance between images. An op counts as ignored if it moves the embedding little, and
# not far more than it moves the pixels.
_IGNORED_BELOW, _SENSITIVE_ABOVE = 0.5, 0.8
_SMALLEST_GAIN, _NOTABLE_CONFUSION, _NOTABLE_SHORTCUT, _FEW_DIRECTIONS = 0.02, 0.15, 0.2, 8

BLAMES = {
    "concentration": "concentration: much of a class lies outside its main part",
    "misaligned": "the share of images whose views lie far apart",
    "smoothness": "smoothness: the encoder can stretch a distance of delta too far",
    "alignment": "alignment: an image's views lie too far apart",
    "shrinkage": "the class centres, which are short because the classes are spread out",
    "divergence": "divergence: two class centres are too alike",
}


def with_findings(diagnosis: Diagnosis, heads: Collection[str] = ()) -> Diagnosis:
    """`heads` are the LooC heads that the encoder was trained with, which need no recommending."""
    blind_spots, sensitivity = (partial(check, heads=heads) for check in (_blind_spots, _sensitivity))
    checks = (_collapse, _shortcut, blind_spots, _confusion, sensitivity, _bound)
    return diagnosis.model_copy(update={"findings": [finding for check in checks for finding in check(diagnosis)]})


def _collapse(diagnosis: Diagnosis) -> Iterator[Observation]:
    rank, possible = diagnosis.effective_rank, min(diagnosis.features, diagnosis.sample.images)
    if rank is not None and rank < min(_FEW_DIRECTIONS, possible / 4):
        yield Observation(
            topic="collapse",
            text=f"The embeddings use only about {rank:.0f} of {diagnosis.features} directions.",
            remedy="Train for longer, with a lower `--lr`, or with `--method simclr`.",
            figure="measures",
        )


def _shortcut(diagnosis: Diagnosis) -> Iterator[Observation]:
    if (group := diagnosis.group) and group.accuracy > group.chance + _NOTABLE_SHORTCUT * (1 - group.chance):
        yield Observation(
            topic="shortcut",
            text=(
                f"The embeddings reveal the group: {group.accuracy:.0%} of the images have their nearest neighbour in "
                f"their own group, where the class alone would give {group.chance:.0%}."
            ),
            remedy="Trust only scores made with `--group`. In the policy, `stain`, `gain` or `gamma` may hide it.",
            figure="measures",
        )


def _blind_spots(diagnosis: Diagnosis, heads: Collection[str]) -> Iterator[Observation]:
    for kind, (op, head) in _KINDS.items():
        profile = diagnosis.invariance.get(op)
        if profile is None or profile.pixel_movement < NO_MOVEMENT or profile.movement > _SENSITIVE_ABOVE:
            continue
        ignored = profile.movement < min(_IGNORED_BELOW, 2 * profile.pixel_movement)
        verb = (
            "misses some" if not ignored else "ignores" if profile.movement < _IGNORED_BELOW / 2 else "mostly ignores"
        )
        moves = f"{op} moves an embedding {profile.movement:.0%} of the way to another image"
        cues = [cue for cue in diagnosis.cues if cue.kind == kind]
        cue = max(cues, key=lambda cue: cue.together - cue.encoder - cue.noise, default=None)
        remedy = (
            f"`--method looc++ --heads {head}`, longer training" if head in heads else f"`--method looc --heads {head}`"
        )
        if op in {used.name for used in Policy.parse(diagnosis.policy).ops}:
            remedy += f", or a `--policy` without {op}"
        if cue is not None and cue.together - cue.encoder > max(_SMALLEST_GAIN, cue.noise):
            text = (
                f"This encoder {verb} {kind}, and {kind} separates "
                f"{_classes_of(cue)}: {moves}, and adding simple {kind} statistics lifts a linear probe from "
                f"{cue.encoder:.0%} to {cue.together:.0%}."
            )
            topic = f"{'ignores' if ignored else 'misses'} {kind}"
            yield Observation(topic=topic, text=text, remedy=f"Try {remedy}.", figure="cues")
        elif ignored:
            harmless = f" Simple {kind} statistics add nothing clear for your labels." if cue else ""
            yield Observation(
                topic=f"ignores {kind}",
                text=f"This encoder {verb} {kind}: {moves}.{harmless}",
                remedy=f"If {kind} matters to you, try {remedy}.",
                figure="invariance",
            )


def _classes_of(cue: Cue) -> str:
    return "your classes" if cue.column == "label" else f"the classes of '{cue.column}'"


def _confusion(diagnosis: Diagnosis) -> Iterator[Observation]:
    pair = max(diagnosis.closest_classes, key=lambda pair: pair.confusion, default=None)
    if pair is not None and pair.confusion > _NOTABLE_CONFUSION:
        yield Observation(
            topic="close classes",
            text=(
                f"{' and '.join(pair.classes)} lie close together: {pair.confusion:.0%} of their images are nearer "
                "to the other's centre."
            ),
            remedy="Check their labels. If they differ in fine detail, try a larger `--size` or a milder crop.",
            figure="closest",
        )


def _sensitivity(diagnosis: Diagnosis, heads: Collection[str]) -> Iterator[Observation]:
    wanted = {op for head in heads for op in ops_named(head)}
    strong = [op for op, each in diagnosis.invariance.items() if each.movement > _SENSITIVE_ABOVE and op not in wanted]
    if strong:
        yield Observation(
            topic="sensitive",
            text=f"Under {' or '.join(strong)}, an image looks to the encoder much like a different image.",
            remedy="Where such a change should not matter in your data, train with that op in the `--policy`.",
            figure="invariance",
        )


def _bound(diagnosis: Diagnosis) -> Iterator[Observation]:
    if (bound := diagnosis.bound) is None:
        return
    measured = f"The nearest-centre classifier errs on {bound.measured_error:.1%} of the sample"
    if bound.blame is None:
        text, remedy = f"{measured}, and Theorem 1 bounds that by {bound.error_bound:.1%}.", None
    else:
        text = (
            f"{measured}. Theorem 1 gives no bound, as is usual on real images. Most to blame is {BLAMES[bound.blame]}."
        )
        remedy = "Compare encoders by the measured error."
    yield Observation(topic="bound", text=text, remedy=remedy, figure="bound")
