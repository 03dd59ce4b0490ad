"""Folders as data sets are really downloaded."""

import json

import numpy as np
import pytest
from support import cli, refusal, save_image

from augwise.sources import open_catalog

MASK = (np.indices((24, 24))[0] > 9) * np.uint8(255)


def build(root, paths):
    for path in paths:
        save_image(root / path.lstrip("!"), MASK if path.startswith("!") else None)
    return root


def places(catalog):
    labels = next(iter(catalog.columns.values()), [None] * len(catalog.ids))
    splits = ["train"] * len(labels) if catalog.held_out else catalog.splits
    return dict(zip(catalog.ids, zip(splits, labels, strict=True), strict=True))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("train", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set/training_set", "test_set"),
        ("TrainSet", "testset"),
        ("Train Images", "Test Images"),
        ("train2017", "test1"),
        ("archive/chest xray/train", "archive/chest xray/test"),
        ("train/images", "test/images"),
        ("train/Fruits", "test/Fruits"),
        ("ISIC_2019_Training_Input", "ISIC_2019_Test_Input"),
    ],
)
def test_splits_in_any_spelling_and_wrapping(tmp_path, train, test):
    expected = {f"{top}/{c}/0.png": (split, c) for top, split in ((train, "train"), (test, "test")) for c in "ab"}
    assert places(open_catalog(build(tmp_path, expected))) == expected


@pytest.mark.parametrize(
    "labels",
    [
        {"my data/images/a/0.png": "a", "my data/images/b/0.png": "b"},
        {"images/0.png": None, "images/1.png": None},
        {"images_001/images/0.png": None, "images_002/images/1.png": None},
        {"cats/0.png": "cats", "cats/more/1.png": "cats"},
        *(
            {f"{name}/0.png": name for name in names}
            for names in (
                ("bus", "car", "train"),
                ("bullet_train", "test_tube"),
                ("training", "testing", "resting"),
                ("valid", "invalid"),
                ("depth", "width"),
                ("thermal", "mechanical"),
                ("train", "test_tube", "bus"),
                ("class1", "class2"),
                ("mask", "no_mask"),
                ("mask", "face"),
                ("with_mask", "without_mask"),
            )
        ),
    ],
)
def test_what_is_a_class_and_what_is_not(tmp_path, labels):
    assert places(open_catalog(build(tmp_path, labels))) == {path: ("train", name) for path, name in labels.items()}


def test_a_guess_is_said_and_can_be_overruled(tmp_path):
    build(tmp_path, [f"{top}/{name}/0.png" for top in ("Training", "Testing") for name in "ab"])
    assert "Testing/ is test, Training/ is train; one folder for each class" in cli("inspect", tmp_path).stdout
    assert set(open_catalog(tmp_path, read="folders=classes").columns["label"]) == {"Training", "Testing"}
    assert "Did you mean 'folders'" in refusal("inspect", tmp_path, "--read", "folder=classes")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("train/img/{}.png", "train/ann_dir/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("train_images/{}.png", "train_masks/{}_mask.gif"),
        ("CXR/{}.png", "ground_truth/{}_mask.png"),
        ("benign ({}).png", "benign ({})_mask_1.png"),
        ("image_{}.png", "mask_{}.png"),
        ("covid/images/{}.png", "covid/masks/{}.png"),
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, image, mask):
    images = [image.format(index) for index in range(2)]
    catalog = open_catalog(build(tmp_path, images + ["!" + mask.format(index) for index in range(2)]))
    assert catalog.ids == images and "Left out 2 masks" in " ".join(catalog.notices)
    assert len(open_catalog(tmp_path, read="masks=keep").ids) == 4


