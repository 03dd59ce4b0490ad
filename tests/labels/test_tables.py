"""A table of labels gives the same result however it was saved."""

import unicodedata

import pytest
from support import cli_json, read, refusal, save_image

import augwise
from augwise import InputError
from augwise.sources import open_catalog

ROWS = [
    ["path", "label", "site", "split"],
    ["x/café.png", "bénin", "north", "train"],
    ["x/2.png", "malign, severe", "", "train"],
    ["y/3.png", "", "south", "train"],
    ["y/04.png", "bénin", "south", "test"],
]
EXPECTED = {
    "x/2.png": ("malign, severe", None, "train"),
    "x/café.png": ("bénin", "north", "train"),
    "y/04.png": ("bénin", "south", "test"),
    "y/3.png": (None, "south", "train"),
    "y/5.png": (None, None, "train"),
}


def table(rows=ROWS, delimiter=",", end="\n", cell=str, path=str, header=str):
    rows = [list(map(header, rows[0])), *([path(row[0]), *row[1:]] for row in rows[1:])]
    return "".join(delimiter.join(f'"{c}"' if delimiter in c else cell(c) for c in row) + end for row in rows)


SAVINGS = {
    "clean": table().encode(),
    "semicolons": table(delimiter=";").encode(),
    "tabs in UTF-16": table(delimiter="\t", end="\r\n").encode("utf-16"),
    "UTF-16 without a mark": table().encode("utf-16-be"),
    "BOM and CRLF": table(end="\r\n").encode("utf-8-sig"),
    "CR": table(end="\r").encode(),
    "Windows-1252": table().encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", table()).encode(),
    "a title and empty rows": ("sep=,\nSlides, second batch,,\n,,,\n" + table(end="\n\n") + ",,,\n").encode(),
    "capitals": table(header=str.upper).encode(),
    "padding": table(cell=lambda text: f" {text}\u00a0").encode(),
    "backslashes": table(path=lambda path: ".\\" + path.replace("/", "\\")).encode(),
    "absolute paths": table(path=lambda path: "C:\\Users\\lab\\" + path).encode(),
    "bare names": table(path=lambda path: path[2:]).encode(),
    "stems": table(path=lambda path: path[2:-4].lstrip("0")).encode(),
    "NA": table(cell=lambda text: text or "NA").encode(),
    "row numbers and another order": table([[str(n or ""), *row[::-1]] for n, row in enumerate(ROWS)]).encode(),
}


@pytest.fixture
def data(tmp_path):
    for path in EXPECTED:
        save_image(tmp_path / "data" / path)
    return tmp_path / "data"


def labels(data, content):
    (path := data.parent / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_saving_reads_as_the_clean_file(data, saving):
    images, notices = read(data, labels=labels(data, SAVINGS[saving]))
    assert (list(images.columns), notices) == (["label", "site"], "")
    found = {
        path: (*(column.name(index) for column in images.columns.values()), images.splits[index])
        for index, path in enumerate(images.ids)
    }
    assert found == EXPECTED


def test_the_target_comes_first_and_a_file_needs_no_header(data):
    assert cli_json("inspect", data, "--labels", labels(data, table()), "--target", "Site")["columns"] == [
        "site",
        "label",
    ]
    assert augwise.inspect(data, labels=labels(data, "2.png,1.0\n3.png,1\n5.png,2\n")).class_counts == {"1": 2, "2": 1}


def test_a_row_without_an_image_is_named_or_refused(data):
    path = labels(data, "file,label\ngone.png,a\n2.png,b\n")
    assert (
        "1 of the rows" in (notices := " ".join(augwise.inspect(data, labels=path).notices)) and "gone.png" in notices
    )
    assert "gone.png" in refusal("inspect", data, "--labels", path, "--strict")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\n2.png,a\n", "could be any of x/2.png, y/2.png"),
        ("path,label\n3.png,a\ny/3.png,b\n", "line 3 gives y/3.png the label 'b'"),
        ("path,label,Label\n3.png,a,b\n", "2 columns named 'label'"),
        ("path,label,split\n3.png,a,holdout\n", "Use train, val, test"),
        ("path,label\nother.png,a\n", "paths such as 'x/2.png'"),
        ("", "labels no image"),
        ("PK\x03\x04", "Save its sheet as CSV"),
    ],
)
def test_what_is_ambiguous_is_refused(data, content, message):
    save_image(data / "y/2.png")
    assert message in refusal("inspect", data, "--labels", labels(data, content))


