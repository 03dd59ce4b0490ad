from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.preview import PreviewResult


def summary(result: "PreviewResult") -> list[str]:
    return [f"Wrote {result.out}: views at {result.size} px under {result.policy}"]
