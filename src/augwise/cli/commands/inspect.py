from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.inspect import InspectResult

_MOST_LISTED = 20


def summary(result: "InspectResult") -> list[str]:
    from augwise.errors import listing

    sides = result.short_side
    short_side = f"{sides['min']} px"
    if sides["min"] < sides["max"]:
        short_side = f"{sides['min']} to {sides['max']} px, median {sides['median']}"
    splits = ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
    if result.held_out:
        splits += " (held out by augwise)"
    classes = listing((f"{name} ({count:,})" for name, count in result.class_counts.items()), _MOST_LISTED)
    rows = {
        "layout": result.layout,
        "images": f"{result.images:,}",
        "channels": str(result.channels),
        "short side": short_side,
        "splits": splits,
        "findings" if result.task == "multilabel" else "classes": classes or "none: the images are unlabelled",
    }
    if classes and result.unlabelled:
        rows["unlabelled"] = f"{result.unlabelled:,}"
    if result.group:
        rows["groups"] = f"{result.groups:,}, by {result.group}"
    if len(result.columns) > 1:
        rows["columns"] = ", ".join(result.columns)
    if span := result.value_range:
        rows["range"] = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(span.low, span.high, strict=True))
    lines = [f"{name:<11} {value}" for name, value in rows.items()]
    return lines + [f"{'skipped':<11} {file.path}: {file.reason}" for file in result.skipped]
