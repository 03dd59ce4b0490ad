import numpy as np
import pytest
import tifffile
from PIL import Image
from support import new_encoder, noise_images, read, refusal, save_image

import augwise
from augwise.data.reading import Reading
from augwise.sources import open_catalog


def write_bands(root, pattern, bands, images=("p1", "p2")):
    """Each band is filled with its place among the `bands`, plus 1."""
    for image in images:
        for number, band in enumerate(bands, 1):
            save_image(root / pattern.format(image=image, band=band), np.full((32, 32), number, np.uint16))


@pytest.mark.parametrize(
    ("pattern", "bands", "label"),
    [
        ("field/{image}/{image}_{band}.tif", ["B02", "B08", "B8A", "B11"], "field"),
        ("{image}/{image}_{band}.tif", ["B2", "B10"], None),
        ("{image}/{band}.tif", ["B04", "B08"], None),
        ("field/{image}_SR_{band}.TIF", ["B4", "B5"], "field"),
        ("field/{image}_{band}.png", ["red", "green", "blue", "yellow"], "field"),
        ("{image}-{band}.tif", ["ch00", "ch01"], None),
    ],
)
def test_a_file_for_each_band_is_one_image(tmp_path, pattern, bands, label):
    write_bands(tmp_path, pattern, bands)
    catalog = open_catalog(tmp_path)
    assert catalog.columns.get("label", [None] * 2) == [label] * 2
    assert catalog.decode(1, 8).pixels[0, 0].tolist() == list(range(1, len(bands) + 1))
    assert len(open_catalog(tmp_path, read="bands=separate").ids) == 2 * len(bands)
    assert len(open_catalog(tmp_path, like=Reading(channels=(1,), refuses_other_channels=True)).ids) == 2 * len(bands)


def test_wells_and_colour_photographs_are_no_bands(tmp_path):
    write_bands(tmp_path / "wells", "{image}_{band}.tif", ["B02", "B03", "C02"])
    for name in ("car_red", "car_blue"):
        save_image(tmp_path / f"cars/{name}.png")
    assert [len(open_catalog(tmp_path / name).ids) for name in ("wells", "cars")] == [6, 2]


def test_a_missing_band_is_named_and_a_changed_one_is_read_again(tmp_path):
    write_bands(tmp_path, "{image}_{band}.tif", ["B02", "B03"])
    write_bands(tmp_path, "{image}_{band}.tif", ["B02"], images=["p3"])
    assert [(file.path, file.reason) for file in read(tmp_path)[0].skipped] == [("p3", "it has no file for B03")]
    save_image(tmp_path / "p1_B03.tif", np.full((32, 32), 9, np.uint16))
    assert read(tmp_path)[0].batch([0]).image(0)[0, 0].tolist() == [1, 9]


def test_a_scene_of_bands_is_cut_at_the_finest_resolution(tmp_path):
    fine, coarse = noise_images(2, 48, 48, 1, np.uint16)[..., 0]
    tifffile.imwrite(tmp_path / "T32_B04_10m.tif", fine, compression="zlib")
    tifffile.imwrite(tmp_path / "T32_B09_60m.tif", coarse[:8, :8], compression="zlib")
    expected = np.dstack([fine, coarse[:8, :8].repeat(6, axis=0).repeat(6, axis=1)])
    catalog = open_catalog(tmp_path, read="tile=16")
    assert catalog.ids[5] == "T32/x32_y16_16px"
    np.testing.assert_array_equal(catalog.decode(5, 16).pixels, expected[16:32, 32:])
    assert open_catalog(tmp_path).decode(0, 99).pixels.shape == (48, 48, 2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_one_image_is_data_and_stays_whole_for_a_model_of_such_images(tmp_path, name):
    pixels = noise_images(1, 32, 80)[0]
    catalog = open_catalog(save_image(tmp_path / name, pixels), like=Reading(side=32))
    assert catalog.ids == [name]
    np.testing.assert_array_equal(catalog.decode(0, 99).pixels, pixels)
    (tmp_path / "notes.doc").write_text("text")
    assert "no kind of file" in refusal("inspect", tmp_path / "notes.doc")


@pytest.mark.parametrize(("suffix", "options"), [("gif", {}), ("png", {}), ("webp", {"lossless": True})])
def test_the_frames_of_an_animation_are_pages(tmp_path, suffix, options):
    frames = noise_images(3, 8, 8, 1)[..., 0]
    frames[0] = 0
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others, **options)
    for pages, expected in {"first": frames[0], "middle": frames[1], "max": frames.max(axis=0)}.items():
        np.testing.assert_array_equal(
            open_catalog(tmp_path, read=f"pages={pages}").decode(0, 8).pixels[..., 0], expected
        )
    images, notices = read(tmp_path)
    assert images.batch([0]).image(0).any() and "blank first one" in notices


@pytest.mark.slow
def test_images_of_one_pixel_are_classified(tmp_path):
    for index in range(16):
        save_image(tmp_path / f"data/{index % 2}/{index}.png", np.uint8([[[200 * (index % 2), 90 + index, 40]]]))
    augwise.predict(new_encoder(), tmp_path / "data", tmp_path / "out.csv", quiet=True)
    assert [row.split(",")[1] for row in (tmp_path / "out.csv").read_text().splitlines()[1:]] == ["0"] * 8 + ["1"] * 8
