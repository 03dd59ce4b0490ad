"""The queue, the changes and what a restart remembers, without a server."""

import csv

import pytest
from support import write_classes

from augwise import InputError
from augwise.labelling.session import Change
from augwise.labels.table import TableGoneError

CLASSES = ("reds", "greens", "blues")


def give(session, path, *names, was=None, chosen_by="user"):
    return session.label([Change(path=path, labels=names, was=was, chosen_by=chosen_by)])


def undo(session, request):
    session.label(**request["body"] | {"changes": [Change(**change) for change in request["body"]["changes"]]})


def labels_in(table):
    with table.open(newline="") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


def paths(session, view, name=None):
    return [item["path"] for item in session.listing(view, name, 100)["items"]]


@pytest.fixture
def started(table):
    """Eight right labels of each class, and a wrong one."""
    rows = [f"{name}/{number}.png,{name},random" for name in CLASSES for number in range(8)]
    table.write_text("\n".join(["path,label,chosen_by", *rows, "reds/8.png,blues,random", ""]))


def test_the_whole_folder_is_asked_for_once_except_its_test_split(open_session, tmp_path):
    write_classes(tmp_path / "images/train", count=8)
    write_classes(tmp_path / "images/test", count=2)
    session, asked = open_session(tmp_path / "images"), []
    while queue := session.state()["queue"]:
        asked.append(item := queue[0])
        assert item["chosen_by"] != "random" or "guess" not in item
        session.label([Change(**item | {"labels": [item["path"].split("/")[1]], "was": None})])
        session.learn()
    assert len({item["path"] for item in asked}) == len(asked) == 24
    assert all(item["path"].startswith("train/") for item in asked)
    assert {"random"} < {item["chosen_by"] for item in asked}


def test_labelling_goes_on_when_the_classifier_fails(open_session, monkeypatch):
    session = open_session()
    give(session, "reds/0.png", "reds")
    monkeypatch.setattr("augwise.labelling.learner.FewLabelClassifier.fit", lambda *_, **__: 1 / 0)
    with session.learning():
        state = session.state()
    assert len(state["queue"]) >= 3 and "division by zero" in state["notes"][0]


def test_suggested_rows_come_first_and_keep_how_they_were_chosen(open_session, table):
    table.write_text("path,label,chosen_by\nreds/3.png,,coverage\nreds/0.png,a,random\nblues/2.png,,random\n")
    session = open_session()
    session.learn()
    assert [item["path"] for item in session.queue(2)] == ["reds/3.png", "blues/2.png"]
    give(session, "reds/3.png", "a", chosen_by="grid")
    give(session, "reds/0.png", "b", was=("a",))
    assert table.read_text().splitlines()[1:3] == ["reds/3.png,a,coverage", "reds/0.png,b,random"]


def test_a_merge_and_a_batch_are_undone_exactly(open_session, table):
    table.write_bytes(before := b"path,label,chosen_by\r\nreds/0.png,a,random\r\nblues/0.png,b,\r\ngone.png,a,\r\n")
    session = open_session()
    batch = session.label([Change(path="reds/1.png", labels=["a"], was=None, chosen_by="grid")], ask=["blues/1.png"])
    merge = session.rename("a", "b")
    assert session.counts() == {"b": 3} and labels_in(table)["gone.png"] == "b"
    undo(session, merge)
    undo(session, batch)
    assert table.read_bytes() == before and session.classes == ["a", "b"] and session.queue(5) == []


def test_what_another_program_wrote_meanwhile_is_kept(open_session, table):
    first, second = open_session(), open_session()
    give(first, "reds/0.png", "a")
    give(second, "blues/0.png", "b")
    table.write_text(table.read_text() + "greens/0.png,c,\n")
    give(first, "reds/1.png", "a")
    with pytest.raises(InputError, match="labelled a elsewhere"):
        give(second, "reds/1.png", "b")
    assert list(labels_in(table).values()) == ["a", "b", "c", "a"]


def test_a_former_name_never_comes_back(open_session, table):
    session = open_session()
    give(session, "reds/0.png", "a")
    other_server = open_session()
    session.rename("a", "b")
    renaming = session.rename("b", "c")
    for number, each in enumerate([session, other_server, open_session()], start=1):
        give(each, f"reds/{number}.png", "a")
        assert each.classes == ["c"]
    assert set(labels_in(table).values()) == {"c"}

    session.edit_classes(add=["a"])  # unless it is asked for
    give(session, "blues/0.png", "a")
    undo(session, renaming)
    assert [labels_in(table)[path] for path in ("blues/0.png", "reds/0.png")] == ["a", "b"]


def test_rejections_kept_labels_and_keys_survive_a_restart(open_session, started):
    session = open_session(classes=["greens", "unused"])
    session.learn()
    rejected = paths(session, "batch", "greens")[0]
    session.label([], ask=[rejected])
    assert paths(session, "doubted") == ["reds/8.png"]
    undo(session, give(session, "reds/8.png", "blues", was=("blues",)))
    assert paths(session, "doubted") == ["reds/8.png"]
    give(session, "reds/8.png", "blues", was=("blues",))

    session = open_session()
    session.learn()
    assert paths(session, "doubted") == [] and rejected not in paths(session, "batch", "greens")
    assert session.queue(1) == [{"path": rejected, "chosen_by": "user", "labels": None}]
    assert session.classes == ["greens", "unused", "blues", "reds"]


def test_a_table_that_is_gone_is_named_and_saved_again_whole(open_session, started, table):
    session, before = open_session(), labels_in(table)
    table.unlink()
    with pytest.raises(TableGoneError):
        give(session, "reds/9.png", "reds")
    assert "is gone" in session.state()["gone"] and not table.exists()
    assert session.restore() and not session.restore()
    give(session, "reds/9.png", "reds")
    assert labels_in(table) == before | {"reds/9.png": "reds"} and not session.state()["gone"]


def test_the_figures_agree_after_a_batch(open_session, started):
    session = open_session()
    session.learn()
    batch = paths(session, "batch", "reds")
    session.label([Change(path=path, labels=["reds"], was=None, chosen_by="grid") for path in batch])
    session.learn()
    state = session.state()
    assert state["expected"]["labels"] == session.counts() and state["in_batches"] == len(batch) > 2
    assert "reds (8)" not in " ".join(state["notes"])
    right = state["labelled"] + state["expected"]["accuracy"] * (60 - state["labelled"])
    assert state["whole_folder"] == pytest.approx(right / 60)
    first = session.listing("labelled", None, 10)
    assert (len(first["items"]), first["total"]) == (10, state["labelled"])
