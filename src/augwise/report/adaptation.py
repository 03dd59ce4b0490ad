"""An adapted encoder beside the frozen model: in plain words, as tables, and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from augwise.adaptation.results import Adaptation, LabelledScores
from augwise.advice.results import Advice
from augwise.data.imageset import ImageSet
from augwise.progress import duration
from augwise.report.figures import embedding_figures, rival_neighbours
from augwise.report.page import Page, advice_parts, write_html
from augwise.report.tables import Cell, Table, percent
from augwise.report.verdict import change

_NOTABLE_GAIN = 0.08
_PARTS = {
    "frozen": "the pretrained model's own embedding",
    "layers": "its inner layers, which keep colour and texture, weighted by what similar images share",
    "specialist": "a small network trained on your images alone, which sees every band",
    "student": "one small network that learnt to give the joined encoder's embeddings",
}
_WITHOUT_LABELS = {
    "likely": "Adapting was probably worth it. These images are unfamiliar to the frozen model: only {:.0%} of its "
    "embedding differs between them.",
    "small": "Adapting probably changed little. These images are familiar to the frozen model: {:.0%} of its embedding "
    "differs between them.",
    "unknown": "There are too few images to tell without labels whether adapting was worth it.",
}


def _accuracies(scores: LabelledScores) -> dict[str, float]:
    """The one closest to what `predict` will be given comes first."""
    few = {f"{count} random labels": share for count, share in reversed(scores.few_labels.items())}
    return few | {"all labels, linear probe": scores.linear or 0, "all labels, nearest neighbours": scores.knn or 0}


def adaptation_sentences(found: Adaptation) -> list[str]:
    """The headline first."""
    if found.frozen and found.test_images:
        (measure, adapted), frozen = (
            next(iter(_accuracies(found).items())),
            next(iter(_accuracies(found.frozen).values())),
        )
        noise = "more than" if change(adapted, frozen, found.test_images) else "within"
        sentences = [
            f"With {measure}, the adapted encoder gets {adapted:.1%} right, and the frozen model {frozen:.1%}.",
            f"On {found.test_images:,} test images, that difference is {noise} sampling noise.",
        ]
    else:
        sentences = [
            _WITHOUT_LABELS[found.worth.verdict].format(found.worth.spread),
            "Without labels this is only a hint, since what was gained may not be what your classes need. "
            "Label 100 images or more, and augwise compare will settle it.",
        ]
    gains = {name: each.adapted - each.frozen for name, each in found.worth.properties.items()}
    if missed := [name for name in sorted(gains, key=gains.__getitem__, reverse=True) if gains[name] > _NOTABLE_GAIN]:
        most, names = found.worth.properties[missed[0]], " and ".join(missed[:2])
        sentences.append(
            f"The frozen model was partly blind to {names}: the images that it finds alike agree {most.frozen:.0%} "
            f"in {missed[0]}, and those of the adapted encoder {most.adapted:.0%}."
        )
    else:
        sentences.append("The frozen model was not notably blind to colour, brightness, contrast or detail.")
    if student := found.student:
        sentences.append(
            f"The student, {student.backbone} at {student.size} px, embeds {student.images_per_second:,.0f} images a "
            f"second, {student.speedup:.0f} times as many as the joined encoder. Their embeddings agree "
            f"{student.agreement:.0%}."
        )
    return sentences


def adaptation_tables(found: Adaptation) -> list[Table]:
    def row(frozen: float, adapted: float, tone: int, *between: float) -> list[Cell]:
        gain = Cell(f"{100 * (adapted - frozen):+.1f}", tone=("loss", "soft", "gain")[1 + tone])
        return [*map(percent, (frozen, *between, adapted)), gain]

    tables, joined = [], found.student and found.student.joined
    ours = "Student" if found.student else "Adapted"
    if found.frozen and found.test_images:
        frozen, between = _accuracies(found.frozen), [_accuracies(joined)] if joined else []
        rows = {
            name: row(frozen[name], share, change(share, frozen[name], found.test_images), *(b[name] for b in between))
            for name, share in _accuracies(found).items()
        }
        note = (
            f"On {found.test_images:,} test images, of a sample with {found.train_images:,} labelled training images. "
            "Random labels are drawn five times, and fitted by logistic regression, as in predict."
        )
        tables.append(Table(["Accuracy", "Frozen", *["Joined"] * len(between), ours, "Change"], rows, note))
    rows = {
        name: row(each.frozen, each.adapted, int(each.adapted - each.frozen > _NOTABLE_GAIN))
        for name, each in found.worth.properties.items()
    }
    note = "How much an image has in common with its five nearest neighbours. At 0% they are no closer than any others."
    ours = "Joined" if found.student else "Adapted"
    tables.append(Table(["Neighbours agree in", "Frozen", ours, "Change"], rows, note))
    return [table for table in tables if table.rows]


def write_adaptation(
    found: Adaptation,
    advice: Advice | None,
    images: ImageSet,
    frozen: Tensor,
    adapted: Tensor,
    notices: Sequence[str],
    path: Path,
) -> None:
    frozen, adapted = frozen - frozen.mean(dim=0), adapted - adapted.mean(dim=0)
    title = f"An encoder adapted to {Path(images.name).name or images.name}"
    subtitle = (
        f"From {found.model}, which saw {found.images:,} of the {found.available:,} training images, "
        f"in {duration(found.seconds)}."
    )
    parts = {part.name: [Cell(f"{part.dim:,}"), Cell(f"{part.weight:.2f}")] for part in found.parts}
    note = f"The specialist learnt at {found.specialist_size} px, under {found.policy}."
    write_html(
        "adaptation.html",
        path,
        page=Page(title, subtitle, adaptation_sentences(found), embedding_figures(images, adapted), notices, {}),
        tables=adaptation_tables(found),
        made_of=Table(["Part", "Features", "Weight"], parts, note, _PARTS),
        frozen=embedding_figures(images, frozen),
        neighbours=rival_neighbours(images, adapted, frozen),
        advice=advice and advice_parts(advice),
    )
