"""Labels as other programs export them."""

import json
from datetime import date

import openpyxl
import pytest
from support import save_image

from augwise import InputError
from augwise.sources import open_catalog
from augwise.storage.tables import write_csv

EXPECTED = {"1.png": "red fox", "2.png": "hen", "my photo (3).png": "hen"}
UPLOADS = ["/data/upload/3/495ea190-1.png", "/data/local-files/?d=set/2.png", "/data/upload/3/c6ed64ec-my_photo_3.png"]
TASKS = list(enumerate(zip(UPLOADS, EXPECTED.values(), strict=True), 2))


def annotation(label, **fields):
    return {"result": [{"from_name": "animal", "value": {"choices": [label]}}], **fields}


FILES = {
    "studio.csv": "annotation_id,annotator,choice,id,image,lead_time\n"
    + "".join(f"{n},1,{label},{n},{link},2.1\n" for n, (link, label) in TASKS),
    "studio.json": json.dumps(
        [
            {"id": n, "data": {"image": link}, "annotations": [annotation("x", was_cancelled=True), annotation(label)]}
            for n, (link, label) in TASKS
        ]
    ),
    "studio-min.json": json.dumps(
        [{"image": link, "id": n, "choice": label, "annotator": 1, "annotation_id": n} for n, (link, label) in TASKS]
    ),
    "links.csv": "image,label\n" + "".join(f"s3://b/{p.replace(' ', '%20')}?k=1,{c}\n" for p, c in EXPECTED.items()),
    "list.txt": "".join(f"{path}  {label}\r\n" for path, label in EXPECTED.items()),
    "titled.txt": "file label\n" + "".join(f'{path} "{label}"\n' for path, label in EXPECTED.items()),
    "lines.jsonl": "".join(
        json.dumps({"file_name": path, "label": [label]}) + "\n" for path, label in EXPECTED.items()
    ),
    "mapping.json": json.dumps(EXPECTED, indent=1),
}


@pytest.fixture
def labels_in(tmp_path):
    for name in EXPECTED:
        save_image(tmp_path / "set" / name)

    def labels(*names):
        catalog = open_catalog(tmp_path / "set", [tmp_path / name for name in names])
        (column,) = catalog.columns.values()
        return dict(zip(catalog.ids, column, strict=True)), catalog

    return labels


@pytest.mark.parametrize("name", FILES)
def test_each_export_gives_its_labels(tmp_path, labels_in, name):
    (tmp_path / name).write_text(FILES[name])
    assert labels_in(name)[0] == EXPECTED


def test_a_workbook_is_read_from_the_sheet_that_names_the_images(tmp_path, labels_in):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "none"])
    sheet = book.create_sheet()
    for row in (["Batch 2"], [], ["File", "Label"], [1, "red fox"], [2.0, "hen"], ["my photo (3)", " hen "]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert labels_in("a.xlsx")[0] == EXPECTED


def test_several_files_are_joined_and_their_names_give_the_splits(tmp_path, labels_in):
    (tmp_path / "train.csv").write_text("path,label\n1.png,red fox\n2.png,hen\n")
    (tmp_path / "test.txt").write_text("my photo (3).png hen\n")
    found, catalog = labels_in("train.csv", "test.txt")
    assert found == EXPECTED and catalog.splits == ["train", "train", "test"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("label", ["é", "Größe", "±5 µm €", "ñandú", "plain", "ab"])
def test_short_texts_keep_their_letters(tmp_path, labels_in, encoding, label):
    (tmp_path / "a.csv").write_bytes(f"1.png,{label}\n".encode(encoding))
    assert labels_in("a.csv")[0]["1.png"] == label


def test_utf_8_is_never_taken_for_windows_1252(tmp_path, labels_in):
    (tmp_path / "a.csv").write_bytes("path,label\n1.png,≥5\n2.png,✓\n".encode())
    assert list(labels_in("a.csv")[0].values()) == ["≥5", "✓", None]


@pytest.mark.parametrize("name", ["export.csv", "export.json"])
def test_the_answers_to_augwises_own_tasks_join_the_labels_so_far(tmp_path, labels_in, name):
    """Laid out as Label Studio 1.23 exports them."""
    answers = {"2.png": ["hen", "red fox"], "my photo (3).png": ["(no finding)"]}
    data = {
        path: {"image": "/data/local-files/?d=set/" + path, "path": path, "chosen_by": "random"} for path in answers
    }
    tasks = [
        {"data": data[path], "annotations": [{"result": [{"from_name": "choice", "value": {"choices": names}}]}]}
        for path, names in answers.items()
    ]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    cells = [json.dumps({"choices": answers["2.png"]}), "(no finding)"]
    rows = ([1, 1, cell, *fields.values()] for cell, fields in zip(cells, data.values(), strict=True))
    write_csv(tmp_path / "export.csv", ["annotation_id", "annotator", "choice", "image", "path", "chosen_by"], rows)
    (tmp_path / "so-far.csv").write_text("path,label\n1.png,red fox\n")
    catalog = labels_in("so-far.csv", name)[1]
    assert catalog.findings == [("red fox",), ("hen", "red fox"), ()] and catalog.chosen_by == ["", "random", "random"]


def table_of(tmp_path, stems, rows):
    for stem in stems:
        save_image(tmp_path / "d" / f"{stem}.png")
    write_csv(tmp_path / "t.csv", ["id", "label", "patient"], rows)
    return tmp_path / "d", tmp_path / "t.csv"


def test_names_that_a_workbook_keeps_as_dates_find_their_images(tmp_path):
    data, _ = table_of(tmp_path, ["2024-03-01", "2024-3-2"], [])
    book = openpyxl.Workbook()
    for row in (["id", "label"], [date(2024, 3, 1), "a"], [date(2024, 3, 2), "b"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert open_catalog(data, tmp_path / "t.xlsx").columns == {"label": ["a", "b"]}


@pytest.mark.parametrize(
    ("stem", "cell", "cause"),
    [
        ("202403936333", "2.02404E+11", "has rounded long ids"),
        ("202403936333", "2,02404E+11", "has rounded long ids"),
        ("2024-03-01", "3/1/2024", "into dates"),
        ("3-12", "12-Mar", "into dates"),
    ],
)
def test_ids_that_a_spreadsheet_spoilt_are_named_as_the_cause(tmp_path, stem, cell, cause):
    with pytest.raises(InputError, match=cause):
        open_catalog(*table_of(tmp_path, [stem, "x"], [[cell, "a"]]))
    assert cause in " ".join(open_catalog(*table_of(tmp_path, [], [[cell, "a"], ["x", "b"]])).notices)


@pytest.mark.parametrize("group", [None, "patient"])
def test_rounded_groups_are_refused(tmp_path, group):
    given = table_of(tmp_path, range(4), [[n, "ab"[n % 2], "2.02404E+11"] for n in range(4)])
    with pytest.raises(InputError, match=r"'patient' .* has rounded long ids"):
        open_catalog(*given, group=group)
    assert open_catalog(*given, group="none").target_name == "label"


def test_odd_names_are_found_in_a_table_that_another_program_wrote(tmp_path):
    stems = [" a", "7", "b\nc", "d\re"]
    rows = [[" a.png", "w"], ["7.0", "x"], ["b\nc.png", "y"], ["d\re.png", "z"]]
    assert open_catalog(*table_of(tmp_path, stems, rows)).columns == {"label": list("wxyz")}


def test_several_targets_are_refused(tmp_path):
    with pytest.raises(InputError, match="each name one column"):
        open_catalog(*table_of(tmp_path, ["x"], [["x", "a", "p"]]), target=["label", "patient"])
