"""What the editable table holds after labelling, as Python's csv module and the reader of labels see it."""

import csv
import io
import random
import shutil
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import noise_images

import augwise
from augwise import AugwiseError, InputError
from augwise.labels.findings import label_cell
from augwise.labels.spelling import class_name
from augwise.labels.table import LabelRow, LabelTable, TableGoneError
from augwise.sources import open_catalog
from augwise.storage.tables import write_csv

IMAGES = noise_images(12, 4, 4)
AWKWARD = [
    *("small crack", "large dent", "crack", "hairline", "crack, hairline", "River", "Forest", "River Forest"),
    *("River, urban", "a;b", "a", "A", "b", "a|b", "1", "1.0", "1,0", "01", "0 1", "[1]", "[0, 1]", '["a"]', "{x}"),
    *("=1+1", "'=1+1", "-1", "@home", 'say "é"', "it's", "NA", "null", "(no finding)", "No Finding", "no_label"),
    *("bars", "BARS", "\uff42\uff41\uff52\uff53", "café", "cafe\u0301", "裂纹", "≥5", "two  spaces", "path", "a\\b"),
]
TYPED = st.text(min_size=1, max_size=6).filter(lambda name: name.isprintable() and name.strip())
NAMES = st.sampled_from(AWKWARD) | TYPED.map(lambda name: class_name(name, ()))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


def opened(path, data=IMAGES, target=None, multilabel=False, **options):
    read = {"task": "multilabel"} if multilabel else None
    return LabelTable.open(path, partial(open_catalog, data, read=read, **options), target, multilabel)


def give(table, image, *names, chosen_by="user"):
    table.write({image: LabelRow(names, chosen_by)})


def rows(path, encoding="utf-8", **options):
    return list(csv.reader(io.StringIO(path.read_bytes().decode(encoding), newline=""), **options))


def labels_read(path, data=IMAGES, **options):
    catalog = open_catalog(data, path, **options)
    names = catalog.findings or [name and (name,) for name in next(iter(catalog.columns.values()))]
    return {image: found for image, found in zip(catalog.ids, names, strict=True) if found is not None}


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.lists(NAMES, max_size=3, unique=True), min_size=1, max_size=9), st.booleans())
@example([["small crack"], ["large dent"], ["crack, hairline"], ["crack"], ["hairline"]], True)
@example([["Forest"], ["River"], ["River Forest"], ["River, urban"], ["1.0"], ["1"]], False)
@example([["bars"]] * 5 + [["BARS"], ["no_label"], ["NA"]], False)
@example([["a", "b"], ["a|b"], ["(no finding)"], []], True)
@example([[".BMP"], ["2.png"], ["0.png"], ["path"]], False)
@example([["path"], ["2.png"], ["0.png"]], False)
def test_what_augwise_wrote_reads_back_exactly(tmp_path_factory, sets, multilabel):
    folder = tmp_path_factory.mktemp("table")
    sets = [tuple(sorted(names)) if multilabel else (*names, "x")[:1] for names in sets]
    labels = {f"images/{index}": names for index, names in enumerate(sets)}
    for image, names in labels.items():  # with a restart before each, and the flag only at first
        give(opened(folder / "t.csv", multilabel=multilabel and image == "images/0"), image, *names, chosen_by="random")
    assert [row[1] for row in rows(folder / "t.csv")[1:]] == [label_cell(names, multilabel) for names in sets]
    assert labels_read(folder / "t.csv") == labels
    catalog = open_catalog(IMAGES, folder / "t.csv")
    assert (catalog.findings is not None) == multilabel

    LabelTable.copy_of(catalog, folder / "t.csv", folder / "next.csv").ask({"images/11": "coverage"})
    assert labels_read(folder / "next.csv") == labels
    assert opened(folder / "next.csv").waiting() == {"images/11": "coverage"}

    classes = sorted({name for names in sets for name in names})
    header = ["path", "label", "confidence", "given_label", *(f"p_{name}" for name in classes)]
    guess = label_cell(() if multilabel else (classes[0],), multilabel)
    probabilities = [0.01 if multilabel else float(place == 0) for place in range(len(classes))]
    cells = ([image, guess, 1, label_cell(names, multilabel), *probabilities] for image, names in labels.items())
    write_csv(folder / "predictions.csv", header, cells)
    assert labels_read(folder / "predictions.csv") == labels


