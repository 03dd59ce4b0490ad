"""A random part of a large data set, for commands that should not wait for all of it."""

from __future__ import annotations

import numpy as np

from augwise.data.catalog import Catalog
from augwise.errors import require_within
from augwise.progress import Progress


def random_order(count: int, seed: int) -> np.ndarray:
    """Every sample is the start of this order, so a larger one finds the embeddings of a smaller one in the cache."""
    return np.random.default_rng(seed % 2**32).permutation(count)


def sampled(catalog: Catalog, count: int | None, seed: int, progress: Progress, keep_labelled: bool = False) -> Catalog:
    """`count` random images, or all without a `count`. With `keep_labelled`, every labelled image joins them."""
    if count is None:
        return catalog
    require_within("sample", count, 1)
    kept = set(random_order(len(catalog.ids), seed)[:count].tolist())
    if keep_labelled:
        labels = catalog.findings or next(iter(catalog.columns.values()), [])
        kept |= {index for index, label in enumerate(labels) if label is not None}
    if len(kept) == len(catalog.ids):
        return catalog
    progress.notice(
        "sample", f"This covers a sample of {len(kept):,} of the {len(catalog.ids):,} images in {catalog.name}."
    )
    return catalog.subset(sorted(kept), labelled=True)
