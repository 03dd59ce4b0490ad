from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.suggest import SuggestResult


def summary(result: "SuggestResult") -> list[str]:
    ways = ", ".join(f"{count:,} {way}" for way, count in result.chosen_by.items())
    return [
        f"Wrote {result.out}, with {len(result.suggested):,} of the {result.images:,} images to label ({ways}).",
        "Fill in their labels, by hand or with augwise label. Then give the file as --labels to predict or suggest.",
    ]
