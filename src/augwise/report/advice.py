"""Advice in plain words and as tables, for the terminal, its own page and a run's report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from augwise.advice.results import Advice, Difference, Erasure, Ranked
from augwise.advice.scoring import TOO_CLOSE_TO_CALL
from augwise.data.imageset import ImageSet
from augwise.errors import listing
from augwise.report.figures import Figures, view_rows
from augwise.report.page import Page, write_html
from augwise.report.tables import Cell, Table, percent
from augwise.theory.measures import NO_MOVEMENT
from augwise.views.policy import Policy, without

_ERASED_FROM = 0.1


def describe_basis(advice: Advice) -> str:
    images = f"{advice.images:,} of" if advice.images < advice.available else "all"
    labels = {0: "without labels", advice.images: "with labels"}.get(advice.labelled, f"{advice.labelled:,} labelled")
    if teacher := advice.teacher:
        labels += f", by {teacher.clusters} clusters of " if teacher.clusters else ", and the rest model-labelled by "
        labels += teacher.model
    searched = f" The search tried {advice.searched} policies." if advice.searched else ""
    return f"Judged at {advice.size} px on {images} {advice.available:,} training images, {labels}.{searched}"


def advice_sentences(advice: Advice) -> list[str]:
    """The headline first."""
    chosen = advice.recommended
    heads = f" with heads for {' and '.join(chosen.heads)}" if chosen.heads else ""
    sentences = [f"Train {chosen.method}{heads} under {chosen.policy}."]
    if not (advice.labelled or advice.teacher):
        sentences.append(
            "Without labels or a teacher no policy can be scored, so none is ranked and no accuracy is claimed."
        )
        if idle := [op for op, erasure in advice.ops.items() if erasure.movement < NO_MOVEMENT]:
            sentences.append(f"These ops do nothing to your images: {listing(idle, 20)}.")
        return [
            *sentences,
            *chosen.reasons,
            "A teacher, or twenty labels a class, would let augwise choose for your data.",
        ]
    if advice.verified:
        sentences.append(f"It won a short real training of {len(advice.verified)} policies.")
    elif ties := sum(bool(each.tied) for each in advice.ranking[1:]):
        sentences.append(
            f"{ties} more of those shown {'are' if ties > 1 else 'is'} tied with the best"
            + ("." if advice.teacher else ": try advise --verify.")
        )
    standard = next((each for each in advice.ranking[1:] if _is_standard(each)), None)
    if standard and standard.behind and not standard.tied and not advice.verified:
        sentences.append(f"The standard policy's score is {_points(standard.behind).text.lstrip('+')} lower.")
    if advice.teacher and advice.teacher.clusters:
        sentences.append(
            "The clusters may not be your classes. A few labels of each class would make the advice yours."
        )
    return sentences + chosen.reasons


def _is_standard(ranked: Ranked) -> bool:
    standard = Policy.parse("standard")
    return ranked.policy in ("standard", str(standard), str(without(standard, "gray")))


def advice_tables(advice: Advice) -> list[Table]:
    tables = [_ranking_table(advice), _verified_table(advice), _effect_table(advice), _erasure_table(advice)]
    return [table for table in tables if table.rows]


def _points(difference: Difference, sign: int = 1, negligible: float = 0.0) -> Cell:
    value = round(sign * difference.value, 3) + 0.0  # never a negative zero
    tone = "soft" if abs(value) <= max(difference.margin, negligible) else "gain" if value > 0 else "loss"
    return Cell(f"{100 * value:+.1f} ± {100 * difference.margin:.1f}", tone=tone)


def _ranking_table(advice: Advice) -> Table:
    rows = {}
    for place, each in enumerate(advice.ranking):
        if each.score is not None and each.behind is not None:
            gap = _points(each.behind, -1)
            rows[each.policy] = [
                Cell(f"{100 * each.score:.1f}"),
                Cell("best") if not place else Cell(gap.text, "tie", "soft") if each.tied else gap,
                Cell(f"{each.sigma:.2f}", tone="soft"),
                Cell(f"{each.class_distance:.2f}", tone="soft"),
            ]
    return Table(
        ["Policy", "Score", "Against the best", "Sigma", "Class distance"],
        rows,
        f"The score is how much of the {'labels' if advice.labelled else 'clusters'} a proxy model for training keeps. "
        "It ranks policies, and is no accuracy. Ranges are paired 95% intervals. A tie is inside its range, or within "
        f"{TOO_CLOSE_TO_CALL:.0%} of the best score, which is closer than the proxy can call. Sigma is the "
        "concentration within classes, and the class distance is the augmented distance between classes over that "
        "within them; neither enters the score.",
    )


def _verified_table(advice: Advice) -> Table:
    return Table(
        ["Trained", "Steps", "Nearest neighbours"],
        {trial.policy: [Cell(str(trial.steps)), percent(trial.knn)] for trial in advice.verified},
        "Cross-validated on the sample, after as many steps as each lasted. One seed: a point or two is noise.",
    )


def _effect_table(advice: Advice) -> Table:
    columns = list(advice.effects[0].columns) if advice.effects else []
    negligible = TOO_CLOSE_TO_CALL * (advice.ranking[0].score or 0)
    return Table(
        ["Op", "Used", *(columns if len(columns) > 1 else ["Effect"])],
        {
            each.op: [Cell("yes" * each.used), *(_points(gain, 1, negligible) for gain in each.columns.values())]
            for each in advice.effects
        },
        "Points of score that the best policy has with the op, over the same policy without it. An op that is not "
        "among crop, flip, rotate, jitter, gray and blur starts 5% behind, as the proxy model flatters those.",
    )


def _erasure_table(advice: Advice) -> Table:
    def erased(erasure: Erasure) -> str:
        shares = sorted(erasure.erases.items(), key=lambda item: -item[1])
        named = ", ".join(f"{name} {share:.0%}" for name, share in shares[:3] if share >= _ERASED_FROM)
        return "does nothing" if erasure.movement < NO_MOVEMENT else named or "little"

    return Table(
        ["Op", "Moves pixels", "Would erase"],
        {op: [Cell(f"{each.movement:.2f}"), Cell(erased(each))] for op, each in advice.ops.items()},
        "When it is applied. At 1, or 100%, a view is as far off as a different image.",
    )


def write_advice(advice: Advice, images: ImageSet, seed: int, notices: Sequence[str], path: Path) -> None:
    """The views are drawn large enough to be seen, whatever size they were judged at."""
    size = int(np.clip(np.median(images.shapes.min(axis=1)), 8, 64))
    shown = dict.fromkeys([advice.recommended.policy, advice.ranking[-1].policy])
    title = f"Advice for {Path(images.name).name or images.name}"
    write_html(
        "advice.html",
        path,
        page=Page(title, describe_basis(advice), advice_sentences(advice), Figures(), notices, {}),
        advice=advice,
        tables=advice_tables(advice),
        views={policy: view_rows(images, Policy.parse(policy), size, seed)[:4] for policy in shown},
    )
