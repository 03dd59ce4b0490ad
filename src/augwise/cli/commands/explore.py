from typing import TYPE_CHECKING, Annotated

import typer

from augwise.cli.flags import (
    DEVICE,
    ENCODING,
    LABELS,
    OUTPUT,
    OVERWRITE,
    READING,
    SEED,
    Data,
    Model,
    option,
    with_flags,
)
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.explore import ExploreResult


@with_flags(ENCODING, LABELS, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def explore(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.html", "The page to write.")],
    sample: Annotated[int | None, option("N", "Look only at this many random images. Default: all.")] = None,
) -> None:
    """Map your images, and list their clusters, duplicates and outliers."""
    run("explore", context.params, summary)


def summary(result: "ExploreResult") -> list[str]:
    from augwise.errors import listing

    kinds = {
        "identical": result.exact_duplicates,
        "across splits": result.duplicates_across_splits,
        "with different labels": result.duplicates_across_labels,
    }
    among = ", ".join(f"{len(groups):,} {kind}" for kind, groups in kinds.items() if groups)
    rows = {
        "Images": f"{result.images:,}",
        "Clusters": str(len(result.clusters)),
        "Duplicate groups": f"{len(result.duplicates):,}" + f" ({among})" * bool(among),
        "Most unusual": listing(result.outliers, 3) or "none",
        "Blank": listing(result.blank, 3) or "none",
        "Blurred": listing(result.blurred, 3) or "none",
    }
    return [*(f"  {name:<17} {text}" for name, text in rows.items()), f"Wrote {result.out}"]
