"""The changes that a tab can make to the labels and the classes. Each is applied to a draft, and gives its own undo.

A tab may be behind, and an undo always is. So an edit names classes by ids, which outlast renaming, and says what it
expects to find. What has changed elsewhere in the meantime is left alone.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, RootModel, model_validator

from augwise.errors import InputError, listing
from augwise.labels.chosen_by import GRID, USER
from augwise.labels.findings import Names
from augwise.labels.numbers import typed_number
from augwise.labels.spelling import class_name
from augwise.labels.table import LabelRow, LabelTable

ClassRef = int | str  # an id, or a name that a class has or had


class Class(BaseModel):
    id: int
    name: str
    key: int | None  # its place among the keys. A merged class keeps it, so that no other moves. None once removed
    former_names: list[str] = []
    merged_into: int | None = None


class Classes(RootModel[list[Class]]):
    """Every class that there has been."""

    def current(self) -> dict[str, Class]:
        """By name, in the order of their keys."""
        shown = [each for each in self.root if each.key is not None and each.merged_into is None]
        return {each.name: each for each in sorted(shown, key=lambda each: each.key or 0)}

    def find(self, reference: ClassRef) -> Class | None:
        if isinstance(reference, int):
            return next((each for each in self.root if each.id == reference), None)
        current = self.current()
        former = {name: each for each in self.root for name in (*each.former_names, each.name)}
        return current.get(reference) or former.get(reference) or current.get(class_name(reference, current))

    def name_now(self, reference: ClassRef) -> str:
        """After any renaming and merging. A name that is unknown is that of a new class."""
        found = self.find(reference)
        if found is not None:
            return found.name if found.merged_into is None else self.name_now(found.merged_into)
        if isinstance(reference, int):
            raise InputError("This class is no longer known. Reload the page.")
        return class_name(reference, ())

    def former(self) -> dict[str, str]:
        """Each name that is no longer in use, with its class's name now."""
        names = {name for each in self.root for name in (*each.former_names, each.name)} - self.current().keys()
        return {name: self.name_now(name) for name in names}

    def names_now(self, references: Iterable[ClassRef] | None) -> Names | None:
        return None if references is None else tuple(sorted(set(map(self.name_now, references))))

    def add(self, names: Iterable[str]) -> list[int]:
        """The ids of those that are new."""
        current = self.current()
        return [self._add(name).id for name in dict.fromkeys(names) if name not in current]

    def _add(self, name: str) -> Class:
        added = next((each for each in self.root if each.name == name and each.key is None), None)
        if added is None:
            # It follows from the name, so that a page and a restarted server agree on a class that was never saved.
            number = _first_free(zlib.crc32(ascii(name).encode()), {each.id for each in self.root})
            added = Class(id=number, name=name, key=None)
            self.root.append(added)
        added.key = _first_free(0, {each.key for each in self.root})
        return added

    def put_first(self, names: Sequence[str]) -> None:
        """These classes get the first keys."""
        for name in names:
            self.add([self.name_now(name)])
        current = self.current()
        merged = [each.id for each in self.root if each.merged_into is not None]
        order = [*(current[self.name_now(name)].id for name in names), *(each.id for each in current.values()), *merged]
        keys = {number: key for key, number in enumerate(dict.fromkeys(order))}
        for each in self.root:
            each.key = keys.get(each.id)


def _first_free(start: int, taken: Collection[int | None]) -> int:
    return next(number for number in itertools.count(start) if number not in taken)


