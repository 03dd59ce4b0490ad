"""Each verb's result as lines for a person."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.evaluation.scores import ColumnScores
    from augwise.workflows.embed import EmbedResult
    from augwise.workflows.evaluate import EvaluateResult
    from augwise.workflows.inspect import InspectResult
    from augwise.workflows.preview import PreviewResult
    from augwise.workflows.train import TrainResult

_MOST_LISTED = 20


def inspected(result: InspectResult) -> list[str]:
    from augwise.errors import listing

    sides = result.short_side
    rows = {
        "images": f"{result.images:,}",
        "channels": str(result.channels),
        "short side": "{min} to {max} px, median {median}".format(**sides)
        if sides["min"] < sides["max"]
        else f"{sides['min']} px",
        "splits": ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
        + (" (held out by augwise)" if result.held_out else ""),
        "classes": listing((f"{name} ({count:,})" for name, count in result.class_counts.items()), _MOST_LISTED)
        or "none: the images are unlabelled",
    }
    if len(result.columns) > 1:
        rows["columns"] = ", ".join(result.columns)
    if span := result.value_range:
        rows["range"] = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(span.low, span.high, strict=True))
    lines = [f"{name:<11} {value}" for name, value in rows.items()]
    return lines + [f"{'skipped':<11} {file.path}: {file.reason}" for file in result.skipped]


def previewed(result: PreviewResult) -> list[str]:
    return [f"Wrote {result.out}: views at {result.size} px under {result.policy}"]


def trained(result: TrainResult) -> list[str]:
    from augwise.progress import duration

    speed = f"Trained for {duration(result.train_seconds)}, at {result.images_per_second:,.0f} images a second."
    loss = f"The loss ended at {result.loss:.3g}; chance is {result.chance_loss:.3g}."
    return [f"{speed} {loss}", *_scores(result.columns), f"Report: {result.report}"]


def evaluated(result: EvaluateResult) -> list[str]:
    return _scores(result.columns) + ([f"Report: {result.report}"] if result.report else [])


def embedded(result: EmbedResult) -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]


def _scores(columns: Mapping[str, ColumnScores]) -> list[str]:
    from augwise.report.verdict import accuracies, verdict

    rows = {
        f"{name}, {protocol}" if len(columns) > 1 else protocol: pair
        for name, scores in columns.items()
        for protocol, pair in accuracies(scores).items()
    }
    if not rows:
        return verdict(columns)
    width = max(map(len, rows))
    table = [f"  {name:<{width}}  {ours:>7.1%}  {untrained:>9.1%}" for name, (ours, untrained) in rows.items()]
    return ["", f"  {'':<{width}}  encoder  untrained", *table, "", *verdict(columns)]
