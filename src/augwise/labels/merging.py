"""Label a catalogue from tables: a column of paths, label columns, and perhaps a split."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from augwise.data.catalog import Catalog, Columns, Vocabulary
from augwise.data.names import split_in, telling_words
from augwise.data.parts import PATH_GROUPINGS
from augwise.errors import InputError, listing
from augwise.labels import predictions
from augwise.labels.annotations import STUDIO_ANSWER
from augwise.labels.chosen_by import CHOSEN_BY, GRID, USER
from augwise.labels.columns import LABEL_HEADERS, OWN_HEADERS, column_name
from augwise.labels.companion import Companion
from augwise.labels.findings import NO_FINDING, findings_cell, findings_in
from augwise.labels.formats import as_cell
from augwise.labels.group_tables import read_any_sheets
from augwise.labels.sheet import Sheet, cell_at, split_named_by
from augwise.labels.spelling import MISSING, cell_reader, loosely, tidy, without_case
from augwise.labels.text import Row, looks_like_a_file, spoilt_ids
from augwise.progress import Notice
from augwise.storage.tables import plain_text

_ANNOTATOR = re.compile(r"(annotator|rater|reader|grader|labell?er|worker)([ _-]?(id|name))?")
# A table that names this share of the images is theirs, however many more it lists.
_NEARLY_ALL = 0.9


def read_sheets(paths: Sequence[Path], catalog: Catalog) -> list[Sheet]:
    """The answers from Label Studio join the labels that were there before its tasks were written."""
    sheets = read_any_sheets(paths, catalog)
    own = next((name for sheet in sheets for name in sheet.places if name in OWN_HEADERS), None)
    for number, sheet in enumerate(sheets):
        if own and sheet.reading.kind == "label_studio" and own not in sheet.places and STUDIO_ANSWER in sheet.places:
            sheets[number] = replace(sheet, titles=sheet.titles | {sheet.places[STUDIO_ANSWER]: own})
    return sheets


def with_labels_from(catalog: Catalog, sheets: Sequence[Sheet]) -> Catalog:
    """The tables' columns replace the catalogue's. An image that they do not name has no label."""
    merged = MergedTables(catalog)
    for sheet in sheets:
        merged.add(sheet)
    splits = [split_named_by(Path(str(sheet.source))) for sheet in sheets]
    if set(catalog.splits) == {"train"} and "split" not in merged.columns and all(splits) and len(set(splits)) > 1:
        split_of = {
            image: split for split, sheet in zip(splits, sheets, strict=True) for image in sheet.rows_by_image()
        }
        merged.columns["split"] = [split_of.get(image) for image in range(len(catalog.ids))]
        pairs = (f"{sheet.source} is {split}" for sheet, split in zip(sheets, splits, strict=True))
        merged.notices.append(Notice("splits-from-names", f"The tables' names give the splits: {listing(pairs)}."))
    return merged.catalog()


@dataclass
class MergedTables:
    """The columns of several tables, joined by their names."""

    source: Catalog
    columns: Columns = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    fields: dict[int, Mapping[str, Any]] = field(default_factory=dict)  # by image
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    chosen_by: dict[int, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    grouping: str | None = None  # if a table has a row for each of its groups
    notices: list[Notice] = field(default_factory=list)

    def add(self, sheet: Sheet) -> None:
        """If the table is refused, nothing of it is added."""
        notices = [*sheet.reading.notices, *_unmatched_notices(sheet, self.source)]
        vocabularies = _vocabularies_of(sheet)
        if predictions.holds_predictions(sheet):
            corrected = predictions.corrected_lines(sheet)
            notices.append(predictions.notice(sheet, corrected))
            sheet = predictions.as_labels(sheet, corrected)
            sheet = replace(sheet, grouping=next((name for name in PATH_GROUPINGS if name in sheet.places), None))
        elif sheet.grouping:
            text = f"Each row of {sheet.source} labels a whole group of images, as --group {sheet.grouping} finds them."
            notices.append(Notice("labels-of-groups", text))
        rows_of = sheet.rows_by_image()

        by_vote = self._has_annotators(sheet) and any(len(rows) > 1 for rows in rows_of.values())
        bookkeeping = (CHOSEN_BY, "round") if CHOSEN_BY in sheet.places else ()
        columns = {}
        for name in sheet.places:
            if name not in bookkeeping and not (by_vote and _ANNOTATOR.fullmatch(name)):
                value = cache(cell_reader(vocabularies.get(name)))
                columns[name] = self._column(sheet, name, rows_of, value, by_vote, notices)

        self.columns |= columns
        for title in sheet.titles.values():
            self.headers.setdefault(column_name(title), title)
        for name, own in vocabularies.items():
            earlier = self.vocabularies.get(name, Vocabulary())
            self.vocabularies[name] = Vocabulary(own.classes | earlier.classes, own.multilabel or earlier.multilabel)
        for image, ((line, cells), *_) in rows_of.items():
            self.chosen_by[image] = self.chosen_by.get(image) or sheet.cell(cells, CHOSEN_BY).casefold()
            self.fields[image] = self.fields.get(image) or sheet.reading.fields.get(line, {})
        self.files.append(str(sheet.source))
        self.grouping = self.grouping or sheet.grouping
        self.notices += notices

    def _has_annotators(self, sheet: Sheet) -> bool:
        """Then an image's rows are votes. Otherwise they must agree, or list its findings."""
        if sheet.reading.kind == "label_studio":
            return True
        return self.source.choices.task != "multilabel" and any(map(_ANNOTATOR.fullmatch, sheet.places))

    def _column(
        self,
        sheet: Sheet,
        name: str,
        rows_of: dict[int, list[Row]],
        value: Callable[[str], str | None],
        by_vote: bool,
        notices: list[Notice],
    ) -> list[str | None]:
        """The column so far, with this table's cells."""
        column = list(self.columns.get(name) or [None] * len(self.source.ids))
        looked_at = sheet.reading.kind != "annotations" or sheet.reading.background
        blank_is_unlabelled = not looked_at and self.source.choices.task != "multilabel"
        outvoted: list[str] = []
        tied: list[str] = []
        blank: list[str] = []
        for image, rows in rows_of.items():
            given = [(line, text) for line, cells in rows if (text := value(sheet.cell(cells, name)))]
            if by_vote and len({text for _, text in given}) > 1:
                given = _majority(given)
                (outvoted if given else tied).append(self.source.ids[image])
            for line, text in given:
                if text == NO_FINDING:
                    blank.append(self.source.ids[image])
                if not (text == NO_FINDING and blank_is_unlabelled):
                    column[image] = self._joined(column[image], text, name, sheet, line, image)

        def tell(code: str, text: str) -> None:
            notices.append(Notice(code, f"In {sheet.source}, {text}."))

        disagree = f"annotators disagree on the {name} of"
        if outvoted:
            tell(
                "outvoted", f"{disagree} {len(outvoted):,} of the images, and the majority counts: {listing(outvoted)}"
            )
        if tied:
            fate = f"without a majority, so these have no label: {listing(tied, 20)}"
            tell("tied-votes", f"{disagree} {len(tied):,} of the images {fate}")
        unmarked = f"nothing is marked in {len(blank):,} of the images, so they"
        if blank and blank_is_unlabelled:
            remedy = "If they were looked at and show nothing, give --read task=multilabel"
            tell("unmarked", f"{unmarked} have no label: {listing(blank, 3)}. {remedy}")
        elif blank and sheet.reading.background:
            tell("background", f"{unmarked} are background, and have no finding: {listing(blank, 3)}")
        return column

    def _joined(self, earlier: str | None, value: str, column: str, sheet: Sheet, line: int, image: int) -> str:
        if earlier in (None, value):
            return value
        if self.source.choices.task != "multilabel" or column == "split":
            raise InputError(
                f"In {sheet.source}, line {line} gives {self.source.ids[image]} the {column} '{value}', but an earlier "
                f"line gives it '{earlier}'. Keep one of them, or for several findings per image give "
                "--read task=multilabel."
            )
        return findings_cell(findings_in(earlier or "") + findings_in(value))

    def catalog(self) -> Catalog:
        table = dict(self.columns)
        splits = self.source.splits
        if "split" in table:
            splits = _splits(table.pop("split"), splits, listing(self.files, 3))
        names = sorted(table, key=lambda name: (name not in OWN_HEADERS, name not in LABEL_HEADERS))
        keys = {column_name(key): key for key in dict.fromkeys(key for own in self.fields.values() for key in own)}
        metadata = self.source.metadata.with_lookup(lambda name: self._field(keys.get(name)), keys.values())
        return replace(
            self.source,
            columns={name: table[name] for name in names},
            splits=splits,
            tabular=True,
            group_name=self.grouping,
            metadata=replace(metadata, headers=self.headers),
            vocabularies=self.vocabularies,
            chosen_by=[self.chosen_by.get(image, "") for image in range(len(splits))],
        ).with_notices(*self.notices)

    def _field(self, key: str | None) -> list[str | None] | None:
        if key is None:
            return None
        blank = "" if self.source.choices.task == "multilabel" else NO_FINDING
        cells = (as_cell(self.fields.get(image, {}).get(key)) for image in range(len(self.source.ids)))
        values = [None if cell in ("", blank) else cell for cell in cells]
        return values if any(values) else None


