"""Label Studio's exports: JSON with whole tasks, and CSV or JSON-MIN with a row for each annotation."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from augwise.labels.chosen_by import CHOSEN_BY
from augwise.labels.findings import NO_FINDING, findings_cell
from augwise.labels.text import Row

# Its own numbers would pass for file names and labels.
_BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
# The tasks that augwise writes have these for the browser, and name the file in `path`.
_SHOWN = {"image", "preview"}
ANSWER = "choice"


def is_task(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), dict) and "annotations" in value


def task_records(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A record for each annotation that counts, as the CSV export would have it."""
    annotations = [each for each in task["annotations"] if not each.get("was_cancelled")]
    ground_truth = [each for each in annotations if each.get("ground_truth")]
    for annotation in ground_truth or annotations or [{}]:
        answers: dict[str, list[str]] = {}
        for result in annotation.get("result", ()):
            if names := _names_in(result.get("value", {})):
                answers.setdefault(result.get("from_name", ANSWER), []).extend(names)
        cells = {name: _cell(names) for name, names in answers.items()} or {ANSWER: ""}
        data = {key: value for key, value in task["data"].items() if key not in cells}
        yield cells | data | {"annotation_id": "", "annotator": ""}


def is_export(rows: list[Row]) -> bool:
    return bool(rows) and {"annotation_id", "annotator"} <= {cell.casefold() for cell in rows[0][1]}


def without_bookkeeping(rows: list[Row]) -> list[Row]:
    """The answer, `choice` by default, comes first."""
    (first_line, titles), *below = rows
    names = [title.casefold() for title in titles]
    dropped = _BOOKKEEPING | _SHOWN if {"path", CHOSEN_BY} <= set(names) else _BOOKKEEPING
    kept = [place for place, name in enumerate(names) if name not in dropped]
    kept.sort(key=lambda place: names[place] != ANSWER)
    result = [(first_line, [titles[place] for place in kept])]
    for line, cells in below:
        result.append((line, [_plain(cells[place]) if place < len(cells) else "" for place in kept]))
    return result


def _plain(cell: str) -> str:
    """Several choices, or boxes, are exported as JSON within a cell."""
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, AttributeError, TypeError, IndexError):
            value = json.loads(cell)
            results = value if isinstance(value, list) else [value]
            if names := [name for result in results for name in _names_in(result)]:
                return _cell(names)
    return cell


def _names_in(value: dict[str, Any]) -> list[str]:
    """Of choices, of a taxonomy's leaves, or of a region such as a box."""
    regions = [name for key, names in value.items() if key.endswith("labels") for name in names]
    return [*value.get("choices", ()), *(path[-1] for path in value.get("taxonomy", ())), *regions]


def _cell(names: Iterable[str]) -> str:
    return findings_cell(name for name in names if name != NO_FINDING)
