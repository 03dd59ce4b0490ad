"""Which of a catalogue's columns is the target, which the group, and which hold no labels at all."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from augwise.data.catalog import Catalog, Columns
from augwise.data.labels.findings import cells_of_matrix
from augwise.errors import InputError, listing, unknown

LABEL_HEADERS = ("label", "class", "labels", "category", "target")
LABEL_LIKE = re.compile(
    r"(?<![a-z])(labels?|class(es)?|category|target|diagnosis|dx|findings?|tags?|choice|species)(?![a-z])"
)
_GROUP_LIKE = re.compile("patient|subject|slide|scene|specimen|group")
# These are groups only if their values repeat. Less certain names need a column of labels beside them, too.
_SOURCES = "(lesion|case|study|series|exam|person|participant|donor|individual|animal|video|sequence|wsi)"
_SURE_ID = re.compile(_SOURCES + r"[ _-]?(u?id|no|nr|number|instance ?uid)")
_LIKELY_ID = re.compile(_SOURCES + r"([ _-]?(name|code))?|.+[ _-]u?id")
_NO_FINDINGS = re.compile(r"(is[ _-]?)?(sex|gender|(fe)?male|train|test|val|valid|fold)")
_MARKS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "-1": -1, "": np.nan}


def column_name(text: str) -> str:
    return " ".join(text.casefold().split())


def with_indicators_joined(catalog: Catalog, target: str | None, group: str | None, task: str | None) -> Catalog:
    """0/1 columns, one for each class or finding, become the column `label`."""
    if not catalog.tabular:
        return catalog
    columns = {name: values for name, values in catalog.columns.items() if name != column_name(group or "")}
    marked = [name for name, values in columns.items() if _is_indicator(name, values)]
    others = [name for name in _filled(columns) if name not in marked and not _is_group(name, columns)]
    if len(marked) < 2 or column_name(target or "label") != "label" or any(name in LABEL_HEADERS for name in columns):
        return catalog
    first = next(name for name in columns if name in marked + others)
    if task is None and first in others and (LABEL_LIKE.search(first) or len(marked) < max(3, len(others))):
        return catalog
    marks = np.array([[_MARKS[(value or "").casefold()] for value in columns[name]] for name in marked], float).T
    names = [(catalog.titles or {}).get(name, name) for name in marked]
    cells = cells_of_matrix(marks, names, task, f"the columns {listing(names)}")
    notices = [f"The 0/1 columns {listing(names)} are read together as the label. To use one alone, give --target."]
    if (marks == -1).any() and (marks == 0).any():
        notices.append(f"{int((marks == -1).sum()):,} of their cells hold -1, which counts as absent.")
    rest = {name: values for name, values in catalog.columns.items() if name not in marked}
    return replace(catalog, columns={"label": cells} | rest, notices=catalog.notices + notices)


def _is_indicator(name: str, values: list[str | None]) -> bool:
    given = {value.casefold() for value in set(values) if value}
    return bool(given) and given <= _MARKS.keys() and not _NO_FINDINGS.fullmatch(name) and not _GROUP_LIKE.match(name)


def with_chosen_columns(
    catalog: Catalog, target: str | None, group: str | None, source: Catalog | None = None
) -> Catalog:
    """`source` has the columns that a table has replaced. They return if it holds only groups or splits."""
    if target is not None and group is not None and column_name(group) == column_name(target):
        raise InputError(f"'{target}' cannot be both the --target and the --group. Choose another column for one.")
    columns, notices = _filled(catalog.columns), list(catalog.notices)
    empty = [name for name in catalog.columns if name not in columns] if catalog.tabular else []
    for name in filter(None, (target, group)):
        if column_name(name) not in columns and (values := catalog.lookup(column_name(name))):
            columns[column_name(name)] = values
    groups = None if group is None else columns.pop(_column(group, "--group", columns, catalog))
    if awaited := _awaited_target(empty, columns, target):
        notices.append(f"The column '{awaited}' is empty, so there are no labels yet.")
        return replace(catalog, columns={}, groups=groups, notices=notices)
    if empty:
        notices.append(f"These columns of the table are empty: {listing(sorted(empty))}.")
    elif source is not None and not columns:
        columns, catalog = _filled(source.columns), replace(catalog, tabular=source.tabular)
    if target is not None:
        target = _column(target, "--target", columns, catalog)
        columns = {target: columns[target]} | columns
    if catalog.tabular:
        columns, said = _label_columns(columns, target, group)
        notices += said
    if group is None and columns and catalog.likely_group:
        notices.append(_group_hint(catalog.likely_group))
    labels = next(iter(columns.values()), ())
    if groups and (loose := sum(bool(label and not name) for label, name in zip(labels, groups, strict=False))):
        notices.append(f"{loose:,} of the labelled images have no {group}, so each is a group of its own.")
    return replace(catalog, columns=columns, groups=groups, notices=notices)


def _awaited_target(empty: list[str], filled: Collection[str], target: str | None) -> str | None:
    """The empty column that is meant for the labels. No other column stands in for it."""
    if target is not None:
        return column_name(target) if column_name(target) in empty else None
    if any(name in LABEL_HEADERS for name in filled):
        return None
    if "label" in empty or not any(map(LABEL_LIKE.search, filled)):
        return next(filter(LABEL_LIKE.search, empty), None)
    return None


def _label_columns(columns: Columns, target: str | None, group: str | None) -> tuple[Columns, list[str]]:
    """Those of a table's columns that are worth probing, the target first."""
    notices = []
    if odd := [name for name, values in columns.items() if name != target and _holds_no_classes(name, values)]:
        notices.append(f"Not probed, since few images share a value: {listing(odd)}.")
    suspects = [name for name in columns if name != target and _is_group(name, columns)]
    if group is None and suspects:
        notices.append(_group_hint(suspects[0]))
    # The order of the columns is part of a run's fingerprint, so an id moves only if it would be the target.
    kept = sorted(
        (name for name in columns if name not in odd), key=lambda n: n != target and bool(_GROUP_LIKE.search(n))
    )
    candidates = [name for name in kept if name not in suspects]
    if target is None and len(candidates) > 1 and candidates[0] not in LABEL_HEADERS:
        notices.append(f"The target is '{candidates[0]}'. To choose another column, give --target.")
    return {name: columns[name] for name in candidates[:1] + kept}, notices


