from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.data.checks import concerns
from augwise.data.choices import ReadOption
from augwise.data.splits import probe_split
from augwise.device import Machine, keep_freed_memory
from augwise.docstrings import documented
from augwise.embeddings.close_ups import as_framed
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError, require_within, unknown
from augwise.evaluation.protocols import DOMAINS
from augwise.evaluation.scores import ScoredResult
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, PROTOCOLS, Evaluation, Suite
from augwise.models.encoder import Encoder
from augwise.models.registry import Heads, ModelLike, as_encoder, model_name
from augwise.progress import Progress
from augwise.report.figures import embedding_figures, rival_neighbours
from augwise.report.page import Page
from augwise.report.verdict import verdict
from augwise.runs.own_data import open_data_for
from augwise.runs.record import describe_data, describe_encoder
from augwise.runs.results import RunReport, own_page, record_results
from augwise.sources import Data, LabelsOption
from augwise.storage.outputs import Outputs
from augwise.views.policy import Policies, parse_several, stylised_source

# These come with the linear probe.
_ALIASES = {"top5": "linear", "mean_per_class": "linear", "centres": "centers"}


class EvaluateResult(ScoredResult, Evaluation):
    rotation: float | None  # the accuracy of `rotation_probe`
    model: str
    data: str
    report: str | None


@documented
def evaluate(
    model: ModelLike,
    data: Data,
    *,
    protocol: str | Sequence[str] | None = None,
    k: int = 20,
    shots: str | int | Sequence[int] = (5, 10),
    policy: Policies = None,
    against: ModelLike | None = None,
    finetune_steps: int = 500,
    sample: int | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    report: str | os.PathLike[str] | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> EvaluateResult:
    """Score an encoder on `data`, which need not be what it was trained on. The encoder is left unchanged.

    If `model` is a run of `train`, its own report gains the scores.

    Parameters
    ----------
    protocol : str or list of str, optional
        Any of knn and linear (the default), centers, rotation, few_shot, shift, corruption, finetune and retrieval,
        or "all".
    k : int
        The neighbours that vote in kNN.
    shots : int or list of int
        For few_shot, the labelled images per class.
    policy : str, path, Policy or a list of them, optional
        The domains of shift, which it implies.
    against : str, path or nn.Module, optional
        The second model of retrieval, which it implies.
    finetune_steps : int
        For finetune, the steps of 64 images.
    sample : int, optional
        For rotation, shift and corruption, the most images of a split.
    report : str or path, optional
        A page to write, with the scores and pictures.

    Returns
    -------
    EvaluateResult
        A field for each protocol, the `untrained` baseline, and every label column's scores in `columns`.

    Examples
    --------
    >>> result = augwise.evaluate("runs/first", "images/")
    >>> gain = result.linear - result.untrained.linear
    """
    domains = parse_several(policy)
    if any(map(stylised_source, domains.values())):
        raise InputError(
            "A domain cannot use texture's source. To score the stylised copies, evaluate on their folder."
        )
    protocols = _protocols(protocol) + ["shift"] * bool(domains) + ["retrieval"] * (against is not None)
    shot_counts, machine, progress = _shots(shots), Machine.choose(device), Progress(quiet)
    require_within("k", k, 1)
    require_within("finetune_steps", finetune_steps, 1)
    if sample is not None:
        require_within("sample", sample, 2)
    page_path = own_page(model, report, Outputs(data, labels, overwrite=overwrite))
    catalog = open_data_for(model, data, labels, target, group, strict, read, progress, same_holdout=True)
    needs_labels = set(protocols) != {"rotation"}
    if needs_labels and not catalog.columns:
        raise _unscorable(catalog)
    encoder = as_encoder(model, heads, size, frame, catalog, progress)
    rival = None if against is None else as_encoder(against, catalog=catalog, progress=progress)
    images = images_for(encoder.spec, catalog, progress)
    if needs_labels and (images.target is None or probe_split(images, images.target) is None):
        raise _unscorable(catalog)
    progress.pass_on(concerns(images))

    keep_freed_memory()
    images = as_framed(encoder, images, machine, progress)  # some protocols read the pixels themselves
    embedder = Embedder.of(encoder, images, machine, progress)
    suite = Suite(encoder, embedder, k, shot_counts, domains or DOMAINS, sample, finetune_steps)
    if rival is not None and against is not None:
        suite.against = model_name(against), _features_of(rival, catalog, embedder)
    evaluation = suite.run(protocols)
    neighbours = rival_neighbours(images, embedder.features, suite.rival[1]) if evaluation.retrieval else []

    def add(stored: RunReport) -> None:
        stored.add_evaluation(stored.name_for(catalog, encoder.spec), evaluation, neighbours)

    def page() -> Page:
        figures = embedding_figures(images, embedder.features)
        figures.rivals = {"": neighbours}
        return Page(
            title=f"{model_name(model)} on {Path(images.name).name}",
            subtitle="An evaluation of the encoder.",
            headline=verdict(evaluation.columns) if evaluation.columns else [],
            evaluations={"": evaluation},
            figures=figures,
            notices=progress.notices,
            settings={"data": describe_data(images), "backbone": describe_encoder(encoder)},
        )

    written = record_results(model, add, page_path, page, progress)
    return EvaluateResult(
        rotation=evaluation.rotation_probe.accuracy if evaluation.rotation_probe else None,
        model=model_name(model),
        data=images.name,
        report=written,
        notices=progress.notices,
        **dict(evaluation) | ScoredResult.score_fields(evaluation.columns),
    )


def _protocols(given: str | Sequence[str] | None) -> list[str]:
    text = given if isinstance(given, str) else ",".join(given or ())
    names = [_ALIASES.get(name, name) for name in re.findall(r"[^\s,]+", text.replace("-", "_"))]
    for name in names:
        if name not in (*PROTOCOLS, "all"):
            raise unknown("protocol", name, [*PROTOCOLS, "all"])
    return list(PROTOCOLS if "all" in names else names or DEFAULT_PROTOCOLS)


def _shots(given: str | int | Sequence[int]) -> list[int]:
    parts = str(given).split(",") if isinstance(given, str | int) else list(map(str, given))
    if not parts or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"The option 'shots' cannot be {given!r}. Give whole numbers from 1 up, such as 5,10.")
    return sorted(set(map(int, parts)))


def _unscorable(catalog: Catalog) -> InputError:
    return InputError(
        f"{catalog.name} has no labels to score with. Give --labels FILE.csv or one folder per class, with two classes "
        "or more and several images in each. Without labels, try --protocol rotation or augwise diagnose."
    )


def _features_of(rival: Encoder, catalog: Catalog, embedder: Embedder) -> Tensor:
    """The same files, prepared as the other model wants them."""
    images = images_for(rival.spec, catalog, embedder.progress)
    return Embedder.of(rival, images, embedder.machine, embedder.progress).features
