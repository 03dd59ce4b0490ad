"""From a sample of images to a ranking of policies, each op's worth, and a recommendation."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from augwise.advice.proxy import VIEWS, ProxyModel
from augwise.advice.results import Advice, Difference, Effect, Erasure, Ranked, Recommendation, Trial
from augwise.advice.scoring import (
    MOST_POLICIES,
    SAFEST,
    STANDARD,
    TOO_CLOSE_TO_CALL,
    Column,
    PolicyScorer,
    every_op,
    search,
    with_term,
)
from augwise.data.imageset import ImageSet, Labels, evenly_spaced
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.knn import Folded
from augwise.evaluation.sampling import choose_sample
from augwise.models.statistics import measure_statistics, tiny_spec, untrained_encoder
from augwise.progress import Advance, Progress
from augwise.theory.measures import NO_MOVEMENT, movement, properties
from augwise.theory.parts import typical_concentration
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe
from augwise.training.trainer import Trainer
from augwise.views.ops import GROUPS, Op
from augwise.views.policy import Policy, single_ops, suited, without
from augwise.views.render import render, render_clean

_SHOWN = 8  # policies in the ranking
_VERIFIED_SIZE = 32  # the smallest size of a real trial
_ABOUT_SAFEST = (
    "The recommended policy is a mild one that keeps colour and detail. For everyday objects, try --policy standard."
)

# Of a column's score: a smaller loss is not worth a head, which slows each step by about a half.
_NOTABLE_SHARE = 0.15
# The heads that were seen to pay, by their ops: see docs/results.md.
_HEADS = dict.fromkeys(GROUPS["color"], "color") | {"rotate": "rotate"}

_IMAGES_FOR_ERASURE = 500  # enough for the variance of a property
_ROUNDING = 1e-9  # a change below this is none

_IMAGES_FOR_SIGMA = 300  # every pair of them is compared
_LARGEST_PIXEL_SIZE = 32  # distances between pixels mean less in larger images

STAGES = (160, 320, 500)  # the steps after which the worse half is dropped
_BATCH_SIZE = 64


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
    expected = len(given) + len({op.name for each in given.values() for op in each.ops}) if given else MOST_POLICIES
    with progress.task("Scoring policies", expected) as advance:
        scorer = PolicyScorer(proxy, images, advance, by_teacher)
        if not scorer.columns:
            return _without_labels(proxy, images.channels, given, basis)
        policies = dict(given) or _searched(scorer, images.channels, max(_SHOWN, to_verify))
        searched = 0 if given else len(scorer.scored)
        policies = dict(sorted(policies.items(), key=lambda item: -scorer.score(item[1]).value))
        ranking = _ranking(scorer, policies)
        winner, standard = ranking[0].policy, str(suited(STANDARD, images.channels))
        # The best of many tries owes some of its lead to the proxy model's errors.
        if not given and scorer.score(policies[standard]).value >= (1 - TOO_CLOSE_TO_CALL) * (ranking[0].score or 0):
            winner = standard
        if to_verify:
            contenders, size = dict(list(policies.items())[:to_verify]), max(proxy.size, _VERIFIED_SIZE)
            trials = _verify(
                contenders, images, scorer.columns[scorer.target], size, proxy.seed, proxy.machine, progress
            )
            winner = trials[0].policy
        others = given.values() if given else [every_op(images.channels)]
        effects = _op_effects(scorer, policies[winner], [op for policy in reversed(list(others)) for op in policy.ops])
    heads = _looc_heads(scorer, policies[winner], effects)
    recommended = Recommendation(
        policy=winner, method="looc" if heads else "simclr", heads=list(heads), reasons=list(heads.values())
    )
    if winner != ranking[0].policy and not to_verify:
        recommended.reasons.append("No policy is clearly ahead of the standard one, so that is the safer choice.")
    if (score := scorer.score(policies[ranking[0].policy])).value <= score.margin and not to_verify:
        recommended.reasons.append("No policy lets the proxy model find these labels, so the ranking is noise.")
        if not given:
            recommended = Recommendation(
                policy=str(suited(SAFEST, images.channels)), reasons=[*recommended.reasons[-1:], _ABOUT_SAFEST]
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
    search(lambda policy: scorer.score(policy).value, channels)
    best = sorted(scorer.scored, key=lambda policy: -scorer.score(policy).value)[:count]
    return {str(policy): policy for policy in (*best, suited(STANDARD, channels))}


def _ranking(scorer: PolicyScorer, policies: Mapping[str, Policy]) -> list[Ranked]:
    best, ranking = next(iter(policies.values())), []
    for name, policy in policies.items():
        behind = scorer.gain(best, policy)
        tied = behind.value <= max(behind.margin, TOO_CLOSE_TO_CALL * scorer.score(best).value)
        score = scorer.score(policy).value
        geometry = pixel_geometry(scorer.proxy, scorer.columns[scorer.target], policy)
        ranking.append(Ranked(policy=name, score=score, behind=behind, tied=tied, **geometry))
    return ranking


def _without_labels(proxy: ProxyModel, channels: int, given: Mapping[str, Policy], basis: dict[str, Any]) -> Advice:
    ops = erasures(proxy)
    idle = [name for name, erasure in ops.items() if erasure.movement < NO_MOVEMENT]
    safest = str(Policy(tuple(op for op in suited(SAFEST, channels).ops if op.name not in idle)))
    return Advice(
        **basis,
        labelled=0,
        searched=0,
        ranking=[Ranked(policy=name) for name in given or [safest]],
        ops=ops,
        recommended=Recommendation(policy=safest, reasons=[_ABOUT_SAFEST]),
    )


def _op_effects(scorer: PolicyScorer, best: Policy, others: Iterable[Op]) -> list[Effect]:
    """Of the best policy's ops, and of `others` where it lacks them. The most helpful comes first."""
    effects = []
    for op in ({op.name: op for op in others} | {op.name: op for op in best.ops}).values():
        pair = with_term(best, str(op)), without(best, op.name)
        columns = {name: scorer.gain(*pair, name) for name in scorer.columns}
        effects.append(Effect(op=str(op), used=op in best.ops, columns=columns))
    return sorted(effects, key=lambda effect: -effect.columns[scorer.target].value)


