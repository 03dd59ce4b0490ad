"""What each op is worth, and the LooC heads that would settle a conflict between label columns."""

from __future__ import annotations

from collections.abc import Iterable

from augwise.advice.results import Difference, Effect
from augwise.advice.scoring import PolicyScorer
from augwise.advice.space import with_term
from augwise.views.ops import GROUPS, Op
from augwise.views.policy import Policy, without

# Of a column's score: a smaller loss is not worth a head, which slows each step by about a half.
_NOTABLE_SHARE = 0.15
# The heads that were seen to pay, by their ops: see docs/results.md.
_HEADS = dict.fromkeys(GROUPS["color"], "color") | {"rotate": "rotate"}


def op_effects(scorer: PolicyScorer, best: Policy, others: Iterable[Op]) -> list[Effect]:
    """Of the best policy's ops, and of `others` where it lacks them. The most helpful comes first."""
    effects = []
    for op in ({op.name: op for op in others} | {op.name: op for op in best.ops}).values():
        pair = with_term(best, str(op)), without(best, op.name)
        columns = {name: scorer.gain(*pair, name) for name in scorer.columns}
        effects.append(Effect(op=str(op), used=op in best.ops, columns=columns))
    return sorted(effects, key=lambda effect: -effect.columns[scorer.target].value)


def looc_heads(scorer: PolicyScorer, best: Policy, effects: list[Effect]) -> dict[str, str]:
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
