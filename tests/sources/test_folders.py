import shutil

import numpy as np
import pytest
from support import cli_json, noise_images, read, refusal, save_image, write_classes

import augwise
from augwise.sources import open_catalog
from augwise.storage.files import write_json


def test_a_flat_folder_is_unlabelled(tmp_path):
    for name in ("a.png", "b.JPG", "c.Jpeg"):
        save_image(tmp_path / name)
    found = cli_json("inspect", tmp_path)
    assert (found["images"], found["channels"], found["classes"], found["splits"]) == (3, 3, [], {"train": 3})


def test_the_first_level_names_the_class_in_natural_order(tmp_path):
    for name in ("10/a.png", "2/deep/er/b.png", "1/c d é 猫.png"):
        save_image(tmp_path / name)
    images, _ = read(tmp_path)
    assert images.target.classes == ("1", "2", "10")
    assert [images.target.name(i) for i in range(3)] == [path.split("/")[0] for path in images.ids]
    assert augwise.inspect(tmp_path, labels="none").classes == []


def test_split_folders_match_their_classes_by_name(tmp_path):
    write_classes(tmp_path / "Train", ("a", "b", "c"), 3)
    write_classes(tmp_path / "VALID", ("b", "c"), 2, seed=1)
    write_classes(tmp_path / "test", ("c", "extra"), 1, seed=2)
    save_image(tmp_path / "unlabeled" / "x.png")
    found = augwise.inspect(tmp_path)
    assert found.splits == {"train": 9, "val": 4, "test": 2, "unlabeled": 1}
    assert found.class_counts == {"a": 3, "b": 5, "c": 6, "extra": 1}
    assert any("without a training image" in notice and "extra" in notice for notice in found.notices)


def test_the_hold_out_is_stratified_and_depends_on_the_data_alone(folder, tmp_path):
    here, _ = read(folder)
    there, _ = read(shutil.copytree(folder, tmp_path / "moved"), side=8)
    assert np.bincount(here.target.codes[here.indices("test")]).tolist() == [4, 4, 4]
    np.testing.assert_array_equal(here.splits, there.splits)


def test_clutter_links_and_runs_add_no_image_and_no_class(tmp_path, trained):
    write_classes(tmp_path, ("a", "b"), 2)
    for name in (".ipynb_checkpoints/x.png", "__MACOSX/a/x.png", "a/._x.jpg"):
        save_image(tmp_path / name)
    (tmp_path / "a" / "notes.txt").write_text("text")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    save_image(shutil.copytree(trained.out, tmp_path / "run") / "preview.png")
    found = augwise.inspect(tmp_path)
    assert (found.images, found.classes, found.skipped) == (4, ["a", "b"], [])


def test_unreadable_files_are_named_or_refused(tmp_path):
    whole = save_image(tmp_path / "whole.jpg", noise_images(1, 64, 64)[0]).read_bytes()
    for name, content in {"empty.png": b"", "text.png": b"hello", "cut.jpg": whole[: len(whole) // 2]}.items():
        (tmp_path / name).write_bytes(content)
    found = cli_json("inspect", tmp_path)
    assert found["images"] == 1
    assert [file["path"] for file in found["skipped"] if file["reason"]] == ["cut.jpg", "empty.png", "text.png"]
    assert "empty.png (the file is empty)" in refusal("inspect", tmp_path, "--strict")


def test_a_file_in_both_train_and_test_is_counted(tmp_path):
    write_classes(tmp_path / "train", count=3)
    write_classes(tmp_path / "test", count=2, seed=1)
    shutil.copy(tmp_path / "train/reds/0.png", tmp_path / "test/reds/copy.png")
    (notice,) = augwise.inspect(tmp_path).notices
    assert notice.startswith("1 of the images") and "test/reds/copy.png" in notice


@pytest.mark.parametrize(("name", "message"), [(".", "holds no images"), ("absent", "does not exist")])
def test_a_folder_without_images_is_refused(tmp_path, name, message):
    assert message in refusal("inspect", tmp_path / name)


@pytest.mark.slow
def test_the_real_sets_are_read_as_they_are_described(real_data):
    assert augwise.inspect(real_data / "flowers").splits == {"train": 2931, "test": 736}
    mnist = augwise.inspect(real_data / "mnist.npz")
    assert (mnist.splits, mnist.channels, len(mnist.classes)) == ({"train": 5000, "test": 1000}, 1, 10)


@pytest.mark.parametrize("packed", [False, True])
def test_what_augwise_wrote_is_never_data(tmp_path, monkeypatch, packed):
    data = tmp_path / "data"
    write_classes(data, ("a", "b"), 2)
    clean = open_catalog(data)
    augwise.preview(data, out=data / "a" / "sheet.png", quiet=True)
    (data / "maps" / "a").mkdir(parents=True)
    shutil.copy(data / "a" / "sheet.png", data / "maps" / "a" / "0.png.png")
    for folder, kind in (("moved/vectors.json", "export"), ("runs/adapted/adaptation.json", "adaptation")):
        write_json(data / folder, kind, {})
        save_image((data / folder).with_name("small.png"))
    save_image(data / "scores.scene.map.tif")
    write_json(data / "labels.csv.augwise.json", "labels", {})
    (data / "predictions.csv").write_text("path,label,confidence,given_label\n")
    np.savez(data / "found.npz", embeddings=np.zeros(2))
    if not packed:
        monkeypatch.setenv("AUGWISE_CACHE", str(data / "cache"))
        save_image(data / "cache" / "downloads" / "0.png")
    found = open_catalog(shutil.make_archive(tmp_path / "all", "zip", data) if packed else data)
    assert (found.ids, found.columns, found.notices) == (clean.ids, clean.columns, [])
    assert open_catalog(data / "moved").ids == ["small.png"]
