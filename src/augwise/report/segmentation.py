"""What `segment` found, in sentences and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from augwise.data.imageset import ImageSet
from augwise.errors import listing
from augwise.report.drift import SideBySide, drift_sentences
from augwise.report.figures import Figures
from augwise.report.page import Page, write_html
from augwise.report.pictures import Thumbnail, whole_picture
from augwise.report.tables import Cell, Table, percent
from augwise.segmentation.masks import UNMARKED, Legend
from augwise.segmentation.measuring import Measurement, Shown
from augwise.segmentation.results import Segmentation
from augwise.segmentation.scores import Scores

_SIDE = 384
_OPACITY = 0.2
_OUTLINE = 4
_CLASSES_NAMED = 6


@dataclass(frozen=True)
class _Card:
    thumbnail: Thumbnail
    path: str
    areas: str


def segmentation_sentences(found: Segmentation) -> list[str]:
    shares = listing((f"{share:.1%} for {name}" for name, share in found.areas.items()), _CLASSES_NAMED)
    learnt = f"learnt from {found.marked_images:,} marked images"
    sentences = [
        f"It measured {found.images:,} images with a saved segmenter, which had {learnt}."
        if found.drift
        else f"It {learnt}, and measured {found.images:,}.",
        f"The classes' mean areas are {shares}.",
    ]
    drifted = found.drift is not None and found.drift.detected
    if found.expected:
        sentences += score_sentences(found.expected, _left_out(found))
    elif not drifted:
        sentences.append("One marked image cannot tell how good the masks are. Mark another.")
    if found.check:
        sentences += score_sentences(found.check, "images with masks to check it by")
    if found.skipped:
        sentences.append(f"{found.skipped:,} more files have no mask. The table's column 'skipped' says why.")
    of_drift = drift_sentences(found.drift, "so its expected overlap does not hold") if found.drift else []
    return of_drift + sentences if drifted else sentences + of_drift


def _left_out(found: Segmentation) -> str:
    """A saved segmenter's scores are of earlier images, and must not be taken for those of these."""
    return "earlier images that were left out of its fit" if found.drift else "marked images that were left out"


def score_sentences(scores: Scores, images: str) -> list[str]:
    worst = min(scores.classes, key=lambda name: scores.classes[name].iou)
    overlap = (
        f"the mean overlap (IoU) is {scores.mean_iou:.0%} (95% interval {scores.low:.0%} to {scores.high:.0%}), and "
        f"the lowest is {scores.classes[worst].iou:.0%}, for the class {worst}."
    )
    if not scores.whole_masks:
        return [
            f"On the strokes of {scores.images:,} {images}, {overlap}",
            "Strokes avoid the hard places, so whole images may do worse. To find out, and to learn the error of "
            "area, mark two images in full.",
        ]
    errors = (f"{100 * (each.area_error or 0):.2g} for {name}" for name, each in scores.classes.items())
    return [
        f"On {scores.images:,} {images}, {overlap}",
        f"An image's areas are off by this many points on average: {listing(errors, _CLASSES_NAMED)}.",
    ]


def mask_picture(picture: Image.Image, mask: np.ndarray, legend: Legend, plain: int) -> Image.Image:
    """Each class is tinted and outlined, but for the `plain` one."""
    factor = _SIDE / min(picture.size)
    size = (round(picture.width * factor), round(picture.height * factor))
    pixels = np.asarray(picture.resize(size, Image.Resampling.BICUBIC))
    mask = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
    numbers = np.where(np.isin(mask, (plain, UNMARKED)), -1, mask.astype(int))
    # An outline has one colour, since those of its two sides would blend into a third.
    highest = ndimage.maximum_filter(numbers, _OUTLINE)
    opacity = np.where(highest > ndimage.minimum_filter(numbers, _OUTLINE), 1, _OPACITY * (highest >= 0))[..., None]
    colours = legend.rgb[highest]
    return Image.fromarray(np.rint((1 - opacity) * pixels + opacity * colours).astype(np.uint8))


def write_segmentation(
    found: Segmentation,
    measured: Measurement,
    side_by_side: SideBySide | None,
    model: str,
    notices: Sequence[str],
    path: Path,
) -> None:
    images, info = measured.images, measured.segmenter.info
    height, width = info.layout.shape
    commonest = int(np.argmax(list(found.areas.values())))
    colours = dict(zip(found.classes, info.legend.colours, strict=True))
    write_html(
        "segmentation.html",
        path,
        page=Page(
            f"Areas in {Path(images.name).name or images.name}",
            f"{model} at {width} x {height} px",
            segmentation_sentences(found),
            Figures(legend={name: colour for name, colour in colours.items() if name != found.classes[commonest]}),
            notices,
            {},
            alarm=side_by_side is not None,
        ),
        classes=_class_table(found),
        plain=found.classes[commonest],
        typical=[_card(images, each, info.legend, commonest) for each in measured.typical],
        least_sure=[_card(images, each, info.legend, commonest) for each in measured.least_sure],
        side_by_side=side_by_side,
    )


def _card(images: ImageSet, shown: Shown, legend: Legend, plain: int) -> _Card:
    picture = mask_picture(whole_picture(images.batch(np.array([shown.image])), 0), shown.mask, legend, plain)
    areas = np.bincount(shown.mask[shown.mask != UNMARKED], minlength=len(legend.names))
    shares = [f"{legend.names[n]}: {areas[n] / areas.sum():.1%}" for n in np.argsort(-areas) if n != plain and areas[n]]
    return _Card(Thumbnail.of(picture, _SIDE), images.ids[shown.image], listing(shares, _CLASSES_NAMED))


def _class_table(found: Segmentation) -> Table:
    header = ["Class", "Mean area", "Objects"]
    rows = {name: [percent(found.areas[name]), Cell(f"{found.counts[name]:,}")] for name in found.classes}
    scores = found.check or found.expected
    note = f"An object has at least {found.min_area:,} pixels."
    if scores is None:
        return Table(header, rows, note)
    header += ["Overlap (IoU)", "Error of area", "Error of count"] if scores.whole_masks else ["Overlap on strokes"]
    for name, cells in rows.items():
        if own := scores.classes.get(name):
            cells.append(percent(own.iou))
            if own.area_error is not None:
                cells += [Cell(f"{100 * own.area_error:.2f}", "points"), Cell(f"{own.count_error:.1f}")]
    note += f" The scores are from {scores.images:,} {'marked images' if found.check else _left_out(found)}."
    return Table(header, rows, note + " An error is the mean for one image." * scores.whole_masks)