@pytest.mark.parametrize(
    ("seed", "multilabel"),
    [pytest.param(seed, bool(seed % 2), marks=[pytest.mark.slow] * (seed > 1)) for seed in range(8)],
)
def test_every_verb_hands_the_labels_on_unchanged(trained, folder, tmp_path, seed, multilabel):
    draw = random.Random(seed)
    classes = ["River", "Forest", "River Forest", "River, urban", "1.0"] if seed < 2 else draw.sample(AWKWARD, 6)
    images = draw.sample(open_catalog(folder).ids, 4 * len(classes))
    labels = {image: (classes[n % len(classes)],) for n, image in enumerate(images)}
    if multilabel:
        labels |= {image: tuple(sorted(draw.sample(classes, draw.choice([0, 2])))) for image in images[:4]}
    table = opened(tmp_path / "labels.csv", folder, multilabel=multilabel)
    table.write({image: LabelRow(names, "random") for image, names in labels.items()})

    augwise.suggest(trained.out, folder, tmp_path / "next.csv", labels=table.path, count=3, quiet=True)
    augwise.predict(trained.out, folder, tmp_path / "out.csv", fit=tmp_path / "next.csv", robust="none", quiet=True)
    for name in ("next.csv", "out.csv"):
        assert labels_read(tmp_path / name, folder) == labels
    found = augwise.inspect(folder, labels=tmp_path / "out.csv", quiet=True)
    assert (found.task == "multilabel", set(found.classes)) == (multilabel, set(classes))

    header, *body = rows(tmp_path / "out.csv")
    wrong = next(row for row in body if row[0] not in labels)
    right = next((name,) for name in classes if label_cell((name,), multilabel) != wrong[1])
    wrong[1] = label_cell(right, multilabel)
    write_csv(tmp_path / "out.csv", header, body)
    assert labels_read(tmp_path / "out.csv", folder) == labels | {wrong[0]: right}


def test_predictions_keep_their_groups(path):
    path.write_text("path,label,confidence,given_label,predicted,unsure,site\nimages/0,a,1,a,a,yes,north\n")
    catalog = open_catalog(IMAGES, path, group="site")
    assert (list(catalog.columns), catalog.groups[0]) == (["label"], "north")


@pytest.mark.parametrize("chosen_by", ["user", "random"])
@pytest.mark.parametrize(
    ("cells", "read"),
    [
        (["River", "Forest", "River Forest", "River, urban", "1.0"], None),
        (["small crack", "large dent", "large crack", "crack, hairline"], "task=multilabel"),
    ],
)
def test_a_table_without_its_companion_is_not_split(path, cells, read, chosen_by):
    """As the first releases wrote it, or copied by itself."""
    if read and chosen_by == "random":
        cells = cells[:3]  # that comma may have been typed into a table from `suggest`
    write_csv(path, ["path", "label", "chosen_by"], ([f"images/{n}", c, chosen_by] for n, c in enumerate(cells)))
    assert list(labels_read(path, read=read).values()) == [(cell,) for cell in cells]


def test_findings_typed_into_a_suggested_table_are_findings(path):
    cells = ["a; b", "a", "b; c", "c; a"]
    write_csv(path, ["path", "label", "chosen_by"], ([f"images/{n}", c, "random"] for n, c in enumerate(cells)))
    assert list(labels_read(path).values()) == [("a", "b"), ("a",), ("b", "c"), ("a", "c")]
    give(opened(path), "images/5", "c", "b")
    with path.open("a") as file:
        file.write("images/6,c; d,\n")
    assert list(labels_read(path).values())[-3:] == [("a", "c"), ("b", "c"), ("c", "d")]


def test_a_companion_that_outlived_its_table_is_not_believed(path):
    table = opened(path, multilabel=True)
    give(table, "images/0", "a")
    table.save_notes({"kept": ["images/0"]})
    assert opened(path).notes == {"kept": ["images/0"]}
    path.write_text("path,label,chosen_by\nimages/0,x,user\n")
    assert open_catalog(IMAGES, path).findings is None and not opened(path).multilabel
    path.unlink()
    give(opened(path), "images/0", "a")
    assert opened(path).notes == {} and open_catalog(IMAGES, path).findings is None


