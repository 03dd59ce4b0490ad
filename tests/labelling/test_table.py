"""What the table holds after labelling, as Python's csv module and augwise's other commands read it."""

import csv
import io

import pytest
from support import read

from augwise import AugwiseError, InputError
from augwise.labelling.session import Change


def give(session, path, *names, was=None, chosen_by="user"):
    return session.label([Change(path=path, labels=names, was=was, chosen_by=chosen_by)])


def undo(session, request):
    session.label(**request["body"] | {"changes": [Change(**change) for change in request["body"]["changes"]]})


def rows(table, encoding="utf-8", **options):
    return list(csv.reader(io.StringIO(table.read_bytes().decode(encoding), newline=""), **options))


def labels_read(folder, table):
    images, _ = read(folder, labels=table)
    names = images.findings.names if images.findings else images.target.name
    return {path: names(index) for index, path in enumerate(images.ids) if names(index) is not None}


@pytest.mark.parametrize("start", [None, "", "path,label,chosen_by\n"])
def test_a_table_is_made_and_every_name_reads_back(open_session, folder, table, start):
    if start is not None:
        table.write_text(start)
    session, _ = open_session()
    names = {"reds/0.png": "=1+1", "reds/1.png": 'say "é", twice', "blues/0.png": "<b>"}
    for path, name in names.items():
        give(session, path, name)
    assert rows(table)[:2] == [["path", "label", "chosen_by"], ["reds/0.png", "'=1+1", "user"]]
    assert labels_read(folder, table) == names
    assert open_session()[0].counts() == dict.fromkeys(names.values(), 1)


@pytest.mark.parametrize("name", ["", "NA", "a|b", "[1]"])
def test_a_name_that_would_not_read_back_is_refused(open_session, table, name):
    with pytest.raises(InputError, match="another name"):
        give(open_session()[0], "reds/0.png", name)
    assert not table.exists()


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ";"), ("cp1252", ";"), ("utf-16", "\t")])
def test_a_spreadsheets_export_keeps_every_other_cell(open_session, folder, table, encoding, delimiter):
    before = [
        ["Batch 7"],
        ["Note", "File", "Label", "", "Patient"],
        [" trübe; sehr ", "reds\\0.png", "rot", "x", "007"],
        ["two\nlines", "reds/1", "", "", "=A1"],
        [],
        ["gone", "absent.png", "rot", "", "1,0"],
    ]
    with table.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(before)
    table.chmod(0o600)
    session, _ = open_session(group="patient")
    give(session, "reds/1.png", "ROT")
    give(session, "blues/0.png", "blau", chosen_by="grid")
    assert rows(table, "utf-8-sig", delimiter=delimiter) == [
        before[0],
        [*before[1], "chosen_by"],
        [*before[2], ""],
        ["two\nlines", "reds/1", "rot", "", "=A1", "user"],
        [],
        [*before[5], ""],
        ["", "blues/0.png", "blau", "", "", "grid"],
    ]
    assert table.read_bytes().startswith(b"\xef\xbb\xbf") and table.stat().st_mode & 0o777 == 0o600
    assert labels_read(folder, table) == {"reds/0.png": "rot", "reds/1.png": "rot", "blues/0.png": "blau"}


@pytest.mark.parametrize(
    ("text", "header", "earlier"),
    [
        ("reds/0.png,a\n", "path,label", {"reds/0.png": "a"}),
        ("path,site\nreds/0.png,north\n", "path,site,label", {}),
        ("path,diagnosis\nreds/0.png,a\n", "path,diagnosis", {"reds/0.png": "a"}),
        ("path,a,b\nreds/0.png,1,0\nreds/1.png,0,1\n", "path,a,b,label", {"reds/0.png": "a", "reds/1.png": "b"}),
        ("path,label,confidence,given_label\nreds/0.png,b,0.5,a\n", "path,label,confidence,given_label", None),
    ],
)
def test_labels_go_to_the_column_that_other_commands_read(open_session, folder, table, text, header, earlier):
    table.write_text(text)
    give(open_session()[0], "blues/0.png", "b")
    assert ",".join(rows(table)[0]) == header + ",chosen_by"
    assert labels_read(folder, table) == ({"reds/0.png": "a"} if earlier is None else earlier) | {"blues/0.png": "b"}


def test_suggested_rows_come_first_and_keep_how_they_were_chosen(open_session, table):
    table.write_text("path,label,chosen_by\nreds/3.png,,coverage\nreds/0.png,a,random\nblues/2.png,,random\n")
    session, _ = open_session()
    session.learn()
    assert [item["path"] for item in session.queue(2)] == ["reds/3.png", "blues/2.png"]
    give(session, "reds/3.png", "a", chosen_by="grid")
    give(session, "reds/0.png", "b", was=("a",))
    assert rows(table)[1:3] == [["reds/3.png", "a", "coverage"], ["reds/0.png", "b", "random"]]


def test_findings_of_any_separator_are_kept_and_none_is_a_label(open_session, folder, table):
    table.write_text("path,labels\nreds/0.png,a;b\nreds/1.png,a\nreds/2.png,b;c\nreds/3.png,c;a\n")
    session, _ = open_session()
    give(session, "blues/0.png", "c", "b")
    give(session, "blues/1.png")
    expected = {"reds/0": "ab", "reds/1": "a", "reds/2": "bc", "reds/3": "ac", "blues/0": "bc", "blues/1": ""}
    assert labels_read(folder, table) == {f"{path}.png": tuple(names) for path, names in expected.items()}


def test_a_merge_and_a_batch_are_undone_exactly(open_session, table):
    table.write_bytes(before := b"path,label,chosen_by\r\nreds/0.png,a,random\r\nblues/0.png,b,\r\n")
    session, _ = open_session()
    batch, merge = give(session, "reds/1.png", "a", chosen_by="grid"), session.rename("a", "b")
    assert session.counts() == {"b": 3}
    undo(session, merge)
    undo(session, batch)
    assert table.read_bytes() == before and session.classes == ["a", "b"]
    session.rename("a", "A")
    assert rows(table)[1][1] == "A"


def test_what_another_program_wrote_meanwhile_is_kept(open_session, table):
    first, second = open_session()[0], open_session()[0]
    give(first, "reds/0.png", "a")
    give(second, "blues/0.png", "b")
    table.write_text(table.read_text() + "greens/0.png,c,\n")
    give(first, "reds/1.png", "a")
    with pytest.raises(InputError, match="labelled a elsewhere"):
        give(second, "reds/1.png", "b")
    assert [row[1] for row in rows(table)[1:]] == ["a", "b", "c", "a"]


def test_a_label_that_could_not_be_written_counts_nowhere(open_session, table, monkeypatch):
    session, _ = open_session()
    give(session, "reds/0.png", "a")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(AugwiseError, match="No space"):
        patch.setattr("os.fsync", full_disk)
        give(session, "reds/1.png", "lost")
    give(session, "reds/2.png", "a")
    assert [row[0] for row in rows(table)[1:]] == ["reds/0.png", "reds/2.png"] and session.counts() == {"a": 2}
