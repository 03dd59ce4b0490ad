from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.embed import EmbedResult


def summary(result: "EmbedResult") -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]
