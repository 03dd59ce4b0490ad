"""`--task`: whether the target holds classes, findings, numbers or grades, and numbers as people type them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from augwise.data.catalog import Catalog
from augwise.data.scale import Scale, number_text
from augwise.errors import InputError, listing
from augwise.labels.spelling import tidy, without_case
from augwise.progress import Notice

AUTO = "auto"
_READ_AS = {"classes": "multiclass", "findings": "multilabel"}  # as `--read task=` spells them
_MOST_GRADES = 30
_FEW_VALUES = 10  # so many whole numbers are classes or grades, whatever their column is called
_EXACT_DIGITS = 12
_NUMBER = re.compile(
    r"(?P<currency>[$€£¥]?)(?P<digits>[+-]?([0-9]+([.,' ][0-9]+)*\.?|[.,][0-9]+))(?P<exponent>e[+-]?[0-9]{1,2})? ?"
    r"(?P<unit>([^\W\d_]|[%‰°$€£¥/])[\w%°/^. ]*)?",
    re.IGNORECASE,
)
_THOUSANDS = r"[+-]?[1-9][0-9]{{0,2}}([{mark}' ][0-9]{{3}})+"
_MEASURE = re.compile(
    r"(?<![a-z])(counts?|cells|n|num|number of|area|size|length|width|height|diameter|weight|mass|age|percent|amount)"
    r"(?![a-z])|[(\[].+[)\]]"
)
_CODE = re.compile(r"(?<![a-z])(class|category|id|code|type)(?![a-z])")
_NOT_MEASURED = {"-", "--", "–", "—", "?", "."}  # noqa: RUF001 (a dash, as people type it)
# Words that name steps, from the lowest up. Those of one line are the same step.
_STEPS = (
    "none, no, absent, nil, normal, healthy, negative",
    "very low, very mild, trace, minimal",
    "low, mild, slight, light, weak, minor, small, early",
    "medium, moderate, intermediate",
    "high, severe, heavy, strong, major, marked, large, late, advanced",
    "very high, very severe, extreme, critical, proliferative",
)
_STEP_OF = {word: step for step, words in enumerate(_STEPS) for word in words.split(", ")}
_ROMAN = {numeral: value for value, numeral in enumerate(["i", "ii", "iii", "iv", "v", "vi"], start=1)}


@dataclass(frozen=True)
class Asked:
    """What `--task` says, or the saved classifier that the labels are for."""

    kind: str = AUTO
    order: tuple[str, ...] = ()  # of the grades, if it was given
    saved: Scale | None = None
    names_grades: bool = False  # the classes are grades that are being edited, so they have no scale yet

    @classmethod
    def parse(cls, task: str) -> Asked:
        kind, _, names = str(task).partition("=")
        kind = kind.strip().lower()
        order = tuple(filter(None, map(tidy, names.split(","))))
        if kind not in (AUTO, *_READ_AS, "number", "grade") or (names and kind != "grade"):
            raise InputError(f"Cannot understand --task {task}. Give classes, findings, number or grade.")
        if names and not 2 <= len(set(map(without_case, order))) == len(order):
            raise InputError(f"Cannot understand --task {task}. Name each grade once, as in grade=none,mild,severe.")
        return cls(kind, order)

    @classmethod
    def like(cls, scale: Scale | None) -> Asked | None:
        """For further labels of a classifier that has this scale, or that has classes."""
        return cls(scale.task, saved=scale) if scale else None

    def __str__(self) -> str:
        """As `parse` takes it."""
        return f"{self.kind}={','.join(self.order)}" if self.order else self.kind

    @property
    def read_as(self) -> str | None:
        return _READ_AS.get(self.kind)

    @property
    def is_ordered(self) -> bool:
        return self.kind in ("number", "grade")


class _Number(NamedTuple):
    value: float
    unit: str


def holds_numbers(name: str, values: list[str | None], asked: Asked) -> bool:
    """Whether a table's column could be read as the number that is asked for, or would be unasked."""
    cells = [value for value in values if value]
    if asked.kind == AUTO:
        return _is_a_measurement(name, cells)
    return asked.kind == "number" and not _CODE.search(name) and _mostly_numbers(cells)