@pytest.fixture
def numbered(tmp_path):
    for name in (*range(1, 7), "image"):
        save_image(tmp_path / "w" / f"{name}.png")

    def labels(content, **options):
        (tmp_path / "t.csv").write_text(content)
        catalog = open_catalog(tmp_path / "w", tmp_path / "t.csv", **options)
        found = zip(catalog.ids, next(iter(catalog.columns.values())), strict=True)
        return {path: label for path, label in found if label}, " ".join(catalog.notices)

    return labels


@pytest.mark.parametrize(
    "content",
    [
        "image,label\n1.png,a\n2.png,b\n",
        "id,image,label\n1,2,b\n2,1,a\n",
        "path,label,most like\n1,a,2.png\n2,b,1.png\n",
        "path,label\nw/1.png,a\nw/2.png,b\nother/3.png,b\n",
        "path,label,confidence,given_label\n1.png,b,0.6,a\n2.png,b,0.9,b\n3.png,a,0.9,\n",
    ],
)
def test_no_label_lands_on_the_wrong_image(numbered, content):
    assert numbered(content)[0] == {"1.png": "a", "2.png": "b"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label,patient\n1.png,a, grade 2,P1\n2.png,b,P2\n", "line 2 has more cells"),
        ('path,label\n1.png,"a\n2.png,b\n3.png,a\n', "a quote before line 4"),
        ("path,label\nx/1.png,a\ny/2.png,b\n", "several folders"),
        ("first,second,label\n1,2,a\n2,1,b\n", "Columns 1 and 2"),
    ],
)
def test_rows_that_would_be_misread_are_refused(numbered, content, message):
    with pytest.raises(InputError, match=message):
        numbered(content)


def test_what_may_not_be_meant_gets_a_notice(numbered):
    content = "path,notes,sex,site,patient\n1.jpg,,f,x,7\n2.png,,m,y,07\n3.png,,m,y,\n"
    notices = numbered(content, group="patient")[1]
    for part in ("1.jpg as 1.png", "07, 7", "empty: notes", "The target is 'sex'", "1 of the labelled images"):
        assert part in notices


def test_a_table_of_groups_leaves_the_folders_labels(folder, tmp_path):
    (tmp_path / "t.csv").write_text("path,patient\nreds/0.png,p\nblues/0.png,q\n")
    catalog = open_catalog(folder, tmp_path / "t.csv", group="patient")
    assert catalog.columns == open_catalog(folder).columns and set(catalog.groups) == {"p", "q", None}


def test_a_table_most_of_whose_rows_name_no_image_is_refused(numbered):
    content = "path,label\n1.png,a\n" + "".join(f"x{n}.png,b\n" for n in range(9))
    with pytest.raises(InputError, match=r"9 of the rows .* x0\.png, x1\.png"):
        numbered(content)
    assert numbered(content, read="paths=loose")[0] == {"1.png": "a"}
    of_a_larger_set = content + "".join(f"{name}.png,a\n" for name in (*range(2, 7), "image"))
    assert len(numbered(of_a_larger_set)[0]) == 7


@pytest.mark.parametrize(
    ("own", "named", "refused"),
    [
        ("train", "test", True),
        ("train/images", "C:/set/val/images", True),
        ("batch1", "batch2", True),
        ("monday", "tuesday", True),
        ("train", "set/Training", False),
        ("photos", "C:/images", False),
    ],
)
def test_a_row_for_another_folder_does_not_label_its_namesake(tmp_path, own, named, refused):
    for folder in (own, "tuesday"):
        save_image(tmp_path / folder / "001.jpg")
    (table := tmp_path / "t.csv").write_text(f"path,label\n{named}/001.jpg,a\n")
    if refused:
        with pytest.raises(InputError, match=f"about another folder: it labels {named}/001.jpg"):
            open_catalog(tmp_path / own, table)
    assert open_catalog(tmp_path / own, table, read="paths=loose" * refused).columns == {"label": ["a"]}


@pytest.mark.parametrize("header", ["scan_file,Score,remark\n", "Second reading,by Ann,\nscan_file,Score,remark\n", ""])
@pytest.mark.parametrize("absent", ["case_1_R2,9,blurred", "0f3a9c,0.5,"])
def test_the_row_of_an_absent_image_is_not_taken_for_the_header(tmp_path, header, absent):
    for name in ("case_2_L1", "case_30_L1"):
        save_image(tmp_path / "scans" / f"{name}.png")
    (tmp_path / "t.csv").write_text(f"{header}{absent}\ncase_2_L1,1,\ncase_30_L1,2,\n")
    catalog = open_catalog(tmp_path / "scans", tmp_path / "t.csv")
    assert catalog.columns == {"score" if header else "label": ["1", "2"]}
    assert any("1 of the rows" in notice for notice in catalog.notices)