class Notes(BaseModel):
    """What a restart must remember, and the table's rows do not say."""

    roster: Classes = Classes([])
    asked_for: list[str] = []  # the latest --classes, which change nothing when they are given again
    kept: dict[str, Names] = {}  # by path, the labels that the user has looked at again, and that are doubted no more
    task: str | None = None  # as --task, if the labels are numbers or grades
    data: str | None = None  # the images, as seen from the table's folder
    run: str = "runs/adapted"
    adapted: bool = False  # the page has adapted that run to these images
    uses_adapted: bool = False  # and cross-validation chose it

    @model_validator(mode="before")
    @classmethod
    def _from_names_alone(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Release 0.2 stored the `classes` in the order of their keys, and under `renamed` their former names."""
        if "classes" not in stored:
            return stored
        roster = Classes([])
        roster.add(stored["classes"])
        for each in roster.root:
            each.former_names = [old for old, new in stored.get("renamed", {}).items() if new == each.name]
        return stored | {"roster": roster}


@dataclass
class Draft:
    """The table and a copy of its notes under an edit. It is saved whole or not at all."""

    table: LabelTable
    notes: Notes
    fixed_names: Collection[str]  # those of a saved classifier
    rows: dict[str, LabelRow] = field(default_factory=dict)  # that the edit has set
    left_alone: list[str] = field(default_factory=list)  # the images that were changed elsewhere
    undo: Edit | None = None

    def row(self, path: str) -> LabelRow:
        return self.rows.get(path, self.table.entries.get(path, LabelRow()))

    @property
    def warning(self) -> str:
        labels = {path: self.row(path).labels for path in self.left_alone}
        found = [f"{path} was {_in_words(names)} elsewhere" for path, names in labels.items()]
        return f"{listing(found, 3)} in the meantime, and that stands." if found else ""


def _in_words(labels: Names | None) -> str:
    return "unlabelled" if labels is None else f"labelled {', '.join(labels) or 'with no finding'}"


class Edit(BaseModel):
    action: ClassVar[str]

    def apply(self, draft: Draft) -> Edit | None:
        """Returns the edit that undoes it, if it is no undo itself."""
        raise NotImplementedError

    def request(self) -> dict[str, Any]:
        return {"action": self.action, "body": self.model_dump()}


class Change(BaseModel):
    path: str
    labels: tuple[ClassRef, ...] | None
    was: tuple[ClassRef, ...] | None  # as the tab last saw it
    chosen_by: str = USER
    kept: bool | None = None  # of an undo: whether the user had stood by the label

    @classmethod
    def back_from(cls, row: LabelRow, path: str, draft: Draft) -> Change:
        """What will undo the change of this image to `row`."""
        before = draft.row(path)
        classes = draft.notes.roster.current()
        labels, was = (
            None if names is None else tuple(classes[name].id for name in names)
            for names in (before.labels, row.labels)
        )
        # An image from the queue returns to it. One from a batch is free again.
        chosen_by = before.chosen_by or ("" if row.chosen_by in (GRID, USER) else row.chosen_by)
        kept = path in draft.notes.kept and draft.notes.kept[path] == before.labels
        return cls(path=path, labels=labels, was=was, chosen_by=chosen_by, kept=kept)


class Relabel(Edit):
    action = "labels"
    changes: list[Change]
    ask: list[str] = []  # images that go to the front of the queue, also after a restart

    def apply(self, draft: Draft) -> Relabel:
        roster = draft.notes.roster
        asked = [Change(path=path, labels=None, was=None) for path in self.ask if draft.row(path) == LabelRow()]
        undo = []
        for change in (*asked, *self.changes):
            before = draft.row(change.path)
            labels = roster.names_now(change.labels)
            if labels and draft.notes.task == "number":
                labels = tuple(map(typed_number, labels))
            if labels is not None and len(labels) != 1 and not draft.table.multilabel:
                raise InputError("An image has one class here. For several, start again with --multilabel.")
            if before.labels not in (roster.names_now(change.was), labels):
                draft.left_alone.append(change.path)
                continue
            if labels is None:
                row = LabelRow(None, change.chosen_by)
            elif before.labels is None:
                row = LabelRow(labels, before.chosen_by or change.chosen_by)
            else:  # a correction does not change how an image came to be labelled
                row = LabelRow(labels, before.chosen_by)
            roster.add(labels or ())
            undo.append(Change.back_from(row, change.path, draft))
            draft.rows[change.path] = row
            stands_by_it = change.was is not None if change.kept is None else change.kept
            draft.notes.kept.pop(change.path, None)
            if stands_by_it and labels is not None:
                draft.notes.kept[change.path] = labels
        return Relabel(changes=undo)


class AddClasses(Edit):
    action = "classes"
    add: list[str]

    def apply(self, draft: Draft) -> RemoveClasses:
        roster = draft.notes.roster
        new = [number for name in self.add for number in roster.add([class_name(name, roster.current())])]
        return RemoveClasses(remove=new)


class RemoveClasses(Edit):
    action = "remove"
    remove: list[int]

    def apply(self, draft: Draft) -> None:
        in_use = {name for row in draft.table.entries.values() for name in row.labels or ()}
        for each in draft.notes.roster.current().values():
            if each.id in self.remove:
                if each.name in in_use:
                    raise InputError(f"'{each.name}' was given to images elsewhere in the meantime, so it stays.")
                each.key = None


class Rename(Edit):
    """The name of another class merges the two."""

    action = "rename"
    old: ClassRef
    name: str
    was: str | None = None  # of an undo, which never merges: the name that the class must still have

    def apply(self, draft: Draft) -> Rename | Unmerge:
        others = draft.notes.roster.current()
        own = draft.notes.roster.find(self.old)
        if own is None or others.pop(own.name, None) is not own or self.was not in (None, own.name):
            raise InputError("This class was renamed or merged elsewhere in the meantime, so it stays as it is.")
        old = own.name
        if old in draft.fixed_names:
            raise InputError(f"The saved classifier knows this class as '{old}', so it cannot be renamed here.")
        new = _free_name(self.name, others) if self.was else class_name(self.name, others)

        def renamed(names: Names) -> Names:
            return tuple(sorted({new if name == old else name for name in names}))

        rows = {
            path: row._replace(labels=renamed(row.labels))
            for path, row in draft.table.entries.items()
            if row.labels and old in row.labels
        }
        undo: Rename | Unmerge
        if new in others:
            undo = Unmerge(merged=own.id, changes=[Change.back_from(row, path, draft) for path, row in rows.items()])
            own.merged_into = others[new].id
        else:
            undo = Rename(old=own.id, name=old, was=new)
            own.former_names.append(old)
            own.name = new
        draft.rows |= rows
        draft.notes.kept = {path: renamed(names) for path, names in draft.notes.kept.items()}
        return undo


class Unmerge(Edit):
    action = "unmerge"
    merged: int
    changes: list[Change]

    def apply(self, draft: Draft) -> None:
        own = draft.notes.roster.find(self.merged)
        if own is not None and own.merged_into is not None:
            _free_name(own.name, draft.notes.roster.current())
            own.merged_into = None
        Relabel(changes=self.changes).apply(draft)


def _free_name(name: str, taken: Collection[str]) -> str:
    if name in taken:
        raise InputError(f"Another class was named '{name}' in the meantime, so this cannot be undone.")
    return name


EDITS = {edit.action: edit for edit in (Relabel, AddClasses, RemoveClasses, Rename, Unmerge)}