def test_a_new_class_does_not_capture_old_cells(path):
    path.write_text("path,label\nimages/0,NA\nimages/1,1.0\n")
    table = opened(path)
    give(table, "images/2", "NA")
    give(table, "images/3", "1.0")
    assert labels_read(path) == {"images/1": ("1",), "images/2": ("NA",), "images/3": ("1.0",)}


@pytest.mark.parametrize("start", ["", "path\n", "path,label,chosen_by\n", "note;path\n"])
def test_a_table_that_nobody_has_begun_is_filled(path, start):
    path.write_text(start)
    give(opened(path), "images/0", "=1+1")
    assert labels_read(path) == {"images/0": ("=1+1",)} and "'=1+1" in path.read_text()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_rows_that_do_not_change_keep_their_bytes(path, ending):
    lines = ["path,label,note,chosen_by", '"images/0", a ,"cafe\u0301",', "", "images/1,,  e\u0301 ,"]
    path.write_bytes("".join(line + ending for line in lines).encode())
    table = opened(path)
    give(table, "images/1", "b")
    give(table, "images/2", "b")
    lines[3:] = ["images/1,b,  e\u0301 ,user", "images/2,b,,user"]
    assert path.read_bytes() == "".join(line + ending for line in lines).encode()


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ";"), ("cp1252", ";"), ("utf-16", "\t")])
def test_a_spreadsheets_export_keeps_every_other_cell(folder, path, encoding, delimiter):
    before = [
        ["Batch 7"],
        ["Note", "File", "Label", "", "Patient"],
        [" trübe; sehr ", "reds\\0.png", "rot", "x", "007"],
        ["two\nlines", "reds/1", "", "", "=A1"],
        [],
        ["gone", "absent.png", "rot", "", "1,0"],
    ]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(before)
    path.chmod(0o600)
    table = opened(path, folder, group="patient")
    give(table, "reds/1.png", "rot")
    give(table, "blues/0.png", "blau", chosen_by="grid")
    assert rows(path, "utf-8-sig", delimiter=delimiter) == [
        before[0],
        [*before[1], "chosen_by"],
        [*before[2], ""],
        ["two\nlines", "reds/1", "rot", "", "=A1", "user"],
        [],
        [*before[5], ""],
        ["", "blues/0.png", "blau", "", "", "grid"],
    ]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") and path.stat().st_mode & 0o777 == 0o600
    assert labels_read(path, folder) == {"reds/0.png": ("rot",), "reds/1.png": ("rot",), "blues/0.png": ("blau",)}


@pytest.mark.parametrize(
    ("text", "target", "header", "earlier"),
    [
        ("images/0,a\n", None, "path,label", "a"),
        ("path,Class\nimages/0,a\n", None, "path,Class", "a"),
        ("path,site\nimages/0,north\n", None, "path,site,label", ""),
        ("path,scan_category\nimages/0,CT\n", None, "path,scan_category,label", ""),
        ("path,category\nimages/0,a\n", None, "path,category,label", "a"),
        ("path,diagnosis\nimages/0,a\n", None, "path,diagnosis,label", "a"),
        ("path,diagnosis\nimages/0,a\n", "Diagnosis", "path,diagnosis", "a"),
        ("path,a,b\nimages/0,1,0\nimages/1,0,1\n", None, "path,a,b,label", "ab"),
        ("path,label,confidence,given_label\nimages/0,b,0.5,a\n", None, "path,label,confidence,given_label", "a"),
    ],
)
def test_labels_go_to_a_column_that_is_named_and_that_other_commands_read(path, text, target, header, earlier):
    path.write_text(text)
    table = opened(path, target=target)
    assert f"column '{table.column}'" in table.notices[0]
    give(table, "images/5", "b")
    assert ",".join(rows(path)[0]) == header + ",chosen_by"
    assert text.splitlines()[-1] + "," in path.read_text()
    assert labels_read(path) == {f"images/{n}": (name,) for n, name in enumerate(earlier)} | {"images/5": ("b",)}


