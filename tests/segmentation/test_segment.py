"""The verb, and what follows it: new images, drift, the module and the export."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from exporting.shipping import Exported, decoded, vectors_of
from PIL import Image
from segmentation.spots import as_strokes, rows_of, spotted, write_spots
from support import cli, cli_json, refusal, save_image, snapshot

import augwise
from augwise.models.framing import resized

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fitted(teacher, tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    images, masks = write_spots(root, count=14)
    (masks / "classes.txt").write_text("paper\nleaf\n=<b>spot\n")
    (images / "broken.png").write_text("no image")
    return augwise.segment(teacher, images, root / "areas.csv", masks=masks, maps=root / "maps", quiet=True)


def test_tables_and_masks_agree_with_each_other_and_with_the_truth(fitted):
    *rows, broken = rows_of(fitted.out)
    objects = rows_of(fitted.objects)
    assert len(rows) == 14 and broken["skipped"] and not broken["area_leaf"]
    for row in rows:
        truth = spotted(seed := int(Path(row["path"]).stem))[1]
        mask = np.asarray(Image.open(Path(fitted.maps, row["path"])))
        assert (mask == truth).mean() > 0.98
        assert float(row["area_leaf"]) == pytest.approx((mask == 1).mean(), abs=1e-6)
        spots = [each for each in objects if (each["path"], each["class"]) == (row["path"], "'=<b>spot")]
        assert int(row["count_=<b>spot"]) == len(spots) == 1 + seed % 3
    assert fitted.expected.whole_masks and fitted.expected.mean_iou > 0.9 and fitted.check is None
    assert "<b>spot" not in Path(fitted.report).read_text() and b".png" not in Path(fitted.segmenter).read_bytes()


def test_a_saved_segmenter_repeats_its_answers_checks_masks_and_sees_drift(fitted, teacher, tmp_path):
    saved = ("--fit", fitted.segmenter, "--out", tmp_path / "new.csv")
    cli_json("segment", teacher, Path(fitted.out).with_name("images"), *saved)
    assert rows_of(tmp_path / "new.csv") == rows_of(fitted.out)

    images, masks = write_spots(tmp_path, 14, 14, first=100)
    result = cli_json("segment", teacher, images, *saved, "--masks", masks, "--fail-on-drift")
    assert result["check"]["images"] == 14
    assert result["check"]["mean_iou"] == pytest.approx(result["expected"]["mean_iou"], abs=0.05)
    for path in images.iterdir():
        save_image(path, decoded(path) // 3)
    darker = cli("segment", teacher, images, *saved, "--fail-on-drift")
    assert darker.exit_code == 3 and "Drift" in darker.stdout and "IoU" not in darker.stdout


def test_later_images_are_told_from_the_fitted_ones_and_a_stretch_is_named(fitted, teacher, tmp_path):
    save_image(tmp_path / "new/landscape.png", spotted(50)[0])
    save_image(tmp_path / "new/portrait.png", np.rot90(spotted(50)[0]))
    result = augwise.segment(teacher, tmp_path / "new", tmp_path / "a.csv", fit=fitted.segmenter, quiet=True)
    assert any(notice.startswith("1 images") and "stretched" in notice for notice in result.notices)
    assert not any("stretched" in notice for notice in fitted.notices)
    page = Path(result.report).read_text()
    assert "measured 2 images with a saved segmenter" in page and "On 3 earlier images" in page


def test_the_images_to_mark_next_are_not_marked_yet(teacher, tmp_path):
    images, masks = write_spots(tmp_path, count=3, marked=2)
    result = augwise.segment(teacher, images, tmp_path / "a.csv", masks=masks, robust="none", quiet=True)
    offered = Path(result.report).read_text().partition("Least sure")[2]
    assert [name in offered for name in ("0.png", "1.png", "2.png")] == [False, False, True]


def test_the_module_and_the_export_give_the_mask_at_any_size(fitted, teacher, tmp_path):
    image = np.asarray(Image.fromarray(spotted(50)[0]).resize((300, 190)))
    save_image(tmp_path / "new/a.png", image)
    augwise.segment(teacher, tmp_path / "new", tmp_path / "a.csv", fit=fitted.segmenter, maps=tmp_path / "maps")
    mask = np.asarray(Image.open(tmp_path / "maps/a.png"))

    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=fitted.segmenter, quiet=True)
    outputs = Exported(result.out)(image, image[::-1])
    assert (outputs["mask"] == mask).mean() > 0.995 and result.classes == fitted.classes
    assert outputs["areas"] == pytest.approx(np.bincount(outputs["mask"].ravel()) / mask.size, abs=1e-5)
    assert len(vectors_of(result)["vectors"][0]["areas"]) == 3 and "IoU" in Path(result.card).read_text()

    module = augwise.load(teacher, classifier=fitted.segmenter)
    probabilities = module(resized(torch.tensor(image).permute(2, 0, 1)[None] / 255, module.shape))
    assert (resized(probabilities, mask.shape)[0].argmax(dim=0).numpy() == mask).mean() > 0.98


def test_strokes_on_a_convolutional_run_with_an_ignored_region(trained, tmp_path):
    images, masks = write_spots(tmp_path, 5, form=lambda mask: np.where((s := as_strokes(mask)) < 3, 100 * s, s))
    options = {"masks": masks, "maps": tmp_path / "maps", "ignore": "0,0,8,56", "size": 56}
    result = augwise.segment(trained.out, images, tmp_path / "a.csv", **options)
    image, truth = spotted(4)
    mask = np.asarray(Image.open(tmp_path / "maps/4.png"))
    assert (mask[:, :8] == 255).all() and (mask == 100 * truth)[:, 8:].mean() > 0.96
    assert float(rows_of(result.out)[4]["area_100"]) == pytest.approx((mask[:, 8:] == 100).mean(), abs=1e-6)
    assert not result.expected.whole_masks and result.expected.classes["200"].area_error is None
    exported = augwise.export(trained.out, tmp_path / "a.onnx", classifier=result.segmenter)
    assert (Exported(exported.out)(image)["mask"] == mask).mean() > 0.995


def test_a_scene_gets_a_geotiff_whose_objects_cross_its_tiles(teacher, tmp_path):
    pieces = [[spotted(4 * row + column) for column in range(3)] for row in range(3)]
    scene, truth = (np.vstack([np.hstack([each[part] for each in row]) for row in pieces]) for part in (0, 1))
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    marked = np.where(np.arange(len(truth))[:, None] < 64, truth, np.uint8(9))
    (tmp_path / "masks").mkdir()
    for name, bands, nodata in (("field.tif", scene.transpose(2, 0, 1), None), ("masks/field.tif", marked[None], 9)):
        with rasterio.open(
            tmp_path / name, "w", "GTiff", 252, 168, len(bands), dtype="uint8", nodata=nodata, **place
        ) as file:
            file.write(bands)
    options = {"masks": tmp_path / "masks", "maps": tmp_path / "maps", "read": "tile=64", "robust": "none"}
    result = augwise.segment(teacher, tmp_path / "field.tif", tmp_path / "a.csv", **options)
    with rasterio.open(*result.scene_maps) as written:
        assert (written.read(1) == truth).mean() > 0.98
        assert (written.crs, written.transform) == (place["crs"], place["transform"])
    assert [row["path"] for row in rows_of(result.out)] == ["field.tif"] and result.counts["1"] == 9
    assert augwise.inspect(tmp_path, quiet=True).images == 1


def test_a_long_strip_keeps_its_detail_and_test_masks_only_check(teacher, tmp_path):
    for split, first in (("train", 0), ("train", 20), ("test", 40)):
        image, mask = (np.hstack(each) for each in zip(*map(spotted, range(first, first + 12)), strict=True))
        save_image(tmp_path / "data" / split / f"{first}.png", image)
        save_image(tmp_path / "masks" / f"{first}.png", mask)
    result = augwise.segment(teacher, tmp_path / "data", tmp_path / "a.csv", masks=tmp_path / "masks", robust="none")
    assert (result.marked_images, result.check.images, result.counts["2"]) == (2, 1, 72)


def test_mistakes_are_refused_before_anything_is_written(fitted, teacher, trained, tmp_path):
    images, masks = write_spots(tmp_path, 3)
    shutil.copytree(masks, tmp_path / "hand-made")
    blank = save_image(tmp_path / "blank/0.png", np.ones((56, 84), np.uint8)).parent
    small = save_image(tmp_path / "small/0.png", spotted(0)[1][::2]).parent
    before = snapshot(tmp_path)
    for said, model, *flags in (
        ("Give --masks", teacher),
        ("only the class 1", teacher, "--masks", blank),
        ("is 84 x 28 px", teacher, "--masks", small),
        ("is 84 x 28 px", teacher, "--masks", small, "--fit", fitted.segmenter, "--maps", tmp_path / "maps"),
        ("within --masks", teacher, "--masks", masks, "--maps", masks, "--overwrite"),
        ("--overwrite", teacher, "--masks", masks, "--maps", tmp_path / "hand-made"),
        ("inputs", teacher, "--masks", masks, "--maps", images, "--overwrite"),
        ("cannot use crop", teacher, "--masks", masks, "--robust", "crop"),
        ("Unknown class", teacher, "--masks", masks, "--separate", "cells"),
        ("its own --size", teacher, "--fit", fitted.segmenter, "--size", 64),
        ("areas.segmenter.safetensors", teacher, "--fit", fitted.out),
        ("another encoder", trained.out, "--fit", fitted.segmenter),
    ):
        assert said in refusal("segment", model, images, *flags, "--out", tmp_path / "a.csv")
    assert "segment --fit" in refusal(
        "predict", teacher, images, "--fit", fitted.segmenter, "--out", tmp_path / "a.csv"
    )
    assert snapshot(tmp_path) == before
