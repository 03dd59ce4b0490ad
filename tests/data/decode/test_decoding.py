import shutil
import struct
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps
from support import noise_images, read, refusal, save_image

from augwise.data.decode import decode_file
from augwise.views.render import render_clean


def unit_pixels(images, size):
    return render_clean(images.batch(np.arange(len(images))), size).permute(0, 2, 3, 1).numpy()


def test_images_keep_their_aspect_ratio_and_are_never_enlarged(tmp_path):
    for name, shape in {"a.png": (100, 250), "b.jpg": (400, 120), "c.png": (10, 14), "d.png": (1, 1)}.items():
        save_image(tmp_path / name, noise_images(1, *shape)[0])
    images, _ = read(tmp_path, side=30)
    assert images.batch(np.arange(4)).shapes.tolist() == [[30, 75], [100, 30], [10, 14], [1, 1]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone_as_pillow_undoes_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / "a.png", noise_images(1, 6, 9)[0], exif=exif)
    with Image.open(path) as picture:
        np.testing.assert_array_equal(read(tmp_path)[0].batch([0]).image(0), ImageOps.exif_transpose(picture))


def test_gray_among_colour_and_alpha_over_white(tmp_path):
    save_image(tmp_path / "a.png", np.full((4, 4), 51, np.uint8))
    save_image(tmp_path / "b.jpg", np.full((4, 4, 4), (255, 0, 0, 102), np.uint8), format="PNG")
    np.testing.assert_allclose(unit_pixels(read(tmp_path)[0], 4)[:, 0, 0], [[0.2] * 3, [1, 0.6, 0.6]], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
def test_each_band_of_dim_deep_pixels_gets_its_own_range(tmp_path, dtype):
    tops = np.array([4000, 300, 1000, 50, 2000])
    scenes = (np.random.default_rng(0).random((6, 16, 16, 5)) * tops).astype(dtype)
    for index, scene in enumerate(scenes):
        tifffile.imwrite(tmp_path / f"{index}.tif", scene, photometric="minisblack", planarconfig="contig")
    images, _ = read(tmp_path)
    np.testing.assert_allclose(images.value_range.high, tops, rtol=0.03)
    np.testing.assert_allclose(unit_pixels(images, 16), scenes / tops, atol=0.03)


def test_sixteen_bit_gray_keeps_all_its_bits(tmp_path):
    pixels = noise_images(1, 8, 8, 1, np.uint16)[0]
    save_image(tmp_path / "a.png", pixels[..., 0])
    np.testing.assert_array_equal(read(tmp_path)[0].batch([0]).image(0), pixels)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
        ("P", "png"),
        ("P", "tif"),
        ("P", "gif"),
        *(("RGB", s) for s in ("webp", "bmp", "avif", "heic")),
    ],
)
def test_each_mode_and_format_gives_its_colour(tmp_path, mode, suffix):
    pillow_heif.register_heif_opener()
    Image.new("RGB", (16, 16), (204, 51, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(unit_pixels(read(tmp_path)[0], 4)[0, 2, 2], [0.8, 0.2, 0.4], atol=0.03)


def test_heic_without_its_extra_is_refused_by_name(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "augwise[heic]" in refusal("inspect", tmp_path)


def test_malformed_exif_does_not_cost_the_image(tmp_path):
    save_image(tmp_path / "a.jpg", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff nonsense")
    assert len(read(tmp_path)[0]) == 1


def test_pages_are_channels_only_if_marked_so(tmp_path):
    pages = noise_images(5, 8, 8, 1)[..., 0]
    for name, axes in {"channels": "CYX", "depths": "ZYX"}.items():
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", pages, imagej=True, metadata={"axes": axes})
    np.testing.assert_array_equal(read(tmp_path / "channels")[0].batch([0]).image(0), np.moveaxis(pages, 0, 2))
    first, notices = read(tmp_path / "depths")
    np.testing.assert_array_equal(first.batch([0]).image(0)[..., 0], pages[0])
    assert "several pages" in notices


def test_a_thin_image_is_bounded_and_one_past_a_limit_is_skipped_by_its_header(tmp_path):
    save_image(tmp_path / "thin.png", np.zeros((2, 60_000), np.uint8))
    for name, side in {"huge.bmp": 13_000, "vast.bmp": 60_000}.items():
        header = bytearray(save_image(tmp_path / name).read_bytes())
        header[18:26] = struct.pack("<2i", side, side)
        (tmp_path / name).write_bytes(header)
    tifffile.imwrite(
        tmp_path / "many.tif", np.zeros((4, 4, 200), np.uint16), photometric="minisblack", planarconfig="contig"
    )
    images, _ = read(tmp_path)
    assert images.shapes.tolist() == [[1, 512]]
    reasons = [file.reason for file in images.skipped]
    assert "over 150,000,000 pixels" in reasons[0] and "200 channels" in reasons[1] and "over 150,000,000" in reasons[2]


def test_every_sample_png_is_what_libpng_reads(real_data):
    files = sorted((real_data / "formats/png").glob("*.png"))
    assert len(files) == len(read(real_data / "formats/png")[0]) == 161
    for file in files:
        expected, found = (np.atleast_3d(imagecodecs.png_decode(file.read_bytes())), decode_file(file, 999).pixels)
        expected = expected / np.iinfo(expected.dtype).max
        if expected.shape[2] in (2, 4):
            expected = 1 - (1 - expected[..., :-1]) * expected[..., -1:]
        np.testing.assert_allclose(found / np.iinfo(found.dtype).max, expected, atol=0.003, err_msg=file.name)


def test_the_eight_sample_orientations_show_one_picture(real_data):
    pictures = unit_pixels(read(real_data / "formats/exif")[0], 32)
    assert len(pictures) == 8 and np.abs(pictures - pictures[0]).mean(axis=(1, 2, 3)).max() < 0.01


def test_every_sample_tiff_shows_its_picture(real_data, tmp_path):
    found = {}
    for file in (real_data / "formats/tiff").glob("*.tif"):
        (folder := tmp_path / file.stem).mkdir()
        shutil.copy(file, folder)
        found[file.stem] = unit_pixels(read(folder)[0], 32)[0]
    with Image.open(real_data / "formats/tiff/capitol.tif") as picture:
        np.testing.assert_array_equal(decode_file(Path(picture.filename), 9999).pixels[..., 0], picture.convert("L"))
    assert found.pop("capitol").shape[2] == 1 and found.pop("shapes_hyper").shape[2] == 7
    for name, pixels in found.items():
        assert np.abs(pixels - found["shapes_uncompressed"]).mean() < 0.03, name
