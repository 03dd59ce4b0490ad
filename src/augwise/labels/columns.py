"""Which of a catalogue's columns is the target, which the group, and which hold no labels at all."""

from __future__ import annotations

import re
import shlex
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

import numpy as np

from augwise.data.catalog import Catalog, Columns, Vocabulary
from augwise.errors import InputError, listing, unknown
from augwise.labels import groups
from augwise.labels.findings import cells_of_matrix
from augwise.labels.numbers import Asked, holds_numbers
from augwise.labels.spelling import tidy
from augwise.labels.text import spoilt_ids
from augwise.progress import Notice

# A column of these names is the target, wherever it stands, and the only kind that augwise writes to unasked.
OWN_HEADERS = ("label", "class")
LABEL_HEADERS = (*OWN_HEADERS, "labels", "category", "target")
LABEL_LIKE = re.compile(
    r"(?<![a-z])(labels?|class(es)?|category|target|diagnosis|dx|findings?|tags?|choice|species)(?![a-z])"
)
_NO_FINDINGS = re.compile(r"(is[ _-]?)?(sex|gender|(fe)?male|train|test|val|valid|fold)")
_MARKS = {"true": 1, "yes": 1, "false": 0, "no": 0, "": np.nan}


def column_name(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"--target and --group each name one column, not {text!r}. Run once for each target.")
    name = tidy(text).casefold()
    return name.replace(" ", "_") if name in ("chosen by", "given label") else name


def with_indicators_joined(catalog: Catalog, target: str | None, group: str | None) -> Catalog:
    """0/1 columns, one for each class or finding, become the column `label`."""
    if not catalog.tabular or column_name(target or "label") != "label":
        return catalog
    task = catalog.choices.task
    columns = {name: values for name, values in catalog.columns.items() if name != column_name(group or "")}
    marked = [name for name, values in columns.items() if _is_indicator(name, values)]
    if len(marked) < 2 or any(name in LABEL_HEADERS for name in columns):
        return catalog
    others = [name for name in _filled(columns) if name not in marked and not _is_group(name, columns)]
    first = next(name for name in columns if name in marked + others)
    first_is_the_label = first in others and (LABEL_LIKE.search(first) or len(marked) < max(3, len(others)))
    if task is None and first_is_the_label:
        return catalog

    for name in marked:
        if slips := sorted({value for value in columns[name] if value and _mark(value) is None}):
            raise InputError(
                f"The 0/1 column '{name}' also holds {listing(slips)}. Write 0 or 1 there, or leave those cells empty."
            )
    marks = np.array([list(map(_mark, columns[name])) for name in marked], float).T
    names = [unicodedata.normalize("NFC", catalog.metadata.headers.get(name, name)) for name in marked]
    cells = cells_of_matrix(marks, names, task, f"the columns {listing(names)}")
    text = f"The 0/1 columns {listing(names)} are read together as the label. To use one alone, give --target."
    if (marks == -1).any() and (marks == 0).any():
        text += f" {int((marks == -1).sum()):,} of their cells hold -1, which counts as absent."
    rest = {name: values for name, values in catalog.columns.items() if name not in marked}
    vocabularies = catalog.vocabularies | {"label": Vocabulary(frozenset(names))}
    catalog = replace(catalog, columns={"label": cells} | rest, vocabularies=vocabularies)
    return catalog.with_notices(Notice("indicators-joined", text))


@lru_cache(256)
def _mark(cell: str | None) -> float | None:
    """NaN for an empty cell, and None for text. NumPy writes 1 as 1.000000e+00."""
    try:
        return _MARKS[word] if (word := (cell or "").casefold()) in _MARKS else float(word)
    except ValueError:
        return None


def _is_indicator(name: str, values: list[str | None]) -> bool:
    """Also with a few words among its numbers, so that a slip is refused and does not take the column away."""
    if _NO_FINDINGS.fullmatch(name) or groups.GROUP_LIKE.match(name):
        return False
    marks = [_mark(value) for value in values if value]
    mostly_numbers = values.count("0") + values.count("1") > 3 * marks.count(None)
    return bool(marks) and set(marks) <= ({-1, 0, 1, None} if mostly_numbers else {-1, 0, 1})


