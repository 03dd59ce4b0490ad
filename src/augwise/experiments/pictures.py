"""The papers' pictures, drawn with each run's first seed."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from augwise.data.imageset import evenly_spaced
from augwise.data.neighbours import nearest
from augwise.embeddings.chunks import rows_of
from augwise.embeddings.embedder import Embedder
from augwise.experiments.charts import png
from augwise.experiments.design import Maps, Retrieval
from augwise.experiments.runner import Runner
from augwise.models.registry import as_encoder
from augwise.models.statistics import untrained_baseline
from augwise.report.charts import PALETTE
from augwise.report.pictures import view_picture
from augwise.report.tsne import tsne
from augwise.views.render import render_clean

_MAP_POINTS = 1500
_QUERIES = 8
_NEIGHBOURS = 5
_LARGEST_THUMBNAIL = 96
_WRONG = "#c22a2a"


def draw(picture: Maps | Retrieval, runner: Runner) -> bytes:
    encoders = {name: as_encoder(runner.workspace.run_folder(run, 0).path) for name, run in picture.runs.items()}
    embedders = {name: runner.embedder(encoder, picture.data) for name, encoder in encoders.items()}
    if isinstance(picture, Retrieval):
        return png(_retrieval(embedders))
    encoder, embedder = next(zip(encoders.values(), embedders.values(), strict=True))
    untrained = untrained_baseline(encoder, embedder.images, embedder.machine.device)
    return png(_maps({"untrained": runner.embedder(untrained, picture.data), **embedders}))


def _test_images(embedder: Embedder, most: int) -> np.ndarray:
    """Spread over the classes."""
    images, target = embedder.images, embedder.images.target
    assert target is not None
    test = target.among(images.scored_indices)
    return evenly_spaced(test[target.codes[test].argsort(kind="stable")], most)


def _maps(embedders: dict[str, Embedder]) -> Figure:
    figure = Figure(figsize=(3.3 * len(embedders), 3.9), layout="constrained")
    for axes, (name, embedder) in zip(figure.subplots(1, len(embedders)), embedders.items(), strict=True):
        shown, target = _test_images(embedder, _MAP_POINTS), embedder.images.target
        assert target is not None
        # Before the last layer of `tiny`, which evens out the very directions that a map shows.
        features, few_label_basis = embedder.clean(shown), embedder.few_label_basis
        points = tsne(features if few_label_basis is None else features @ few_label_basis)
        for code, (label, colour) in enumerate(zip(target.classes, PALETTE, strict=False)):
            axes.scatter(*points[target.codes[shown] == code].T, s=7, color=colour, linewidths=0, label=label)
        axes.set_title(name, fontsize=11)
        axes.set_axis_off()
    marks = figure.axes[0].get_legend_handles_labels()
    figure.legend(*marks, loc="outside lower center", ncols=10, frameon=False, markerscale=2.5, fontsize=9,
                  handletextpad=0, columnspacing=0.8)  # fmt: skip
    return figure


def _retrieval(embedders: dict[str, Embedder]) -> Figure:
    first = next(iter(embedders.values()))
    images, queries, bank = first.images, _test_images(first, _QUERIES), first.images.training_indices
    assert images.target is not None
    codes, columns = images.target.codes, {"image": queries[:, None]}
    for name, embedder in embedders.items():
        found = nearest(embedder.features[queries], rows_of(embedder.features, bank), min(_NEIGHBOURS, len(bank)))[1]
        columns[name] = bank[found.numpy()]
    widths = [indices.shape[1] for indices in columns.values()]
    figure = Figure(figsize=(0.8 * sum(widths), 0.78 * len(queries) + 0.6), layout="constrained")
    parts = figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths, wspace=0.05)[0]
    for part, (name, indices) in zip(parts, columns.items(), strict=True):
        part.suptitle(name, fontsize=11)
        views = render_clean(images.batch(indices.ravel()), min(first.size, _LARGEST_THUMBNAIL))
        others = (codes[indices] != codes[queries][:, None]).ravel()
        for axes, view, other in zip(part.subplots(*indices.shape, squeeze=False).flat, views, others, strict=True):
            axes.imshow(view_picture(view), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=bool(other), color=_WRONG, linewidth=2.5)
    figure.supxlabel("Nearest training images. A red frame marks another class.", fontsize=9)
    return figure
