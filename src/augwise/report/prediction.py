"""Predictions in plain words and as tables, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from augwise.classifiers.metrics import Bounded, MultilabelScores
from augwise.classifiers.reliability import CAUGHT
from augwise.classifiers.results import (
    AutomaticShare,
    CalibrationBin,
    ChangeError,
    ChangeScores,
    CrossValidation,
    Expected,
    ExpectedNumbers,
    NumberScores,
    OperatingPoint,
    Sites,
)
from augwise.classifiers.scoring import TestScores
from augwise.classifiers.targets import TARGETS, Target
from augwise.errors import listing
from augwise.prediction.decisions import largest_share, operating_point_at
from augwise.prediction.fitting import Update
from augwise.prediction.summary import Prediction
from augwise.report.drift import drift_sentences
from augwise.report.groups import group_sentences
from augwise.report.numbers import error_sentences, number_tables, scored_sentences
from augwise.report.tables import Cell, Table, confusion_table, cross_validation_tables, percent

MOST_CLASSES = 30  # rows of a table by class
_ACCURACIES = (0.9, 0.95, 0.98, 0.99)  # for which the share that needs no person is tabled
_PLAINLY_LESS = 0.03  # accuracy. A reader would take such a gap between two figures for a contradiction
_SURPRISES = {
    "above": "That is far {} than it was expected to get ({}), so doubt it. These images may be too like those "
    "that it learnt from: crops of them, or of the same patient or part. If so, name the groups with --group.",
    "below": "That is far {} than it was expected to get ({}). Unless these images were picked for being hard, "
    "they differ from those that it learnt from: plan with the worse figure.",
}


def expected_sentences(expected: Expected, images: str, target: Target) -> list[str]:
    interval = f"{expected.low:.0%} to {expected.high:.0%}"
    return [f"Expect about {expected.accuracy:.0%} of {images} {target.being_right} ({interval}).", *expected.warnings]


def is_alarming(prediction: Prediction) -> bool:
    """It has drifted, or only guesses. A threshold may give up accuracy on purpose."""
    expected, drift = prediction.expected, prediction.drift
    guesses = expected is not None and expected.is_guessing and not prediction.thresholds
    return guesses or (drift is not None and drift.detected)


def prediction_sentences(prediction: Prediction) -> list[str]:
    """The most important comes first."""
    drift = prediction.drift
    if drift and drift.detected:
        remedy = "To move it to these images, label a few with augwise suggest --fit, and run predict --update."
        consequence = "so its expected error and its intervals do not hold"
        opening = [*(drift_sentences(drift, consequence) if prediction.scale else drift_sentences(drift)), remedy]
    else:
        opening = [*_accuracy_sentences(prediction), *(drift_sentences(drift) if drift else ())]
        if drift and drift.checked and not drift.notes:
            opening.append("These images were checked, and are like those that it was fitted on.")
    if prediction.expected is None and prediction.expected_by_group:
        opening = [*group_sentences(prediction), *opening]
    else:
        opening += group_sentences(prediction)
    return [
        *opening,
        *([f"The classifier looks at {prediction.close_up}."] if prediction.close_up else ()),
        *(_update_sentences(prediction.update) if prediction.update else ()),
        *_test_sentences(prediction),
        *_decision_sentences(prediction),
        *(_fit_sentences(prediction) if prediction.fitted else ()),
        *_attention_sentences(prediction),
    ]


def _accuracy_sentences(prediction: Prediction) -> Iterator[str]:
    expected = prediction.expected
    if expected is None and prediction.by_group and prediction.by_group.from_witnesses:
        yield (
            "Only a few of a group's images show its label, and the classifier has found those by itself. "
            "How often it is right about one image is therefore not known."
        )
    elif expected is None and prediction.update:
        yield "It has too few labels of these images to say how accurate it is. About 25 random ones would tell."
        if prediction.scale:
            yield "Until then, its intervals may not hold."
    elif expected is None:
        yield "This classifier does not know how accurate it is. Update it with about 25 random labels to find out."
    else:
        images = "the unlabelled images" if prediction.expected_here else "images like those that it was fitted on"
        if isinstance(expected, ExpectedNumbers):
            yield from error_sentences(expected, images)
            yield from _forecast_sentences(prediction)
            return
        yield from expected_sentences(expected, images, TARGETS[prediction.task])
        if prediction.fitted:
            yield from _hard_label_sentences(expected, prediction.cross_validation)
            yield from _confusion_sentences(prediction.cross_validation)
            yield from _more_label_sentences(prediction, expected)


def _hard_label_sentences(expected: Expected, folded: CrossValidation | None) -> Iterator[str]:
    if folded is None or expected.random_labels >= folded.images:
        return
    own = folded.accuracy["linear"].accuracy
    if own < expected.accuracy - _PLAINLY_LESS:
        yield (
            f"Of the labelled images themselves it gets {own:.0%} right. They were not all drawn at "
            "random, and are harder than the rest."
        )


def _more_label_sentences(prediction: Prediction, expected: Expected) -> Iterator[str]:
    if expected.more_labels_help == "unclear":
        yield "It is not yet clear that more labels would help. If it stays so, try another model or a larger --size."
    elif prediction.learning_curve is None:  # a forecast says how much they help, which may be very little
        yield f"More labels are {expected.more_labels_help} to help."
    yield from _forecast_sentences(prediction)
    if expected.often_missed:
        yield f"Most needed are labels of the classes that are often missed: {listing(expected.often_missed)}."


def _forecast_sentences(prediction: Prediction) -> Iterator[str]:
    if prediction.learning_curve is None:
        return
    twice, scale = prediction.learning_curve.twice, prediction.scale
    if scale:
        yield f"Twice the labels should give an error of {scale.amount_between(twice.value, twice.low, twice.high)}."
    else:
        yield f"Twice the labels should give about {twice.value:.0%} ({twice.low:.0%} to {twice.high:.0%})."


def _confusion_sentences(folded: CrossValidation | None) -> Iterator[str]:
    if folded is None or not folded.confusion:
        return
    counts = np.rint(folded.confusion).astype(int)
    mistakes = counts - np.diag(counts.diagonal())
    pair = np.unravel_index((mistakes + mistakes.T).argmax(), mistakes.shape)
    true, said = pair if mistakes[pair] >= mistakes[pair[::-1]] else pair[::-1]
    if mistakes[true, said]:
        first, second = folded.classes[true], folded.classes[said]
        yield (
            f"It most often confuses {first} and {second}: {mistakes[true, said]:,} of {counts[true].sum():,} labelled "
            f"{first} are taken for {second}, and {mistakes[said, true]:,} of {counts[said].sum():,} the other way."
        )


def _update_sentences(update: Update) -> Iterator[str]:
    labels = {0: "without any new label", 1: "with 1 new label"}.get(
        update.labels, f"with {update.labels:,} new labels"
    )
    if update.new_site:
        yield f"The classifier was moved to these images, {labels}. Keep the old file, unchanged, for the old site."
    elif update.labels:
        yield f"The saved classifier was updated {labels}, and is still for images like those that it was fitted on."
    else:
        yield "There is no new label, and no new site to move to, so the classifier gives the same answers as before."
    if update.drift.detected and not update.new_site:
        yield from ["These images differ from those that it was fitted on.", *update.drift.causes]
        yield "To move it to a new site, give it 30 or more of that site's usual images."


def _test_sentences(prediction: Prediction) -> Iterator[str]:
    test, expected, surprise = prediction.test, prediction.expected, prediction.test_surprise
    if isinstance(test, NumberScores) and prediction.scale:
        which = "test images, which were not learnt from," if prediction.test_split else "labelled images here"
        yield from scored_sentences(test, which, prediction.scale)
        if surprise and isinstance(expected, ExpectedNumbers):
            better = "better" if surprise == "above" else "worse"
            yield _SURPRISES[surprise].format(better, expected.scale.amount(expected.error))
    elif isinstance(test, TestScores):
        which = "test images, which were not learnt from," if prediction.test_split else "labelled images here,"
        yield f"Of the {test.test_images:,} {which} {test.accuracy:.1%} are right ({test.low:.0%} to {test.high:.0%})."
        if surprise and isinstance(expected, Expected):
            yield _SURPRISES[surprise].format("more" if surprise == "above" else "less", f"{expected.accuracy:.0%}")
        if test.unlearnt:
            named = listing(f"'{name}' ({test.labels[name]:,})" for name in test.unlearnt)
            yield f"It never learnt these of their classes, whose images count as wrong: {named}."
    if left_out := prediction.left_out:
        reasons = {
            "copies of images that were learnt from": left_out.copies,
            "outside the test split": left_out.outside_test,
            "suggested or picked, and so no fair sample (--update learns from them)": left_out.chosen,
        }
        for reason, count in reasons.items():
            if count:
                yield f"Labelled images that are not scored, since they are {reason}: {count:,}."


def _decision_sentences(prediction: Prediction) -> Iterator[str]:
    for name, threshold in (prediction.thresholds or {}).items():
        points = (prediction.operating_points or {}).get(name)
        rule = f"An image is labelled {name} from a probability of {threshold:g}."
        if points:
            point = operating_point_at(points, threshold)
            caught = 100 * (1 - point.misses.value)
            alarms = 100 * point.false_alarms.value
            rule += f" Expect {caught:.0f} of 100 to be caught, and false alarms on {alarms:.0f} of 100 other images."
        yield rule
    if prediction.unsure is None:
        return
    automatic = prediction.automatic
    left = f"{prediction.unsure:,} of the {prediction.images:,} images are marked as unsure"
    if automatic is None and prediction.drift and prediction.drift.detected:
        yield f"{left}. After drift, the accuracy of the others is not known."
    elif automatic is None or automatic.share == 0:
        yield f"{left}: the labels cannot show that any answers are {prediction.min_accuracy:.1%} right. Add labels."
    else:
        yield f"{left}, for a person to label. Expect at least {prediction.min_accuracy:.1%} of the others to be right."


def _fit_sentences(prediction: Prediction) -> Iterator[str]:
    changes: Mapping[str, ChangeScores | ChangeError] = prediction.changes or prediction.change_errors or {}
    by_cost = sorted(changes, key=lambda name: -changes[name].cost)
    costly = [_with_worst_class(name, changes[name]) for name in by_cost if changes[name].verdict == "costly"]
    unclear = [name for name in by_cost if changes[name].verdict == "unclear"]
    if costly:
        yield f"These changes of the images would cost accuracy: {listing(costly)}."
    if unclear:
        yield f"The labels cannot show that it withstands these changes: {listing(unclear)}."
    if changes and not costly and not unclear:
        where = "" if prediction.scale else ", in every class"
        yield f"It withstands each of the {len(changes)} changes of the images that were tried{where}."
    kept = [name for name, scores in changes.items() if not scores.learnt]
    if kept:
        yield f"It was not taught to ignore these changes, as that cost accuracy on your own images: {listing(kept)}."
    if prediction.sites:
        yield from _site_sentences(prediction.sites)


def _with_worst_class(name: str, scores: ChangeScores | ChangeError) -> str:
    if isinstance(scores, ChangeError) or scores.worst_cost is None or scores.worst_cost.low <= 0:
        return name
    low, high = scores.worst_cost.low, scores.worst_cost.high
    return f"{name} ({100 * low:.0f} to {100 * high:.0f} more of 100 {scores.worst_class} are missed)"


def _site_sentences(sites: Sites) -> Iterator[str]:
    accuracies = [estimate.accuracy for estimate in sites.accuracy.values()]
    yield f"On a group that it has not learnt from, it gets {min(accuracies):.0%} to {max(accuracies):.0%} right."
    if sites.confounded:
        yield (
            f"The class can be told from the group alone ({sites.from_site_alone:.0%} right, where chance is "
            f"{sites.chance:.0%}), so the classifier may have learnt the site. Label every class at every site."
        )


def _attention_sentences(prediction: Prediction) -> Iterator[str]:
    if prediction.skipped:
        yield f"Files that got no label: {prediction.skipped:,}. The column skipped has each one's reason."
    if prediction.unfamiliar and not (prediction.drift and prediction.drift.detected):  # its causes say so
        share = prediction.unfamiliar / prediction.images
        yield (
            f"Images unlike those that it was fitted on: {prediction.unfamiliar:,} ({share:.1%}; about 2% is usual). "
            "Their labels deserve less trust."
        )
    if prediction.label_next:
        yield f"Images worth labelling next: {len(prediction.label_next):,}."
    if prediction.likely_wrong:
        yield f"Given labels that it doubts: {len(prediction.likely_wrong):,}. Often it is the classifier that errs."


def prediction_tables(prediction: Prediction, with_matrix: bool = False) -> Iterator[Table]:
    """For the terminal and the page. Those of a saved classifier are about the images at hand alone."""
    if prediction.scale:
        yield from number_tables(prediction, prediction.scale)
        return
    yield _class_table(prediction)
    if isinstance(prediction.test, TestScores) and not prediction.test_split:
        yield _test_table(prediction.test)
    if prediction.test_multilabel:
        yield _findings_table("Test split" if prediction.test_split else "Labelled here", prediction.test_multilabel)
    if not prediction.fitted:
        return
    if with_matrix and prediction.cross_validation:
        yield confusion_table(prediction.cross_validation)
    if prediction.changes:
        yield _robustness_table(prediction.changes)
    if prediction.sites:
        yield _sites_table(prediction.sites)
    for name, points in (prediction.operating_points or {}).items():
        yield _threshold_table(name, points, prediction)


def detail_tables(prediction: Prediction) -> Iterator[Table]:
    """For the page of a new classifier."""
    expected = prediction.expected
    if not prediction.fitted or not isinstance(expected, Expected):
        return
    yield _catch_table(expected, largest_classes(prediction))
    if prediction.automatic_shares:
        yield _automatic_table(prediction.automatic_shares)
    folded = prediction.cross_validation
    # Where labels were suggested, these scores are of hard cases, and would only confuse.
    if folded and expected.random_labels < folded.images:
        return
    if prediction.multilabel:
        yield _findings_table("Cross-validation", prediction.multilabel)
    if folded and folded.auroc:
        yield next(cross_validation_tables(folded))  # without the matrix, which is further up
    if prediction.calibration:
        yield _calibration_table(prediction.calibration)


def largest_classes(prediction: Prediction) -> list[str]:
    return sorted(prediction.counts, key=lambda name: -prediction.counts[name])[:MOST_CLASSES]


def _class_table(prediction: Prediction) -> Table:
    counts = prediction.counts
    names = largest_classes(prediction)
    rows = {name: [Cell(f"{counts[name]:,}", bar=counts[name] / prediction.images)] for name in names}
    cut = f"The {len(names)} largest of {len(counts):,} classes. " if len(names) < len(counts) else ""
    expected = prediction.expected
    if not isinstance(expected, Expected) or not prediction.fitted:
        return Table(["Class", "Predicted"], rows, cut)
    for name, cells in rows.items():
        recall = percent(expected.recall[name], expected.recall_intervals[name])
        cells += [Cell(f"{expected.labels[name]:,}"), recall if expected.knows_recall(name) else Cell("unknown")]
    note = f"{cut}Recall is the share of a class that is found."
    return Table(["Class", "Predicted", "Labels", "Expected recall"], rows, note)


def _test_table(test: TestScores) -> Table:
    names = sorted(test.recall, key=lambda name: -test.labels[name])[:MOST_CLASSES]
    rows = {name: [Cell(f"{test.labels[name]:,}"), percent(test.recall[name])] for name in names}
    note = f"The mean over the classes is {test.balanced_accuracy or 0:.1%}. A label that it learnt from flatters it."
    return Table(["Labelled here", "Images", "Found"], rows, note)


def _robustness_table(changes: dict[str, ChangeScores]) -> Table:
    rows = {}
    for name, scores in sorted(changes.items(), key=lambda item: item[1].accuracy):
        worst = scores.worst_cost
        rows[name] = [
            percent(scores.accuracy),
            _loss(Bounded(value=scores.cost, low=scores.low, high=scores.high)),
            _loss(worst, f"{scores.worst_class} ") if worst and round(100 * worst.value) > 0 else Cell(""),
        ]
    images = min(scores.images for scores in changes.values())
    note = (
        f"Each change was tried on at least {images:,} labelled images, with a classifier that had not seen them. "
        "Differences are in points, and one whose interval holds 0 may be chance."
    )
    return Table(["Change to the images", "Accuracy", "Difference", "Recall that falls most"], rows, note)


def _loss(cost: Bounded, whose: str = "") -> Cell:
    value, low, high = (f"{round(-100 * each):+d}" for each in (cost.value, cost.high, cost.low))
    return Cell(f"{whose}{value}", f"{low} to {high}", "loss" if cost.low > 0 else "soft")


def _sites_table(sites: Sites) -> Table:
    rows = {
        name: [Cell(f"{each.test_images:,}"), percent(each.accuracy, (each.low, each.high))]
        for name, each in sites.accuracy.items()
    }
    return Table(
        ["Group left out", "Labels", "Accuracy"], rows, "Each is scored by a classifier of the others' labels."
    )


def _threshold_table(name: str, points: list[OperatingPoint], prediction: Prediction) -> Table:
    remarks = {}
    if isinstance(prediction.expected, Expected) and name in prediction.expected.catch:
        remarks[prediction.expected.catch[name].threshold] = f" (finds {100 * CAUGHT:.0f} of 100)"
    if prediction.thresholds and name in prediction.thresholds:
        remarks[prediction.thresholds[name]] = " (in use)"
    rows = {}
    for point in points:
        title = f"{point.threshold:g}{remarks.get(point.threshold, '')}"
        rows[title] = [_per_hundred(point.misses), _per_hundred(point.false_alarms)]
    header = [f"Threshold for {name}", "Missed per 100", "False alarms per 100"]
    note = f"Misses are per 100 images of {name}, and false alarms per 100 others. Choose with --threshold {name}=P."
    return Table(header, rows, note)


def _per_hundred(rate: Bounded) -> Cell:
    return Cell(f"{100 * rate.value:.1f}", f"{100 * rate.low:.0f} to {100 * rate.high:.0f}")


def _catch_table(expected: Expected, names: list[str]) -> Table:
    rows = {}
    for name in names:
        found = expected.catch[name]
        rows[name] = [Cell(f"{found.threshold:.3g}"), percent(found.flagged), percent(found.precision)]
    header = [f"To find {100 * CAUGHT:.0f} of 100", "Threshold", "Images that reach it", "Of those, in the class"]
    return Table(header, rows, "Set one with --threshold CLASS=P. For a class with few labels it is a rough guide.")


def _automatic_table(shares: list[AutomaticShare]) -> Table:
    rows = {f"{accuracy:.0%} right": [Cell(f"{largest_share(shares, accuracy).share:.0%}")] for accuracy in _ACCURACIES}
    note = "The surest answers are kept, and a person labels the rest. Choose with --min-accuracy, as in 0.98."
    return Table(["To be at least", "Images labelled without a person"], rows, note)


def _calibration_table(bins: list[CalibrationBin]) -> Table:
    rows = {}
    for each in bins:
        cells = [Cell(f"{each.images:,.0f}"), percent(each.confidence), percent(each.accuracy)]
        rows[f"{each.low:.0%} to {each.high:.0%}"] = cells
    note = "The cross-validated predictions, on which the confidence was also calibrated."
    return Table(["Confidence", "Images", "Claimed", "Right"], rows, note)


def _findings_table(title: str, scores: MultilabelScores) -> Table:
    rows = {}
    for name, found in list(scores.findings.items())[:MOST_CLASSES]:
        area = found.auroc
        rows[name] = [
            Cell(f"{found.positives:,}"),
            Cell(f"{area.value:.3f}", f"{area.low:.3f} to {area.high:.3f}") if area else Cell(""),
            Cell("" if found.average_precision is None else f"{found.average_precision:.3f}"),
        ]
    cut = f" These are {len(rows)} of {len(scores.findings):,} findings." if len(rows) < len(scores.findings) else ""
    note = f"Of {scores.images:,} labelled images. Suggested ones are hard cases, and lower the scores.{cut}"
    return Table([title, "Images", "AUROC", "Average precision"], rows, note)
