from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.explore import ExploreResult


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
