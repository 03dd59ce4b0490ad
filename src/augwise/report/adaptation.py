"""An adapted encoder beside the frozen model: in plain words, as tables, and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from augwise.adaptation.scoring import DRAWS, Adaptation, LabelledScores, StudentScores
from augwise.embeddings.embedder import Embedder
from augwise.progress import duration
from augwise.report.figures import embedding_figures, rival_neighbours
from augwise.report.page import Page, write_html
from augwise.report.tables import Cell, Table, percent
from augwise.report.verdict import change

_TONES = {-1: "loss", 0: "soft", 1: "gain"}
_PARTS = {
    "frozen": "the pretrained model's own embedding",
    "trained": "the model's embedding, after it was trained on your images",
    "layers": "its inner layers, weighted by what similar images share",
    "specialist": "a second network, trained on your images",
    "appearance": "what the augmentations change, such as colour, kept apart in case your classes depend on it",
    "student": "one small network that learnt to give the large model's embeddings",
}
_WITHOUT_LABELS = {
    "likely": "Use the adapted encoder. To the frozen model your images all look much alike, and adapting usually "
    "helps most with such images.",
    "small": "The frozen model already tells your images apart well, so expect about the same accuracy from both.",
    "unknown": "There are too few images to tell without labels whether adapting helped.",
}


def _accuracies(scores: LabelledScores) -> dict[str, float]:
    """The one closest to what `predict` will be given comes first."""
    few = {f"{count} random labels": share for count, share in reversed(scores.few_labels.items())}
    return few | {"all labels, linear probe": scores.linear or 0, "all labels, nearest neighbours": scores.knn or 0}


def adaptation_sentences(found: Adaptation) -> list[str]:
    """The headline first."""
    if found.frozen and found.test_images:
        sentences = _labelled_verdict(found, found.frozen, found.test_images)
    else:
        sentences = [
            _WITHOUT_LABELS[found.worth.verdict],
            "Without labels this is only a hint. Label 100 images or more, and augwise compare will settle it.",
        ]
    if found.reason:
        sentences.append(found.reason)
    if found.student:
        sentences.append(_student_sentence(found.student))
    return sentences


def _labelled_verdict(found: Adaptation, frozen_scores: LabelledScores, test_images: int) -> list[str]:
    """By the first measure that shows a clear difference, or else by the first of all."""
    adapted, frozen = _accuracies(found), _accuracies(frozen_scores)
    changes = {measure: change(adapted[measure], frozen[measure], test_images) for measure in adapted}
    measure = next((name for name in changes if changes[name]), next(iter(changes)))
    advice = {
        1: "Use the adapted encoder.",
        0: "Either encoder will do: the difference is within sampling noise.",
        -1: f"Keep the frozen model, {found.model}.",
    }
    return [
        advice[changes[measure]],
        f"With {measure}, the adapted encoder gets {adapted[measure]:.1%} of {test_images:,} test images right, "
        f"and the frozen model {frozen[measure]:.1%}.",
    ]


def _student_sentence(student: StudentScores) -> str:
    if student.shortfall:
        return f"{student.shortfall}, so the large one was kept. The small one is in the run, as student.safetensors."
    return (
        f"The encoder is the small model, {student.backbone} at {student.size} px. It embeds "
        f"{student.images_per_second:,.0f} images a second, {student.speedup:.0f} times as many as the large one."
    )


def adaptation_tables(found: Adaptation) -> list[Table]:
    is_student = found.student is not None and not found.student.shortfall
    tables = [_neighbour_table(found, "Large" if is_student else "Adapted")]
    if found.frozen and found.test_images:
        large = found.student.joined if found.student and is_student else None
        tables.insert(0, _accuracy_table(found, found.frozen, large, found.test_images))
    return [table for table in tables if table.rows]


def _accuracy_table(found: Adaptation, frozen: LabelledScores, large: LabelledScores | None, test_images: int) -> Table:
    columns = {"Frozen": frozen, "Large": large, "Small": found} if large else {"Frozen": frozen, "Adapted": found}
    rows = {}
    for measure, after in _accuracies(found).items():
        before = _accuracies(frozen)[measure]
        cells = [percent(_accuracies(scores)[measure]) for scores in columns.values()]
        rows[measure] = [*cells, _change_cell(before, after, change(after, before, test_images))]
    note = f"On {test_images:,} test images. All labels are the {found.train_images:,} of a sample of training images."
    if found.few_labels:
        note += f" Random labels are drawn from those {DRAWS} times, and fitted by predict's classifier."
    return Table(["Accuracy", *columns, "Change"], rows, note)


def _neighbour_table(found: Adaptation, ours: str) -> Table:
    rows = {}
    for name, each in found.worth.properties.items():
        rows[name] = [percent(each.frozen), percent(each.adapted), _change_cell(each.frozen, each.adapted, tone=0)]
    note = (
        "How much an image has in common with the five that an encoder finds closest. "
        "At 0% the encoder ignores that property. More is better only if your classes depend on it."
    )
    return Table(["Similar images agree in", "Frozen", ours, "Change"], rows, note)


def _change_cell(before: float, after: float, tone: int) -> Cell:
    return Cell(f"{100 * (after - before):+.1f}", tone=_TONES[tone])


def write_adaptation(
    found: Adaptation, frozen: Embedder, adapted: Embedder, notices: Sequence[str], path: Path
) -> None:
    """The two embedders have the same images."""
    images = frozen.images
    frozen_features = frozen.features - frozen.features.mean(dim=0)
    adapted_features = adapted.features - adapted.features.mean(dim=0)
    title = f"An encoder adapted to {Path(images.name).name or images.name}"
    subtitle = (
        f"From {found.model}, with {found.images:,} of the {found.available:,} training images, "
        f"in {duration(found.seconds)}."
    )
    parts = {part.name: [Cell(f"{part.dim:,}"), Cell(f"{part.weight:.2f}")] for part in found.parts}
    training = f"It was trained by {found.method} for {found.steps:,} steps. " if found.steps else ""
    note = f"The encoder sees images at {found.size} px. {training}The augmentations were {found.policy}."
    figures = embedding_figures(images, adapted_features)
    write_html(
        "adaptation.html",
        path,
        page=Page(title, subtitle, adaptation_sentences(found), figures, notices, {}),
        tables=adaptation_tables(found),
        made_of=Table(["Part", "Features", "Weight"], parts, note, _PARTS),
        frozen=embedding_figures(images, frozen_features),
        neighbours=rival_neighbours(images, adapted_features, frozen_features),
    )
