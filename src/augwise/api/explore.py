from __future__ import annotations

import os

from augwise.data.catalog import sampled
from augwise.data.choices import ReadOption
from augwise.data.originals import Originals
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, embedding_early, images_for
from augwise.exploration.overview import Exploration, overview_of
from augwise.models.registry import Heads, ModelLike, as_encoder, model_name
from augwise.progress import Progress
from augwise.report.exploration import write_exploration
from augwise.result import Result
from augwise.runs.own_data import stored_reading
from augwise.sources import Data, LabelsOption, open_catalog
from augwise.storage.outputs import Outputs


class ExploreResult(Result, Exploration):
    out: str


@documented
def explore(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    sample: int | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> ExploreResult:
    """Map the images on one offline page, and list their clusters, duplicates and outliers. No labels are needed.

    Parameters
    ----------
    out : str or path
        The HTML page to write.
    sample : int, optional
        Look only at this many images, drawn at random, for a quick view of a large folder.

    Returns
    -------
    ExploreResult
        It names images by their paths. `clusters` each have a `size` and typical `examples`. `duplicates` are groups of
        copies, each with its most detailed copy first. `exact_duplicates`, `duplicates_across_splits` and
        `duplicates_across_labels` repeat some of them. `outliers`, `blank` and `blurred` start with the clearest case.

    Examples
    --------
    >>> found = augwise.explore("runs/first", "images/", "explore.html")
    >>> spare_copies = [path for group in found.duplicates for path in group[1:]]
    """
    machine, progress = Machine.choose(device), Progress(quiet)
    page = Outputs(model, data, labels, overwrite=overwrite).file(out, "--out", ".html")
    catalog = open_catalog(data, labels, target, group, strict, read, like=stored_reading(model), progress=progress)
    catalog = sampled(catalog, sample, seed, progress)
    encoder = as_encoder(model, heads, size, frame, catalog, progress)
    images = images_for(encoder.spec, catalog, progress, early=embedding_early(encoder, machine))
    features = Embedder.of(encoder, images, machine, progress).features
    originals = Originals(images.ids, images.original)
    overview = overview_of(images, originals, features, seed, progress)
    with progress.if_slow("Drawing the map."):
        write_exploration(overview, images, originals, features, model_name(model), progress.notices, page)
    return ExploreResult(**dict(overview.named(images.ids)), out=str(page), notices=progress.notices)
