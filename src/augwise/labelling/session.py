"""One sitting of labelling, which any number of tabs share: the classes, the queue of images, and the changes to both.

A change is in the table before its method returns, and the method returns the request that undoes it. The classifier is
refitted by a thread of its own, so that no request waits for it.
"""

from __future__ import annotations

import hashlib
import itertools
import tempfile
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel

from augwise.classifiers.results import Expected
from augwise.data.imageset import Labels
from augwise.data.labels.chosen_by import GRID, RANDOM, USER
from augwise.data.labels.findings import findings_cell
from augwise.errors import InputError
from augwise.labelling.learner import Guesses, Learner
from augwise.labelling.table import Entry, LiveTable, Names

Json = dict[str, Any]
# Images are chosen a few at a time, and never dropped for a newer choice, which would skew the random share.
_CHOSEN_AT_ONCE, _QUEUE_LOW, _QUEUE_LEAST, _QUEUE_SENT = 5, 5, 3, 12
_BATCH, _MOST_LISTED = 24, 120


class Change(BaseModel):
    path: str
    labels: Names | None
    was: Names | None  # as the tab last saw it
    chosen_by: str = USER


class Session:
    def __init__(self, table: LiveTable, learner: Learner, classes: Iterable[str] = ()) -> None:
        self.table, self._learner = table, learner
        # A page that outlives its server must not write to another table.
        self.key = _digest(table.path, table.column, table.catalog.name)
        self.classes: list[str] = []
        self._queue: dict[str, str] = {}  # paths, with how each was chosen
        self._skipped: dict[str, str] = {}
        self._kept: set[str] = set()  # doubted labels that the user has stood by
        self._guesses: Guesses | None = None
        self._fits, self._failure = 0, ""
        self._lock = threading.RLock()
        self._file_lock = FileLock(Path(tempfile.gettempdir(), f"augwise-{_digest(Path.home(), table.path)}.lock"))
        self._changed, self._closed = threading.Event(), False
        self._take_in_table()
        given = [_class_name(name, self.classes) for name in classes]
        self.classes = list(dict.fromkeys([*given, *Labels.from_names(self.classes).classes]))
        self._arranged = bool(given)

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

    def learn(self, queued: int = 0) -> None:
        """Refit if the labels have changed, and top the queue up: by default a little, else to `queued` images."""
        with self._lock:
            labelled, guesses = self._labelled(), self._guesses
        if guesses is None or guesses.labelled != labelled:
            guesses = self._learner.fit(labelled, self.table.multilabel)
        with self._lock:
            self._guesses, self._fits = guesses, self._fits + 1
            taken = self._taken()
            count = queued - len(self._queue) if queued else _CHOSEN_AT_ONCE * (len(self._queue) <= _QUEUE_LOW)
        chosen = self._learner.choose(taken, self.table.multilabel, guesses, count) if count > 0 else {}
        with self._lock:
            taken = self._taken()
            self._queue |= {path: how for path, how in chosen.items() if taken.get(path, Entry()) == Entry()}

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
        with self._current():
            if len(self._queue) < _QUEUE_LEAST:  # the user is quicker than the classifier
                self._queue |= self._learner.draw(self._taken(), _QUEUE_LEAST - len(self._queue))
            counts, expected = self.counts(), self.expected
            recall = expected.recall if expected else {}
            return {
                "table": self.key,
                "name": Path(self.table.catalog.name).name,
                "file": self.table.path.name,
                "multilabel": self.table.multilabel,
                "images": len(self._learner.ids),
                "labelled": self.labelled,
                "skipped": len(self._skipped),
                "doubted": len(self._doubted()),
                "classes": [{"name": name, "count": counts[name], "recall": recall.get(name)} for name in self.classes],
                "arranged": self._arranged,
                "queue": self.queue(_QUEUE_SENT),
                "expected": expected and expected.model_dump(),
                "notes": [self._failure] if self._failure else expected.warnings if expected else [],
                "fits": self._fits,
            }

    @property
    def labelled(self) -> int:
        return len(self._labelled())

    @property
    def expected(self) -> Expected | None:
        return self._guesses.expected if self._guesses else None

    def counts(self) -> dict[str, int]:
        counts = Counter(name for entry in self._labelled().values() for name in entry.labels or ())
        return {name: counts[name] for name in self.classes}

    def queue(self, most: int) -> list[Json]:
        # A guess sways the answer, so the images that measure the accuracy come without one.
        return [self._item(path, how, how != RANDOM) for path, how in itertools.islice(self._queue.items(), most)]

    def listing(self, view: str, name: str | None) -> Json:
        """The cards of the view `batch`, `doubted` or `labelled`, of one class if it is named."""
        with self._current():
            if view == "batch":
                counts = self.counts()
                names = sorted(counts, key=counts.__getitem__) if name is None else [name]
                name, paths = next(((each, batch) for each in names if (batch := self._batch(each))), (name, []))
            else:
                entries = self._labelled()
                paths = self._doubted() if view == "doubted" else list(entries)[::-1]
                paths = [path for path in paths if name is None or name in (entries[path].labels or ())]
            return {"name": name, "items": [self._item(path) for path in paths[:_MOST_LISTED]], "fits": self._fits}

    def _item(self, path: str, chosen_by: str = USER, with_guess: bool = True) -> Json:
        item: Json = {"path": path, "chosen_by": chosen_by, "labels": self.table.entries.get(path, Entry()).labels}
        if with_guess and (guesses := self._usable_guesses()):
            image = self._learner.index_of[path]
            item |= {"guess": guesses.guess(image), "likely": list(guesses.likely(image).items())}
        return item

    def _batch(self, name: str) -> list[str]:
        guesses, taken, learner = self._usable_guesses(), self._taken(), self._learner
        paths = (learner.ids[image] for image in (guesses.surest(name) if guesses else ()) if learner.usable[image])
        return list(itertools.islice((path for path in paths if taken.get(path, Entry()) == Entry()), _BATCH))

    def _doubted(self) -> list[str]:
        if not (guesses := self._usable_guesses()):
            return []
        unchanged = (path for path in guesses.doubted if self.table.entries.get(path) == guesses.labelled[path])
        return [path for path in unchanged if path not in self._kept]

    def _usable_guesses(self) -> Guesses | None:
        """None while they name a class that has since been renamed."""
        return self._guesses if self._guesses and set(self._guesses.fit.classes_) <= set(self.classes) else None

    def _labelled(self) -> dict[str, Entry]:
        known = self._learner.index_of
        return {path: entry for path, entry in self.table.entries.items() if entry.labels is not None and path in known}

    def _taken(self) -> dict[str, Entry]:
        return self.table.entries | {path: Entry(None, how) for path, how in (self._queue | self._skipped).items()}

    # What the page changes

    def label(self, changes: Sequence[Change], ask: Sequence[str] = (), classes: Sequence[str] | None = None) -> Json:
        """All of the changes, or none. `ask` goes to the front of the queue. A renaming gives `classes`."""
        with self._changing():
            self._require_images([*(change.path for change in changes), *ask])
            known = self.classes if classes is None else list(classes)
            before = {change.path: self.table.entries.get(change.path, Entry()) for change in changes}
            after = {change.path: self._entry_after(change, before[change.path], known) for change in changes}
            if after != before:
                self.table.write(after)
            if classes is None:
                self._kept = (self._kept - after.keys()) | {path for path in after if before[path].labels is not None}
            again = {path: entry.chosen_by for path, entry in after.items() if entry.labels is None and entry.chosen_by}
            again |= {path: USER for path, entry in before.items() if entry.chosen_by == USER}
            self._queue = dict.fromkeys(ask, USER) | again | self._queue
            self.classes = known
            self._take_in_table()
            undone = [
                Change(path=path, labels=before[path].labels, was=entry.labels).model_dump()
                for path, entry in after.items()
            ]
            return {"action": "labels", "body": {"changes": undone}}

    def _entry_after(self, change: Change, entry: Entry, known: Sequence[str]) -> Entry:
        labels = change.labels and tuple(sorted({_class_name(name, known) for name in change.labels}))
        if labels is not None and len(labels) != 1 and not self.table.multilabel:
            raise InputError("An image has one class here. For several, start again with --multilabel.")
        if entry.labels not in (change.was, labels):
            now = "unlabelled" if entry.labels is None else f"labelled {findings_cell(entry.labels)}"
            raise InputError(f"{change.path} was {now} elsewhere in the meantime, so your change was not saved.")
        if labels is None:
            return Entry(None, "" if entry.chosen_by in (GRID, USER) else entry.chosen_by)
        # A correction does not change how an image came to be labelled.
        return Entry(labels, entry.chosen_by or (change.chosen_by if entry.labels is None else ""))

    def skip(self, skip: Sequence[str] = (), restore: Sequence[str] | Literal["all"] = ()) -> Json:
        with self._changing():
            self._skipped |= {path: self._queue.pop(path) for path in skip if path in self._queue}
            back = [path for path in (self._skipped if restore == "all" else restore) if path in self._skipped]
            self._queue = {path: self._skipped.pop(path) for path in back} | self._queue
            return {"action": "skips", "body": {"restore": skip}}

    def edit_classes(self, add: Sequence[str] = (), remove: Sequence[str] = ()) -> Json:
        """A class is removed only if it has no label."""
        with self._changing():
            names = dict.fromkeys(_class_name(typed, self.classes) for typed in add)
            new = [name for name in names if name not in self.classes]
            self.classes = [name for name, count in self.counts().items() if count or name not in remove] + new
            return {"action": "classes", "body": {"remove": new}}

    def arrange(self, names: Sequence[str]) -> None:
        """Take up the classes, and so their keys, as the first tab remembers them from the last sitting."""
        with self._lock:
            if self.labelled and not self._arranged:  # without labels, the user has started afresh
                self.classes = list(dict.fromkeys([*(_class_name(n, self.classes) for n in names), *self.classes]))
            self._arranged = True

    def rename(self, old: str, name: str) -> Json:
        """The name of another class merges the two."""
        with self._changing():
            before, name = self.classes, _class_name(name, [each for each in self.classes if each != old])
            changes = [
                Change(path=path, labels=tuple(name if each == old else each for each in labels), was=labels)
                for path, (labels, _) in self._labelled().items()
                if labels and old in labels
            ]
            undo = self.label(changes, classes=list(dict.fromkeys(name if each == old else each for each in before)))
            return {"action": "labels", "body": undo["body"] | {"classes": before}}

    def _require_images(self, paths: Iterable[str]) -> None:
        if strange := [path for path in paths if path not in self._learner.index_of]:
            raise InputError(f"{strange[0]} is not among the images. Reload the page.")

    def _take_in_table(self) -> None:
        labelled = self._labelled()
        self.classes = list(dict.fromkeys([*self.classes, *(n for e in labelled.values() for n in e.labels or ())]))
        waiting = {path: how for path, how in self.table.waiting().items() if path in self._learner.index_of}
        self._skipped = {path: how for path, how in self._skipped.items() if path not in labelled}
        self._queue = {
            path: how
            for path, how in (self._queue | waiting).items()
            if not (path in labelled or path in self._skipped)
        }

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Alone, and with the table as it is on disk."""
        with self._lock:
            if self.table.refresh():
                self._take_in_table()
                self._changed.set()
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The file's lock keeps out a second augwise between reading the table and writing it."""
        with self._lock, self._file_lock, self._current():
            yield
        self._changed.set()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _class_name(typed: str, known: Sequence[str]) -> str:
    """As the table will give it back, and in the spelling of a class that is known."""
    if (name := " ".join(unicodedata.normalize("NFC", typed).split())) in known:
        return name
    if not name.isprintable() or findings_cell([name]) != name:
        raise InputError(f"In a table, '{name}' would be read as no label or as a list. Choose another name.")
    return next((each for each in known if each.casefold() == name.casefold()), name)
