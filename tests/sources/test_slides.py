import shutil

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from PIL import Image
from support import noise_images, read, refusal

from augwise.data.decode import decode_file
from augwise.data.reading import Reading
from augwise.sources import open_catalog

PINK = (215, 140, 190)


def tissue(height=64, width=96, colour=PINK, seed=0):
    return (np.random.default_rng(seed).normal(0, 8, (height, width, 1)) + colour).clip(0, 255).astype(np.uint8)


def on_glass(colour=PINK, glass=(240, 238, 242)):
    """Two tiles of 32 px out of six show something."""
    pixels = (np.random.default_rng(0).integers(-2, 3, (64, 96, 1)) + glass).astype(np.uint8)
    pixels[:32, :40] = tissue(32, 40, colour)
    return pixels


def aperio(path, pixels, levels=(1,), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    form = {"tile": (32, 32), "compression": "zlib", "description": "Aperio Image Library v1\n|AppMag = 20"}
    with tifffile.TiffWriter(path) as tiff:
        for step in levels:
            tiff.write(pixels[::step, ::step], metadata=None, **form | options)
    return path


def test_ycbcr_in_jpeg_2000_gives_openslides_colours_on_the_disk_and_in_an_archive(tmp_path):
    ycbcr = np.asarray(Image.fromarray(tissue()).convert("YCbCr"))
    tiles = (ycbcr[y : y + 32, x : x + 32].copy() for y in (0, 32) for x in (0, 32, 64))
    encoded = (bytes(imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False)) for tile in tiles)
    path = tmp_path / "data/a.svs"
    path.parent.mkdir()
    form = {"shape": ycbcr.shape, "dtype": "u1", "tile": (32, 32), "photometric": "rgb", "metadata": None}
    tifffile.imwrite(path, encoded, compression=33003, description="Aperio Image Library v1\n|AppMag = 20", **form)
    with openslide.OpenSlide(path) as slide:
        expected = np.asarray(slide.read_region((0, 0), 0, (96, 64)))[..., :3]
    np.testing.assert_allclose(expected.mean(axis=(0, 1)), PINK, atol=3)
    np.testing.assert_array_equal(open_catalog(path, read="tile=32").decode(4, 32).pixels, expected[32:, 32:64])
    archive = shutil.make_archive(tmp_path / "data", "zip", path.parent)
    np.testing.assert_array_equal(open_catalog(archive).decode(0, 99).pixels, expected)


def test_a_leica_slide_is_its_scan_and_not_the_overview(tmp_path):
    def image(ifd, height, width, view):
        size = f'sizeX="{width}" sizeY="{height}"'
        lens = "<objectiveSettings><objective>20</objective></objectiveSettings>"
        light = "<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>"
        pixels = f'<pixels {size}><dimension {size} r="0" ifd="{ifd}"/></pixels>'
        return f"<image>{pixels}<view {view}/><scanSettings>{lens}{light}</scanSettings></image>"

    images = image(0, 96, 32, 'sizeX="320000" sizeY="960000" offsetX="0" offsetY="0"')
    images += image(1, 64, 96, 'sizeX="48000" sizeY="32000" offsetX="16000" offsetY="32000"')
    collection = f'<collection sizeX="320000" sizeY="960000">{images}</collection>'
    description = (
        f'<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">{collection}</scn>'
    )
    with tifffile.TiffWriter(path := tmp_path / "a.scn") as tiff:
        tiff.write(tissue(96, 32, (90, 90, 90)), tile=(32, 32), description=description, metadata=None)
        tiff.write(tissue(), tile=(32, 32), metadata=None)
    assert openslide.OpenSlide(path).properties["openslide.bounds-x"] == "32"
    catalog = open_catalog(path, read="tile=32")
    assert catalog.ids[::5] == ["a.scn/x0_y0_32px", "a.scn/x64_y32_32px"]
    np.testing.assert_array_equal(catalog.decode(5, 32).pixels, tissue()[32:, 64:])


