"""Results as tables of text, which the page and the terminal both show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from augwise.classifiers.metrics import Estimate, wilson
from augwise.classifiers.results import CrossValidation
from augwise.evaluation.corruptions import SEVERITIES
from augwise.evaluation.protocols import Precision
from augwise.evaluation.scores import ColumnScores
from augwise.evaluation.suite import Evaluation
from augwise.report.verdict import PROTOCOL_TITLES, accuracies, change

_MOST_IN_MATRIX = 20  # classes: more fit on no screen, so only the commonest mistakes are listed
_MOST_MISTAKES = 15
_WIDEST_HEADER = 50  # letters of all class names, above which the columns are numbered


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    tone: str = ""  # "gain", "loss" or "soft"
    bar: float | None = None  # from 0 to 1


@dataclass(frozen=True)
class Table:
    header: list[str]  # the first entry names the table
    rows: dict[str, list[Cell]]
    note: str = ""
    hints: dict[str, str] = field(default_factory=dict)  # by row, for the page alone


def percent(share: float | None, interval: tuple[float, float] | None = None) -> Cell:
    detail = f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}" if interval else ""
    return Cell("" if share is None else f"{share:.1%}", detail)


def evaluation_tables(evaluation: Evaluation) -> Iterator[Table]:
    if evaluation.columns:
        yield _probe_table(evaluation.columns)
        if folded := (target := next(iter(evaluation.columns.values()))).cross_validation:
            yield from cross_validation_tables(folded, with_accuracy=not target.cross_validated)
    if rotation := evaluation.rotation_probe:
        yield Table(
            ["Rotation", "Encoder", "Untrained"],
            {"four quarter turns": [_estimate(rotation), percent(rotation.untrained)]},
            f"A linear probe learns from {rotation.train_images:,} images and is scored on {rotation.test_images:,}. "
            "Chance is 25%, which is all there is to get where images have no upright.",
        )
    if few_shot := evaluation.few_shot:
        yield Table(
            ["Few labels", "Encoder", "Untrained"],
            {f"{shots} per class": [_estimate(s), percent(s.untrained)] for shots, s in few_shot.items()},
            f"The mean of {next(iter(few_shot.values())).trials} draws of the labelled images; ranges are over draws.",
        )
    if shift := evaluation.shift:
        yield Table(
            ["Shifted domain", "Fitted on it", "Fitted on clean images"],
            {domain: [_estimate(scores), percent(scores.clean_probe)] for domain, scores in shift.items()},
            f"Every image is changed once. One classifier learns from {next(iter(shift.values())).train_images:,} "
            "changed images. The other is the one that predict fits, on all the clean ones.",
        )
    if corruption := evaluation.corruption:
        groups = corruption.groups
        yield Table(
            ["Corruption", "Mean", *map(str, SEVERITIES)],
            {name: [_estimate(group), *(Cell(f"{s:.0%}") for s in group.severities)] for name, group in groups.items()}
            | {"all": [_estimate(corruption), *(Cell("") for _ in SEVERITIES)]},
            f"predict's classifier at five severities, on {corruption.test_images:,} test images of which it gets "
            f"{corruption.clean:.1%} right unchanged. These are augwise's own corruptions, not ImageNet-C's.",
        )
    if finetune := evaluation.finetune:
        yield Table(
            ["Fine-tuning", "Accuracy", "Mean per class"],
            {"whole encoder": [_estimate(finetune), percent(finetune.mean_per_class)]},
            f"A copy is trained on the labels for {finetune.steps:,} steps at the rate {finetune.lr:g}"
            + (", the best on validation images." if finetune.validation else "."),
        )
    if retrieval := evaluation.retrieval:
        yield Table(
            ["Retrieval", f"Precision at {retrieval.k}"],
            {"this encoder": [_precision(retrieval)], retrieval.against.model: [_precision(retrieval.against)]},
            "The share of a test image's nearest training images that have its class.",
        )


def _probe_table(columns: Mapping[str, ColumnScores]) -> Table:
    rows = {}
    for name, scores in columns.items():
        for protocol, (trained, untrained) in accuracies(scores).items():
            tone = ("loss", "soft", "gain")[1 + change(trained, untrained, scores.evidence)]
            interval = None if protocol == "mean_per_class" else wilson(trained, scores.evidence)
            if protocol == "linear" and scores.expected:
                interval = (scores.expected.low, scores.expected.high)
            rows[f"{name}, " * (len(columns) > 1) + PROTOCOL_TITLES[protocol]] = [
                percent(trained, interval),
                percent(untrained),
                Cell(f"{100 * (trained - untrained):+.1f}", tone=tone),
            ]
    target = next(iter(columns.values()))
    return Table(
        ["Probe", "Encoder", "Untrained", "Change"],
        rows,
        f"Probes {'are cross-validated on' if target.cross_validated else 'learn from'} "
        f"{target.test_images if target.cross_validated else target.train_images:,} labelled images in "
        f"{target.classes} classes, with the encoder "
        f"frozen{'' if target.knn is None else f' and k = {target.k}'}. Always naming the commonest class gets "
        f"{target.majority:.1%}. Ranges are 95% intervals{' over groups' if target.effective_images else ''}.",
    )


def cross_validation_tables(folded: CrossValidation, with_accuracy: bool = True) -> Iterator[Table]:
    if folded.balanced_accuracy is None or folded.auroc is None:
        return
    balanced, area = folded.balanced_accuracy, folded.auroc
    groups = f" from {folded.groups:,} groups, each kept in one fold" if folded.groups else ""
    yield Table(
        ["Cross-validation", "Score"],
        {
            **({"accuracy": [_estimate(folded.accuracy["linear"])]} if with_accuracy else {}),
            "balanced accuracy": [percent(balanced.value, (balanced.low, balanced.high))],
            "AUROC": [Cell(f"{area.value:.3f}", f"{area.low:.3f} to {area.high:.3f}")],
        },
        f"{folded.repeats} x {folded.folds} stratified folds of {folded.images:,} labelled images{groups}.",
    )
    yield confusion_table(folded)


def confusion_table(folded: CrossValidation) -> Table:
    counts = np.rint(folded.confusion).astype(int)  # earlier versions stored means over the repeats
    classes = folded.classes
    if len(classes) > _MOST_IN_MATRIX:
        return _commonest_mistakes(counts, classes)
    names = titles = classes
    if sum(map(len, classes)) > _WIDEST_HEADER:
        titles = [str(number) for number in range(1, len(classes) + 1)]
        names = [f"{number}. {name}" for number, name in zip(titles, classes, strict=True)]
    rows = {}
    for true, row in enumerate(counts.tolist()):
        tones = ["gain" if said == true else "loss" for said in range(len(row))]
        rows[names[true]] = [Cell(f"{n:,}", tone=tone if n else "soft") for n, tone in zip(row, tones, strict=True)]
    note = (
        "Confusion matrix: your label by row, the prediction by column. No image was learnt from for its prediction, "
        "and labels from a batch are left out."
    )
    return Table(["Your label / predicted", *titles], rows, note)


def _commonest_mistakes(counts: np.ndarray, classes: list[str]) -> Table:
    pairs = np.argwhere((counts > 0) & ~np.eye(len(classes), dtype=bool))
    commonest = pairs[np.argsort(-counts[pairs[:, 0], pairs[:, 1]], kind="stable")[:_MOST_MISTAKES]]
    rows = {
        f"{classes[true]}, predicted as {classes[said]}": [Cell(f"{counts[true, said]:,} of {counts[true].sum():,}")]
        for true, said in commonest
    }
    return Table(["Most confused", "Images"], rows, f"{len(rows)} of the {len(pairs):,} pairs that were confused.")


def _estimate(estimate: Estimate) -> Cell:
    return percent(estimate.accuracy, (estimate.low, estimate.high))


def _precision(scores: Precision) -> Cell:
    return percent(scores.precision, (scores.low, scores.high))
