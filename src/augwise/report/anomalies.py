"""What `anomalies` found, in sentences and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from augwise.anomaly.detector import Detector
from augwise.anomaly.results import Anomalies, Check
from augwise.anomaly.scoring import Scored
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.report.drift import drift_sentences, side_by_side
from augwise.report.figures import Figures
from augwise.report.maps import map_picture
from augwise.report.page import Page, write_html
from augwise.report.pictures import Thumbnail

_MOST_FLAGGED = 48
_NEAR_MISSES = 12
_ORDINARY = 6
_BINS = 40
# Colour starts this share of the way from a typical good image's score to the threshold, and is full this far on.
_FIRST_COLOUR = 0.4
_FULL_COLOUR = 1.6
# Good images may all score nearly the same. Colours still spread over this much.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class _Card:
    thumbnail: Thumbnail
    path: str
    score: float
    point: tuple[int, int]
    label: str | None


@dataclass(frozen=True)
class _Bar:
    height: float  # from 0 to 1
    flagged: bool
    title: str


def heat_of(scored: Scored, detector: Detector, index: int) -> np.ndarray:
    """One scale serves all images, so a good one stays without colour."""
    spread = max(detector.threshold - 1, _LEAST_SPREAD)
    progress = 1 + (scored.measures.maps[index].numpy() - detector.threshold) / spread
    return (progress - _FIRST_COLOUR) / (_FULL_COLOUR - _FIRST_COLOUR)


def anomaly_sentences(found: Anomalies) -> list[str]:
    source = (
        f"the {found.good_images:,} least unusual images"
        if found.presumed_good
        else f"{found.good_images:,} good images"
    )
    if found.marked_images:
        source += f" and the marks in {found.marked_images:,}"
    sentences = [
        f"{found.flagged:,} of {found.images:,} images are flagged.",
        f"It learnt from {source}, and flags a score above {found.threshold:.2f}, where a typical good image has 1.",
        _false_alarm_sentence(found),
    ]
    if found.skipped:
        sentences.append(f"{found.skipped:,} more files have no score. The table's column 'skipped' says why.")
    if found.check:
        sentences += _check_sentences(found.check)
    if found.drift:
        of_drift = drift_sentences(found.drift, "so it may raise more false alarms, or miss more faults")
        sentences = of_drift + sentences if found.drift.detected else sentences + of_drift
    return sentences


def _false_alarm_sentence(found: Anomalies) -> str:
    asked = f"{100 * found.false_alarms:.3g}"
    expected = found.expected_false_alarms
    if expected is not None:
        return (
            f"In nine fits of ten, that raises at most {asked} false alarms per 100 good images like those. "
            f"Expect about {100 * expected.value:.2g} (80% interval {100 * expected.low:.1g} to {asked})."
        )
    remedy = "give --good" if found.presumed_good else "give this older detector --false-alarms"
    return f"That aims at {asked} false alarms per 100 good images, and may raise twice as many. For a bound, {remedy}."


def _check_sentences(check: Check) -> list[str]:
    counts = []
    if check.faulty:
        counts.append(f"{check.caught:,} of {check.faulty:,} faulty images are caught")
    if check.good:
        counts.append(f"{check.false_alarms:,} of {check.good:,} good images that it did not learn from are flagged")
    sentences = [f"Checked: {', and '.join(counts)}."]
    if area := check.auroc:
        sentences.append(
            f"The AUROC is {area.value:.3f} ({area.low:.2f} to {area.high:.2f}): the chance that a faulty image "
            "scores above a good one."
        )
    if check.masks:
        sentences.append(f"The hottest point is on or beside the mask in {check.pointed:,} of {check.masks:,} images.")
    return sentences


def write_anomalies(
    found: Anomalies,
    scored: Scored,
    detector: Detector,
    old_images: tuple[ImageSet, np.ndarray] | None,
    model: str,
    notices: Sequence[str],
    path: Path,
) -> None:
    """`old_images` are some that the detector was fitted on, to show beside these if they have drifted."""
    images = scored.images
    height, width = detector.info.layout.shape

    def cards(indices: np.ndarray) -> list[_Card]:
        return [
            _Card(
                thumbnail=Thumbnail.of(map_picture(images, index, heat_of(scored, detector, index))),
                path=images.ids[index],
                score=float(scored.scores[index]),
                point=tuple(scored.points[index].tolist()),
                label=images.target.name(index) if images.target else None,
            )
            for index in indices.tolist()
        ]

    order = np.argsort(-scored.scores, kind="stable")
    flagged, unflagged = order[: found.flagged], order[found.flagged :]
    is_missed = np.isin(images.ids, found.check.missed if found.check else [])[unflagged]
    passed = unflagged[~is_missed]
    drifted = found.drift is not None and found.drift.detected
    mostly_missed = found.check is not None and len(found.check.missed) > found.check.caught
    title = f"Anomalies in {Path(images.name).name or images.name}"
    write_html(
        "anomalies.html",
        path,
        page=Page(
            title,
            f"{model} at {width} x {height} px",
            anomaly_sentences(found),
            Figures(),
            notices,
            {},
            alarm=drifted or mostly_missed,
        ),
        found=found,
        bars=_histogram(scored.scores, detector.threshold),
        lowest=float(scored.scores.min()),
        highest=float(scored.scores.max()),
        flagged=cards(flagged[:_MOST_FLAGGED]),
        missed=cards(unflagged[is_missed][:_MOST_FLAGGED]),
        near_misses=cards(passed[:_NEAR_MISSES]),
        ordinary=cards(evenly_spaced(passed[max(_NEAR_MISSES, len(passed) // 2) :], _ORDINARY)),
        side_by_side=side_by_side(old_images, images, scored.unfamiliar(detector)) if drifted else None,
    )


def _histogram(scores: np.ndarray, threshold: float) -> list[_Bar]:
    """The threshold is an edge between two bars. Heights are square roots, so that a single image shows."""
    step = max(float(np.ptp(scores)), _LEAST_SPREAD) / _BINS
    bins = np.ceil((scores - threshold) / step).astype(np.int64)
    counts = np.bincount(bins - bins.min())
    bars = []
    for number, count in enumerate(counts.tolist(), int(bins.min())):
        top = threshold + number * step
        title = f"{count:,} images from {top - step:.2f} to {top:.2f}"
        bars.append(_Bar(float(np.sqrt(count / counts.max())), number > 0, title))
    return bars