def with_scale(catalog: Catalog, asked: Asked | None) -> Catalog:
    """If the target is a number or a grade, the catalogue gains its scale, and each number gets one spelling."""
    if asked and asked.names_grades:
        return _with_grades_spelt_alike(catalog, asked.order)
    if asked is None or asked.read_as or (asked.kind == AUTO and catalog.choices.task):
        return catalog
    name = catalog.target_name
    if name is None or not any(catalog.columns[name]):
        return replace(catalog, scale=_without_labels(asked))
    cells = {path: cell for path, cell in zip(catalog.ids, catalog.columns[name], strict=True) if cell}
    if asked.saved and not catalog.tabular and not set(cells.values()) <= set(asked.saved.grades or ()):
        return replace(catalog, columns={}, scale=asked.saved)  # folders of days or batches
    if asked.kind == AUTO:
        if not (catalog.tabular and _is_a_measurement(name, list(cells.values()))):
            return catalog.with_notices(*_hints(name, set(cells.values())))
        text = f"'{name}' is read as a number. If it holds grades or classes, give --task grade or --task classes."
        catalog = catalog.with_notices(Notice("read-as-number", text))

    scale, spelling = read_cells(name, cells, asked)
    column = [spelling.get(cell or "") for cell in catalog.columns[name]]
    return replace(catalog, columns=catalog.columns | {name: column}, scale=scale)


def read_cells(column: str, cells: Mapping[str, str], asked: Asked) -> tuple[Scale, dict[str, str]]:
    """The scale of these cells, which are by image, and the spelling on it of each that has a value."""
    cells = {path: cell for path, cell in cells.items() if cell not in _NOT_MEASURED}
    return _grades(column, cells, asked) if asked.kind == "grade" else _numbers(column, cells, asked.saved)


def typed_number(text: str) -> str:
    """One number from the labelling page, as the table spells it."""
    parts = _parts(tidy(text))
    number = parts and not _may_be_thousands(parts["digits"], ",") and _read(parts, None)
    if not number or number.unit:
        raise InputError(f"'{text}' is not saved. Type a number such as 12 or 1.5, without a unit.")
    return number_text(number.value, _EXACT_DIGITS)


def scale_of_grades(names: Collection[str]) -> Scale | None:
    """If the names themselves show their order."""
    values = _values_in(names)
    return _ascending(values) if values else None


def _without_labels(asked: Asked) -> Scale | None:
    if asked.saved or not asked.is_ordered:
        return asked.saved
    return _in_order(asked.order) if asked.kind == "grade" else Scale()


def _parts(cell: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))


def _mostly_numbers(cells: list[str]) -> bool:
    """Also with a few slips, so that those are refused and do not turn the rest into classes."""
    return sum(bool(_parts(cell)) for cell in cells) > 0.75 * len(cells)


def _is_a_measurement(column: str, cells: list[str]) -> bool:
    """It has fractions, or many whole numbers that are not laid out as the codes of classes are."""
    if not _mostly_numbers(cells) or _CODE.search(column):
        return False
    found = [parts for cell in cells if (parts := _parts(cell))]
    counts = Counter(parts["digits"] for parts in found)
    if len(counts) <= 2 or any(re.fullmatch(r"0[0-9]+|.*([.,]).*\1.{1,2}|.* .{1,2}", digits) for digits in counts):
        return False  # two classes, codes such as 007 and 1.2.3, or lists
    if len({parts["unit"] for parts in found if parts["unit"]}) > len(counts) / 2:
        return False  # names such as 1a and 2b
    if not all(re.fullmatch(r"[+-]?[0-9]+", digits) for digits in counts):
        return not _are_lists(counts)
    if len(counts) <= _FEW_VALUES:
        return False
    values = list(map(int, counts))
    far_apart = max(values) - min(values) > 2 * len(values)
    seldom_shared = 3 * sum(count == 1 for count in counts.values()) >= len(counts)
    has_unit = any(parts["unit"] for parts in found)
    never_shared = column not in ("label", "labels") and len(counts) > len(found) / 2
    return has_unit or bool(_MEASURE.search(column)) or never_shared or (far_apart and seldom_shared)