def _group_hint(column: str) -> str:
    return f"Give --group {shlex.quote(column)} if images that share one are alike, or scores inflate."


def _is_group(name: str, columns: Columns) -> bool:
    likely = _LIKELY_ID.fullmatch(name) and not LABEL_LIKE.search(name) and any(map(LABEL_LIKE.search, columns))
    if not (likely or _SURE_ID.fullmatch(name)):
        return bool(_GROUP_LIKE.search(name))
    given = list(filter(None, columns[name]))
    return 1 < len(set(given)) < len(given) or bool(_GROUP_LIKE.search(name))


def _filled(columns: Columns) -> Columns:
    return {name: values for name, values in columns.items() if any(values)}


def _column(given: str, option: str, columns: Collection[str], catalog: Catalog) -> str:
    if not columns:
        raise InputError(
            f"{option} {given} needs labels, and {catalog.name} has none. Give them with --labels FILE.csv."
        )
    if column_name(given) not in columns:
        raise unknown(f"column for {option}:", given, columns)
    return column_name(given)


def _holds_no_classes(name: str, values: list[str | None]) -> bool:
    """Notes, dates and measurements, in which a probe could find nothing twice."""
    given = list(filter(None, values))
    if name in ("label", "class") or len(set(given)) <= max(10, len(given) / 2):
        return False
    # A few findings make many combinations.
    parts = {
        part for value in set(given) for part in re.split("[|;]" if not LABEL_LIKE.search(name) else "[|;, ]", value)
    }
    return len(parts) > max(10, len(given) / 2)
