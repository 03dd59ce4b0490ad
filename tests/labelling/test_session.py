"""The queue, the changes and what a restart remembers, without a server."""

import csv

import pytest
from support import write_classes

from augwise import InputError
from augwise.labelling.edits import AddClasses, Change, Relabel, Rename
from augwise.labelling.views import cards_of, next_items, state_of
from augwise.labels.table import LabelRow, TableGoneError, TableUnusableError

CLASSES = ("reds", "greens", "blues")


def label(session, changes, ask=()):
    return session.edit(Relabel(changes=changes, ask=ask)).undo


def give(session, path, *names, was=None, chosen_by="user"):
    return label(session, [Change(path=path, labels=names, was=was, chosen_by=chosen_by)])


def rename(session, old, name):
    return session.edit(Rename(old=old, name=name)).undo


def labels_in(table):
    with table.open(newline="") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


def paths(session, view, name=None):
    return [item["path"] for item in cards_of(session, view, name, 100)["items"]]


@pytest.fixture
def started(table):
    """Eight right labels of each class, and a wrong one."""
    rows = [f"{name}/{number}.png,{name},random" for name in CLASSES for number in range(8)]
    table.write_text("\n".join(["path,label,chosen_by", *rows, "reds/8.png,blues,random", ""]))


def test_the_whole_folder_is_asked_for_once_except_its_test_split(open_session, tmp_path):
    write_classes(tmp_path / "images/train", count=8)
    write_classes(tmp_path / "images/test", count=2)
    session, asked = open_session(tmp_path / "images"), []
    while queue := state_of(session)["queue"]:
        asked.append(item := queue[0])
        assert item["chosen_by"] != "random" or "guess" not in item
        label(session, [Change(**item | {"labels": [item["path"].split("/")[1]], "was": None})])
        session.learn()
    assert len({item["path"] for item in asked}) == len(asked) == 24
    assert all(item["path"].startswith("train/") for item in asked)
    assert {"random"} < {item["chosen_by"] for item in asked}


def test_labelling_goes_on_when_the_classifier_fails(open_session, monkeypatch):
    session = open_session()
    give(session, "reds/0.png", "reds")
    monkeypatch.setattr("augwise.prediction.fitting.fit", lambda *_, **__: 1 / 0)
    with session.learning():
        state = state_of(session)
    assert len(state["queue"]) >= 3 and "division by zero" in state["notes"][0]


def test_the_page_is_told_why_there_is_no_classifier_yet(open_session):
    give(session := open_session(), "reds/0.png", "reds")
    session.learn()
    state = state_of(session)
    assert not state["covered"] and "Label some images of another class" in state["unfitted"]


def test_suggested_rows_come_first_and_keep_how_they_were_chosen(open_session, table):
    table.write_text("path,label,chosen_by\nreds/3.png,,coverage\nreds/0.png,a,random\nblues/2.png,,random\n")
    session = open_session()
    session.learn()
    assert [item["path"] for item in next_items(session, 2)] == ["reds/3.png", "blues/2.png"]
    give(session, "reds/3.png", "a", chosen_by="grid")
    give(session, "reds/0.png", "b", was=("a",))
    assert table.read_text().splitlines()[1:3] == ["reds/3.png,a,coverage", "reds/0.png,b,random"]


def test_a_merge_and_a_batch_are_undone_exactly(open_session, table):
    table.write_bytes(before := b"path,label,chosen_by\r\nreds/0.png,a,random\r\nblues/0.png,b,\r\ngone.png,a,\r\n")
    session = open_session()
    batch = label(session, [Change(path="reds/1.png", labels=["a"], was=None, chosen_by="grid")], ask=["blues/1.png"])
    merge = rename(session, "a", "b")
    assert session.counts() == {"b": 3} and labels_in(table)["gone.png"] == "b"
    session.edit(merge)
    session.edit(batch)
    assert table.read_bytes() == before and list(session.ledger.classes) == ["a", "b"] and next_items(session, 5) == []


def test_what_another_program_wrote_meanwhile_is_kept(open_session, table):
    first, second = open_session(), open_session()
    give(first, "reds/0.png", "a")
    give(second, "blues/0.png", "b")
    table.write_text(table.read_text() + "greens/0.png,c,\n")
    give(first, "reds/1.png", "a")
    with pytest.raises(InputError, match="labelled a elsewhere"):
        give(second, "reds/1.png", "b")
    assert list(labels_in(table).values()) == ["a", "b", "c", "a"]


def give_several(session, numbers):
    for number in numbers:
        give(session, f"reds/{number}.png", "a", chosen_by="random")
    return {f"reds/{number}.png": "a" for number in numbers}


def test_a_save_from_an_editor_that_was_opened_earlier_is_merged(open_session, table):
    give_several(open_session(), range(4))
    in_editor = table.read_text().replace("reds/0.png,a", "reds/0.png,b").replace("reds/1.png,a,random\n", "")
    later = give_several(open_session(), range(4, 9))
    session = open_session()
    rename(session, "a", "c")
    expected = dict.fromkeys([*later, "reds/2.png", "reds/3.png", "blues/0.png"], "c") | {"reds/0.png": "b"}
    for _ in range(2):  # the editor does not reload
        table.write_text(in_editor + "blues/0.png,a,\n")
        assert "put back" in state_of(session)["offer"]["text"]
        assert labels_in(table) == expected and list(session.ledger.classes) == ["c", "b"]


