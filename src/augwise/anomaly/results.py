"""What `anomalies` finds, as it is reported and as a table."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from augwise.anomaly.detector import Detector
from augwise.anomaly.scoring import Scored
from augwise.anomaly.truth import Check
from augwise.drift.results import Drift
from augwise.storage.tables import path_cell, text_cell, write_csv

_COLUMNS = ("path", "score", "flagged", "x", "y", "skipped")


class Anomalies(BaseModel):
    images: int
    flagged: int
    skipped: int  # files that have a row and no score
    threshold: float
    false_alarms: float  # the share of good images that the threshold is set to flag
    good_images: int  # that were learnt from
    presumed_good: bool  # they were the least unusual of a mixed folder
    check: Check | None = None
    drift: Drift | None = None

    @classmethod
    def of(cls, scored: Scored, detector: Detector, check: Check | None, drift: Drift | None) -> Anomalies:
        return cls(
            images=len(scored.images),
            flagged=int(scored.flagged.sum()),
            skipped=len(scored.images.skipped),
            threshold=detector.threshold,
            false_alarms=detector.info.false_alarms,
            good_images=detector.info.good_images,
            presumed_good=detector.info.presumed_good,
            check=check,
            drift=drift,
        )


def write_scores(scored: Scored, path: Path) -> None:
    rows: list[tuple[object, ...]] = []
    for name, score, flagged, (x, y) in zip(
        scored.images.ids, scored.scores, scored.flagged, scored.points, strict=True
    ):
        rows.append((path_cell(name), f"{score:.4f}", "yes" if flagged else "", x, y, ""))
    for file in scored.images.skipped:
        rows.append((path_cell(file.path), "", "", "", "", text_cell(file.reason)))
    write_csv(path, _COLUMNS, rows)
