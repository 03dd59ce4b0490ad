"""The slow work behind the page: embedding the images, adapting the model, and writing the predictions.

One thread does one of them at a time, since two would only halve each other's speed. The order is that of `_step`.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from augwise.data.catalog import Catalog
from augwise.errors import InputError, listing
from augwise.labelling.adapting import FEWEST_LABELS, Adapting, Comparison
from augwise.labelling.job import Job
from augwise.labelling.learner import NOT_EMBEDDED, GrowingEmbeddings
from augwise.labelling.session import Json, Session
from augwise.labelling.writing import Writing
from augwise.progress import Advance, Notice, Progress

_SECONDS_BEFORE_SERVING = 5  # a small or cached folder is embedded by then, and a large one is not waited for
_FIRST_PART = 32  # images: a few seconds of a large model on one core
_LARGEST_PART = 32_768  # bounds the decoded pixels that are held
_SECONDS_PER_PART = 20  # each part costs a look through the caches and a refit, so parts double until they take this
_SAMPLE = 1000  # images that are embedded before adapting starts, and on which two models are compared
_GROWTH = 1.2  # of the labels, after which copies are looked for and the models are compared again
_IDLE_SECONDS = 0.25
_NICENESS = 5  # so that a request or a refit goes first


def lower_priority() -> None:
    """Of this thread."""
    if sys.platform == "linux":  # where each thread has its own
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)


class _InterruptedError(Exception):
    """Something more urgent than embedding has come up."""


class _InterruptibleProgress(Progress):
    def __init__(self, interrupted: Callable[[], bool]) -> None:
        super().__init__(quiet=True)
        self._interrupted = interrupted

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        def advance(amount: int = 1, status: str = "") -> None:
            if self._interrupted():
                raise _InterruptedError

        yield advance


class Background:
    """`open_model` gives the embeddings of a model by its name. `model` is the name of the one in use."""

    def __init__(
        self,
        session: Session,
        model: str,
        open_model: Callable[[str], GrowingEmbeddings],
        progress: Progress,
        writing: Writing | None = None,
        adapting: Adapting | None = None,
    ) -> None:
        self.model = model
        self._session = session
        self._open_model = open_model
        self._progress = progress
        self._writing = writing
        self._adapting = adapting
        self._embeddings = {model: open_model(model)}
        self._part_size = _FIRST_PART
        self._kinds_of_notice: set[str] = set()
        self._job: Job | None = None
        self._attempt: Json = {}  # the arguments of the latest `adapt`
        self._refused_runs: set[Path] = set()
        self._comparison: Comparison | None = None
        self._labels_compared = 0
        self._labels_searched: dict[str, int] = {}  # for copies, by model
        self._must_write = False
        self._finetunes_first = False
        self._serving = False
        self._closed = False
        self._ready = threading.Event()
        self._failures: dict[str, Exception] = {}  # by the work that failed, which is not tried again by itself

    @property
    def catalog(self) -> Catalog:
        return self._embeddings[self.model].catalog

    @contextmanager
    def working(self) -> Iterator[None]:
        """Work while inside. Entering waits a moment for the first embeddings, and raises if they cannot be made."""
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            self._ready.wait(_SECONDS_BEFORE_SERVING)
            if "Embedding" in self._failures:
                raise self._failures["Embedding"]
            self._serving = True
            yield
        finally:
            self._closed = True
            with self._progress.if_slow("Stopping the work in the background."):
                if job := self._job:  # it may hold a cache that the thread is waiting for
                    job.stop()
                thread.join()
        if unreadable := self._embeddings[self.model].unreadable:
            named = listing(f"{path} ({reason})" for path, reason in unreadable.items())
            self._progress.notice("skipped-files", f"Skipped {len(unreadable):,} of the files: {named}.")

    # What the page shows and asks for

    def state(self) -> Json:
        job = self._job
        written = self._writing and self._writing.latest
        return {
            "embedded": len(self._embeddings[self.model].embedded or ()),
            "model": self._model_in_words(),
            "doing": job.said.partition("  ")[0] if job else "",  # without the loss and other figures of training
            "can_write": self._writing is not None,
            "can_finetune": bool(written and self._writing and self._writing.can_finetune),
            "writing": self._must_write,
            "finetuning": self._finetunes_first,
            "written": written.files if written else [],
            "classifier": written and written.model_dump(include={"model", "expected", "finetuning"}),
            "failures": [f"{work} failed: {reason}" for work, reason in self._failures.copy().items()],
        }

    def write(self) -> None:
        """Start writing the predictions and the ONNX file."""
        if self._writing is None:
            raise InputError("These images or this model have no file. Call augwise.predict and augwise.export.")
        self._failures.pop("Writing", None)
        self._must_write = True

    def finetune(self) -> None:
        """Start training a network on the labels, and then write as `write` does."""
        if not self._must_write and self._writing and self._writing.can_finetune:
            self._finetunes_first = True
            self.write()

    def _model_in_words(self) -> str:
        if self._adapting is None or "Adapting" in self._failures:
            return f"The model in use is '{self.model}'."
        if not self._adapting.finished:
            if self._job is None or self._job.verb != "adapt":
                return "The pretrained model is in use. Adapting it to your images comes next."
            return "The pretrained model is in use, while a copy adapts to your images."
        adapted = self.model == self._adapting.finished
        in_use, other = ("adapted", "pretrained") if adapted else ("pretrained", "adapted")
        found = self._comparison
        if found is None:
            return f"The {in_use} model is in use. From {FEWEST_LABELS} labels on, it is compared with the {other} one."
        scores = f"gets {found.accuracy:.0%} right, and the {other} one {found.rival_accuracy:.0%}"
        if self._session.task:
            scores = f"is off by {-found.accuracy:,.2f}, and the {other} one by {-found.rival_accuracy:,.2f}"
        return f"The {in_use} model is in use. Cross-validated on {found.labels:,} of your labels, it {scores}."

    # The thread

    def _work(self) -> None:
        lower_priority()
        while not self._closed:
            if not self._step():
                self._ready.set()
                time.sleep(_IDLE_SECONDS)
        self._stop_job()

    def _step(self) -> bool:
        """Do a little of the most urgent work. False if there is none but to wait."""
        if self._must_write:
            self._try("Writing", self._write)
            self._must_write = self._finetunes_first = False
            return True
        if self._try("Embedding", lambda: self._embed(self.model, _SAMPLE)):
            return True
        self._ready.set()
        if self._try("Looking for copies", lambda: self._join_copies(self.model)):
            return True
        if self._adapting and not self._adapting.finished and self._try("Adapting", self._adapt):
            return False
        if self._adapting and self._adapting.finished and self._try("Comparing the models", self._compare):
            return True
        return self._try("Embedding", lambda: self._embed(self.model, None))

    def _try(self, work: str, step: Callable[[], bool]) -> bool:
        if work in self._failures:
            return False
        try:
            return step()
        except _InterruptedError:
            return True
        except Exception as error:  # labelling goes on without it
            self._failures[work] = error
            if self._serving and not self._closed:
                self._progress.notice("background-failed", f"{work} failed: {error}")
            return False

    def _embed(self, model: str, sample: int | None) -> bool:
        """The next part of the images that are labelled or asked for, and then of a `sample` or of all."""
        embeddings = self._embeddings[model]
        learner = self._session.learner
        with self._session.current():
            needed = embeddings.missing(learner.usable_among(self._session.taken()))
        others = embeddings.missing(learner.order[:sample])
        part = np.concatenate([needed, others[~np.isin(others, needed)]])[: self._part_size]
        if not len(part):
            return False

        progress = _InterruptibleProgress(lambda: self._closed or self._must_write)
        started = time.monotonic()
        embeddings.add(part, progress, last=len(part) == len(embeddings.missing(learner.order)))
        affordable = len(part) * _SECONDS_PER_PART / max(time.monotonic() - started, 1e-3)
        self._part_size = int(np.clip(min(affordable, 2 * self._part_size), _FIRST_PART, _LARGEST_PART))
        self._pass_on(progress.notices, len(part))
        if model == self.model:
            self._session.use(embeddings.embedded, embeddings.unreadable)
        return True

    def _join_copies(self, model: str) -> bool:
        embeddings = self._embeddings[model]
        embedded = embeddings.embedded
        with self._session.current():
            labelled = self._session.labelled()
        index_of = self._session.learner.index_of
        labels = {index_of[path]: str(row.labels) for path, row in labelled.items()}
        labels = {image: name for image, name in labels.items() if embedded and embedded.rows[image] != NOT_EMBEDDED}
        if len(labels) < max(FEWEST_LABELS, _GROWTH * self._labels_searched.get(model, 0)):
            return False
        self._labels_searched[model] = len(labels)
        embeddings.join_copies(labels)
        if model == self.model:
            self._session.use(embeddings.embedded, embeddings.unreadable)
        return True

    def _pass_on(self, notices: Sequence[Notice], images: int) -> None:
        """Every part gives the same notices with other figures, so each kind is said once."""
        sample = "" if images == len(self._session.learner.order) else f"In a sample of {images:,} images: "
        for notice in notices:
            if notice.code not in self._kinds_of_notice:
                self._progress.notice(notice.code, sample + notice)
        self._kinds_of_notice |= {notice.code for notice in notices}

    def _adapt(self) -> bool:
        """True while it runs. A run that cannot go on, as after an image was added, is left for another folder."""
        adapting = self._adapting
        assert adapting
        if self._job is None:
            self._attempt = next(each for each in adapting.attempts() if each["out"] not in self._refused_runs)
            self._job = Job("adapt", self._attempt)
        if self._job.running:
            return True
        job, self._job = self._job, None
        run = self._attempt["out"]
        try:
            job.result()
        except InputError:
            if "resume" not in self._attempt:
                raise
            self._refused_runs.add(run)
            return True
        adapting.finished = str(run)
        with self._session.current():
            self._session.ledger.note(adapted=True, run=run.relative_to(adapting.folder).as_posix())
        self._progress.say(f"Adapted the model, in {run}.")
        return False

    def _compare(self) -> bool:
        assert self._adapting and self._adapting.finished
        adapted = self._adapting.finished
        session = self._session
        current = session.guesses
        if current is None or current.embedded is not self._embeddings[self.model].embedded:
            return False
        labels = len(current.fitted.fit.held_out_rows)
        if labels < max(FEWEST_LABELS, _GROWTH * self._labels_compared):
            return False
        rival = self._adapting.pretrained if self.model == adapted else adapted
        if rival not in self._embeddings:
            self._embeddings[rival] = self._open_model(rival)
            self._part_size = _FIRST_PART
        if self._embed(rival, _SAMPLE):
            return True

        self._labels_compared = labels
        embeddings = self._embeddings[rival]
        self._join_copies(rival)
        assert embeddings.embedded  # it holds the labelled images
        guesses = session.learner.fit(embeddings.embedded, current.labelled, session.reading)
        found = Comparison.of(current, guesses)
        if found and found.rival_wins:
            found = Comparison.of(guesses, current)
            self.model = rival
            session.use(embeddings.embedded, embeddings.unreadable)
            with session.current():
                session.ledger.note(uses_adapted=rival == adapted)
            self._progress.say(f"Changed to {rival}, which does better on your labels.")
        self._comparison = found
        return True

    def _write(self) -> bool:
        """Adapting gives way, and is resumed afterwards."""
        assert self._writing
        self._stop_job()
        with self._session.current():  # so that an editor's save is merged first
            if self._session.problem:
                raise self._session.problem
        write = self._writing.finetune if self._finetunes_first else self._writing.write
        write(self.model, self._run)
        written = self._writing.latest
        assert written
        self._progress.say(f"Wrote {', '.join(written.files)}, with the model {written.model}.")
        if written.finetuning:
            self._progress.say(written.finetuning)
        return True

    def _run(self, verb: str, arguments: Json) -> Json:
        job = self._job = Job(verb, arguments)
        while job.running:
            if self._closed:
                raise _InterruptedError
            time.sleep(_IDLE_SECONDS)
        self._job = None
        return job.result()

    def _stop_job(self) -> None:
        if self._job:
            self._job.stop()
            self._job = None
