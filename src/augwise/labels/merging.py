"""Label a catalogue from tables: a column of paths, label columns, and perhaps a split."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from augwise.data.catalog import Catalog, Columns, Vocabulary
from augwise.data.names import split_in, telling_words
from augwise.errors import InputError, listing
from augwise.labels import predictions
from augwise.labels.chosen_by import CHOSEN_BY
from augwise.labels.columns import LABEL_HEADERS, OWN_HEADERS, column_name
from augwise.labels.findings import NO_FINDING, findings_cell, findings_in
from augwise.labels.label_studio import ANSWER
from augwise.labels.paths import looks_like_a_file
from augwise.labels.sheet import Sheet, cell_at, read_sheet, split_named_by
from augwise.labels.spelling import cell_reader
from augwise.labels.text import Row
from augwise.labels.vocabularies import vocabularies_of

_ANNOTATOR = re.compile(r"(annotator|rater|reader|grader|labell?er|worker)([ _-]?(id|name))?")
# A table that names this share of the images is theirs, however many more it lists.
_NEARLY_ALL = 0.9


def with_labels_from(catalog: Catalog, paths: Sequence[Path]) -> Catalog:
    """The files' columns replace the catalogue's. An image that they do not name has no label."""
    merged = MergedTables(catalog)
    sheets = [read_sheet(path, catalog) for path in paths]
    own = next((name for sheet in sheets for name in sheet.places if name in OWN_HEADERS), None)
    for sheet in sheets:
        merged.add(_with_answers_named(sheet, own) if own and not catalog.first_rules else sheet)
    splits = list(map(split_named_by, paths))
    if set(catalog.splits) == {"train"} and "split" not in merged.columns and all(splits) and len(set(splits)) > 1:
        split_of = {image: split for split, sheet in zip(splits, sheets, strict=True) for image in sheet.images}
        merged.columns["split"] = [split_of.get(image) for image in range(len(catalog.ids))]
        pairs = (f"{path} is {split}" for path, split in zip(paths, splits, strict=True))
        merged.notices.append(f"The tables' names give the splits: {listing(pairs)}.")
    return merged.catalog()


def _with_answers_named(sheet: Sheet, column: str) -> Sheet:
    """The answers from Label Studio join the labels that were there before its tasks were written."""
    if sheet.reading.kind != "label_studio" or column in sheet.places or ANSWER not in sheet.places:
        return sheet
    return replace(sheet, titles=sheet.titles | {sheet.places[ANSWER]: column})


@dataclass
class MergedTables:
    """The columns of several tables, joined by their names."""

    source: Catalog
    columns: Columns = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    chosen_by: dict[int, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def add(self, sheet: Sheet) -> None:
        """If the table is refused, nothing of it is added."""
        notices = _unmatched_notices(sheet, self.source)
        vocabularies = {} if self.source.first_rules else vocabularies_of(sheet)
        if predictions.holds_predictions(sheet):
            corrected = set() if self.source.first_rules else predictions.corrected_lines(sheet)
            notices.append(predictions.notice(sheet, corrected))
            sheet = predictions.as_labels(sheet, corrected)
        rows_of: dict[int, list[Row]] = defaultdict(list)
        for row, image in zip(sheet.rows, sheet.images, strict=True):
            if image is not None:
                rows_of[image].append(row)

        by_vote = self._has_annotators(sheet) and any(len(rows) > 1 for rows in rows_of.values())
        bookkeeping = (CHOSEN_BY, "round") if CHOSEN_BY in sheet.places else ()
        columns = {}
        for name in sheet.places:
            if name not in bookkeeping and not (by_vote and _ANNOTATOR.fullmatch(name)):
                value = cache(cell_reader(vocabularies.get(name)))
                columns[name] = self._column(sheet, name, rows_of, value, by_vote, notices)

        self.columns |= columns
        self.titles = {column_name(title): title for title in sheet.titles.values()} | self.titles
        for name, own in vocabularies.items():
            earlier = self.vocabularies.get(name, Vocabulary())
            self.vocabularies[name] = Vocabulary(own.classes | earlier.classes, own.multilabel or earlier.multilabel)
        if CHOSEN_BY in sheet.places:
            for image, rows in rows_of.items():
                self.chosen_by[image] = self.chosen_by.get(image) or sheet.cell(rows[0][1], CHOSEN_BY).casefold()
        self.files.append(str(sheet.source))
        self.notices += notices

    def _has_annotators(self, sheet: Sheet) -> bool:
        """Then an image's rows are votes. Otherwise they must agree, or list its findings."""
        if sheet.reading.kind == "label_studio":
            return not (self.source.first_rules and self.source.choices.task == "multilabel")
        return self.source.choices.task != "multilabel" and any(map(_ANNOTATOR.fullmatch, sheet.places))

    def _column(
        self,
        sheet: Sheet,
        name: str,
        rows_of: dict[int, list[Row]],
        value: Callable[[str], str | None],
        by_vote: bool,
        notices: list[str],
    ) -> list[str | None]:
        """The column so far, with this table's cells."""
        column = list(self.columns.get(name) or [None] * len(self.source.ids))
        blank_is_unlabelled = sheet.reading.kind == "annotations" and self.source.choices.task != "multilabel"
        outvoted: list[str] = []
        tied: list[str] = []
        blank: list[str] = []
        for image, rows in rows_of.items():
            given = [(line, text) for line, cells in rows if (text := value(sheet.cell(cells, name)))]
            if by_vote and len({text for _, text in given}) > 1:
                given = _majority(given)
                (outvoted if given else tied).append(self.source.ids[image])
            for line, text in given:
                if text == NO_FINDING and blank_is_unlabelled:
                    blank.append(self.source.ids[image])
                else:
                    column[image] = self._joined(column[image], text, name, sheet, line, image)
        if outvoted:
            notices.append(
                f"In {sheet.source}, annotators disagree on the {name} of {len(outvoted):,} of the images, and the "
                f"majority counts: {listing(outvoted)}."
            )
        if tied:
            notices.append(
                f"In {sheet.source}, annotators disagree on the {name} of {len(tied):,} of the images without a "
                f"majority, so these have no label: {listing(tied, 20)}."
            )
        if blank:
            notices.append(
                f"In {sheet.source}, nothing is marked in {len(blank):,} of the images, so they have no label: "
                f"{listing(blank, 3)}. If they were looked at and show nothing, give --read task=multilabel."
            )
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
        first = () if self.source.first_rules else OWN_HEADERS
        names = sorted(table, key=lambda name: (name not in first, name not in LABEL_HEADERS))
        return replace(
            self.source,
            columns={name: table[name] for name in names},
            splits=splits,
            tabular=True,
            titles=self.titles,
            vocabularies=self.vocabularies,
            chosen_by=[self.chosen_by.get(image, "") for image in range(len(splits))],
        ).with_notices(*self.notices)


