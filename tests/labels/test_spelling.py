"""A stray spelling joins its class, and a name for "no label" is none."""

from collections import Counter

import pytest
from support import noise_images, save_image

import augwise
from augwise.labels.spelling import with_known_spellings
from augwise.sources import open_catalog
from augwise.storage.tables import write_csv

WIDE = "\uff42\uff41\uff52\uff53"


def classes(tmp_path, counts, **options):
    cells = list(Counter(counts).elements())
    write_csv(tmp_path / "t.csv", ["path", "label"], ([f"images/{n}", cell] for n, cell in enumerate(cells)))
    catalog = open_catalog(noise_images(len(cells), 2, 2), tmp_path / "t.csv", **options)
    return Counter(catalog.columns["label"]), " ".join(catalog.notices)


@pytest.mark.parametrize("stray", ["BARS", "Bars", WIDE])
def test_a_stray_spelling_joins_its_class(tmp_path, stray):
    counts = {"bars": 5, stray: 1, "rows": 6}
    found, notices = classes(tmp_path, counts)
    assert found == {"bars": 6, "rows": 6} and f"'{stray}' as 'bars'" in notices
    for read in ("spelling=exact", "rules=0.1"):
        assert classes(tmp_path, counts, read=read)[0] == counts


@pytest.mark.parametrize("counts", [{"A": 9, "a": 1}, {"Aa": 4, "AA": 6}])
def test_letters_and_common_spellings_stay_apart_and_are_named(tmp_path, counts):
    found, notices = classes(tmp_path, counts)
    assert found == counts and "count as different" in notices


def test_a_stray_finding_joins_too(tmp_path):
    classes(tmp_path, {"mass|effusion": 3, "Mass": 1})
    assert open_catalog(noise_images(4, 2, 2), tmp_path / "t.csv").findings[3] == ("mass",)


def folders(root, *names):
    for name in names:
        for index in range(2):
            save_image(root / name / f"{index}.png")
    return open_catalog(root)


def test_the_splits_may_spell_their_folders_differently(tmp_path):
    catalog = folders(tmp_path, "train/bars", "train/rows", "test/Bars", "test/rows ", "test/dots")
    assert Counter(catalog.columns["label"]) == {"bars": 4, "rows": 4, "dots": 2}
    assert "without a training image, which no classifier can get right: dots" in " ".join(catalog.notices)


@pytest.mark.parametrize(("other", "count"), [("bars", 2), ("torn_label", 0)])
def test_a_folder_of_untagged_images_is_no_class(tmp_path, other, count):
    catalog = folders(tmp_path, other, "rows", "no_label")
    assert catalog.columns["label"].count(None) == catalog.splits.count("unlabeled") == count


def test_inspect_counts_the_unlabelled_images_and_names_the_group(tmp_path):
    rows = ([f"images/{n}", "ab"[n % 2] if n < 6 else "", f"P{n // 2}"] for n in range(8))
    write_csv(tmp_path / "t.csv", ["path", "label", "Patient"], rows)
    found = augwise.inspect(noise_images(8, 2, 2), labels=tmp_path / "t.csv")
    assert (found.unlabelled, found.group, found.groups) == (2, "Patient", 4)


@pytest.mark.parametrize(
    ("given", "known", "expected"),
    [
        (["forest", "sea_lake", "new"], ["Forest", "Sea Lake", "River"], ["Forest", "Sea Lake", "new"]),
        (["1", "a"], ["1.0", "A"], ["1.0", "a"]),
        (["aa", "AA"], ["AA"], ["aa", "AA"]),
        (["mass|Cyst", "mass"], ["Mass", "cyst"], [("Mass", "cyst"), ("Mass",)]),
    ],
)
def test_labels_take_the_spelling_of_a_saved_classifier(tmp_path, given, known, expected):
    classes(tmp_path, given)
    catalog = with_known_spellings(open_catalog(noise_images(len(given), 2, 2), tmp_path / "t.csv"), known)
    assert (catalog.findings or catalog.columns["label"]) == expected
