from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.label import LabelResult
    from augwise.classifiers.results import Expected


def summary(result: "LabelResult") -> list[str]:
    if result.tasks:
        return [f"Wrote {result.tasks}, to import into Label Studio", f"Labelling interface: {result.interface}"]
    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    labelled = f"{result.labels} labels {result.labelled:,} of the {result.images:,} images"
    lines = [f"{labelled}: {counts}" if counts else labelled]
    if result.written:
        lines.append(f"Wrote {', '.join(result.written)}")
        lines.append(f"That classifier works with the model {result.model} alone.")
        if expected := result.written_expected:
            lines.append(f"With it, expect {_share(expected)}.")
    elif expected := result.expected:
        lines.append(f"With the page's quick draft of a classifier, expect {_share(expected)}.")
        if result.expected_on and result.expected_on < result.images:
            lines.append(f"That is judged from {result.expected_on:,} of the images.")
        if result.command:
            lines.append(f"Next: {result.command}")
    return lines


def _share(expected: "Expected") -> str:
    return f"{expected.accuracy:.0%} ({expected.low:.0%} to {expected.high:.0%}) of the rest to be right"