def _majority(votes: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The votes for the commonest value, or none if two are level."""
    (winner, most), (_, second) = Counter(value for _, value in votes).most_common(2)
    return [vote for vote in votes if vote[1] == winner and most > second]


def _unmatched_notices(sheet: Sheet, catalog: Catalog) -> list[str]:
    """Of rows that name no image, or one with another suffix. Too many of the first, and the table is refused."""
    absent, converted = [], []
    for (_, cells), image in zip(sheet.rows, sheet.images, strict=True):
        named = cell_at(cells, sheet.paths)
        if image is None:
            absent += [named] if named else []
        elif looks_like_a_file(named) and not catalog.ids[image].lower().endswith(Path(named).suffix.lower()):
            converted.append(f"{named} as {catalog.ids[image]}")
    notices = []
    if converted:
        notices.append(
            f"{len(converted):,} of the rows in {sheet.source} have another suffix: {listing(converted, 3)}."
        )
    if not absent:
        return notices
    notice = f"{len(absent):,} of the rows in {sheet.source} name no image in {catalog.name}: {listing(absent, 3)}."
    if catalog.strict:
        raise InputError(f"{notice} Mend or remove them, or leave out --strict to skip them.")
    matched = len(set(sheet.images) - {None})
    mostly_absent = len(set(absent)) > matched and matched < _NEARLY_ALL * len(catalog.ids)
    if mostly_absent and not (catalog.choices.paths or catalog.first_rules):
        raise InputError(
            f"{notice} Only {matched:,} images are named, so it may be the table of another folder. Mend the paths, "
            f"which here are such as '{catalog.ids[0]}', or give --read paths=loose to use the rows that match."
        )
    return [*notices, notice]


def _splits(given: list[str | None], own: list[str], path: str) -> list[str]:
    known = {value: None if telling_words(value) else split_in(value) for value in set(given) if value}
    strange = sorted(value for value, split in known.items() if split is None)
    if strange:
        raise InputError(f"The split column of {path} holds {listing(strange)}. Use train, val, test or unlabeled.")
    return [known.get(value or "") or split for value, split in zip(given, own, strict=True)]
