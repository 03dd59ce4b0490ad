from __future__ import annotations

import os

from augwise.data.choices import ReadOption
from augwise.data.sources import Data, LabelsOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import require_within
from augwise.models.registry import Heads, ModelLike, as_encoder, model_name
from augwise.prediction.classifier import Classifier, ImageClassifier
from augwise.prediction.label_table import LabelTable
from augwise.prediction.results import Prediction
from augwise.prediction.review import Review, fit_images
from augwise.prediction.source import FitSource, without_foreign_classes
from augwise.progress import Progress
from augwise.report.prediction import write_prediction
from augwise.result import Result
from augwise.runs.record import record_of, warn_of_omissions
from augwise.storage.outputs import Outputs


class PredictResult(Result, Prediction):
    out: str
    report: str
    classifier: str


@documented
def predict(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    fit: Data | None = None,
    suggest: int = 24,
    report: str | os.PathLike[str] | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> PredictResult:
    """Label every image from the few that have labels, and say how many of the answers to expect to be right.

    Parameters
    ----------
    out : str or path
        The CSV file for each image's label, confidence and probabilities. The classifier is saved beside it.
    fit : str, path, array or data set, optional
        What to learn from: a table of labels for `data`, other labelled data, or a classifier that an earlier call
        saved. By default it is the labels of `data`. `labels`, `target` and `group` describe what is learnt from.
    suggest : int
        How many uncertain images to point out for labelling.
    report : str or path, optional
        The HTML page. By default it is named after `out`.

    Returns
    -------
    PredictResult
        `expected` has the `accuracy` to expect on the unlabelled images, its interval from `low` to `high`, and each
        class's `recall`. `out`, `report` and `classifier` name the files.

    Examples
    --------
    >>> result = augwise.predict("runs/first", "images/", "predictions.csv", fit="labels.csv", overwrite=True)
    >>> print(result.expected.accuracy, result.expected.recall)
    """
    machine, progress, source = Machine.choose(device), Progress(quiet), FitSource.of(fit, data, labels)
    require_within("suggest", suggest, 0, 10_000)
    outputs = Outputs(model, data, fit, labels, overwrite=overwrite)
    table = outputs.file(out, "--out", ".csv", precious=True)  # people write their corrections into it
    page = outputs.file(report or table.with_suffix(".html"), "--report", ".html")
    saved = source.classifier or outputs.file(table.with_suffix(".classifier.safetensors"), "--out", ".safetensors")
    labelled, catalog = source.open(data, target, group, strict, read)

    if source.classifier:
        shipped, fitted, learnt = ImageClassifier.load(model, saved, heads, size, frame, progress), None, None
    else:
        warn_of_omissions(record_of(model), labelled, source.labels, progress)
        encoder = as_encoder(model, heads, size, frame, labelled, progress)
        embedder = Embedder.of(encoder, learnt := images_for(encoder.spec, labelled, progress), machine, progress)
        fitted = fit_images(embedder, encoder, chosen_by := LabelTable.read(source.labels, learnt).chosen_by)
        shipped = ImageClassifier(encoder, Classifier.of(fitted, encoder, learnt.value_range))
        shipped.classifier.save(saved)
    if source.classifier or catalog is not labelled:
        images = images_for(shipped.spec, without_foreign_classes(catalog, shipped.classes), progress)
        embedder = Embedder.of(shipped.encoder, images, machine, progress)
        chosen_by = LabelTable.read(source.labels if catalog is labelled else None, images).chosen_by

    review = Review.of(shipped.classifier, embedder, suggest, fitted, learnt)
    write_prediction(prediction := review.prediction(), review, model_name(model), progress.notices, page)
    review.write_table(table, chosen_by)  # last, so that a stopped command can simply be given again
    files = {"out": str(table), "report": str(page), "classifier": str(saved)}
    return PredictResult(**dict(prediction) | files, notices=progress.notices)
