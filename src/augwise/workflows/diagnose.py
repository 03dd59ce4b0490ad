from __future__ import annotations

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, Labels
from augwise.data.loading import load_images
from augwise.data.pixels import PixelRange
from augwise.data.sources import Data, open_catalog, source_fingerprint, typical_side
from augwise.data.splits import hold_out_if_needed
from augwise.data.stylised import with_stylised_copies
from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.diagnosis.results import Diagnosis
from augwise.diagnosis.sampling import choose_sample, default_sample
from augwise.errors import InputError, require_within
from augwise.evaluation.embedder import Embedder
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import Figures
from augwise.report.page import Page, write_page
from augwise.storage.files import output_path
from augwise.storage.run import RunFolder, is_run
from augwise.training.machine import Machine, keep_freed_memory
from augwise.views.policy import Policy, for_channels, stored_side, stylised_source
from augwise.workflows.probing import Heads, Model, as_encoder, model_name
from augwise.workflows.result import Result
from augwise.workflows.run_record import RunRecord
from augwise.workflows.run_report import RunReport, amend, is_runs_page
from augwise.workflows.summaries import describe_encoder

_LARGEST_DEFAULT_SIZE, _CHECKED_SIDE = 224, 8
# A sample's distances are held as one matrix, and its views all at once.
_LARGEST_SAMPLE = 20_000


class DiagnoseResult(Result, Diagnosis):
    model: str
    data: str
    report: str | None


def diagnose(
    model: Model | Callable[[Tensor], Any],
    data: Data,
    *,
    policy: str | os.PathLike[str] | Policy | None = None,
    sample: int | None = None,
    views: int = 8,
    seed: int = 0,
    heads: Heads = None,
    size: int | None = None,
    report: str | os.PathLike[str] | None = None,
    labels: str | None = None,
    target: str | None = None,
    strict: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> DiagnoseResult:
    """Measure what an encoder kept and lost, on a sample of the training images of `data`.

    `model` may also be any callable from floats 0..1 [N,C,size,size] to features [N,...]. `policy` defaults to the
    one that a run was trained with, or else the standard one. A run folder's own report gains the diagnosis.
    """
    record, progress = _record_of(model), Progress(quiet)
    inherited, policy = policy is None, Policy.parse(policy or (record.recipe.policy if record else "standard"))
    require_within("views", views, 2, 64)
    require_within("sample", 2 if sample is None else sample, 2, _LARGEST_SAMPLE)
    page_path = None if report is None else output_path(report, "--report", ".html")
    catalog = open_catalog(data, labels, target)
    if (
        inherited
        and record
        and stylised_source(policy)
        and source_fingerprint(catalog) != record.data.source_fingerprint
    ):
        progress.notice("The run's stylised copies are of other images, so plain texture takes their place.")
        policy = Policy.parse(f"{'+'.join(str(op) for op in policy.ops if op.name != 'texture') or 'none'}+texture")
    if strict:  # the sample alone would miss most unreadable files
        load_images(catalog, _CHECKED_SIDE, progress, strict)
    keep_freed_memory()

    def load_sample(
        part: Catalog, side: int, channels: int | None = None, value_range: PixelRange | None = None
    ) -> ImageSet:
        images = load_images(part, side, progress, strict, channels, value_range)
        if len(images) < 2:
            raise InputError(f"{catalog.name} has fewer than two images, and a diagnosis compares images. Add more.")
        return with_stylised_copies(images, stylised_source(policy), progress)

    if isinstance(model, str | os.PathLike | Encoder):
        encoder, name = as_encoder(model, heads, size), model_name(model)
        spec, described = encoder.spec, describe_encoder(encoder)
        part, available = _sampled(catalog, sample or default_sample(spec.size), seed)
        images = load_sample(part, spec.stored_side, spec.channels, spec.value_range)
        embedder = Embedder.of(encoder, images, Machine.choose(device), progress)
    else:
        if not callable(model) or heads is not None:
            raise InputError("Give a run folder, timm:NAME, or a function of images. Only a looc++ run takes `heads`.")
        size = min(max(typical_side(catalog), 8), _LARGEST_DEFAULT_SIZE) if size is None else size
        require_within("size", size, 8, 4096)
        name = getattr(model, "__name__", type(model).__name__)
        part, available = _sampled(catalog, sample or default_sample(size), seed)
        images, described = load_sample(part, stored_side(policy, size)), f"{name} at {size} px"
        # A function's weights cannot be moved, so it gets images on the CPU unless it asks for another device.
        machine = Machine.choose(device or (None if isinstance(model, nn.Module) else "cpu"))
        network = copy.deepcopy(model).eval().to(machine.device) if isinstance(model, nn.Module) else model
        embedder = Embedder(partial(_features_from, network), images, size, 1.0, machine, progress)

    indices = np.arange(len(images))
    diagnosis = examine(embedder, indices, available, for_channels(policy, images.channels, progress), views, seed)
    diagnosis = with_findings(diagnosis, record.recipe.method_settings.get("heads", ()) if record else ())
    if images.target is not None:
        sampled, classes = len(images.target.classes), len(set(next(iter(catalog.columns.values()))) - {None})
        if sampled < classes:
            diagnosis.gaps.append(
                f"The sample holds {sampled:,} of the {classes:,} classes, and fewer classes are easier to tell apart. "
                "A larger --sample takes in more."
            )
    figures = diagnosis_figures(diagnosis, embedder, indices, seed)

    def add(stored: RunReport) -> None:
        stored.add_diagnosis(stored.subject(catalog, spec), diagnosis, figures)

    runs_page = amend(model, add, progress)
    if page_path is not None and not is_runs_page(page_path, runs_page):
        page = Page(
            title=f"{name} on {Path(images.name).name}",
            subtitle="A diagnosis of the encoder.",
            headline=[],
            diagnoses={"": diagnosis},
            figures=Figures(diagnoses={"": figures}),
            notices=progress.notices,
            settings={"data": images.name, "encoder": described, "policy": diagnosis.policy, "seed": str(seed)},
        )
        write_page(page, page_path)
    written = runs_page if page_path is None else str(page_path)
    return DiagnoseResult(model=name, data=images.name, report=written, notices=progress.notices, **dict(diagnosis))


def _record_of(model: object) -> RunRecord | None:
    return (
        RunRecord.read(run) if isinstance(model, str | os.PathLike) and is_run((run := RunFolder(model)).path) else None
    )


def _sampled(catalog: Catalog, most: int, seed: int) -> tuple[Catalog, int]:
    """Chosen before any image is decoded, so that a larger set costs little more. With how many there were."""
    target = next((Labels.from_names(names) for names in catalog.columns.values()), None)
    splits = np.array(catalog.splits, dtype="U9")
    hold_out_if_needed(catalog.ids, splits, target)
    candidates = np.flatnonzero(np.isin(splits, ("train", "unlabeled")))
    candidates = candidates if len(candidates) > 1 else np.arange(len(splits))
    return catalog.subset(choose_sample(candidates, target, most, seed).tolist(), labelled=True), len(candidates)


def _features_from(network: Callable[[Tensor], Any], views: Tensor) -> Tensor:
    output = network(views)
    if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != views.shape[:1]:
        found = f"shape {list(output.shape)}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise InputError(f"For {len(views)} images the model returned {found}. Return a tensor or an array [N,D].")
    return torch.as_tensor(output).reshape(len(views), -1)
