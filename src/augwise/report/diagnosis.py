"""A diagnosis as tables and pictures."""

from __future__ import annotations

import numpy as np

from augwise.diagnosis.examine import view_plan
from augwise.diagnosis.results import Diagnosis
from augwise.embeddings.embedder import Embedder
from augwise.report.figures import DiagnosisFigures, tile, tiles
from augwise.report.pictures import view_picture
from augwise.report.tables import Cell, Table, percent
from augwise.views.policy import Policy
from augwise.views.render import render

_OUTSIDER_CLASSES, _OUTSIDERS, _LARGEST_VIEW = 4, 4, 128

# Each with the title and the explanation that it is shown with.
MEASURES = {
    "alignment": ("alignment", "Squared distance between two views of an image, 0 to 4. Lower is steadier."),
    "worst_alignment": ("worst-pair alignment", "The same for each image's two least similar views."),
    "uniformity": ("uniformity", "From 0, all in one spot, to about -4, spread over the sphere."),
    "effective_rank": ("effective rank", "How many directions the embeddings use."),
    "lipschitz": ("Lipschitz estimate", "The most that a distance in pixels was stretched."),
    "divergence": ("divergence", "The largest inner product of two class centres. Lower is further apart."),
    "sigma": ("concentration, sigma", "The share of the least concentrated class that is in its main part."),
    "delta": ("at delta", "The median distance between two unaugmented images of one class."),
}


def describe_sample(diagnosis: Diagnosis) -> str:
    sample = diagnosis.sample
    images = f"{sample.images:,} of" if sample.images < sample.available else "all"
    return (
        f"Measured on {images} {sample.available:,} training images, each with {sample.views - 1} "
        f"view{'s' * (sample.views > 2)} under {diagnosis.policy}. Pixel distances are taken at {sample.pixel_size} px."
    )