def column_of_numbers(catalog: Catalog, group: str | None, task: Asked | None) -> str | None:
    """The target, if that should be a column of measurements, which would else be taken to hold no labels.

    Unless a number was asked for, a column of classes comes first.
    """
    columns = _filled(catalog.columns) if catalog.tabular else {}
    if task is None or _awaited_target([name for name in catalog.columns if name not in columns], columns, None):
        return None
    names = [name for name in columns if name != column_name(group or "") and not groups.GROUP_LIKE.search(name)]
    if not task.is_ordered and not all(_holds_no_classes(name, columns[name]) for name in names):
        return None
    return next((name for name in names if holds_numbers(name, columns[name], task)), None)


def with_chosen_columns(catalog: Catalog, source: Catalog, target: str | None, group: str | None) -> Catalog:
    """As `with_named_columns`, but the group is looked for if none is named."""
    candidates = _id_columns(catalog, target)
    ids = {name: values for name, values in candidates.items() if groups.holds_groups(name, values)}
    if group is not None and column_name(group) != "none":
        chosen = with_named_columns(_with_one_id(catalog, ids, column_name(group)), source, target, group)
        _require_whole_ids(group, chosen.groups or [])
        return chosen
    if group is not None:
        return with_named_columns(catalog, source, target, None, ids)
    for name, values in candidates.items():
        _require_whole_ids(name, values)
        if name not in ids:
            continue
        grouped = with_named_columns(_with_one_id(catalog, ids, name), source, target, name)
        if _can_be_the_group(name, grouped, alone=catalog.columns.keys() <= ids.keys()):
            text = (
                f"'{grouped.group_name}' is the group: the images of each of its {len(set(filter(None, values))):,} "
                "values stay on one side of every split. To turn that off, give --group none."
            )
            return grouped.with_notices(Notice("group-found", text))
    chosen = with_named_columns(catalog, source, target, None, ids)
    columns = _filled(catalog.columns) if catalog.tabular else {}
    suspects = [name for name in columns if name != chosen.target_name and _is_group(name, columns)]
    if suspects and chosen.columns:
        text = f"Give --group {shlex.quote(suspects[0])} if images that share one are alike, or scores inflate."
        return chosen.with_notices(Notice("possible-group", text))
    return chosen


def _id_columns(catalog: Catalog, target: str | None) -> Columns:
    """Those whose names may be of groups, such as patients, the widest first."""
    own = list(catalog.columns) if catalog.tabular else []
    names = groups.group_columns([*own, *map(column_name, catalog.metadata.titles)])
    return {
        name: groups.without_placeholders(catalog.columns.get(name) or catalog.metadata.lookup(name) or ())
        for name in names
        if name != column_name(target or "")
    }


def _require_whole_ids(group: str, values: list[str | None]) -> None:
    if cause := spoilt_ids(list(filter(None, values)), dates=False):
        raise InputError(f"The groups in '{group}' cannot be told apart. {cause} Or give --group none.")


def _with_one_id(catalog: Catalog, ids: Columns, group: str) -> Catalog:
    """Beside the patient, the lesion's id is no label either."""
    if group not in ids:
        return catalog
    rest = {name: values for name, values in catalog.columns.items() if name not in ids}
    return replace(catalog, columns=rest | {group: ids[group]})


def _can_be_the_group(name: str, grouped: Catalog, alone: bool) -> bool:
    """`alone` says that the table has nothing but ids."""
    if grouped.target_name is None:
        return not (alone and groups.may_be_the_labels(name))
    return not groups.mirror_the_classes(grouped.groups or [], grouped.columns[grouped.target_name])


