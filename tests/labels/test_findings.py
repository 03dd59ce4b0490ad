"""Several findings per image, however they are written."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cli_json, noise_images, read, save_image

import augwise
from augwise import InputError
from augwise.labels.findings import findings_cell
from augwise.sources import open_catalog
from augwise.storage.tables import text_cell, write_csv

SETS = [("bars",), ("rows",), ("bars", "dim"), ("dim", "rows"), (), None]
NAMES = ("bars", "dim", "rows")
MATRIX = np.array([[name in found for name in NAMES] for found in SETS[:5]], int)
IMAGES = noise_images(6, 4, 4)


def table(folder, header, rows):
    write_csv(folder / "t.csv", ["path", *header], ([f"images/{i}", *row] for i, row in enumerate(rows)))
    return folder / "t.csv"


def sets_of(images):
    return [images.findings.names(index) for index in range(len(images))]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("Finding Labels", lambda found: "|".join(found) or "No Finding"),
        ("label", lambda found: "; ".join(found) or "no finding"),
        ("label", lambda found: ",".join(found) or "no finding"),
        ("tags", lambda found: " ".join(found) or "no finding"),
        ("label", lambda found: str(list(found))),
        ("label", lambda found: str(np.array(found))),
        ("label", findings_cell),
    ],
)
def test_cells_that_list_findings(tmp_path, header, cell):
    cells = [[cell(found)] for found in SETS[:5]]
    images, _ = read(IMAGES, labels=table(tmp_path, [header], cells))
    assert sets_of(images) == SETS and images.findings.classes == NAMES
    assert [[images.target.name(index)] for index in range(5)] == cells


def test_columns_matrices_and_data_sets_mark_the_same_findings(tmp_path):
    labels = table(tmp_path, ["site", *NAMES], (["x", *row] for row in MATRIX * 1.0))
    assert sets_of(read(IMAGES, labels=labels)[0]) == SETS
    assert read(IMAGES, labels=labels, target="dim")[0].target.classes == ("0", "1")
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=[*MATRIX, [-1] * 3], classes=NAMES)
    assert sets_of(read(tmp_path / "a.npz")[0]) == SETS
    found = cli_json("inspect", tmp_path / "a.npz")
    assert (found["task"], found["class_counts"]) == ("multilabel", {"bars": 2, "dim": 2, "rows": 2})
    assert sets_of(read(list(zip(IMAGES, SETS, strict=True)))[0]) == SETS
    assert sets_of(read(list(zip(IMAGES, torch.tensor(MATRIX) * 1.0, strict=False)))[0])[2:] == [
        ("0", "1"),
        ("1", "2"),
        (),
    ]
    assert open_catalog(tmp_path / "a.npz").subset([3, 5], labelled=True).findings == [SETS[3], None]


def test_one_hot_columns_are_one_label_and_unmarked_rows_need_the_flag(tmp_path):
    rows = [[1, 0, 0], [0, 1, 0], [0, 1, 0], ["", "", ""]]
    found = augwise.inspect(IMAGES, labels=table(tmp_path, ["MEL", "NV", "UNK"], rows))
    assert (found.task, found.class_counts) == ("multiclass", {"MEL": 1, "NV": 2})
    labels = table(tmp_path, ["MEL", "NV", "UNK"], [*rows, [0, 0, 0]])
    with pytest.raises(InputError, match="--read task=multilabel"):
        augwise.inspect(IMAGES, labels=labels)
    assert sets_of(read(IMAGES, labels=labels, read="task=multilabel")[0])[2:5] == [("NV",), None, ()]
    assert read(IMAGES, labels=labels, read={"task": "multiclass"})[0].target.codes.tolist() == [0, 1, 1, -1, -1, -1]


@pytest.mark.parametrize(
    "cells",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["basal cell carcinoma", "squamous cell carcinoma", "nevus"],
        ["mild", "very mild", "severe", "very severe"],
        ["carcinoma, low", "carcinoma, high", "sarcoma, low", "sarcoma, high"],
    ],
)
def test_class_names_with_commas_or_spaces_stay_classes(tmp_path, cells):
    found = augwise.inspect(IMAGES, labels=table(tmp_path, ["label", "a", "b"], ([cell, 1, 1] for cell in cells)))
    assert (found.task, found.classes) == ("multiclass", sorted(cells))


def test_decimal_commas_are_numbers_and_no_lists_of_findings(tmp_path):
    rows = ([cell, 1, 1] for cell in ["1", "1,5", "2", "2,5"])
    assert augwise.inspect(IMAGES, labels=table(tmp_path, ["label", "a", "b"], rows)).task == "number"


def test_a_comma_that_may_mean_either_is_refused(tmp_path):
    with pytest.raises(InputError, match="--read task=multiclass or"):
        read(IMAGES, labels=table(tmp_path, ["label"], [["nevus"], ["nevus, atypical"]]))


@given(st.frozensets(st.sampled_from(["a", "b, c", "d|e", "NA", "No Finding", "[x]", "=1", "é f", "1", "it's"])))
def test_a_written_cell_reads_back(tmp_path_factory, found):
    rows = [[text_cell(findings_cell(each)), "coverage", 1] for each in (found, {"y", "z"})]
    catalog = open_catalog(IMAGES, table(tmp_path_factory.getbasetemp(), ["label", "chosen_by", "round"], rows))
    assert set(catalog.findings[0]) == found and list(catalog.columns) == ["label"]


@pytest.mark.parametrize("options", [{}, {"target": "label"}, {"group": "site"}])
def test_an_empty_label_column_means_no_labels_yet(tmp_path, options):
    labels = table(tmp_path, ["label", "site", "chosen_by"], [["", "x", "random"], ["", "y", "coverage"]])
    found = augwise.inspect(IMAGES, labels=labels, **options)
    assert (found.task, found.columns, found.splits) == ("none", [], {"train": 6})


def test_a_table_without_rows_means_no_labels_yet(tmp_path):
    assert open_catalog(IMAGES, table(tmp_path, ["label", "chosen_by"], [])).columns == {}


@pytest.mark.parametrize("row", ["images/{} {} {} {}", 'images/{},"[{}, {}, {}]"'])
def test_rows_of_marks_need_no_header(tmp_path, row):
    (tmp_path / "t.txt").write_text("\n".join(row.format(index, *marks) for index, marks in enumerate(MATRIX)))
    np.testing.assert_array_equal(read(IMAGES, labels=tmp_path / "t.txt")[0].findings.present[:5], MATRIX)


@pytest.mark.parametrize("names", [["river", "road|rail"], ["[1]", "[2, 3]"], ["0 1", "1 0"], ["(no finding)", "a"]])
def test_the_name_of_a_folder_or_of_a_numbered_class_is_one_class(tmp_path, names):
    for name in names:
        save_image(tmp_path / "folders" / name / "0.png")
    np.savez(tmp_path / "a.npz", images=IMAGES[:2], labels=[0, 1], classes=names)
    for data in ("folders", "a.npz"):
        catalog = open_catalog(tmp_path / data)
        assert (catalog.findings, catalog.columns) == (None, {"label": names})


def test_marks_in_any_notation_are_read_and_a_slip_among_them_is_refused(tmp_path):
    rows = [[f"{mark:.6e}" for mark in row] for row in MATRIX]
    assert open_catalog(IMAGES, table(tmp_path, NAMES, [*rows, ["#REF!"] * 3])).findings == SETS
    with pytest.raises(InputError, match="'dim' also holds maybe"):
        open_catalog(IMAGES, table(tmp_path, NAMES, [*MATRIX, [1, "maybe", 0]]))
