"""One sitting of labelling, which any number of tabs share: the classes, the queue of images, and the changes to both.

A change is in the table before its method returns, and the method returns the request that undoes it. The classifier is
refitted by a thread of its own, so that no request waits for it.
"""

from __future__ import annotations

import hashlib
import itertools
import tempfile
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel

from augwise.classifiers.results import Expected
from augwise.data.imageset import Labels
from augwise.errors import AugwiseError, InputError
from augwise.labelling.embedding import Embedded
from augwise.labelling.learner import Guesses, Learner
from augwise.labels.chosen_by import GRID, RANDOM, USER
from augwise.labels.findings import Names
from augwise.labels.spelling import class_name
from augwise.labels.table import LabelRow, LabelTable, TableGoneError

Json = dict[str, Any]

# Images are chosen a few at a time, and never dropped for a newer choice, which would skew the random share.
_CHOSEN_AT_ONCE = 5
_QUEUE_LOW = 5  # with this many left, more are chosen
_QUEUE_LEAST = 3  # with fewer left, the user is quicker than the classifier, and images are drawn at random
_QUEUE_SENT = 12  # so that the page can go on while its changes are on their way
_BATCH = 24  # about what fits on a screen


class Change(BaseModel):
    path: str
    labels: Names | None
    was: Names | None  # as the tab last saw it
    chosen_by: str = USER
    kept: bool | None = None  # of an undo: whether the user had stood by the label


class Notes(BaseModel):
    """What a restart must remember, and the table's rows do not say."""

    classes: list[str] = []  # in the order of their keys
    kept: dict[str, Names] = {}  # by path, the labels that the user has looked at again, and that are doubted no more
    renamed: dict[str, str] = {}  # each former name of a class, with its name now
    data: str | None = None  # the images, as seen from the table's folder
    adapted: bool = False  # the run beside the table was adapted to these images
    uses_adapted: bool = False  # and cross-validation chose it


