"""From a sample of images to a ranking of policies and a recommendation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from augwise.advice import space
from augwise.advice.effects import looc_heads, op_effects
from augwise.advice.erasure import erasures
from augwise.advice.geometry import Geometry
from augwise.advice.results import Advice, Ranked, Recommendation
from augwise.advice.scoring import TOO_CLOSE_TO_CALL, Judge
from augwise.advice.stand_in import StandIn
from augwise.advice.verification import verify
from augwise.data.imageset import ImageSet
from augwise.progress import Progress
from augwise.theory.measures import NO_MOVEMENT
from augwise.views.policy import Policy, suited

_SHOWN, _VERIFIED_SIZE = 8, 32
_SAFEST = "The recommended policy is the one with the smallest worst case on the sets that augwise was measured on."


def advise_on(
    images: ImageSet, available: int, stand_in: StandIn, given: Mapping[str, Policy], to_verify: int, progress: Progress
) -> Advice:
    """`given` is by name. If it is empty, policies are searched."""
    basis: dict[str, Any] = {"images": len(images), "available": available, "size": stand_in.size}
    expected = (
        len(given) + len({op.name for each in given.values() for op in each.ops}) if given else space.MOST_POLICIES
    )
    with progress.task("Scoring policies", expected) as advance:
        judge = Judge(stand_in, images, advance)
        if not judge.columns:
            return _without_labels(stand_in, images.channels, given, basis)
        policies = dict(given) or _searched(judge, images.channels, max(_SHOWN, to_verify))
        searched = 0 if given else len(judge.scored)
        policies = dict(sorted(policies.items(), key=lambda item: -judge.score(item[1]).value))
        ranking = _ranking(judge, policies)
        winner = ranking[0].policy
        if to_verify:
            contenders, size = dict(list(policies.items())[:to_verify]), max(stand_in.size, _VERIFIED_SIZE)
            trials = verify(contenders, images, judge.columns[judge.target], size, stand_in.seed, progress)
            winner = trials[0].policy
        others = given.values() if given else [space.every_op(images.channels)]
        effects = op_effects(judge, policies[winner], [op for policy in reversed(list(others)) for op in policy.ops])
    heads = looc_heads(judge, policies[winner], effects)
    recommended = Recommendation(
        policy=winner, method="looc" if heads else "simclr", heads=list(heads), reasons=list(heads.values())
    )
    if (score := judge.score(policies[ranking[0].policy])).value <= score.margin and not to_verify:
        recommended.reasons.append("No policy lets the stand-in find these labels, so the ranking is noise.")
        if not given:
            recommended = Recommendation(
                policy=str(suited(space.SAFEST, images.channels)), reasons=[*recommended.reasons[-1:], _SAFEST]
            )
    return Advice(
        **basis,
        labelled=len(judge.columns[judge.target].rows),
        searched=searched,
        ranking=ranking,
        effects=effects,
        verified=trials if to_verify else [],
        recommended=recommended,
    )


def _searched(judge: Judge, channels: int, count: int) -> dict[str, Policy]:
    """The best few, and the standard policy to compare with."""
    space.search(lambda policy: judge.score(policy).value, channels)
    best = sorted(judge.scored, key=lambda policy: -judge.score(policy).value)[:count]
    return {str(policy): policy for policy in (*best, suited(space.STANDARD, channels))}


def _ranking(judge: Judge, policies: Mapping[str, Policy]) -> list[Ranked]:
    geometry, best, ranking = Geometry(judge.stand_in, judge.columns[judge.target]), next(iter(policies.values())), []
    for name, policy in policies.items():
        behind = judge.gain(best, policy)
        tied = behind.value <= max(behind.margin, TOO_CLOSE_TO_CALL * judge.score(best).value)
        score = judge.score(policy).value
        ranking.append(Ranked(policy=name, score=score, behind=behind, tied=tied, **geometry.measure(policy)))
    return ranking


def _without_labels(stand_in: StandIn, channels: int, given: Mapping[str, Policy], basis: dict[str, Any]) -> Advice:
    ops = erasures(stand_in)
    idle = [name for name, erasure in ops.items() if erasure.movement < NO_MOVEMENT]
    safest = str(Policy(tuple(op for op in suited(space.SAFEST, channels).ops if op.name not in idle)))
    return Advice(
        **basis,
        labelled=0,
        searched=0,
        ranking=[Ranked(policy=name) for name in given or [safest]],
        ops=ops,
        recommended=Recommendation(policy=safest, reasons=[_SAFEST]),
    )
