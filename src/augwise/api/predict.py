from __future__ import annotations

import os

from augwise.classifiers.changes import RobustOption, parse_robust
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.saved import SUFFIX
from augwise.data.choices import ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.drift.examples import fitted_examples, remember_examples
from augwise.errors import require_within
from augwise.labels.numbers import Asked
from augwise.models.registry import Heads, ModelLike, deferred_encoder, model_name
from augwise.models.spec import CLOSE_UP
from augwise.prediction.decisions import DecisionRule, ThresholdOption
from augwise.prediction.group_answers import GROUPS_SUFFIX, are_answered, write_groups
from augwise.prediction.paths import FitSource, Job
from augwise.prediction.scene_maps import reserve_scene_maps
from augwise.prediction.summary import Prediction, summarise
from augwise.prediction.table import write_predictions
from augwise.progress import Progress
from augwise.report.maps import reserve_maps, write_maps
from augwise.report.prediction_page import write_prediction
from augwise.report.scenes import write_class_maps
from augwise.result import Result
from augwise.runs.launch import share_embedding
from augwise.runs.own_data import open_data_for, stored_reading, task_for
from augwise.sources import Data, LabelsOption, open_catalog, reading_like
from augwise.sources.ignored import IgnoreOption, with_ignored
from augwise.storage.outputs import Outputs


class PredictResult(Result, Prediction):
    out: str
    report: str
    classifier: str
    scene_maps: list[str]
    groups: str | None


@documented
def predict(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    fit: Data | None = None,
    task: str = "auto",
    update: bool = False,
    robust: RobustOption = "auto",
    threshold: ThresholdOption = None,
    min_accuracy: float | None = None,
    maps: str | os.PathLike[str] | None = None,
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
    ignore: IgnoreOption = None,
    overwrite: bool = False,
    device: str | None = None,
    devices: int = 1,
    precision: str | None = None,
    quiet: bool = False,
) -> PredictResult:
    """Label every image from the few that have labels, and say how many of the answers to expect to be right.

    Parameters
    ----------
    out : str or path
        The CSV file for each image's label, confidence and probabilities, or its `value`, `low` and `high`. The
        classifier is saved beside it.
    fit : str, path, array or data set, optional
        What to learn from: a table of labels for `data`, other labelled data, or a classifier that an earlier call
        saved. By default it is the labels of `data`. `labels`, `target` and `group` describe what is learnt from.
    update : bool
        Make a new classifier from the saved one that `fit` names, from `data` and from any labels that it has. The
        old images are not needed.
    robust : str, path or Policy
        The changes of the images that the classifier should learn to ignore: "auto" for everyday ones, "none", or
        the ops of a policy. One that would hide the class is left out.
    threshold : str, list of str or dict, optional
        As "crack=0.2": an image gets that class exactly when its probability is at least that. The classifier keeps it.
    min_accuracy : float, optional
        Mark the least certain answers as `unsure`, so that the others have this accuracy. The classifier keeps it.
    maps : str or path, optional
        A folder for a picture of each image under a map of where the classifier sees its label. The report then shows
        the maps too, and the table has each one's hottest point as `x` and `y`.
    suggest : int
        How many uncertain images to point out for labelling.
    report : str or path, optional
        The HTML page. By default it is named after `out`.

    Returns
    -------
    PredictResult
        `expected` has the `accuracy` to expect on the unlabelled images, its interval from `low` to `high`, and each
        class's `recall`. For a number or a grade it has the mean absolute `error` instead, and for a grade `kappa`.
        `robustness` has the accuracy, or the error, under each change. For other images than those fitted on,
        `drift` says whether they differ, and if they do there is no `expected`. `out`, `report` and `classifier`
        name the files, and `scene_maps` a GeoTIFF of the classes for each scene in `data`. Where images have
        groups, `groups` names a table with an answer for each, and `expected_by_group` is `expected` for those.

    Examples
    --------
    >>> result = augwise.predict("runs/first", "images/", "predictions.csv", fit="labels.csv", overwrite=True)
    >>> print(result.expected.accuracy, result.expected.recall)
    """
    if devices != 1:
        return share_embedding(predict, locals())
    machine = Machine.for_embedding(device, precision)
    progress = Progress(quiet)
    source = FitSource.of(fit, data, labels)
    policy = parse_robust(robust)
    rule = DecisionRule.parse(threshold, min_accuracy)
    require_within("suggest", suggest, 0, 10_000)
    source.check(update, policy)

    outputs = Outputs(model, data, fit, labels, overwrite=overwrite)
    table = outputs.file(out, "--out", ".csv")
    page = outputs.file(report or table.with_suffix(".html"), "--report", ".html")
    saved = source.classifier
    if saved is None or rule.is_given or update:
        saved = outputs.file(table.with_suffix(SUFFIX), "--out", ".safetensors")

    learnt_from, asked = source.learnt_from(data), task_for(task, source.classifier)
    labelled = open_data_for(
        model, learnt_from, source.labels, target, group, strict, read, progress, fit=source.classifier, task=asked
    )
    source.require_labels(labelled)
    labelled = with_ignored(
        labelled, ignore, progress, stored_reading(model, source.classifier) if source.classifier else None
    )
    catalog = labelled
    if source.other_data is not None:
        like, asked = reading_like(labelled), Asked.like(labelled.scale)
        catalog = open_catalog(data, strict=strict, read=read, like=like, task=asked, progress=progress)
    by_group = outputs.file(table.with_suffix(GROUPS_SUFFIX), "--out", ".csv") if are_answered(catalog) else None
    scene_maps = reserve_scene_maps(catalog.parts, table, outputs)
    pictures = None if maps is None else reserve_maps(maps, catalog.ids, outputs)

    job = Job(machine, progress, rule, policy, suggest)
    if source.classifier is None:
        encoder = deferred_encoder(model, heads, size, None if frame == CLOSE_UP else frame, labelled, progress)
        outcome = job.fit(encoder, labelled, frame)
        if source.other_data is not None:
            outcome = job.go_on(outcome, catalog)
    else:
        shipped = ImageClassifier.load(model, source.classifier, heads, size, frame, progress, deferred=True)
        outcome = job.update(shipped, catalog) if update else job.apply(shipped, catalog)

    predicted, learnt, shipped = outcome.predicted, outcome.learnt, outcome.model
    if pictures is None:
        predicted = predicted.with_example_maps(outcome.embedder)
    else:
        predicted = predicted.with_maps(outcome.embedder)
        assert predicted.maps is not None
        write_maps(pictures, predicted.images, predicted.maps.heat, progress)
    prediction = summarise(predicted, learnt, shipped.encoder.describe_framing())

    old_images = None
    if reference := shipped.classifier.reference:
        if learnt and (prediction.update is None or prediction.update.new_site):
            remember_examples(reference, learnt_from, learnt.images)
        if prediction.drift and prediction.drift.detected:
            old_images = fitted_examples(reference, shipped.spec, read)
    write_prediction(prediction, predicted, learnt, old_images, model_name(model), progress.notices, page)
    mapped = write_class_maps(scene_maps, predicted.images, *predicted.categories)
    if by_group and predicted.groups:
        write_groups(predicted.groups, predicted.answers.unfamiliar, catalog, by_group)
    # These two come last, so that a stopped command can simply be given again.
    if saved != source.classifier:
        shipped.save(saved, model)
    write_predictions(predicted, catalog.group_name, table)
    return PredictResult(
        **dict(prediction),
        out=str(table),
        report=str(page),
        classifier=str(saved),
        scene_maps=mapped,
        groups=by_group and str(by_group),
        notices=progress.notices,
    )
