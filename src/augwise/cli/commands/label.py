from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.label import LabelResult


def summary(result: "LabelResult") -> list[str]:
    if result.tasks:
        return [f"Wrote {result.tasks}, to import into Label Studio", f"Labelling interface: {result.interface}"]
    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    labelled = f"{result.labels} labels {result.labelled:,} of the {result.images:,} images"
    lines = [f"{labelled}: {counts}" if counts else labelled]
    if expected := result.expected:
        lines.append(
            f"Expect {expected.accuracy:.0%} ({expected.low:.0%} to {expected.high:.0%}) of the rest to be right."
        )
        if result.expected_on and result.expected_on < result.images:
            lines.append(f"That is judged from {result.expected_on:,} of the images.")
    if result.written:
        lines.append(f"Wrote {', '.join(result.written)}")
        lines.append(f"The model in use was {result.model}.")
    elif expected:
        command = f"augwise predict {result.model} DATA --labels {result.labels} --out predictions.csv"
        lines.append(f"Next: {command}")
    return lines
