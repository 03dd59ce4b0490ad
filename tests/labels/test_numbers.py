import csv

import pytest
from support import save_image

from augwise.errors import InputError
from augwise.labels.numbers import Asked
from augwise.sources import open_catalog


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("numbers")
    for index in range(40):
        save_image(root / "images" / f"{index:02}.png")
    return root / "images"


@pytest.fixture
def read(images, tmp_path):
    def read(cells, task="auto", header="label", delimiter=","):
        with (table := tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            rows = [(f"{index:02}.png", cell) for index, cell in enumerate(cells)]
            csv.writer(file, delimiter=delimiter).writerows([("path", header), *rows])
        return open_catalog(images, table, task=Asked.parse(task))

    return read


def values_of(catalog, count):
    return [name and catalog.scale.value_of(name) for name in catalog.columns[catalog.target_name][:count]]


def codes(catalog):
    return [notice.code for notice in catalog.notices]


@pytest.mark.parametrize(
    ("cells", "values", "unit"),
    [
        (["1.28", "0.5", "", "3", "NA", "-", "1e-2"], [1.28, 0.5, None, 3, None, None, 0.01], ""),
        (["1,28", "0,5", "3", "1,234", "1.234,5"], [1.28, 0.5, 3, 1.234, 1234.5], ""),
        (["1,234.5", "2,000", "0.5", "1 500"], [1234.5, 2000, 0.5, 1500], ""),
        (["1.5 mm²", "2mm2", "3,5", "\N{MINUS SIGN}4 mm^2"], [1.5, 2, 3.5, -4], "mm2"),
        (["12.5%", "3 %", "40"], [12.5, 3, 40], "%"),
    ],
)
def test_numbers_are_read_as_people_type_them(read, cells, values, unit):
    catalog = read(cells, delimiter=";")
    assert values_of(catalog, len(cells)) == values and catalog.scale.unit == unit
    assert catalog.findings is None and "read-as-number" in codes(catalog)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "3.5", "4.5", "about 5"], "not numbers: 'about 5' for 04.png"),
        (["1.5", "2.5", "3.5", "4.5", "<0.1"], "not numbers: '<0.1' for 04.png"),
        (["1.5 mm", "2.5 mm", "3.5 mm", "4.5 mm", "3 cm"], "not in mm, as the others are: '3 cm' for 04.png"),
        (["950", "1,234", "12"], "decimals or thousands: '1,234' for 01.png"),
    ],
)
def test_a_cell_that_is_unclear_is_refused_by_its_row(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


def test_whole_numbers_stay_classes_unless_they_are_plainly_measured(read):
    severity = read([index % 5 for index in range(40)], header="severity")
    assert severity.scale is None and "--task grade" in " ".join(severity.notices)
    twenty = [index % 20 for index in range(40)]
    for cells, header in ((twenty, "breed"), ([100 * each for each in twenty], "label"), (range(40), "label")):
        assert read(cells, header=header).scale is None
    for cells, header in ((twenty, "count"), ([index**2 for index in range(40)], "label"), (range(40), "ripeness")):
        assert values_of(read(cells, header=header), 40) == list(cells)
    assert read(["1.5", "2.5", "3.5"], "classes").scale is None
    assert read(["0", "1", "2", "0,1", "1,2", "0,2", "0,1,2"]).findings is not None


@pytest.mark.parametrize(
    ("cells", "task", "grades"),
    [
        (["2", "0", "4", "2.0"], "grade", {"0": 0, "2": 2, "4": 4}),
        (["severe", "mild", "Mild", "healthy"], "grade", {"healthy": 0, "Mild": 1, "severe": 2}),
        (["stage IV", "stage I", "stage II"], "grade", {"stage I": 1, "stage II": 2, "stage IV": 4}),
        (["3+", "0", "1+"], "grade", {"0": 0, "1+": 1, "3+": 3}),
        (["Ripe", "green"], "grade=green, turning, ripe", {"green": 0, "turning": 1, "ripe": 2}),
    ],
)
def test_grades_find_their_order(read, cells, task, grades):
    assert list(read(cells, task).scale.grades.items()) == list(grades.items())


def test_grades_of_no_known_order_are_refused(read):
    assert "read-as-unordered" in codes(read(["mild", "severe", "none"]))
    with pytest.raises(InputError, match="--task grade=none,mild,severe"):
        read(["ripe", "green"], "grade")
    with pytest.raises(InputError, match=r"none of the grades green, ripe: 'rotten' for 02\.png"):
        read(["ripe", "green", "rotten"], "grade=green,ripe")
    with pytest.raises(InputError, match="Give classes, findings, number or grade"):
        Asked.parse("regression")


def test_a_grade_has_its_commonest_spelling(read):
    catalog = read(["mild", "MILD", "mild", "Severe", "severe", "Severe"], "grade")
    assert catalog.scale.grades == {"mild": 0, "Severe": 1}
    assert values_of(catalog, 6) == [0, 0, 0, 1, 1, 1]