def test_data_that_is_not_read_is_named(tmp_path):
    for name in ("scan.nrrd", "stack.czi", "notes.txt"):
        (tmp_path / name).write_bytes(b"x")
    assert "2 of the files may hold data, and are not read: scan.nrrd, stack.czi" in refusal("inspect", tmp_path)
    save_image(tmp_path / "a.png")
    save_image(tmp_path / "IM0001", format="JPEG")
    np.save(tmp_path / "features.npy", np.zeros((4, 4)))
    catalog = open_catalog(tmp_path)
    assert catalog.ids == ["IM0001", "a.png"] and "3 of the files" in catalog.notices[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("{}/_classes.csv", lambda a, b: f"filename, {a}, {b}\n0.png, 1, 0\n1.png, 0, 1\n"),
        ("{}/labels.csv", lambda a, b: f"id,label\n0,{a}\n1,{b}\n"),
        ("{}.csv", lambda a, b: f"id,label\n0,{a}\n1,{b}\n"),
        (
            "{}/metadata.jsonl",
            lambda *names: "\n".join(json.dumps({"file_name": f"{i}.png", "label": n}) for i, n in enumerate(names)),
        ),
    ],
)
def test_a_table_for_each_split_needs_no_flag(tmp_path, name, content):
    expected = {
        "train/0.png": ("train", "a"),
        "train/1.png": ("train", "b"),
        "test/0.png": ("test", "b"),
        "test/1.png": ("test", "a"),
    }
    build(tmp_path, expected)
    tables = [tmp_path / name.format(split) for split in ("train", "test")]
    for table, names in zip(tables, ("ab", "ba"), strict=True):
        table.write_text(content(*names))
    assert places(open_catalog(tmp_path)) == places(open_catalog(tmp_path, tables)) == expected
    assert not open_catalog(tmp_path, ["none"]).columns


def test_metadata_beside_class_folders_adds_only_what_is_asked_for(tmp_path):
    build(tmp_path, ["a/0.png", "b/1.png"])
    (tmp_path / "metadata.csv").write_text("file_name,label,patient\na/0.png,0,p\nb/1.png,1,q\n")
    assert open_catalog(tmp_path).columns == {"label": ["a", "b"]}
    assert open_catalog(tmp_path, group="patient").groups == ["p", "q"]


def test_splits_may_lie_within_the_classes(tmp_path):
    expected = {f"{name}/{split}/0.png": (split, name) for name in "ab" for split in ("train", "test")}
    assert places(open_catalog(build(tmp_path, expected))) == expected


def test_images_beside_the_splits_are_unlabelled(tmp_path):
    build(tmp_path, ["train/a/0.png", "train/b/0.png", "test/a/0.png", "new/0.png", "loose.png"])
    found = places(open_catalog(tmp_path))
    assert found["new/0.png"] == found["loose.png"] == ("unlabeled", None)
    as_for_an_old_run = open_catalog(tmp_path, read="rules=0.1")
    assert len(as_for_an_old_run.ids) == 3 and len(as_for_an_old_run.left_out) == 2


@pytest.mark.parametrize("inside", ["", "gasket"])
def test_a_set_of_good_images_names_its_defects_and_the_command(tmp_path, inside):
    for product in ("gasket", "washer"):
        build(tmp_path / product, ["train/good/0.png", "test/good/0.png", "test/dent/0.png"])
        build(tmp_path / product, ["!ground_truth/dent/0_mask.png"])
    catalog = open_catalog(tmp_path / inside)
    assert set(catalog.columns["label"]) == {"good", "dent"}
    assert f"augwise anomalies MODEL {tmp_path / 'gasket'} " in " ".join(catalog.notices)


@pytest.mark.parametrize("product", ["", "can/"])
def test_every_folder_for_scoring_is_a_split(tmp_path, product):
    expected = {
        f"{product}train/good/0.png": ("train", "good"),
        f"{product}validation/good/0.png": ("val", "good"),
        f"{product}test_public/good/0.png": ("test", "good"),
        f"{product}test_public/bad/0.png": ("test", "bad"),
        f"{product}test_private/0.png": ("test", None),
        f"{product}test_private_mixed/0.png": ("test", None),
    }
    if product:
        expected |= {path.replace("can", "rice"): place for path, place in expected.items()}
    assert places(open_catalog(build(tmp_path, expected))) == expected


@pytest.mark.parametrize(
    ("photo", "other"),
    [
        ("{}/rgb/0.png", "{}/xyz/0.tiff"),
        ("color/{}/0.png", "Depth Maps/{}/0.png"),
        ("{}/0_rgb.png", "{}/0_depth.png"),
        ("{}/0.png", "{}/0_ir.png"),
    ],
)
def test_a_second_sensors_picture_is_no_further_image(tmp_path, photo, other):
    catalog = open_catalog(build(tmp_path, [each.format(name) for each in (photo, other) for name in "ab"]))
    assert places(catalog) == {photo.format(name): ("train", name) for name in "ab"}
    assert "Left out 2 depth or thermal" in " ".join(catalog.notices)
    assert len(open_catalog(tmp_path, read="masks=keep").ids) == 4
