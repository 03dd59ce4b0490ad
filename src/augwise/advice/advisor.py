"""From a sample of images to a ranking of policies and a recommendation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from augwise.advice import space
from augwise.advice.effects import looc_heads, op_effects
from augwise.advice.erasure import erasures
from augwise.advice.geometry import Geometry
from augwise.advice.proxy import ProxyModel
from augwise.advice.results import Advice, Ranked, Recommendation
from augwise.advice.scoring import TOO_CLOSE_TO_CALL, PolicyScorer
from augwise.advice.verification import verify
from augwise.data.imageset import ImageSet
from augwise.progress import Progress
from augwise.theory.measures import NO_MOVEMENT
from augwise.views.policy import Policy, suited

_SHOWN = 8  # policies in the ranking
_VERIFIED_SIZE = 32  # the smallest size of a real trial
_SAFEST = (
    "The recommended policy is a mild one that keeps colour and detail. For everyday objects, try --policy standard."
)


def advise_on(
    images: ImageSet,
    available: int,
    proxy: ProxyModel,
    given: Mapping[str, Policy],
    to_verify: int,
    progress: Progress,
    by_teacher: bool = False,
) -> Advice:
    """`given` is by name. If it is empty, policies are searched."""
    basis: dict[str, Any] = {"images": len(images), "available": available, "size": proxy.size}
    expected = (
        len(given) + len({op.name for each in given.values() for op in each.ops}) if given else space.MOST_POLICIES
    )
    with progress.task("Scoring policies", expected) as advance:
        scorer = PolicyScorer(proxy, images, advance, by_teacher)
        if not scorer.columns:
            return _without_labels(proxy, images.channels, given, basis)
        policies = dict(given) or _searched(scorer, images.channels, max(_SHOWN, to_verify))
        searched = 0 if given else len(scorer.scored)
        policies = dict(sorted(policies.items(), key=lambda item: -scorer.score(item[1]).value))
        ranking = _ranking(scorer, policies)
        winner, standard = ranking[0].policy, str(suited(space.STANDARD, images.channels))
        # The best of many tries owes some of its lead to the proxy model's errors.
        if not given and scorer.score(policies[standard]).value >= (1 - TOO_CLOSE_TO_CALL) * (ranking[0].score or 0):
            winner = standard
        if to_verify:
            contenders, size = dict(list(policies.items())[:to_verify]), max(proxy.size, _VERIFIED_SIZE)
            trials = verify(
                contenders, images, scorer.columns[scorer.target], size, proxy.seed, proxy.machine, progress
            )
            winner = trials[0].policy
        others = given.values() if given else [space.every_op(images.channels)]
        effects = op_effects(scorer, policies[winner], [op for policy in reversed(list(others)) for op in policy.ops])
    heads = looc_heads(scorer, policies[winner], effects)
    recommended = Recommendation(
        policy=winner, method="looc" if heads else "simclr", heads=list(heads), reasons=list(heads.values())
    )
    if winner != ranking[0].policy and not to_verify:
        recommended.reasons.append("No policy is clearly ahead of the standard one, so that is the safer choice.")
    if (score := scorer.score(policies[ranking[0].policy])).value <= score.margin and not to_verify:
        recommended.reasons.append("No policy lets the proxy model find these labels, so the ranking is noise.")
        if not given:
            recommended = Recommendation(
                policy=str(suited(space.SAFEST, images.channels)), reasons=[*recommended.reasons[-1:], _SAFEST]
            )
    return Advice(
        **basis,
        labelled=len(scorer.columns[scorer.target].rows),
        searched=searched,
        ranking=ranking,
        effects=effects,
        verified=trials if to_verify else [],
        recommended=recommended,
    )


def _searched(scorer: PolicyScorer, channels: int, count: int) -> dict[str, Policy]:
    """The best few, and the standard policy to compare with."""
    space.search(lambda policy: scorer.score(policy).value, channels)
    best = sorted(scorer.scored, key=lambda policy: -scorer.score(policy).value)[:count]
    return {str(policy): policy for policy in (*best, suited(space.STANDARD, channels))}


def _ranking(scorer: PolicyScorer, policies: Mapping[str, Policy]) -> list[Ranked]:
    geometry, best, ranking = Geometry(scorer.proxy, scorer.columns[scorer.target]), next(iter(policies.values())), []
    for name, policy in policies.items():
        behind = scorer.gain(best, policy)
        tied = behind.value <= max(behind.margin, TOO_CLOSE_TO_CALL * scorer.score(best).value)
        score = scorer.score(policy).value
        ranking.append(Ranked(policy=name, score=score, behind=behind, tied=tied, **geometry.measure(policy)))
    return ranking


def _without_labels(proxy: ProxyModel, channels: int, given: Mapping[str, Policy], basis: dict[str, Any]) -> Advice:
    ops = erasures(proxy)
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
