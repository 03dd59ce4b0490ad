from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, ImageSet
from augwise.data.pixels import PixelRange
from augwise.data.sources import Data, LabelsOption, open_catalog
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, require_within
from augwise.prediction.classifier import Classifier
from augwise.prediction.fitting import Fitted, fit_classifier
from augwise.prediction.results import Prediction
from augwise.prediction.review import flagged, worth_labelling
from augwise.prediction.sheet import write_sheet
from augwise.progress import Progress
from augwise.report.figures import tiles
from augwise.report.prediction import write_prediction
from augwise.result import Result
from augwise.runs.probing import Heads, Model, as_encoder, images_for, model_name
from augwise.runs.record import record_of, warn_of_omissions
from augwise.storage.outputs import Outputs

_MOST_PICTURES = 48


class PredictResult(Result, Prediction):
    out: str
    report: str
    classifier: str


def predict(
    model: Model,
    data: Data,
    out: str | os.PathLike[str],
    *,
    fit: Data | None = None,
    suggest: int = 24,
    report: str | os.PathLike[str] | None = None,
    heads: Heads = None,
    size: int | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> PredictResult:
    """Write each image's label, calibrated confidence and class probabilities to the CSV file `out`.

    `fit` is what to learn from: labelled data, a CSV of labels for `data`, or a classifier that an earlier call
    saved. By default it is the labels of `data` itself. `labels`, `target` and `group` describe what is learnt from.
    """
    machine, progress = Machine.choose(device), Progress(quiet)
    require_within("suggest", suggest, 0, 10_000)
    fit, labels, saved = _meaning_of_fit(fit, data, labels)
    outputs = Outputs(model, data, fit, labels, saved, overwrite=overwrite)
    path = outputs.file(out, "--out", ".csv", precious=True)  # people write their corrections into the table
    page = outputs.file(report or path.with_suffix(".html"), "--report", ".html")
    classifier_path = saved or outputs.file(path.with_suffix(".classifier.safetensors"), "--out", ".safetensors")
    labelled = open_catalog(data if fit is None else fit, labels, target, group, strict)
    if not saved and not labelled.columns:
        raise InputError(f"{labelled.name} has no labels to learn from. Give --fit class folders or a CSV of labels.")
    catalog, encoder = labelled if fit is None else open_catalog(data), as_encoder(model, heads, size)

    def embedded(catalog: Catalog, value_range: PixelRange | None = None) -> Embedder:
        spec = encoder.spec.model_copy(update={"value_range": value_range or encoder.spec.value_range})
        return Embedder.of(encoder, images_for(spec, catalog, progress), machine, progress)

    if saved:
        fitted, teacher = Fitted(Classifier.load(saved, encoder)), None
    else:
        warn_of_omissions(record_of(model), labelled, labels, progress)
        fitted = fit_classifier(encoder, teacher := embedded(labelled), progress)
    card, own = fitted.classifier.card, teacher if fit is None else None
    embedder = own or embedded(_without_foreign_classes(catalog, card.classes), card.value_range)
    images, probabilities = embedder.images, fitted.classifier.probabilities(embedder.features)
    if own:  # a fitted image would only be told its own label
        probabilities[fitted.rows] = fitted.held_out
    picks = worth_labelling(probabilities, embedder.features, _open_to_labelling(images), images.group_ids, suggest)
    top = probabilities.argmax(dim=1).bincount(minlength=len(card.classes))
    prediction = Prediction(
        images=len(images),
        counts=dict(zip(card.classes, top.tolist(), strict=True)),
        cross_validation=card.cross_validation,
        calibration=card.calibration,
        test=fitted.test,
        label_next=[flagged(images.ids[index], probabilities[index], card.classes) for index in picks],
        likely_wrong=list(fitted.doubted.values()),
    )
    if not saved:
        fitted.classifier.save(classifier_path)
    pictures = [
        tiles(owner, np.array(indices[:_MOST_PICTURES])) if indices else []
        for owner, indices in ((images, picks), ((teacher or embedder).images, list(fitted.doubted)))
    ]
    write_prediction(prediction, model_name(model), images.name, pictures, progress.notices, page)
    # Last, so that a stopped command can simply be given again.
    write_sheet(path, images, probabilities, card.classes, picks, set(fitted.doubted if own else ()))
    files = {"out": str(path), "report": str(page), "classifier": str(classifier_path)}
    return PredictResult(**dict(prediction) | files, notices=progress.notices)


def _meaning_of_fit(
    fit: Data | None, data: Data, labels: LabelsOption
) -> tuple[Data | None, LabelsOption, Path | None]:
    """Other data to learn from, the table of labels, and a saved classifier."""
    if not isinstance(fit, str | os.PathLike):
        return fit, labels, None
    source = Path(fit).expanduser()
    if source.suffix == ".safetensors":
        return None, labels, source
    if source.suffix.lower() in (".csv", ".tsv", ".txt"):
        if labels is not None:
            raise InputError("--fit and --labels both name a table of labels. Give one of them.")
        return None, source, None
    same = isinstance(data, str | os.PathLike) and source.resolve() == Path(data).resolve()
    return None if same else fit, labels, None


def _without_foreign_classes(catalog: Catalog, classes: list[str]) -> Catalog:
    """Folders that name none of the classifier's classes are no labels."""
    foreign = set(classes).isdisjoint(next(iter(catalog.columns.values()), ()))
    return replace(catalog, columns={}) if foreign else catalog


def _open_to_labelling(images: ImageSet) -> np.ndarray:
    unknown = np.ones(len(images), bool) if images.target is None else images.target.codes == NO_LABEL
    return np.flatnonzero(unknown & (images.held_out | (images.splits != "test")))