def _are_lists(cells: Collection[str]) -> bool:
    """Findings by their numbers, as in 0,3 and 1,2: each is listed in order, and also stands alone."""
    lists = [cell.split(",") for cell in cells if "," in cell]
    return bool(lists) and all(parts == sorted(set(parts)) and set(parts) <= set(cells) for parts in lists)


def _hints(column: str, names: set[str]) -> list[Notice]:
    if len(names) < 3 or not _values_in(names):
        return []
    if all(map(_parts, names)):
        remedy = "If they are grades or counts, give --task grade or --task number."
    else:
        remedy = "If they are grades, give --task grade."
    return [Notice("read-as-unordered", f"The values of '{column}' are read as classes without an order. {remedy}")]


def _numbers(column: str, cells: Mapping[str, str], saved: Scale | None) -> tuple[Scale, dict[str, str]]:
    found = {cell: parts for cell in set(cells.values()) if (parts := _parts(cell))}
    mark = _decimal_mark([parts["digits"] for parts in found.values()])
    numbers = {cell: number for cell, parts in found.items() if (number := _read(parts, mark))}
    if unclear := {cell for cell, parts in found.items() if mark is None and _may_be_thousands(parts["digits"], ",")}:
        remedy = "Write decimals with a point, and thousands without a comma."
        raise _refusal(column, cells, unclear, "the comma may mark decimals or thousands", remedy)
    if strange := set(cells.values()) - numbers.keys():
        remedy = "Write one number there, or leave the cell empty. If these are no numbers, give another --task."
        raise _refusal(column, cells, strange, "these are not numbers", remedy)

    units = Counter(numbers[cell].unit for cell in cells.values() if numbers[cell].unit)
    unit = (saved and saved.unit) or (units.most_common(1)[0][0] if units else "")
    if other := {cell for cell, number in numbers.items() if number.unit and not _same_unit(number.unit, unit)}:
        raise _refusal(column, cells, other, f"these are not in {unit}, as the others are", "Convert them.")
    return Scale(unit=unit), {cell: number_text(number.value, _EXACT_DIGITS) for cell, number in numbers.items()}


def _same_unit(first: str, second: str) -> bool:
    """As in 1 cell and 2 cells, or mm2 and mm^2."""
    return len({re.sub(r"[ .^]|(?<=\w\w)s$", "", unit).casefold() for unit in (first, second)}) == 1


def _may_be_thousands(digits: str, mark: str) -> bool:
    return bool(re.fullmatch(_THOUSANDS.format(mark=mark), digits)) and digits.count(mark) == 1


def _decimal_mark(numbers: Collection[str]) -> str | None:
    """The one that the column uses, where 1,234 alone would not tell."""
    marks = set()
    for digits in numbers:
        last = re.sub(r"[^.,]", "", digits)[-1:]
        if last and digits.count(last) > 1:
            marks.add(",."[last == ","])
        elif last and not _may_be_thousands(digits, last):
            marks.add(last)
    return marks.pop() if len(marks) == 1 else None


def _read(parts: re.Match[str], mark: str | None) -> _Number | None:
    """A cell that can be read in one way only is read so, whatever `mark` the others have."""
    for decimal in ",." if mark == "," else ".,":
        whole, _, fraction = parts["digits"].partition(decimal)
        grouped = re.fullmatch(_THOUSANDS.format(mark=",."[decimal == ","]), whole)
        if (grouped or re.fullmatch(r"[+-]?[0-9]*", whole)) and re.fullmatch(r"[0-9]*", fraction):
            value = float(f"{re.sub(r'[^0-9-]', '', whole)}.{fraction}{parts['exponent'] or ''}")
            return _Number(value, parts["currency"] or (parts["unit"] or "").strip()) if abs(value) < 1e18 else None
    return None


