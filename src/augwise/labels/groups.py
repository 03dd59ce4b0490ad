"""Find the column of patients, slides or scenes, whose images must stay on one side of every split."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

# From the widest to the narrowest: a patient has several lesions, and a study several series.
_SOURCES = (
    *("patient", "pat", "pt", "subject", "participant", "volunteer", "donor", "person", "individual"),
    *("animal", "mouse", "plant", "case", "specimen", "wafer", "slide", "wsi", "lesion", "sample", "scene"),
    *("study", "accession", "exam", "video", "clip", "encounter", "event", "series", "sequence", "seq", "burst"),
    *("capture", "trigger", "group"),
)
# Without an `id`, any other word may well head a kind of thing: a scene is indoor, and a group is the control.
_SURE_ALONE = ("patient", "participant", "donor", "slide", "wsi", "burst")
# Two or three of these are trials or arms, and not examinations.
_FEW_ARE_KINDS = ("study", "event", "series", "sequence", "seq", "capture", "trigger", "group")
# Where a table has no other label, these are what is to be recognised.
_IDENTITIES = ("subject", "person", "individual", "animal", "mouse", "plant", "scene", "group")

_SOURCE = "(" + "|".join(_SOURCES) + ")"
_ID = r"[ _.-]?(?:u?id|identifier|no\.?|nr\.?|num|number|#|barcode|instance[ _]?uid)"
_WITH_ID = re.compile(rf"(?:.+[ _.-](?!group)|capture)?{_SOURCE}{_ID}|id[ _.-]?{_SOURCE}")
_ALONE = re.compile(rf"{_SOURCE}(?:[ _.-]?(?:name|code))?")
_ANY_ID = re.compile(r".+[ _-]u?id")
GROUP_LIKE = re.compile("patient|subject|slide|scene|specimen|group")
_SERIAL = re.compile(r"(?!\d{1,2}-\d{1,3}$)\D*\d[\w .:/-]*")  # such as P07, but not the ages 20-29
_PLACEHOLDERS = {"unknown", "anonymous", "anonymized", "anonymised", "anon", "none", "-", "?", "-1"}
_LEAST_SERIALS = 4
# Fewer plain numbers than this may be the codes of kinds.
_LEAST_NUMBERS = 10


def group_columns(names: Iterable[str]) -> list[str]:
    """Those whose names may be of groups, the widest first."""
    sources = {name: source for name in names if (source := _source_of(name))}
    return sorted(sources, key=lambda name: (_is_a_counter(name), _SOURCES.index(sources[name])))


def _is_a_counter(column: str) -> bool:
    """Beside a burst's id, `seq_num` is the picture's place in it."""
    numbered = _WITH_ID.fullmatch(column) and not column.endswith("id")
    return bool(numbered) and _source_of(column) in ("sequence", "seq", "burst", "capture")


def is_a_source(column: str, values: Sequence[str | None], beside_labels: bool) -> bool:
    """It may say where an image comes from, so it is never the target by default, even if it is not the group."""
    given = list(filter(None, values))
    named = _WITH_ID.fullmatch(column) or (beside_labels and (_ALONE.fullmatch(column) or _ANY_ID.fullmatch(column)))
    return bool(GROUP_LIKE.search(column) or (named and 1 < len(set(given)) < len(given)))


def without_placeholders(values: Sequence[str | None]) -> list[str | None]:
    return [None if value and value.casefold() in _PLACEHOLDERS else value for value in values]


def holds_groups(column: str, values: Sequence[str | None]) -> bool:
    """Its values repeat, and are ids."""
    given = list(filter(None, values))
    distinct = set(given)
    if not 1 < len(distinct) < len(given) or {value.casefold() for value in distinct} <= {"yes", "no", "true", "false"}:
        return False
    source = _source_of(column)
    if _WITH_ID.fullmatch(column):
        return source not in _FEW_ARE_KINDS or len(distinct) >= _LEAST_SERIALS
    if source in _SURE_ALONE:
        return distinct != {"0", "1"}
    least = _LEAST_NUMBERS if all(map(str.isdigit, distinct)) else _LEAST_SERIALS
    return len(distinct) >= least and all(map(_SERIAL.fullmatch, distinct))


def may_be_the_labels(column: str) -> bool:
    return _source_of(column) in _IDENTITIES or not (_WITH_ID.fullmatch(column) or _source_of(column) in _SURE_ALONE)


def mirror_the_classes(groups: Sequence[str | None], labels: Sequence[str | None]) -> bool:
    """Each class is one group, so the column is only the label under another name."""
    groups_of = defaultdict(set)
    for group, label in zip(groups, labels, strict=True):
        if label:
            groups_of[label].add(group)
    no_others = len(set(filter(None, groups))) <= len(groups_of)
    return no_others and all(len(own) == 1 and None not in own for own in groups_of.values())


def _source_of(column: str) -> str | None:
    found = _WITH_ID.fullmatch(column) or _ALONE.fullmatch(column)
    return found and found[found.lastindex or 0]
