"""Whatever lies in a region to ignore changes no answer, in a verb or in an exported file."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from exporting.shipping import Exported
from PIL import Image
from support import cli_json, refusal, save_image

import augwise
from augwise.data.loading import load_images
from augwise.data.region import Region
from augwise.errors import InputError
from augwise.exporting.onnx_file import Session
from augwise.exporting.preprocessing import PixelInput, preprocessing_alone
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.sources.ignored import with_ignored

QUIET = Progress(quiet=True)
HEIGHT, WIDTH, MARGIN = 90, 200, 61
BOX = f"0,0,{MARGIN},{HEIGHT}"


def cloth(seed, margin=None, stained=False):
    """The margin differs from image to image, and by its own seed."""
    pixels = (
        120
        + 30 * np.sin(np.arange(WIDTH) * 0.6)[:, None]
        + np.random.default_rng(seed).normal(0, 6, (HEIGHT, WIDTH, 3))
    )
    if stained:
        pixels[30:55, 140:165] = (230, 30, 30)
    blocks = np.random.default_rng(seed if margin is None else margin).integers(0, 256, (3, 3, 3))
    pixels[:, :MARGIN] = blocks.repeat(30, 0).repeat(30, 1)[:, :MARGIN]
    return pixels.clip(0, 255).astype(np.uint8)


def cloths(root, margins=0, count=12):
    for seed in range(2 * count):
        stained = seed >= count
        save_image(root / ("stain" if stained else "good") / f"{seed}.png", cloth(seed, seed + margins, stained))
    return root


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two folders that differ in the margin alone."""
    return [cloths(tmp_path_factory.mktemp("cloths"), margins) for margins in (0, 1000)]


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def region_of(folder, ignore):
    return with_ignored(open_catalog(folder), ignore, QUIET).ignore


def test_boxes_and_masks_in_any_form_name_the_same_region(twins, tmp_path):
    frame = np.ones((HEIGHT, WIDTH), bool)
    frame[9:, 20:180] = False
    frame[81:] = True  # so the whole rim is white, and still not the background
    white = Image.fromarray(frame * np.uint8(255))
    white.save(tmp_path / "gray.png")
    white.convert("RGBA").save(tmp_path / "opaque.png")
    white.save(tmp_path / "lossy.jpg", quality=90)
    Image.fromarray(frame.astype(np.uint8)).save(tmp_path / "ones.tif")
    Image.merge("LA", [Image.new("L", white.size), white]).save(tmp_path / "layer.png")
    boxes = ["0,0,20,90", "0.9, 0, 1, 1", (0, 0, 1, 0.1), "0,81,9999,9999"]
    for given in (boxes, *tmp_path.iterdir()):
        np.testing.assert_array_equal(region_of(twins[0], given).ignored, frame, str(given))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("1,2,3", "Cannot understand"),
        ("50,0,20,90", "is no box"),
        ("300,0,400,90", "holds no pixel"),
        ("0,0,1,1", "leaves nothing"),
        ("nowhere.png", "neither a mask's file nor a box"),
        (np.full((9, 20), 255, np.uint8), "has 20 x 9 pixels"),
        (np.zeros((HEIGHT, WIDTH), np.uint8), "marks nothing"),
    ],
)
def test_a_region_that_cannot_be_meant_is_refused(twins, tmp_path, given, cause):
    if isinstance(given, np.ndarray):
        Image.fromarray(given).save(given := tmp_path / "mask.png")
    with pytest.raises(InputError, match=cause):
        region_of(twins[0], given)


def test_the_tiles_of_a_scene_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "scene.tif", cloth(0))
    catalog = with_ignored(open_catalog(tmp_path / "scene.tif", read="tile=32"), "0,0,8,8", QUIET)
    with pytest.raises(InputError, match="cut into tiles"):
        load_images(catalog, 32, QUIET)


def test_the_fill_is_the_mean_of_what_was_measured_elsewhere():
    pixels = np.array([[[900], [1], [np.nan]], [[np.nan], [2], [6]]], np.float32)
    blanked = Region.of(np.array([[True, False, False]])).blank(pixels)
    np.testing.assert_array_equal(blanked[..., 0], [[3, 1, np.nan], [3, 2, 6]])


def test_the_cache_keeps_the_ways_of_reading_apart(twins):
    plain, other_plain = (load_images(open_catalog(each), 20, QUIET) for each in twins)
    first, second = (load_images(with_ignored(open_catalog(each), BOX, QUIET), 20, QUIET) for each in twins)
    np.testing.assert_array_equal(first.keys, second.keys)
    assert not (plain.keys == other_plain.keys).any() and not (plain.keys == first.keys).any()
    np.testing.assert_array_equal(load_images(open_catalog(twins[0]), 20, QUIET).keys, plain.keys)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 4000), (np.float32, 7.5)])
