"""One sitting of labelling, which any number of tabs share. It takes their edits in turn, and keeps the queue.

The classifier is refitted by a thread of its own, so that no request waits for it.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from augwise.classifiers.fitting import TooFewLabelsError
from augwise.classifiers.targets import CLASSES, FINDINGS, Target
from augwise.errors import AugwiseError, InputError
from augwise.labelling.edits import Class, Draft, Edit, Relabel
from augwise.labelling.learner import Embedded, Guesses, Learner
from augwise.labelling.ledger import Ledger
from augwise.labels.numbers import Asked, scale_of_grades
from augwise.labels.table import LabelRow

Json = dict[str, Any]

# Images are chosen a few at a time, and never dropped for a newer choice, which would skew the random share.
_CHOSEN_AT_ONCE = 5
_QUEUE_LOW = 5  # with this many left, more are chosen
_QUEUE_LEAST = 3  # with fewer left, the user is quicker than the classifier, and images are drawn at random
_SECONDS_BETWEEN_LOOKS = 1  # at the table, so that an editor's save is merged also while no tab is open


class Session:
    """Its attributes, and the ledger, are for use inside `current`."""

    def __init__(self, ledger: Ledger, learner: Learner, task: Asked | None = None) -> None:
        """There is a `task` if the labels are numbers or grades."""
        self._task = task
        self.ledger = ledger
        self.learner = learner
        self.guesses: Guesses | None = None
        self.unreadable: Collection[str] = ()
        self.queue: dict[str, str] = {}  # paths, with how each was chosen
        self.skipped: dict[str, str] = {}
        self.fits = 0
        self.unfitted = "The model has not seen your images yet."  # why there are no guesses
        self.failure = ""  # of the latest fit
        self.problem: AugwiseError | None = None  # why the table cannot be saved for now
        self._embedded: Embedded | None = None
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._closed = False
        self._update_queue()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Alone, and with the table as it is on the disk, or as it was when it could last be read."""
        with self._lock:
            try:
                if self.ledger.refresh():
                    self._update_queue()
                self.problem = None
            except AugwiseError as error:
                self.problem = error
            yield

    def labelled(self) -> dict[str, LabelRow]:
        """Without the rows whose image is missing."""
        rows = self.ledger.table.entries.items()
        return {path: row for path, row in rows if row.labels is not None and path in self.learner.index_of}

    def taken(self) -> dict[str, LabelRow]:
        """The images that are labelled or asked for."""
        in_table = {path: row for path, row in self.ledger.table.entries.items() if row != LabelRow()}
        return in_table | {path: LabelRow(None, how) for path, how in (self.queue | self.skipped).items()}

    def counts(self) -> dict[str, int]:
        counts = Counter(name for row in self.labelled().values() for name in row.labels or ())
        return {name: counts[name] for name in self.classes}

    @property
    def classes(self) -> dict[str, Class]:
        """Those that have a key. A number is typed."""
        return {} if self._task and self._task.kind == "number" else self.ledger.classes

    @property
    def task(self) -> Asked | None:
        """Grades whose names do not show their order have that of their keys."""
        task, names = self._task, tuple(self.classes)
        if task is None or task.saved or task.kind == "number":
            return task
        return replace(task, order=() if scale_of_grades(names) else names)

    @property
    def reading(self) -> Asked | Target:
        """How the learner reads the labels."""
        return self.task or (FINDINGS if self.ledger.table.multilabel else CLASSES)

    @property
    def images(self) -> int:
        return len(self.learner.ids) - len(self.unreadable)

    # Changes

    def edit(self, edit: Edit) -> Draft:
        with self.current():
            if self.problem:
                raise self.problem
            for path in [*(change.path for change in edit.changes), *edit.ask] if isinstance(edit, Relabel) else ():
                if path not in self.learner.index_of and path not in self.ledger.table.entries:
                    raise InputError(f"{path} is not among the images. Reload the page.")
            applied = self.ledger.apply(edit)
            asked = {path: row.chosen_by for path, row in applied.rows.items() if row.labels is None and row.chosen_by}
            self.queue = asked | {path: how for path, how in self.queue.items() if path not in applied.rows}
            self._update_queue()
            return applied

    def skip(self, skip: Sequence[str] = (), restore: Sequence[str] | Literal["all"] = ()) -> Json:
        """Returns the request that undoes it."""
        with self.current():
            self.skipped |= {path: self.queue.pop(path) for path in skip if path in self.queue}
            back = [path for path in (self.skipped if restore == "all" else restore) if path in self.skipped]
            self.queue = {path: self.skipped.pop(path) for path in back} | self.queue
            self._update_queue()
            return {"action": "skips", "body": {"restore": skip}}

    def top_up_queue(self) -> None:
        if len(self.queue) < _QUEUE_LEAST:
            self.queue |= self.learner.draw(self.taken(), self.unreadable, _QUEUE_LEAST - len(self.queue))

    def _update_queue(self) -> None:
        labelled = self.labelled()
        self.skipped = {path: how for path, how in self.skipped.items() if path not in labelled}
        self.queue = {
            path: how
            for path, how in (self.queue | self.ledger.table.waiting()).items()
            if path in self.learner.index_of
            and not (path in labelled or path in self.skipped or path in self.unreadable)
        }
        self._changed.set()

    # Learning

    def use(self, embedded: Embedded | None, unreadable: Collection[str] = ()) -> None:
        """Learn from these embeddings from now on: of more images, or by another model."""
        with self._lock:
            self._embedded = embedded
            self.unreadable = unreadable
            self._update_queue()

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
        with self.current():
            embedded = self._embedded
            labelled = self.labelled()
            guesses = self.guesses
            task = self.reading
        if embedded is None:
            return
        if guesses is None or guesses.embedded is not embedded or guesses.labelled != labelled:
            try:
                guesses = self.learner.fit(embedded, labelled, task)
            except TooFewLabelsError as error:
                guesses = None
                self.unfitted = str(error)
        with self._lock:
            self.guesses = guesses
            self.fits += 1
            taken = self.taken()
            if queued is None:
                count = _CHOSEN_AT_ONCE if len(self.queue) <= _QUEUE_LOW else 0
            else:
                count = queued - len(self.queue)
        if count > 0:
            chosen = self.learner.choose(embedded, taken, task, guesses, count)
            with self._lock:
                taken = self.taken()
                self.queue |= {path: how for path, how in chosen.items() if path not in taken}

    def _keep_learning(self) -> None:
        while not self._closed:
            with self.current():
                changed = self._changed.is_set()
                self._changed.clear()
            if changed and not self._closed:
                self._learn_or_say_why_not()
            if not self._closed:
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)

    def _learn_or_say_why_not(self) -> None:
        try:
            self.learn()
            self.failure = ""
        except Exception as error:  # labelling can go on without a classifier
            self.failure = f"The classifier cannot be fitted, so images are drawn at random: {error}"
