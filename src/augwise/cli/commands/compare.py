from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.compare import CompareResult


def summary(result: "CompareResult") -> list[str]:
    return [*result.summary, f"Wrote {result.out}: the models side by side"]