@pytest.mark.parametrize("shape", [(50, 70), (33, 91)])
def test_onnx_blanks_what_the_verbs_blank(tmp_path, dtype, white, shape):
    random = np.random.default_rng(0)
    image = random.uniform(0, white, (*shape, 3)).astype(dtype)
    if dtype == np.float32:
        image[5:20, 10:60] = np.nan
    tifffile.imwrite(tmp_path / "image.tif", image, photometric="rgb")
    rows, columns = np.ogrid[:50, :70]
    region = Region.of((rows - 10) ** 2 + (columns - 20) ** 2 < 400)
    catalog = open_catalog(tmp_path / "image.tif")
    progress = Progress(quiet=True)
    images = load_images(replace(catalog, ignore=region), 20, progress)
    assert [notice.code for notice in progress.notices].count("region-stretched") == (shape != (50, 70))

    spec = EncoderSpec(backbone="tiny", channels=3, size=16, stored_side=20, frame="whole", mean=[0] * 3, std=[1] * 3)
    spec = spec.of_classifier(images.value_range, images.reading)
    session = Session(preprocessing_alone(spec, PixelInput.of(spec), (16, 16)))
    (found,) = session(image[None]).values()
    np.testing.assert_allclose(found, spec.framing.render(images.batch(np.arange(1)), 16), atol=1.5 / 255)
    image[region.mask(shape)] = white
    np.testing.assert_array_equal(*session(image[None]).values(), found)


def test_a_detector_neither_sees_the_margin_nor_points_at_it(teacher, twins, tmp_path):
    first = augwise.anomalies(teacher, twins[0], tmp_path / "a.csv", good="good", ignore=BOX, quiet=True)
    again = augwise.anomalies(teacher, twins[1], tmp_path / "b.csv", fit=first.detector, quiet=True)
    rows = rows_of(first.out)
    for row, twin in zip(rows, rows_of(again.out), strict=True):
        assert float(row["score"]) == pytest.approx(float(twin["score"]), abs=1e-3)
        assert int(row["x"]) >= MARGIN
    assert first.check.caught == 12 and again.drift.detected is False
    assert "ignores 30.5% of each image" in refusal(
        "anomalies", teacher, twins[1], "--fit", first.detector, "--ignore", "0,0,9,9", "--out", tmp_path / "c.csv"
    )


@pytest.mark.slow
def test_a_classifier_keeps_its_region_through_maps_an_update_and_its_export(teacher, twins, tmp_path):
    def predict(data, name, *options):
        return cli_json("predict", teacher, data, "--out", tmp_path / f"{name}.csv", *options)

    first, twin = (predict(data, name, "--ignore", BOX) for data, name in zip(twins, "ab", strict=True))
    assert rows_of(first["out"]) == rows_of(twin["out"])
    updated = predict(cloths(tmp_path / "later", 2000, 15), "c", "--fit", first["classifier"], "--update")
    options = ["--fit", updated["classifier"], "--labels", "none", "--maps", tmp_path / "maps"]
    rows, twin_rows = (rows_of(predict(data, name, *options)["out"]) for data, name in zip(twins, "de", strict=True))
    assert rows == twin_rows and min(int(row["x"]) for row in rows) >= MARGIN

    model = Exported(augwise.export(teacher, tmp_path / "m.onnx", classifier=updated["classifier"], quiet=True).out)
    for row in rows:
        seed = int(Path(row["path"]).stem)
        found = model(cloth(seed, 5000, stained=seed >= 12))["probabilities"]
        assert found[1] == pytest.approx(float(row["p_stain"]), abs=0.01)
    with pytest.raises(InputError, match="--input pixels"):
        augwise.export(teacher, tmp_path / "f.onnx", classifier=updated["classifier"], input="floats")


@pytest.mark.slow
def test_an_exported_detector_has_the_region(teacher, twins, tmp_path):
    found = augwise.anomalies(teacher, twins[0], tmp_path / "a.csv", good="good", ignore=BOX, quiet=True)
    model = Exported(augwise.export(teacher, tmp_path / "a.onnx", classifier=found.detector, quiet=True).out)
    row = rows_of(found.out)[-1]
    outputs = model(cloth(int(Path(row["path"]).stem), 5000, stained=True))
    assert outputs["score"] == pytest.approx(float(row["score"]), rel=0.02)
    middles = (np.arange(outputs["map"].shape[1]) + 0.5) / outputs["map"].shape[1] * WIDTH
    np.testing.assert_array_equal(outputs["map"].any(axis=0), middles >= MARGIN)
