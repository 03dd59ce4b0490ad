from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from augwise.data.checks import concerns
from augwise.data.sources import Data, open_catalog
from augwise.data.splits import probe_split
from augwise.errors import AugwiseError, InputError, require_within, unknown
from augwise.evaluation.scores import PROTOCOLS
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.report.figures import embedding_figures
from augwise.report.page import Page, write_page
from augwise.storage.files import output_path
from augwise.storage.run import RunFolder
from augwise.training.machine import Machine
from augwise.workflows.probing import Model, ScoredResult, as_encoder, embeddings, images_for, score
from augwise.workflows.run_report import add_evaluation
from augwise.workflows.summaries import describe_data, describe_encoder


class EvaluateResult(ScoredResult):
    model: str
    data: str
    report: str | None


def evaluate(
    model: Model,
    data: Data,
    *,
    protocol: str | Sequence[str] | None = None,
    k: int = 20,
    report: str | os.PathLike[str] | None = None,
    labels: str | None = None,
    target: str | None = None,
    strict: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> EvaluateResult:
    """Probe a frozen encoder on labelled images, beside the same network untrained.

    `protocol` names any of `knn` and `linear`, by default both. A run folder's own report gains the scores.
    """
    protocols, machine, progress = _protocols(protocol), Machine.choose(device), Progress(quiet)
    require_within("k", k, 1)
    page_path = None if report is None else output_path(report, "--report", ".html")
    catalog = open_catalog(data, labels, target)
    unscorable = InputError(
        f"{catalog.name} has no labels to score with. Put the images in one folder per class, "
        "with two classes or more, and several images in each."
    )
    if not catalog.columns:
        raise unscorable
    encoder = as_encoder(model)
    images = images_for(encoder.spec, catalog, strict, progress)
    if images.target is None or probe_split(images, images.target) is None:
        raise unscorable
    for concern in concerns(images):
        progress.notice(concern)

    features = embeddings(encoder, images, machine, progress)
    columns = score(encoder.spec, images, features, protocols, k, machine, progress)
    name = encoder.spec.backbone if isinstance(model, Encoder) else os.fspath(model)
    if not isinstance(model, Encoder) and (run := RunFolder(model)).results.is_file():
        try:
            add_evaluation(run, images.name, columns)
        except AugwiseError as error:  # a run that is read-only or busy must not cost the scores
            progress.notice(f"The run's own report was not updated. {error}")
    if page_path is not None:
        page = Page(
            title=f"{name} on {Path(images.name).name}",
            subtitle="An evaluation with the encoder frozen.",
            columns=columns,
            figures=embedding_figures(images, features),
            notices=progress.notices,
            settings={"data": describe_data(images), "backbone": describe_encoder(encoder)},
        )
        write_page(page, page_path)
    return EvaluateResult(
        model=name,
        data=images.name,
        report=page_path and str(page_path),
        notices=progress.notices,
        **ScoredResult.score_fields(columns),
    )


def _protocols(given: str | Sequence[str] | None) -> list[str]:
    names = (given if isinstance(given, str) else ",".join(given or ())).replace(",", " ").split()
    for name in names:
        if name not in PROTOCOLS:
            raise unknown("protocol", name, PROTOCOLS)
    return [name for name in PROTOCOLS if name in names or not names]
