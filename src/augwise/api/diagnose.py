from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from augwise.data.catalog import Catalog
from augwise.data.choices import ReadOption
from augwise.data.imageset import target_of
from augwise.data.loading import check_every_file
from augwise.device import Machine, keep_freed_memory
from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.diagnosis.results import Diagnosis
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError, require_within
from augwise.evaluation.sampling import default_sample, sample_of
from augwise.models.registry import Heads, ModelLike, as_encoder, model_name
from augwise.progress import Progress
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import Figures
from augwise.report.page import Page
from augwise.result import Result
from augwise.runs.own_data import open_data_for
from augwise.runs.record import RunRecord, describe_encoder, record_of
from augwise.runs.results import RunReport, own_page, record_results
from augwise.sources import Data, LabelsOption, source_fingerprint
from augwise.sources.stylised import with_stylised_copies
from augwise.storage.outputs import Outputs
from augwise.views.policy import Policy, for_channels, including, stylised_source, without

# A sample's distances are held as one matrix, and its views all at once.
_LARGEST_SAMPLE, _FEW = 20_000, 32


class DiagnoseResult(Result, Diagnosis):
    model: str
    data: str
    report: str | None


@documented
def diagnose(
    model: ModelLike,
    data: Data,
    *,
    policy: str | os.PathLike[str] | Policy | None = None,
    sample: int | None = None,
    views: int = 8,
    seed: int = 0,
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
) -> DiagnoseResult:
    """Measure what an encoder kept and lost, on a sample of the training images of `data`.

    If `model` is a run of `train`, its own report gains the diagnosis. Labels are optional.

    Parameters
    ----------
    policy : str, path or Policy, optional
        Makes the views. By default it is the one that a run was trained under, or else the standard one.
    sample : int, optional
        The images to look at. By default they are 2,000 at 32 px, and down to 300 at larger sizes.
    views : int
        The views of each image, itself included.
    report : str or path, optional
        A page to write, with the findings and pictures.

    Returns
    -------
    DiagnoseResult
        The `findings` in words, the `invariance` to each op, `alignment`, `uniformity`, and with labels the
        concentration `sigma` and the error `bound`.

    Examples
    --------
    >>> result = augwise.diagnose("runs/first", "images/")
    >>> movement = result.invariance["flip"].movement
    """
    given, record, progress = None if policy is None else Policy.parse(policy), record_of(model), Progress(quiet)
    require_within("views", views, 2, 64)
    require_within("sample", 2 if sample is None else sample, 2, _LARGEST_SAMPLE)
    page_path = own_page(model, report, Outputs(data, labels, overwrite=overwrite))
    catalog = open_data_for(model, data, labels, target, group, strict, read, progress, same_holdout=True)
    some = sample_of(catalog, min(sample or _FEW, _FEW), seed)[0]  # so that a module is sized by no test image
    encoder, machine = as_encoder(model, heads, size, frame, some, progress), Machine.choose(device)
    policy = given or _own_policy(record, catalog, progress)
    check_every_file(catalog, progress)
    part, available = sample_of(catalog, sample or default_sample(encoder.spec.size), seed)
    if encoder.close_up and stylised_source(policy):
        raise InputError("Close-ups cannot be cut from texture's source. Leave it out, or give --frame whole.")
    images = Embedder.of(encoder, images_for(encoder.spec, part, progress), machine, progress).seen
    images = with_stylised_copies(images, stylised_source(policy), progress)
    if len(images) < 2:
        raise InputError(f"{catalog.name} has fewer than two images, and a diagnosis compares images. Add more.")
    keep_freed_memory()
    embedder, indices = Embedder.of(encoder, images, machine, progress), np.arange(len(images))
    if given is None:
        embedder = embedder.at_scale_of(policy)
    diagnosis = examine(embedder, indices, available, for_channels(policy, images.channels, progress), views, seed)
    diagnosis = with_findings(diagnosis, record.recipe.method_settings.get("heads", ()) if record else ())
    diagnosis.gaps.extend(_unsampled_classes(catalog, part))
    figures = diagnosis_figures(diagnosis, embedder, indices, seed)

    def add(stored: RunReport) -> None:
        stored.add_diagnosis(stored.name_for(catalog, encoder.spec), diagnosis, figures)

    def page() -> Page:
        return Page(
            title=f"{model_name(model)} on {Path(images.name).name}",
            subtitle="A diagnosis of the encoder.",
            headline=[],
            diagnoses={"": diagnosis},
            figures=Figures(diagnoses={"": figures}),
            notices=progress.notices,
            settings={
                "data": images.name,
                "encoder": describe_encoder(encoder),
                "policy": diagnosis.policy,
                "seed": str(seed),
            },
        )

    written = record_results(model, add, page_path, page, progress)
    return DiagnoseResult(
        model=model_name(model), data=images.name, report=written, notices=progress.notices, **dict(diagnosis)
    )


def _own_policy(record: RunRecord | None, catalog: Catalog, progress: Progress) -> Policy:
    policy = Policy.parse(record.recipe.policy if record else "standard")
    if record and stylised_source(policy) and source_fingerprint(catalog) != record.data.source_fingerprint:
        progress.notice(
            "stylised-copies", "The run's stylised copies are of other images, so plain texture takes their place."
        )
        return including(without(policy, "texture"), ["texture"])
    return policy


def _unsampled_classes(catalog: Catalog, part: Catalog) -> Iterator[str]:
    classes, sampled = (len(set(target_of(each.columns) or ()) - {None}) for each in (catalog, part))
    if sampled < classes:
        yield (
            f"The sample holds {sampled:,} of the {classes:,} classes, and fewer classes are easier to tell apart. "
            "A larger --sample takes in more."
        )
