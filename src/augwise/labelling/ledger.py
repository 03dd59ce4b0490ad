"""A table of labels and its notes, kept in step with their files. Only one thread may use it at a time."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from augwise.data.imageset import Labels
from augwise.errors import AugwiseError, InputError, listing
from augwise.labelling.edits import Change, Class, Draft, Edit, Notes, Relabel, Rename
from augwise.labelling.history import History, differences, latest_rows, overwritten
from augwise.labels.spelling import class_name
from augwise.labels.table import LabelRow, LabelTable, Rows, TableGoneError
from augwise.progress import Progress


class Offer(NamedTuple):
    """The latest labels may have been overwritten or deleted on purpose, so the user can have it the other way."""

    text: str
    button: str
    edit: Edit


class Ledger:
    def __init__(self, table: LabelTable, classes: Sequence[str] = (), saved_classes: Sequence[str] = ()) -> None:
        """`classes` get the first keys. `saved_classes` are those of a saved classifier, and keep their names."""
        self.table = table
        # A page that outlives its server must not write to another table.
        self.key = _digest(table.path, table.column, table.catalog.name)
        self.notes = Notes.model_validate(table.notes)
        self.offer: Offer | None = None
        self._saved_classes = saved_classes
        self._stored_notes = table.notes
        self._rows: Rows = table.entries  # as they were before another program last wrote
        self._history = History(table.path)
        # It keeps out a second augwise between reading the table and writing it.
        self._lock = FileLock(Path(tempfile.gettempdir(), f"augwise-{_digest(Path.home(), table.path)}.lock"))
        self._add_classes()
        if classes and list(classes) != self.notes.asked_for:
            self.notes.roster.put_first(classes)
            self.notes.asked_for = list(classes)

    @property
    def classes(self) -> dict[str, Class]:
        return self.notes.roster.current()

    def row(self, path: str) -> LabelRow:
        return self.table.entries.get(path, LabelRow())

    @contextmanager
    def serving(self, progress: Progress) -> Iterator[None]:
        """What was saved while no page was served stands, since other commands may have read it."""
        with self._lock:
            self.table.refresh()
            if not self.table.on_disk:
                self._history.path.unlink(missing_ok=True)
            steps = self._history.read()
            saved = self._rows = self.table.entries
            self._history.append(saved | latest_rows(steps), saved, by_page=False)
        self._add_classes()
        if lost := overwritten(steps, saved):
            text = f"{self.table.path.name} was saved without the page's latest changes: {listing(lost, 3)}."
            self.offer = Offer(text, "Put them back", _edit(saved, saved | lost))
            progress.notice("labels-overwritten", f"{text} The page can put them back.")
        in_use = {name for row in saved.values() for name in row.labels or ()}
        for name in sorted(in_use - set(self._saved_classes)):
            spelling = class_name(name, [each for each in self._saved_classes if each not in in_use])
            if spelling in self._saved_classes:
                self.apply(Rename(old=name, name=spelling))
                progress.notice("class-respelt", f"'{name}' is now '{spelling}', as the saved classifier spells it.")
        yield
        try:
            if self.restore():
                progress.notice("table-restored", f"{self.table.name} was gone, so its rows are saved there again.")
        except AugwiseError as error:
            progress.notice("table-unusable", str(error))

    def refresh(self) -> bool:
        """Take in what other programs have written. True if there was something. Raises if the table is unusable."""
        with self._lock:
            self.table.refresh()
            notes_changed = self.table.notes not in ({}, self._stored_notes)
            if notes_changed:  # another augwise serves the same table
                self._stored_notes = self.table.notes
                self.notes = Notes.model_validate(self.table.notes)
            if self.table.entries is self._rows and not notes_changed:
                return False
            self._merge()
            return True

    def apply(self, edit: Edit) -> Draft:
        """It is on the disk when this returns."""
        with self._lock:
            self.refresh()
            draft = Draft(self.table, self.notes.model_copy(deep=True), self._saved_classes)
            draft.undo = edit.apply(draft)
            if draft.left_alone and not draft.rows and draft.notes == self.notes:
                raise InputError(draft.warning)
            before = {path: self.row(path) for path in draft.rows}
            if not self.table.on_disk or draft.rows != before:
                self.table.write(draft.rows)
            self._rows = self.table.entries
            self._history.append(before, draft.rows, by_page=True)
            self.notes = draft.notes
            self.note()
        if self.offer and self.offer.edit == edit:
            self.offer = None
        return draft

    def note(self, **values: Any) -> None:
        """Change these fields of the notes, and save them. If that cannot be done yet, the next edit does it."""
        self.notes = self.notes.model_copy(update=values)
        if self.table.on_disk:
            with self._lock, suppress(AugwiseError):
                self.table.save_notes(self.notes.model_dump(mode="json"))
                self._stored_notes = self.table.notes

    def restore(self) -> bool:
        """Write a table that is gone back to its place. False if it is there."""
        with self._lock:
            try:
                self.refresh()
            except TableGoneError:
                self.table.save()
                self._rows = self.table.entries
                self.note()
                return True
        return False

    def _merge(self) -> None:
        """Put back what an editor has overwritten. If the table cannot be written, the next refresh tries again."""
        steps = self._history.read()
        known = {**self._rows, **latest_rows(steps)}
        saved = self.table.entries
        lost = overwritten(steps, saved)
        mended = self._in_todays_names(saved) | lost if lost else {}
        if lost:
            self.table.write(mended)
            text = f"{self.table.path.name} was saved without the page's latest changes, so they were put back"
            self.offer = Offer(
                f"{text}: {listing(lost, 3)}.", "Keep the file as it was saved", _edit(saved | lost, saved)
            )
        self._history.append(known, saved, by_page=False)
        self._history.append(saved, saved | mended, by_page=True)
        self._rows = self.table.entries
        if self._add_classes():
            self.note()

    def _in_todays_names(self, rows: Rows) -> dict[str, LabelRow]:
        """Those of the rows that an editor wrote under a class's former name."""
        former = self.notes.roster.former()
        return {
            path: row._replace(labels=tuple(sorted({former.get(name, name) for name in row.labels})))
            for path, row in rows.items()
            if row.labels and not former.keys().isdisjoint(row.labels)
        }

    def _add_classes(self) -> bool:
        """True if the table or the saved classifier has a new one."""
        in_table = Labels.from_names([name for row in self.table.entries.values() for name in row.labels or ()])
        return bool(self.notes.roster.add([*self._saved_classes, *in_table.classes]))


def _edit(before: Rows, after: Rows) -> Relabel:
    """For the images in which the two differ."""
    changes = []
    for path, (old, new) in differences(before, after).items():
        changes.append(Change(path=path, labels=new.labels, was=old.labels, chosen_by=new.chosen_by, kept=False))
    return Relabel(changes=changes)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