def test_an_editor_can_take_its_own_change_back_and_delete_most_rows(open_session, table):
    give_several(session := open_session(), range(6))
    before = table.read_text()
    lines = before.splitlines(keepends=True)
    for text in (before.replace("reds/5.png,a", "reds/5.png,b"), before, lines[0] + lines[-1]):
        table.write_text(text)
        assert state_of(session)["offer"] is None and table.read_text() == text


@pytest.mark.parametrize("serving", [True, False])
def test_the_user_can_have_the_latest_rows_either_way(open_session, table, serving):
    """A file without them may be an earlier copy, or they were deleted."""
    earlier = give_several(session := open_session(), range(2))
    text = table.read_text()
    whole = earlier | give_several(session, range(2, 4))
    table.write_text(text)
    session = session if serving else open_session()
    assert state_of(session)["offer"] and labels_in(table) == (whole if serving else earlier)
    session.edit(session.ledger.offer.edit)
    assert not state_of(session)["offer"]
    assert {path: name for path, name in labels_in(table).items() if name} == (earlier if serving else whole)


def test_labels_wait_while_the_table_is_invalid(open_session, table):
    given = give_several(session := open_session(), range(2))
    valid = table.read_text()
    table.write_text(invalid := valid + "reds/2.png,a,b,c,d\n")
    with pytest.raises(TableUnusableError, match="line 4"):
        give(session, "reds/3.png", "a")
    state = state_of(session)
    assert state["labelled"] == 2 and "Labels wait" in state["problem"] and table.read_text() == invalid
    table.write_text(valid)
    assert given | give_several(session, [3]) == labels_in(table)


def test_a_batch_is_saved_but_for_what_was_labelled_elsewhere(open_session, table):
    give(session := open_session(), "reds/0.png", "b")
    changes = [Change(path=f"reds/{number}.png", labels=["a"], was=None) for number in range(2)]
    assert "reds/0.png was labelled b elsewhere" in session.edit(Relabel(changes=changes)).warning
    assert labels_in(table) == {"reds/0.png": "b", "reds/1.png": "a"}


def test_other_classes_on_the_command_line_get_the_first_keys(open_session):
    rename(open_session(classes=["a", "b", "c"]), "a", "x")
    assert list(open_session(classes=["a", "b", "c"]).ledger.classes) == ["x", "b", "c"]
    assert list(open_session(classes=["c", "a", "d"]).ledger.classes) == ["c", "x", "d", "b"]


def test_the_notes_of_release_0_2_are_taken_up(open_session, table):
    open_session().ledger.table.write({"reds/0.png": LabelRow(("b",), "random")})
    open_session().ledger.table.save_notes(
        {"classes": ["z", "b"], "renamed": {"a": "b"}, "kept": {"reds/0.png": ["b"]}}
    )
    ledger = open_session(classes=["z", "a"]).ledger
    assert list(ledger.classes) == ["z", "b"] and ledger.notes.kept == {"reds/0.png": ("b",)}


def test_a_former_name_never_comes_back(open_session, table):
    session = open_session()
    give(session, "reds/0.png", "a")
    other_server = open_session()
    rename(session, "a", "b")
    renaming = rename(session, "b", "c")
    for number, each in enumerate([session, other_server, open_session()], start=1):
        give(each, f"reds/{number}.png", "a")
        assert list(each.ledger.classes) == ["c"]
    assert set(labels_in(table).values()) == {"c"}

    session.edit(AddClasses(add=["a"]))  # unless it is asked for
    give(session, "blues/0.png", "a")
    session.edit(renaming)
    assert [labels_in(table)[path] for path in ("blues/0.png", "reds/0.png")] == ["a", "b"]


def test_rejections_kept_labels_and_keys_survive_a_restart(open_session, started):
    session = open_session(classes=["greens", "unused"])
    session.learn()
    rejected = paths(session, "batch", "greens")[0]
    label(session, [], ask=[rejected])
    assert paths(session, "doubted") == ["reds/8.png"]
    session.edit(give(session, "reds/8.png", "blues", was=("blues",)))
    assert paths(session, "doubted") == ["reds/8.png"]
    give(session, "reds/8.png", "blues", was=("blues",))

    session = open_session()
    session.learn()
    assert paths(session, "doubted") == [] and rejected not in paths(session, "batch", "greens")
    assert next_items(session, 1) == [{"path": rejected, "chosen_by": "user", "labels": None}]
    assert list(session.ledger.classes) == ["greens", "unused", "blues", "reds"]


def test_a_table_that_is_gone_is_named_and_saved_again_whole(open_session, started, table):
    session, before = open_session(), labels_in(table)
    table.unlink()
    with pytest.raises(TableGoneError):
        give(session, "reds/9.png", "reds")
    assert "is gone" in state_of(session)["problem"] and not table.exists()
    assert session.ledger.restore() and not session.ledger.restore()
    give(session, "reds/9.png", "reds")
    assert labels_in(table) == before | {"reds/9.png": "reds"} and not state_of(session)["gone"]


def test_the_figures_agree_after_a_batch(open_session, started):
    session = open_session()
    session.learn()
    batch = paths(session, "batch", "reds")
    label(session, [Change(path=path, labels=["reds"], was=None, chosen_by="grid") for path in batch])
    session.learn()
    state = state_of(session)
    assert state["expected"]["labels"] == session.counts() and state["in_batches"] == len(batch) > 2
    assert "reds (8)" not in " ".join(state["notes"])
    right = state["labelled"] + state["expected"]["accuracy"] * (60 - state["labelled"])
    assert state["whole_folder"] == pytest.approx(right / 60)
    first = cards_of(session, "labelled", None, 10)
    assert (len(first["items"]), first["total"]) == (10, state["labelled"])