def _usual_spellings(cells: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Grades that differ in case are one. It is spelt as it is known, or else as most cells have it."""
    uses = Counter(cells)
    commonest_last = sorted(sorted(uses, reverse=True), key=uses.__getitem__)
    spelt = {without_case(name): name for name in [*commonest_last, *known]}
    return {name: spelt[without_case(name)] for name in uses}


def _with_grades_spelt_alike(catalog: Catalog, known: Iterable[str]) -> Catalog:
    if (name := catalog.target_name) is None:
        return catalog
    column = catalog.columns[name]
    spelling = _usual_spellings((cell for cell in column if cell and cell not in _NOT_MEASURED), known)
    return replace(catalog, columns=catalog.columns | {name: [spelling.get(cell or "") for cell in column]})


def _grades(column: str, cells: Mapping[str, str], asked: Asked) -> tuple[Scale, dict[str, str]]:
    names = set(cells.values())
    known = asked.saved.grades or {} if asked.saved else _in_order(asked.order).grades or {}
    spelling = _usual_spellings(cells.values(), known)
    new = set(spelling.values()) - known.keys()
    if not new:
        return Scale(grades=known), spelling
    values = None if asked.order else _values_in([*known, *new])
    if values is None or any(values[name] != value for name, value in known.items()):
        if known:
            strange = {name for name in names if spelling[name] in new}
            raise _refusal(column, cells, strange, f"these are none of the grades {listing(known)}", "Mend them.")
        if _mostly_numbers(list(cells.values())) and (strange := {name for name in names if not _parts(name)}):
            raise _refusal(column, cells, strange, "these are not numbers", "Mend them, or leave those cells empty.")
        raise InputError(
            f"The order of the grades in '{column}' is not known: {listing(sorted(new))}. "
            "Name them from the lowest up, as in --task grade=none,mild,severe."
        )
    if len(values) > _MOST_GRADES:
        raise InputError(f"'{column}' has {len(values):,} values, which are too many for grades. Give --task number.")
    first = {value: name for name, value in reversed(values.items())}  # 2,5 and 2.5 are one grade
    spelling = {name: first[values[own]] for name, own in spelling.items()}
    return _ascending({name: value for value, name in first.items()}), spelling


def _values_in(names: Collection[str]) -> dict[str, float] | None:
    """Of numbers, of names such as G2, 2+ and stage II, or of words such as mild and severe."""
    if all(re.fullmatch(r"-?[0-9]+([.,][0-9]+)?", name) for name in names):
        return {name: float(name.replace(",", ".")) for name in names}
    plain = {name: without_case(name) for name in names}
    numbered = {name: re.findall(r"[0-9]+|\b(?:i{1,3}|iv|vi?)\b", text) for name, text in plain.items()}
    if all(len(found) == 1 for found in numbered.values()):
        values = {name: float(_ROMAN.get(found, 0) or found) for name, (found,) in numbered.items()}
    elif all(text in _STEP_OF for text in plain.values()):
        steps = sorted(_STEP_OF[text] for text in plain.values())
        values = {name: float(steps.index(_STEP_OF[text])) for name, text in plain.items()}
    else:
        return None
    return values if len(set(values.values())) == len(values) else None


def _in_order(names: tuple[str, ...]) -> Scale:
    """Numbers keep their own values, and words are numbered from 0."""
    values = _values_in(names) or {}
    if list(values.values()) != sorted(values.values()) or not all(map(_parts, names)):
        values = {}
    return Scale(grades=values or {name: place for place, name in enumerate(names)})


def _ascending(values: Mapping[str, float]) -> Scale:
    return Scale(grades=dict(sorted(values.items(), key=lambda item: item[1])))


def _refusal(column: str, cells: Mapping[str, str], wrong: Collection[str], cause: str, remedy: str) -> InputError:
    rows = listing(f"'{cell}' for {path}" for path, cell in cells.items() if cell in wrong)
    return InputError(f"In '{column}', {cause}: {rows}. {remedy}")