def diagnosis_tables(diagnosis: Diagnosis) -> dict[str, Table]:
    """By the name that findings know them by. One with nothing to show is left out."""
    tables = {
        "invariance": _invariance_table(diagnosis),
        "cues": _cue_table(diagnosis),
        "measures": _measure_table(diagnosis),
        "bound": _bound_table(diagnosis),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _invariance_table(diagnosis: Diagnosis) -> Table:
    rows = {
        op: [
            Cell(f"{profile.movement:.2f}", bar=min(1.0, profile.movement)),
            Cell(f"{profile.pixel_movement:.2f}", tone="soft"),
            Cell(f"{profile.recovery:.2f}", bar=profile.recovery),
        ]
        for op, profile in diagnosis.invariance.items()
    }
    return Table(
        ["Op", "Moves embedding", "Moves pixels", "Recovered"],
        rows,
        "A movement of 0 means that the op is ignored; at 1 the result is as far off as a different image. "
        "Recovered is the R² of a linear probe for the op's parameter. No encoder can recover what the data hides: "
        "a flip, say, where mirrored images are just as common.",
    )


def _cue_table(diagnosis: Diagnosis) -> Table:
    several, rows = len({cue.column for cue in diagnosis.cues}) > 1, {}
    for cue in diagnosis.cues:
        gain = cue.together - cue.encoder
        rows[cue.kind + f", for {cue.column}" * several] = [
            *map(percent, (cue.alone, cue.encoder, cue.together)),
            Cell(f"{100 * gain:+.1f}", f"± {100 * cue.noise:.1f}", "loss" if gain > cue.noise else "soft"),
        ]
    return Table(
        ["Statistics of", "Alone", "Encoder", "Both", "Gain"],
        rows,
        "Cross-validated linear probes on the sample. A gain is information about the labels that the embeddings lack.",
    )


def _measure_table(diagnosis: Diagnosis) -> Table:
    values = {name: value for name in MEASURES if (value := getattr(diagnosis, name)) is not None}
    details = {"effective_rank": f"of {diagnosis.features}"}
    if diagnosis.sigma is not None:
        details["sigma"] = (
            f"{'exact' if diagnosis.sigma_exact else 'or more'}; {diagnosis.sigma_unaugmented:.2f} unaugmented"
        )
    rows = {MEASURES[name][0]: [Cell(f"{value:.3g}", details.get(name, ""))] for name, value in values.items()}
    hints = dict(MEASURES.values())
    if group := diagnosis.group:
        rows["group recognised"] = [Cell(f"{group.accuracy:.0%}", f"{group.chance:.0%} by class alone")]
        hints["group recognised"] = (
            f"How often an image's nearest neighbour is of its own group, among {group.groups:,}."
        )
    if diagnosis.info_nce is not None:
        rows["InfoNCE"] = [Cell(f"{sum(diagnosis.info_nce):.3g}", "= {:.3g} + {:.3g}".format(*diagnosis.info_nce))]
        hints["InfoNCE"] = "With one negative: a term for alignment plus one that keeps images apart."
    return Table(["Measure", "Value"], rows, hints=hints)


def _bound_table(diagnosis: Diagnosis) -> Table:
    if (bound := diagnosis.bound) is None:
        return Table([], {})
    terms = {
        "concentration": "2 (1 - sigma)",
        "misaligned": "R(epsilon) / smallest class",
        "smoothness": "sigma L delta",
        "alignment": "2 sigma epsilon",
    }
    values = {f"{name}: {formula}": bound.terms[name] for name, formula in terms.items()} | {
        "rho: their sum": bound.rho,
        "shrinkage: 1 - shortest centre²": bound.shrinkage,
        "threshold: 1 - rho - √(2 rho) - shrinkage/2": bound.threshold,
        "divergence: must be below it": bound.divergence,
    }
    rows = {
        title: [Cell(f"{value:.3g}", tone="loss" if title.startswith(f"{bound.blame}:") else "")]
        for title, value in values.items()
    }
    rows["error bound"] = [percent(bound.error_bound) if bound.condition_holds else Cell("none")]
    rows["measured error"] = [percent(bound.measured_error)]
    return Table(
        ["Theorem 1", "Value"],
        rows,
        f"At delta = {bound.delta:.3g}, where sigma = {bound.sigma:.3g}, and epsilon = {bound.epsilon:.3g}. "
        f"{'' if bound.condition_holds else 'The condition fails at every epsilon, and at each delta of the curve. '}"
        "Views are sampled, so this is an estimate and no certificate.",
    )


def diagnosis_figures(diagnosis: Diagnosis, embedder: Embedder, indices: np.ndarray, seed: int) -> DiagnosisFigures:
    """`indices` and `seed` are those that were examined."""
    images, row_of = embedder.images, {embedder.images.ids[index]: row for row, index in enumerate(indices)}
    plan = view_plan(embedder, indices, Policy.parse(diagnosis.policy), diagnosis.sample.views, seed)
    figures, size = DiagnosisFigures(), min(embedder.size, _LARGEST_VIEW)

    def found(paths: list[str]) -> np.ndarray:
        return indices[[row_of[path] for path in paths]]

    for worst in diagnosis.least_aligned:
        rows = np.array([row_of[worst.path]])
        views = render(images.batch(indices[rows]), plan[rows].shrunk(embedder.size, size), size)[0]
        figures.least_aligned.append(
            [tile(images, indices[rows[0]], view_picture(views[v])) for v in (0, *worst.views)]
        )
    for name, part in sorted(diagnosis.main_parts.items(), key=lambda item: item[1].sigma)[:_OUTSIDER_CLASSES]:
        if part.outsiders:
            figures.outsiders[name] = [
                tiles(images, found(some[:_OUTSIDERS])) for some in (part.members, part.outsiders)
            ]
    figures.closest = [[tiles(images, found(side)) for side in pair.borderline] for pair in diagnosis.closest_classes]
    return figures