class Session:
    def __init__(
        self, table: LabelTable, learner: Learner, classes: Iterable[str] = (), saved_classes: Sequence[str] = ()
    ) -> None:
        """`classes` get the first keys. `saved_classes` are those of a saved classifier, and keep their names."""
        self.table = table
        self.learner = learner
        # A page that outlives its server must not write to another table.
        self.key = _digest(table.path, table.column, table.catalog.name)
        self.notes = Notes.model_validate(table.notes)
        self.guesses: Guesses | None = None
        self._saved_classes = saved_classes
        self._embedded: Embedded | None = None
        self._unreadable: Collection[str] = ()
        self._queue: dict[str, str] = {}  # paths, with how each was chosen
        self._skipped: dict[str, str] = {}
        self._fits = 0
        self._failure = ""
        self._gone = ""  # that the table's file is gone, in words
        self._lock = threading.RLock()
        self._file_lock = FileLock(Path(tempfile.gettempdir(), f"augwise-{_digest(Path.home(), table.path)}.lock"))
        self._changed = threading.Event()
        self._closed = False

        in_table = Labels.from_names([name for row in self.labelled().values() for name in row.labels or ()]).classes
        known = [*self.notes.classes, *saved_classes, *in_table]
        self.classes = _distinct([*(class_name(name, known) for name in classes), *known])
        self._take_in_table()

    # Learning

    def use(self, embedded: Embedded | None, unreadable: Collection[str] = ()) -> None:
        """Learn from these embeddings from now on: of more images, or by another model."""
        with self._lock:
            self._embedded = embedded
            self._unreadable = unreadable
            self._take_in_table()
        self._changed.set()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Refit in the background while inside."""
        self._learn_or_say_why_not()
        thread = threading.Thread(target=self._keep_learning, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed = True
            self._changed.set()
            thread.join()
        self._learn_or_say_why_not()  # so that the last figures are of all the labels

    def learn(self, queued: int | None = None) -> None:
        """Refit if there is anything new, and top the queue up: by default a little, else to `queued` images."""
        with self._lock:
            embedded = self._embedded
            labelled = self.labelled()
            guesses = self.guesses
        if embedded is None:
            return
        if guesses is None or guesses.embedded is not embedded or guesses.labelled != labelled:
            guesses = self.learner.fit(embedded, labelled, self.table.multilabel)
        with self._lock:
            self.guesses = guesses
            self._fits += 1
            taken = self._taken()
            if queued is None:
                count = _CHOSEN_AT_ONCE if len(self._queue) <= _QUEUE_LOW else 0
            else:
                count = queued - len(self._queue)
        if count > 0:
            chosen = self.learner.choose(embedded, taken, self.table.multilabel, guesses, count)
            with self._lock:
                taken = self._taken()
                self._queue |= {path: how for path, how in chosen.items() if path not in taken}

    def _keep_learning(self) -> None:
        while self._changed.wait() and not self._closed:
            self._changed.clear()
            self._learn_or_say_why_not()

    def _learn_or_say_why_not(self) -> None:
        try:
            self.learn()
            self._failure = ""
        except Exception as error:  # labelling can go on without a classifier
            self._failure = f"The classifier cannot be fitted, so images are drawn at random: {error}"

    # What the page shows

    def state(self) -> Json:
        with self._reading():
            if len(self._queue) < _QUEUE_LEAST:
                self._queue |= self.learner.draw(self._taken(), self._unreadable, _QUEUE_LEAST - len(self._queue))
            labelled = self.labelled()
            counts = self.counts()
            guesses = self._usable_guesses()
            expected = guesses.expected if guesses else None
            recall = expected.recall if expected else {}
            return {
                "table": self.key,
                "name": Path(self.table.catalog.name).name,
                "file": self.table.path.name,
                "gone": self._gone,
                "multilabel": self.table.multilabel,
                "images": self.images,
                "labelled": len(labelled),
                "in_batches": sum(row.chosen_by == GRID for row in labelled.values()),
                "skipped": len(self._skipped),
                "doubted": len(self._doubted()),
                "classes": [{"name": name, "count": counts[name], "recall": recall.get(name)} for name in self.classes],
                "queue": self.queue(_QUEUE_SENT),
                "expected": expected and expected.model_dump(),
                "covered": guesses and len(guesses.embedded),
                "coverable": self.coverable,
                "whole_folder": self.whole_folder,
                "notes": [self._failure] if self._failure else expected.warnings if expected else [],
                "fits": self._fits,
            }

    @property
    def images(self) -> int:
        return len(self.learner.ids) - len(self._unreadable)

    @property
    def coverable(self) -> int:
        """The images that will be embedded in the end."""
        return len(self.learner.order) - len(self._unreadable)

    @property
    def expected(self) -> Expected | None:
        return self.guesses.expected if self.guesses else None

    @property
    def whole_folder(self) -> float | None:
        """The share of all images that will have the right label, if the user's own are right."""
        guesses = self.guesses
        if guesses is None or guesses.expected is None:
            return None
        unlabelled = max(0, self.images - len(guesses.labelled))
        return 1 - (1 - guesses.expected.accuracy) * unlabelled / self.images

    def labelled(self) -> dict[str, LabelRow]:
        """Without the rows whose image is missing."""
        with self._lock:
            known = self.learner.index_of
            return {path: row for path, row in self.table.entries.items() if row.labels is not None and path in known}

    def needed(self) -> dict[str, LabelRow]:
        """The images that are labelled or asked for, and so should be embedded first."""
        with self._lock:
            return self._taken()

    def counts(self) -> dict[str, int]:
        counts = Counter(name for row in self.labelled().values() for name in row.labels or ())
        return {name: counts[name] for name in self.classes}

    def queue(self, most: int) -> list[Json]:
        return [self._item(path, how) for path, how in itertools.islice(self._queue.items(), most)]

    def guesses_about(self, path: str) -> Guesses | None:
        """If the page may show what the classifier makes of this image.

        A guess or a map sways the answer, so the images that measure the accuracy come without. So do those whose
        guess the user has rejected in a batch.
        """
        with self._lock:
            asked_as = self._queue.get(path) or self._skipped.get(path)
            if asked_as == RANDOM or (asked_as and self._row(path).chosen_by == USER):
                return None
            guesses = self._usable_guesses()
            return guesses if guesses and guesses.likely(self.learner.index_of[path]) else None

    def listing(self, view: str, name: str | None, most: int) -> Json:
        """The first cards of the view `batch`, `doubted` or `labelled`, of one class if it is named."""
        with self._reading():
            name = name and self._name_now(name)
            if view == "batch":
                name, paths = self._first_batch(name)
            else:
                labelled = self.labelled()
                paths = self._doubted() if view == "doubted" else list(reversed(labelled))
                paths = [path for path in paths if name is None or name in (labelled[path].labels or ())]
            items = [self._item(path) for path in paths[:most]]
            return {"name": name, "items": items, "total": len(paths), "fits": self._fits}

    def _item(self, path: str, chosen_by: str = USER) -> Json:
        item: Json = {"path": path, "chosen_by": chosen_by, "labels": self._row(path).labels}
        if guesses := self.guesses_about(path):
            image = self.learner.index_of[path]
            item |= {"guess": guesses.guess(image), "likely": list(guesses.likely(image).items())}
        return item

    def _first_batch(self, name: str | None) -> tuple[str | None, list[str]]:
        """Without a name, it is of the class with the fewest labels that has a batch."""
        guesses = self._usable_guesses()
        if guesses is None:
            return name, []
        taken = self._taken()
        counts = self.counts()
        for each in sorted(counts, key=counts.__getitem__) if name is None else [name]:
            paths = (self.learner.ids[image] for image in guesses.surest(each))
            batch = list(itertools.islice((path for path in paths if path not in taken), _BATCH))
            if batch:
                return each, batch
        return name, []

    def _doubted(self) -> list[str]:
        guesses = self._usable_guesses()
        if guesses is None:
            return []
        unchanged = (path for path in guesses.doubted if self._row(path) == guesses.labelled[path])
        return [path for path in unchanged if not self._is_kept(path)]

    def _usable_guesses(self) -> Guesses | None:
        """None while they name a class that has since been renamed."""
        return self.guesses if self.guesses and set(self.guesses.classes) <= set(self.classes) else None

    def _row(self, path: str) -> LabelRow:
        return self.table.entries.get(path, LabelRow())

    def _is_kept(self, path: str) -> bool:
        return path in self.notes.kept and self.notes.kept[path] == self._row(path).labels

    def _taken(self) -> dict[str, LabelRow]:
        in_table = {path: row for path, row in self.table.entries.items() if row != LabelRow()}
        return in_table | {path: LabelRow(None, how) for path, how in (self._queue | self._skipped).items()}

    def _name_now(self, name: str) -> str:
        """A tab may still show the name that a class had before another tab renamed it."""
        return class_name(name if name in self.classes else self.notes.renamed.get(name, name), self.classes)

    # What the page changes

    def label(self, changes: Sequence[Change], ask: Sequence[str] = (), classes: Sequence[str] | None = None) -> Json:
        """All of the changes, or none. `ask` goes to the front of the queue, also after a restart.

        The undo of a renaming gives the `classes` as they were.
        """
        with self._changing():
            self._require_images([*(change.path for change in changes), *ask])
            known = self.classes if classes is None else list(classes)
            rows = {path: LabelRow(None, USER) for path in ask if self._row(path) == LabelRow()}
            rows |= {change.path: self._row_after(change, known) for change in changes}
            was_labelled = {path for path in rows if self._row(path).labels is not None}
            undo = self._write(rows)

            for change in changes:
                stands_by_it = change.path in was_labelled if change.kept is None else change.kept
                self._keep(change.path, stands_by_it)
            if classes is not None:
                new_names = [name for name in self.classes if name not in known]
                former_names = [name for name in known if name not in self.classes]
                self.classes = known
                for new, former in zip(new_names, former_names, strict=False):
                    self._note_renaming(new, former)
            asked = {path: row.chosen_by for path, row in rows.items() if row.labels is None and row.chosen_by}
            self._queue = asked | {path: how for path, how in self._queue.items() if path not in rows}
            return {"action": "labels", "body": {"changes": undo}}

    def _row_after(self, change: Change, known: Sequence[str]) -> LabelRow:
        def now(names: Names | None) -> Names | None:
            if names is None:
                return None
            return tuple(sorted({name if name in known else self._name_now(name) for name in names}))

        row = self._row(change.path)
        labels = now(change.labels)
        if labels is not None and len(labels) != 1 and not self.table.multilabel:
            raise InputError("An image has one class here. For several, start again with --multilabel.")
        if row.labels not in (change.was, now(change.was), labels):
            found = "unlabelled" if row.labels is None else f"labelled {', '.join(row.labels) or 'with no finding'}"
            raise InputError(f"{change.path} was {found} elsewhere in the meantime, so your change was not saved.")
        if labels is None:
            return LabelRow(None, change.chosen_by)
        if row.labels is None:
            return LabelRow(labels, row.chosen_by or change.chosen_by)
        return LabelRow(labels, row.chosen_by)  # a correction does not change how an image came to be labelled

    def _write(self, rows: dict[str, LabelRow]) -> list[Json]:
        """Returns the changes that undo it."""
        undo = []
        for path, row in rows.items():
            before = self._row(path)
            # An image from the queue returns to it. One from a batch is free again.
            chosen_by = before.chosen_by or ("" if row.chosen_by in (GRID, USER) else row.chosen_by)
            kept = self._is_kept(path)
            undo.append(Change(path=path, labels=before.labels, was=row.labels, chosen_by=chosen_by, kept=kept))
        if any(row != self._row(path) for path, row in rows.items()):
            self.table.write(rows)
        return [change.model_dump() for change in undo]

    def _keep(self, path: str, kept: bool) -> None:
        labels = self._row(path).labels
        if kept and labels is not None:
            self.notes.kept[path] = labels
        else:
            self.notes.kept.pop(path, None)

    def skip(self, skip: Sequence[str] = (), restore: Sequence[str] | Literal["all"] = ()) -> Json:
        with self._changing():
            self._skipped |= {path: self._queue.pop(path) for path in skip if path in self._queue}
            back = [path for path in (self._skipped if restore == "all" else restore) if path in self._skipped]
            self._queue = {path: self._skipped.pop(path) for path in back} | self._queue
            return {"action": "skips", "body": {"restore": skip}}

    def edit_classes(self, add: Sequence[str] = (), remove: Sequence[str] = ()) -> Json:
        """A class is removed only if it has no label."""
        with self._changing():
            typed = _distinct(class_name(name, self.classes) for name in add)
            new = [name for name in typed if name not in self.classes]
            self.classes = [name for name, count in self.counts().items() if count or name not in remove] + new
            return {"action": "classes", "body": {"remove": new}}

    def rename(self, old: str, name: str) -> Json:
        """The name of another class merges the two."""
        with self._changing():
            old = self._name_now(old)
            if old in self._saved_classes:
                raise InputError(f"The saved classifier knows this class as '{old}', so it cannot be renamed here.")
            before = self.classes
            new = class_name(name, [each for each in before if each != old])
            undo = self._write(self.table.renamed(old, new))
            for change in undo:
                self._keep(change["path"], change["kept"])
            self.classes = _distinct(new if each == old else each for each in before)
            self._note_renaming(old, new)
            return {"action": "labels", "body": {"changes": undo, "classes": before}}

    def _note_renaming(self, old: str, new: str) -> None:
        earlier = {former: new if name == old else name for former, name in self.notes.renamed.items()}
        self.notes.renamed = earlier | {old: new}

    def note(self, **values: Any) -> None:
        """Change these fields of the notes."""
        with self._lock, self._file_lock, self._reading():
            self.notes = self.notes.model_copy(update=values)
            self._save_notes()

    def restore(self) -> bool:
        """Write a table that is gone back to its place. False if it is there."""
        with self._lock, self._file_lock, self._reading():
            if not self._gone:
                return False
            self.table.save()
            self._gone = ""
            self._save_notes()
            return True

    def _require_images(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self.learner.index_of and path not in self.table.entries:
                raise InputError(f"{path} is not among the images. Reload the page.")

    # Keeping in step with the file

    def _take_in_table(self) -> None:
        labelled = self.labelled()
        self.classes = _distinct([*self.classes, *(name for row in labelled.values() for name in row.labels or ())])
        self._skipped = {path: how for path, how in self._skipped.items() if path not in labelled}
        waiting = {path: how for path, how in self.table.waiting().items() if path in self.learner.index_of}
        self._queue = {
            path: how
            for path, how in (self._queue | waiting).items()
            if not (path in labelled or path in self._skipped or path in self._unreadable)
        }

    def _refresh(self) -> None:
        saved = self.table.notes
        if not self.table.refresh():
            return
        if self.table.notes and self.table.notes != saved:  # another augwise serves the same table
            self.notes = Notes.model_validate(self.table.notes)
            self.classes = _distinct([*self.notes.classes, *map(self._renamed_elsewhere, self.classes)])
        self._take_in_table()
        self._changed.set()

    def _renamed_elsewhere(self, name: str) -> str:
        return name if name in self.notes.classes else self.notes.renamed.get(name, name)

    def _save_notes(self) -> None:
        """They wait for the table's first row. If they cannot be written, the next change tries again."""
        self.notes.classes = self.classes
        self.notes.renamed = {old: new for old, new in self.notes.renamed.items() if old not in self.classes}
        if self.table.path.exists():
            with suppress(AugwiseError):
                self.table.save_notes(self.notes.model_dump(mode="json"))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Alone, and with the table as it is on disk, or as it was before it went."""
        with self._lock:
            try:
                self._refresh()
                self._gone = ""
            except TableGoneError as error:
                self._gone = str(error)
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The file's lock keeps out a second augwise between reading the table and writing it."""
        with self._lock, self._file_lock:
            self._refresh()
            yield
            self._take_in_table()
            self._save_notes()
        self._changed.set()


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