def _majority(votes: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The votes for the commonest value, or none if two are level."""
    (winner, most), (_, second) = Counter(value for _, value in votes).most_common(2)
    return [vote for vote in votes if vote[1] == winner and most > second]


def _unmatched_notices(sheet: Sheet, catalog: Catalog) -> list[Notice]:
    """Of rows that name no image, or one with another suffix. Too many of the first, and the table is refused."""
    absent, converted = [], []
    for (line, cells), image in zip(sheet.rows, sheet.images, strict=True):
        named = cell_at(cells, sheet.paths)
        if image is None:
            absent += [named] if named and line not in sheet.members else []
        elif looks_like_a_file(named) and not catalog.ids[image].lower().endswith(Path(named).suffix.lower()):
            converted.append(f"{named} as {catalog.ids[image]}")
    notices = []
    if converted:
        text = f"{len(converted):,} of the rows in {sheet.source} have another suffix: {listing(converted, 3)}."
        notices.append(Notice("other-suffix", text))
    if not absent:
        return notices
    notice = f"{len(absent):,} of the rows in {sheet.source} name no image in {catalog.name}: {listing(absent, 3)}."
    notice = f"{notice} {spoilt_ids(absent)}".rstrip()
    if catalog.strict:
        raise InputError(f"{notice} Mend or remove them, or leave out --strict to skip them.")
    matched = len(sheet.rows_by_image())
    mostly_absent = len(set(absent)) > matched and matched < _NEARLY_ALL * len(catalog.ids)
    if mostly_absent and not catalog.choices.paths:
        raise InputError(
            f"{notice} Only {matched:,} images are named, so it may be the table of another folder. Mend the paths, "
            f"which here are such as '{catalog.ids[0]}', or give --read paths=loose to use the rows that match."
        )
    return [*notices, Notice("rows-without-image", notice)]


def _splits(given: list[str | None], own: list[str], path: str) -> list[str]:
    known = {value: None if telling_words(value) else split_in(value) for value in set(given) if value}
    strange = sorted(value for value, split in known.items() if split is None)
    if strange:
        raise InputError(f"The split column of {path} holds {listing(strange)}. Use train, val, test or unlabeled.")
    return [known.get(value or "") or split for value, split in zip(given, own, strict=True)]


# Which columns a program wrote, and the class names in them. Those are read without guessing.


def _vocabularies_of(sheet: Sheet) -> dict[str, Vocabulary]:
    """By column. An empty one says that augwise made the column, and that a person may have filled it."""
    if sheet.reading.kind != "table":
        return {name: _as_written(sheet, name) for name in sheet.places}
    if CHOSEN_BY not in sheet.places and not predictions.holds_predictions(sheet):
        return {}
    recorded = _recorded(sheet)
    if predictions.holds_predictions(sheet):
        own = predictions.vocabulary_of(sheet)
        added = recorded.get(predictions.GIVEN, Vocabulary())
        return {"label": Vocabulary(own.classes | added.classes, own.multilabel or added.multilabel)}
    # Only the labelling page leaves these marks. A table from `suggest` is filled in by hand.
    from_page = any(sheet.cell(cells, CHOSEN_BY) in (GRID, USER) for _, cells in sheet.rows)
    unrecorded = [name for name in OWN_HEADERS if name in sheet.places and name not in recorded]
    return recorded | {name: _as_written(sheet, name) if from_page else Vocabulary() for name in unrecorded}


def _as_written(sheet: Sheet, column: str) -> Vocabulary:
    """Every name in the column, but for those that someone has typed in two spellings."""
    cells = {sheet.cell(cells, column) for _, cells in sheet.rows}
    names = {name for cell in cells if cell.casefold() not in MISSING for name in findings_in(tidy(plain_text(cell)))}
    spellings = Counter(map(without_case, names))
    return Vocabulary(frozenset(name for name in names if spellings[without_case(name)] == 1))


def _recorded(sheet: Sheet) -> dict[str, Vocabulary]:
    """What the companion says, unless it has outlived its table and shares no class with this one."""
    companion = Companion.of(sheet.source) if isinstance(sheet.source, Path) else Companion()
    recorded = {}
    for column, written in companion.columns.items():
        cells = {plain_text(sheet.cell(cells, column)) for _, cells in sheet.rows} - {""}
        in_use = {loosely(name) for cell in cells for name in (cell, *findings_in(cell))}
        nothing_to_compare = cells <= {NO_FINDING} or not written.classes
        if nothing_to_compare or not in_use.isdisjoint(map(loosely, written.classes)):
            recorded[column] = Vocabulary(frozenset(written.classes), written.multilabel)
    return recorded