def dicom_level(path, pixels, series):
    frames = pixels.reshape(-1, 16, pixels.shape[1] // 16, 16, 3).swapaxes(1, 2).reshape(-1, 16, 16, 3)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    dataset.set_pixel_data(frames, "RGB", 8)
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    dataset.SeriesInstanceUID = series
    dataset.DimensionOrganizationType = "TILED_FULL"
    dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = pixels.shape[:2]
    dataset.save_as(path, enforce_file_format=True)


def test_the_levels_of_a_dicom_slide_are_one_whole_picture(tmp_path):
    for seed in range(2):
        for step in (1, 2):
            dicom_level(tmp_path / f"{seed}-{step}.dcm", tissue(seed=seed)[::step, ::step], f"1.2.{seed}")
    catalog = open_catalog(tmp_path)
    assert catalog.ids == ["0-1.dcm", "1-1.dcm"]
    np.testing.assert_array_equal(catalog.decode(1, 99).pixels, tissue(seed=1))
    np.testing.assert_array_equal(
        open_catalog(tmp_path, read="tile=32").decode(11, 32).pixels, tissue(seed=1)[32:, 64:]
    )


def test_slides_in_class_folders_are_cut_and_their_glass_is_left_out(tmp_path, monkeypatch):
    aperio(tmp_path / "a/1.svs", on_glass().repeat(2, axis=0).repeat(2, axis=1), levels=(1, 2))
    aperio(tmp_path / "b/2.svs", tissue(64, 128))
    images, notices = read(tmp_path, read="tile=64")
    assert images.target.codes.tolist() == [0, 0, 1, 1] and "4 tiles that show only bare glass" in notices
    monkeypatch.setattr("augwise.data.decode.slides.MAX_PIXELS", 100 * 100)
    np.testing.assert_array_equal(decode_file(tmp_path / "a/1.svs", 99).pixels, on_glass())


def test_a_speck_along_the_top_of_a_tile_or_a_black_margin_is_not_tissue(tmp_path):
    pixels = on_glass()
    pixels[32, :10] = pixels[32, 32:43] = PINK  # just under and just over a hundredth of the tile
    pixels[32:, 64:] = 0
    ids = open_catalog(aperio(tmp_path / "a.svs", pixels), read="tile=32").ids
    assert ids == ["a.svs/x0_y0_32px", "a.svs/x32_y0_32px", "a.svs/x32_y32_32px"]


def test_glass_stays_if_asked_for_labelled_or_known_to_the_classifier(tmp_path):
    path = aperio(tmp_path / "a.svs", on_glass())
    assert len(open_catalog(path, read="tile=32,glass=keep").ids) == 6
    (table := tmp_path / "labels.csv").write_text("path,label\na.svs/x0_y0_32px,tumour\na.svs/x64_y32_32px,glass\n")
    assert open_catalog(path, table).columns["label"] == ["tumour", None, "glass"]
    stored_earlier = Reading(refuses_other_channels=True, tile=32)
    assert len(open_catalog(path, like=stored_earlier).ids) == 6
    fitted = read(path, read="tile=32")[0].reading.model_copy(update={"refuses_other_channels": True})
    assert len(open_catalog(path, like=fitted).ids) == 2


@pytest.mark.parametrize(
    ("pixels", "tags", "count"),
    [
        (on_glass(), [], 2),
        (on_glass((150, 110, 70), glass=(225, 220, 205)), [], 2),
        (on_glass((90, 90, 90)), [], 6),  # a mark on paper
        (on_glass((60, 110, 50)), [], 6),  # a wood under cloud
        (on_glass(), [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0))], 6),  # heath in snow
    ],
)
def test_a_plain_tiff_has_glass_only_if_it_is_stained_and_has_no_place(tmp_path, pixels, tags, count):
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=tags)
    assert len(open_catalog(tmp_path / "a.tif", read="tile=32").ids) == count


def test_a_mirax_index_may_not_name_files_outside_its_folder(tmp_path):
    Image.fromarray(noise_images(1, 8, 8)[0]).save(path := tmp_path / "a.mrxs", "JPEG")
    assert "needs the folder" in refusal("inspect", path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/Slidedat.ini").write_text("[DATAFILE]\nFILE_COUNT = 1\nFILE_0 = ../../other.dat\n")
    assert "outside its folder" in refusal("inspect", path)
