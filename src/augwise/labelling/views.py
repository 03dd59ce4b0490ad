"""What the page is sent of a session: its state, and the lists of images. Nothing here changes a label."""

from __future__ import annotations

import itertools
from pathlib import Path

from augwise.classifiers.results import Expected
from augwise.labelling.learner import Guesses
from augwise.labelling.session import Json, Session
from augwise.labels.chosen_by import GRID, RANDOM, USER
from augwise.labels.table import TableGoneError

_QUEUE_SENT = 12  # so that the page can go on while its changes are on their way
_BATCH = 24  # about what fits on a screen


def state_of(session: Session) -> Json:
    ledger = session.ledger
    with session.current():
        session.top_up_queue()
        labelled = session.labelled()
        counts = session.counts()
        guesses = _usable_guesses(session)
        expected = guesses.expected if guesses else None
        of_classes = expected if isinstance(expected, Expected) else None
        recall = of_classes.recall if of_classes else {}
        unlabelled_share = 1 - len(labelled) / max(session.images, 1)
        offer = ledger.offer
        return {
            "table": ledger.key,
            "name": Path(ledger.table.catalog.name).absolute().name,
            "file": ledger.table.path.name,
            "problem": str(session.problem or ""),
            "gone": isinstance(session.problem, TableGoneError),
            "offer": offer and {"text": offer.text, "button": offer.button, **offer.edit.request()},
            "multilabel": ledger.table.multilabel,
            "task": session.task and session.task.kind,
            "images": session.images,
            "labelled": len(labelled),
            "in_batches": sum(row.chosen_by == GRID for row in labelled.values()),
            "skipped": len(session.skipped),
            "doubted": len(_doubted(session)),
            "classes": [
                {"name": name, "id": each.id, "key": each.key, "count": counts[name], "recall": recall.get(name)}
                for name, each in session.classes.items()
            ],
            "names": {each.id: ledger.notes.roster.name_now(each.id) for each in ledger.notes.roster.root},
            "queue": next_items(session, _QUEUE_SENT),
            "expected": expected and expected.model_dump(),
            "covered": guesses and len(guesses.embedded),
            "coverable": len(session.learner.order) - len(session.unreadable),  # the images that will be embedded
            # The share of all images that will have the right label, if the user's own are right.
            "whole_folder": of_classes and 1 - (1 - of_classes.accuracy) * unlabelled_share,
            "notes": [session.failure] if session.failure else expected.warnings if expected else [],
            "unfitted": session.failure or session.unfitted,
            "fits": session.fits,
        }


def next_items(session: Session, most: int) -> list[Json]:
    return [_item(session, path, how) for path, how in itertools.islice(session.queue.items(), most)]


def cards_of(session: Session, view: str, name: str | None, most: int) -> Json:
    """The first of the view `batch`, `doubted` or `labelled`, of one class if it is named."""
    with session.current():
        name = name and session.ledger.notes.roster.name_now(name)
        if view == "batch":
            name, paths = _first_batch(session, name)
        else:
            labelled = session.labelled()
            paths = _doubted(session) if view == "doubted" else list(reversed(labelled))
            paths = [path for path in paths if name is None or name in (labelled[path].labels or ())]
        items = [_item(session, path) for path in paths[:most]]
        ids = [(each.name, each.id) for each in session.ledger.classes.values()]
        return {"name": name, "items": items, "ids": ids, "total": len(paths), "fits": session.fits}


def guesses_about(session: Session, path: str) -> Guesses | None:
    """If the page may show what the classifier makes of this image.

    A guess or a map sways the answer, so the images that measure the accuracy come without. So do those whose guess the
    user has rejected in a batch.
    """
    asked_as = session.queue.get(path) or session.skipped.get(path)
    if asked_as == RANDOM or (asked_as and session.ledger.row(path).chosen_by == USER):
        return None
    guesses = _usable_guesses(session)
    return guesses if guesses and guesses.covers(session.learner.index_of[path]) else None


def _item(session: Session, path: str, chosen_by: str = USER) -> Json:
    item: Json = {"path": path, "chosen_by": chosen_by, "labels": session.ledger.row(path).labels}
    if guesses := guesses_about(session, path):
        image = session.learner.index_of[path]
        item |= {"guess": guesses.guess(image), "likely": list(guesses.likely(image).items())}
    return item


def _first_batch(session: Session, name: str | None) -> tuple[str | None, list[str]]:
    """Without a name, it is of the class with the fewest labels that has a batch."""
    guesses = _usable_guesses(session)
    if guesses is None:
        return name, []
    taken = session.taken()
    counts = session.counts()
    for each in sorted(counts, key=counts.__getitem__) if name is None else [name]:
        paths = (session.learner.ids[image] for image in guesses.surest(each))
        batch = list(itertools.islice((path for path in paths if path not in taken), _BATCH))
        if batch:
            return each, batch
    return name, []


def _doubted(session: Session) -> list[str]:
    """Without the labels that have changed since the fit, or that the user has stood by."""
    guesses = _usable_guesses(session)
    if guesses is None:
        return []
    ledger = session.ledger
    unchanged = (path for path in guesses.doubted if ledger.row(path) == guesses.labelled[path])
    return [path for path in unchanged if ledger.notes.kept.get(path) != ledger.row(path).labels]


def _usable_guesses(session: Session) -> Guesses | None:
    """None while they name a class that has since been renamed."""
    guesses = session.guesses
    return guesses if guesses and session.ledger.classes.keys() >= set(guesses.classes) else None