def _looc_heads(scorer: PolicyScorer, best: Policy, effects: list[Effect]) -> dict[str, str]:
    """Each head with its reason. A head lets the encoder learn from an op without forgetting what it changes."""

    def notable(effect: Difference, column: str, sign: int) -> bool:
        score = scorer.score(best, column).value
        return sign * effect.value > max(effect.margin, _NOTABLE_SHARE * max(score, score - effect.value))

    heads: dict[str, str] = {}
    for effect in sorted(effects, key=lambda effect: min(each.value for each in effect.columns.values())):
        op = effect.op.partition("(")[0]
        hurt, helped = (
            [name for name, each in effect.columns.items() if notable(each, name, sign)] for sign in (-1, 1)
        )
        # An op that helps the target stays in the policy; one that is left out matters only if a column wants it.
        if (head := _HEADS.get(op)) and hurt and (effect.used or helped):
            use = f"helps '{helped[0]}'" if helped else "is in the best policy"
            heads.setdefault(head, f"{op} {use}, but erases what '{hurt[0]}' needs. A LooC head for {head} keeps it.")
    return heads


def erasures(proxy: ProxyModel) -> dict[str, Erasure]:
    """What can be said without labels: which ops do nothing to these images, and what the others would erase."""
    pixels = proxy.pixels.select(evenly_spaced(np.arange(len(proxy.pixels)), _IMAGES_FOR_ERASURE))
    clean, found = render_clean(pixels, proxy.size), {}
    before = properties(clean)
    for op, policy in single_ops(pixels.channels).items():
        views = render(pixels, proxy.plan(pixels, policy, 1), proxy.size)[:, 0]
        found[op] = Erasure(
            movement=movement(clean.flatten(1), views.flatten(1), _ROUNDING),
            erases={
                name: min(1.0, movement(before[name], after, _ROUNDING) ** 2)
                for name, after in properties(views).items()
            },
        )
    return found


def pixel_geometry(proxy: ProxyModel, column: Column, policy: Policy) -> dict[str, float]:
    """The concentration theory's view of a policy. It is shown beside the score, and decides nothing."""
    rows = choose_sample(np.arange(len(column.rows)), Labels((), column.codes), _IMAGES_FOR_SIGMA)
    pixels, codes = proxy.pixels.select(column.rows[rows]), torch.from_numpy(column.codes[rows])
    size = min(proxy.size, _LARGEST_PIXEL_SIZE)
    views = render(pixels, proxy.plan(pixels, policy, VIEWS).shrunk(proxy.size, size), size)
    sigma, distances = typical_concentration(torch.cat([render_clean(pixels, size)[:, None], views], dim=1), codes)
    same_class = codes[:, None] == codes
    between, within = distances[~same_class].mean(), distances[same_class.triu(1)].mean()
    return {"sigma": sigma, "class_distance": float(between / within) if within > 0 else 1.0}


def _verify(
    policies: Mapping[str, Policy],
    images: ImageSet,
    column: Column,
    size: int,
    seed: int,
    machine: Machine,
    progress: Progress,
) -> list[Trial]:
    """Train `tiny` briefly under each, and drop the worse half at each stage. The winner comes first.

    All start from the same weights, and see the same images in the same order.
    """
    start = untrained_encoder(tiny_spec(images, size, seed), images)
    count = len(images.training_indices)
    options, trainers = Options(batch_size=min(_BATCH_SIZE, count), seed=seed), {}
    for name, policy in policies.items():
        recipe = choose_recipe(options, policy, start, count, machine, progress)
        recipe = recipe.model_copy(update={"steps": STAGES[-1]})
        trainers[name] = Trainer(copy.deepcopy(start), images, recipe, machine)
    fields = [max(min(2, len(policies)), math.ceil(len(policies) / 2**stage)) for stage in range(len(STAGES))]
    trials: dict[str, Trial] = {}
    with progress.task("Verifying", int(np.diff((0, *STAGES)) @ fields)) as advance:
        running = list(policies)
        for first, last, field in zip((0, *STAGES), STAGES, fields, strict=False):
            for name in (running := running[:field]):
                trials[name] = run_trial(name, trainers[name], range(first, last), column, advance)
            running.sort(key=lambda name: -trials[name].knn)
    return sorted(trials.values(), key=lambda trial: (-trial.steps, -trial.knn))


def run_trial(policy: str, trainer: Trainer, steps: range, column: Column, advance: Advance) -> Trial:
    for step in steps:
        trainer.step(step)
        advance()
    return Trial(policy=policy, steps=steps.stop, knn=_cross_validated_knn(trainer, column))


def _cross_validated_knn(trainer: Trainer, column: Column) -> float:
    encoder, codes = copy.deepcopy(trainer.method.encoder), torch.from_numpy(column.codes)
    measure_statistics(encoder, trainer.images, trainer.machine.device)
    features = Embedder.of(encoder, trainer.images, trainer.machine, Progress(quiet=True), False).features[column.rows]
    return float((Folded(features, codes, column.group_ids).predictions("knn") == codes[:, None]).double().mean())
