"""Which of a catalogue's columns is the target, which the group, and which hold no labels at all."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from augwise.data.catalog import Catalog
from augwise.data.labels import LABEL_HEADERS
from augwise.data.layout import column_name
from augwise.errors import InputError, listing, unknown

Columns = dict[str, list[str | None]]
_GROUP_LIKE = re.compile("patient|subject|slide|scene|specimen|group")


def with_chosen_columns(catalog: Catalog, target: str | None, group: str | None, own: Columns | None = None) -> Catalog:
    """`own` is given if a table has replaced the data's columns. They return if it holds only groups or splits."""
    columns, notices = _filled(catalog.columns), list(catalog.notices)
    groups = None if group is None else columns.pop(_column(group, "--group", columns, catalog))
    if own is not None and (empty := catalog.columns.keys() - _filled(catalog.columns).keys()):
        notices.append(f"These columns of the table are empty: {listing(sorted(empty))}.")
    elif own is not None:
        columns = columns or _filled(own)
    if target is not None:
        if group is not None and column_name(group) == column_name(target):
            raise InputError(f"'{target}' cannot be both the --target and the --group. Choose another column for one.")
        target = _column(target, "--target", columns, catalog)
        columns = {target: columns[target]} | columns
    if own is not None:
        if odd := [name for name, values in columns.items() if name != target and _holds_no_classes(name, values)]:
            notices.append(f"Not probed, since few images share a value: {listing(odd)}.")
        suspects = [name for name in columns if _GROUP_LIKE.search(name) and name != target]
        if group is None and suspects:
            notices.append(f"Give --group '{suspects[0]}' if images that share one are alike, or scores inflate.")
        columns = {name: columns[name] for name in sorted(columns, key=suspects.__contains__) if name not in odd}
        first = next(iter(columns), None)
        if target is None and len(columns.keys() - suspects) > 1 and first not in LABEL_HEADERS:
            notices.append(f"The target is '{first}'. To choose another column, give --target.")
    labels = next(iter(columns.values()), ())
    if groups and (loose := sum(bool(label and not name) for label, name in zip(labels, groups, strict=False))):
        notices.append(f"{loose:,} of the labelled images have no {group}, so each is a group of its own.")
    return replace(catalog, columns=columns, groups=groups, notices=notices)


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
    return name not in ("label", "class") and len(set(given)) > max(10, len(given) / 2)
