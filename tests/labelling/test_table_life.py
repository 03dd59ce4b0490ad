"""Two tabs, an editor and restarts on one table. No label or class is lost or changed but by the action that asked."""

import csv
import io
import itertools
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import noise_images

from augwise import InputError
from augwise.labelling.edits import EDITS
from augwise.labelling.learner import Learner
from augwise.labelling.ledger import Ledger
from augwise.labelling.session import Session
from augwise.labelling.views import state_of
from augwise.labels.table import LabelTable
from augwise.progress import Progress
from augwise.sources import open_catalog

IMAGES = noise_images(6, 4, 4)
PATHS = st.sampled_from([f"images/{number}" for number in range(6)])
NAMES = st.sampled_from(["good", "dent", "crack, hairline", "007"])
TABS = st.sampled_from([0, 1])
PLACES = st.integers(0, 5)


class Labelling(RuleBasedStateMachine):
    """What should be there is kept in plain dictionaries, with the ids that the page knows classes by."""

    multilabel = False

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.table = Path(self.folder.name, "labels.csv")
        self.clock = itertools.count()
        self.restart()
        self.names = {each["id"]: each["name"] for each in self.state()["classes"]}
        self.keys = {each["id"]: each["key"] for each in self.state()["classes"]}
        self.merged, self.removed, self.labels = {}, set(), {}
        self.added_at, self.changed_at = {}, {}
        self.seen, self.undos, self.editor = {}, {0: [], 1: []}, None
        self.look(0)
        self.look(1)

    def teardown(self):
        """Every edit is undone in the end, whatever has come after it. The first tab goes first."""
        with self.folder:
            while any(self.undos.values()):
                self.undo(0)
                self.the_page_and_the_file_hold_what_was_asked_for()

    def state(self):
        return state_of(self.session)

    def classes(self):
        return {number: name for number, name in self.names.items() if number not in {*self.merged, *self.removed}}

    def now(self, numbers):
        while numbers and not self.merged.keys().isdisjoint(numbers):
            numbers = frozenset(self.merged.get(number, number) for number in numbers)
        return numbers

    def rows(self):
        return list(csv.DictReader(io.StringIO(self.table.read_text()))) if self.table.exists() else []

    def send(self, action, body):
        """Returns the request that undoes it, if it was taken."""
        with suppress(InputError):
            undo = self.session.edit(EDITS[action].model_validate(body)).undo
            return undo and undo.request()

    def set(self, path, was, labels):
        """A label changes only from what its sender saw. Returns what to set to undo it."""
        before = self.labels.get(path)
        if before not in (self.now(was), self.now(labels)):
            return None
        for number in (self.now(labels) or set()) & self.removed:
            self.expect_class(self.names[number])
        self.labels[path] = labels and frozenset(self.number_of(self.names[each]) for each in self.now(labels))
        self.changed_at[path] = next(self.clock)
        self.added_at.setdefault(path, self.changed_at[path])
        return path, self.labels[path], before

    def number_of(self, name):
        return next((number for number, own in self.classes().items() if own == name), None)

    def expect_class(self, name):
        if self.number_of(name) is None:
            found = next(each for each in self.state()["classes"] if each["name"] == name)
            self.removed.discard(found["id"])
            self.names[found["id"]], self.keys[found["id"]] = name, found["key"]

    @initialize(labels=st.lists(st.tuples(TABS, PATHS, PLACES), min_size=4, max_size=4), names=st.tuples(NAMES, NAMES))
    def begin(self, labels, names):
        """With an editor that is behind, and a renaming or merge to undo in each tab."""
        for count, (tab, path, place) in enumerate(labels):
            self.label(tab, path, [place], "random")
            if count == 1:
                self.open_editor()
        for tab, name in enumerate(names):
            self.rename_or_merge(tab, tab, name)

    @rule()
    def restart(self):
        open_data = partial(open_catalog, IMAGES, read={"task": "multilabel"} if self.multilabel else None)
        table = LabelTable.open(self.table, open_data, multilabel=self.multilabel)
        ledger = Ledger(table, ["good", "dent"])
        with ledger.serving(Progress(quiet=True)):
            assert ledger.offer is None
        self.session = Session(ledger, Learner(table.catalog, seed=0))

    @rule(tab=TABS)
    def look(self, tab):
        self.seen[tab] = list(self.classes()), dict(self.labels)

    @rule(
        tab=TABS, path=PATHS, places=st.lists(PLACES, min_size=1, max_size=2), how=st.sampled_from(["random", "grid"])
    )
    def label(self, tab, path, places, how):
        classes, labels = self.seen[tab]
        chosen = frozenset(classes[place % len(classes)] for place in places[: 1 + self.multilabel])
        change = {"path": path, "labels": chosen, "was": labels.get(path), "chosen_by": how}
        request = self.send("labels", {"changes": [change]})
        if back := self.set(path, labels.get(path), chosen):
            self.undos[tab].append((request, partial(self.set, *back)))
        self.look(tab)

    @rule(tab=TABS, name=NAMES)
    def add_class(self, tab, name):
        new = self.number_of(name) is None
        request = self.send("classes", {"add": [name]})
        self.expect_class(name)
        number = self.number_of(name)

        def undone():
            if new and number in self.classes() and not any(number in (each or ()) for each in self.labels.values()):
                self.removed.add(number)

        self.undos[tab].append((request, undone))
        self.look(tab)

    @rule(tab=TABS, place=PLACES, name=NAMES)
    def rename_or_merge(self, tab, place, name):
        classes = self.seen[tab][0]
        number = classes[place % len(classes)]
        request = self.send("rename", {"old": number, "name": name})
        if number in self.classes():
            old, other = self.names[number], self.number_of(name)
            before = {path: labels for path, labels in self.labels.items() if number in (labels or ())}
            self.changed_at |= dict.fromkeys(before, next(self.clock))
            if other in (None, number):
                self.names[number] = name
                self.undos[tab].append((request, partial(self.rename_back, number, name, old)))
            else:
                self.merged[number] = other
                after = {path: self.now(labels) for path, labels in before.items()}
                self.labels |= after
                self.undos[tab].append((request, partial(self.part, number, before, after)))
        self.look(tab)

    def rename_back(self, number, name, old):
        if self.classes().get(number) == name and self.number_of(old) is None:
            self.names[number] = old
            self.changed_at |= {path: next(self.clock) for path, own in self.labels.items() if number in (own or ())}

    def part(self, number, before, after):
        if self.number_of(self.names[number]) is None:
            del self.merged[number]
            for path in before:
                self.set(path, after[path], before[path])

    @precondition(lambda self: any(self.undos.values()))
    @rule(tab=TABS)
    def undo(self, tab):
        request, undone = (self.undos[tab] or self.undos[1 - tab]).pop()
        self.send(**request)
        undone()

    @precondition(lambda self: self.table.exists())
    @rule()
    def open_editor(self):
        self.editor = {row["path"]: row for row in self.rows()}
        self.times_in_editor = dict(self.added_at), dict(self.changed_at)

    @precondition(lambda self: self.editor is not None)
    @rule(typed=st.lists(PATHS, max_size=2, unique=True), deleted=st.none() | PATHS)
    def save_in_editor(self, typed, deleted):
        """The editor stays open, and does not reload. Deleting its very latest rows would look like an earlier copy."""
        added_at, changed_at = self.times_in_editor
        untouched = [path for path, row in self.editor.items() if row["chosen_by"] and path not in (*typed, deleted)]
        latest = max((added_at.get(path, -1) for path in untouched), default=-1)
        if deleted in self.editor and deleted not in typed and changed_at[deleted] < latest:
            del self.editor[deleted]
            self.labels[deleted] = None
        name = f"typed {next(self.clock)}"
        for path in typed:
            self.editor[path] = self.editor.get(path, {"path": path, "chosen_by": ""}) | {"label": name}
            self.changed_at[path] = changed_at[path] = next(self.clock)
        with self.table.with_suffix(".new").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["path", "label", "chosen_by"])
            writer.writeheader()
            writer.writerows(self.editor.values())
        self.table.with_suffix(".new").replace(self.table)
        if typed:
            self.expect_class(name)
            self.labels |= dict.fromkeys(typed, frozenset([self.number_of(name)]))

    @invariant()
    def the_page_and_the_file_hold_what_was_asked_for(self):
        state = self.state()
        assert state["problem"] == ""
        expected = {(number, name, self.keys[number]) for number, name in self.classes().items()}
        assert {(each["id"], each["name"], each["key"]) for each in state["classes"]} == expected
        assert len({each["key"] for each in state["classes"]}) == len(set(self.classes().values())) == len(expected)
        cells = {path: "|".join(sorted(map(self.names.get, own))) for path, own in self.labels.items() if own}
        assert {row["path"]: row["label"] for row in self.rows() if row["label"]} == cells
        assert state["labelled"] == len(cells)


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("examples", [10, pytest.param(150, marks=pytest.mark.slow)])
def test_no_label_or_class_is_lost_or_changed_unasked(multilabel, examples, monkeypatch):
    monkeypatch.setattr(Labelling, "multilabel", multilabel)
    chosen = settings(max_examples=examples, stateful_step_count=20, derandomize=True, deadline=None)
    run_state_machine_as_test(Labelling, settings=chosen)