@pytest.mark.parametrize(
    "name", [" a.png", "a\nb.png", "a\rb.png", "\u00a0a.png", "\u200ba.png", " in/a.png", "=a.png"]
)
def test_an_odd_file_name_reads_back_exactly(tmp_path, path, name):
    for each in (name, "a.png", "b.png"):
        (file := tmp_path / "images" / each).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(file)
    give(opened(path, tmp_path / "images"), name, "odd")
    give(opened(path, tmp_path / "images"), "b.png", "plain")
    assert labels_read(path, tmp_path / "images") == {name: ("odd",), "b.png": ("plain",)}


def test_findings_of_any_separator_are_kept_and_none_is_a_label(path):
    path.write_text("path,label\nimages/0,a;b\nimages/1,a\nimages/2,b;c\ngone.png,c;a\nimages/3,c;a\n")
    give(opened(path), "images/4")
    assert [row[1] for row in rows(path)[1:]] == ["a|b", "a", "b|c", "a|c", "a|c", "(no finding)"]


def test_a_rejected_image_still_waits_after_a_restart(path):
    opened(path).write({"images/0": LabelRow(("a",), "grid"), "images/1": LabelRow(None, "user")})
    assert opened(path).waiting() == {"images/1": "user"}


def test_what_another_program_wrote_meanwhile_is_kept(path):
    first, second = opened(path), opened(path)
    give(first, "images/0", "a")
    give(second, "images/1", "b")
    path.write_text(path.read_text() + "images/2,c,\n")
    give(first, "images/3", "a")
    assert [row[1] for row in rows(path)[1:]] == ["a", "b", "c", "a"]


def test_a_table_that_is_gone_is_noticed_and_can_be_saved_again(path, tmp_path):
    table = opened(path)
    give(table, "images/0", "a")
    shutil.move(path, tmp_path / "moved.csv")
    with pytest.raises(TableGoneError, match="is gone"):
        give(table, "images/1", "b")
    assert not path.exists()
    table.save()
    give(table, "images/1", "b")
    assert labels_read(path) == {"images/0": ("a",), "images/1": ("b",)}


def test_a_label_that_could_not_be_written_counts_nowhere(path, monkeypatch):
    table = opened(path)
    give(table, "images/0", "a")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(AugwiseError, match="No space"):
        patch.setattr("os.fsync", full_disk)
        give(table, "images/1", "a")
    give(table, "images/2", "a")
    assert [row[0] for row in rows(path)[1:]] == list(table.entries) == ["images/0", "images/2"]


@pytest.mark.parametrize("name", ["", " ", "a\0b"])
def test_a_name_that_cannot_be_seen_is_refused(name):
    with pytest.raises(InputError, match="another name"):
        class_name(name, ())


PREDICTIONS = "path,label,confidence,given_label,p_a,p_b\nimages/0,{},0.9,b,0.9,0.1\nimages/1,{},0.8,,0.2,0.8\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PREDICTIONS.format("a", "b"), {"images/0": ("b",)}),
        (PREDICTIONS.format("a", "a"), {"images/0": ("b",), "images/1": ("a",)}),
        (PREDICTIONS.format("new", ""), {"images/0": ("new",)}),
        (PREDICTIONS.format("a", "a") + "Total,,1.7,,1.1,0.9\n", {"images/0": ("b",), "images/1": ("a",)}),
        # Under a threshold, the label need not be the likeliest class.
        ("path,label,confidence,given_label,p_a,p_b,predicted\nimages/0,b,.3,,.7,.3,b\nimages/1,a,.3,,.7,.3,b\n", None),
    ],
)
def test_a_correction_typed_into_predictions_is_used(path, text, expected):
    path.write_text(text)
    assert labels_read(path) == (expected or {"images/1": ("a",)})
    give(opened(path), "images/1", "c")
    assert labels_read(path)["images/1"] == ("c",)


def test_predictions_whose_corrections_cannot_be_told_are_refused(path):
    path.write_text("path,label,confidence,given_label,p_a\nimages/0,a,0.9,,0.9\nimages/1,b,0.8,,0.2\n")
    with pytest.raises(InputError, match="Copy the corrections to given_label"):
        labels_read(path)