def with_named_columns(
    catalog: Catalog, source: Catalog, target: str | None, group: str | None, ids: Collection[str] = ()
) -> Catalog:
    """The columns all hold labels then, and the target comes first. None of the `ids` is the target by default.

    `source` has the columns that a table has replaced. They return if it holds only groups or splits.
    """
    if target is not None and group is not None and column_name(group) == column_name(target):
        raise InputError(f"'{target}' cannot be both the --target and the --group. Choose another column for one.")
    columns = _filled(catalog.columns)
    empty = [name for name in catalog.columns if name not in columns] if catalog.tabular else []
    for name in map(column_name, filter(None, (target, group))):
        awaits_labels = name in empty and name in OWN_HEADERS
        if name not in columns and not awaits_labels and (values := catalog.metadata.lookup(name)):
            columns[name] = values
    if group is not None:
        name = _column(group, "--group", columns, catalog)
        titles = {column_name(title): title for title in catalog.metadata.titles} | catalog.metadata.headers
        catalog = replace(catalog, groups=columns.pop(name), group_name=titles.get(name, group))

    awaited = _awaited_target(empty, columns, target)
    if awaited:
        text = f"The column '{awaited}' is empty, so there are no labels yet."
        return replace(catalog, columns={}).with_notices(Notice("no-labels-yet", text))
    notices = []
    if empty:
        notices.append(Notice("empty-columns", f"These columns of the table are empty: {listing(sorted(empty))}."))
    elif catalog.metadata.headers and not columns:
        columns = _filled(source.columns)
        catalog = replace(catalog, tabular=source.tabular)
    if target is not None:
        target = _column(target, "--target", columns, catalog)
        columns = {target: columns[target]} | columns
    if catalog.tabular:
        columns, said = _label_columns(columns, target, ids)
        notices += said
    if catalog.groups and columns:
        labels = next(iter(columns.values()))
        loose = sum(bool(label and not name) for label, name in zip(labels, catalog.groups, strict=True))
        if loose:
            text = f"{loose:,} of the labelled images have no {group}, so each is a group of its own."
            notices.append(Notice("images-without-group", text))
    return replace(catalog, columns=columns).with_notices(*notices)


def _awaited_target(empty: list[str], filled: Collection[str], target: str | None) -> str | None:
    """The empty column that is meant for the labels. No other column stands in for it."""
    if target is not None:
        return column_name(target) if column_name(target) in empty else None
    if any(name in LABEL_HEADERS for name in filled):
        return None
    if "label" in empty or not any(map(LABEL_LIKE.search, filled)):
        return next(filter(LABEL_LIKE.search, empty), None)
    return None


def _label_columns(columns: Columns, target: str | None, ids: Collection[str]) -> tuple[Columns, list[Notice]]:
    """Those of a table's columns that are worth probing, the target first."""
    notices = []
    odd = [name for name, values in columns.items() if name != target and _holds_no_classes(name, values)]
    if odd:
        notices.append(Notice("not-probed", f"Not probed, since few images share a value: {listing(odd)}."))
    # The order of the columns is part of a run's fingerprint, so an id moves only if it would be the target.
    kept = [name for name in columns if name not in odd]
    kept.sort(key=lambda name: name != target and bool(groups.GROUP_LIKE.search(name)))
    candidates = [name for name in kept if name == target or not (name in ids or _is_group(name, columns))]
    if target is None and len(candidates) > 1 and candidates[0] not in LABEL_HEADERS:
        text = f"The target is '{candidates[0]}'. To choose another column, give --target."
        notices.append(Notice("target-chosen", text))
    return {name: columns[name] for name in candidates[:1] + kept}, notices


def _is_group(name: str, columns: Columns) -> bool:
    beside_labels = not LABEL_LIKE.search(name) and any(map(LABEL_LIKE.search, columns))
    return groups.is_a_source(name, columns[name], beside_labels)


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
    if name in OWN_HEADERS or len(set(given)) <= max(10, len(given) / 2):
        return False
    # A few findings make many combinations.
    separators = "[|;, ]" if LABEL_LIKE.search(name) else "[|;]"
    parts = {part for value in set(given) for part in re.split(separators, value)}
    return len(parts) > max(10, len(given) / 2)
