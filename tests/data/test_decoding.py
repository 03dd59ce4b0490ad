import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support import noise_images, read, save_image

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


@pytest.mark.parametrize(("name", "count"), [("png", 161), ("exif", 8)])
def test_every_sample_file_is_read(real_data, name, count):
    images, _ = read(real_data / "formats" / name)
    assert (len(images), images.skipped) == (count, [])
