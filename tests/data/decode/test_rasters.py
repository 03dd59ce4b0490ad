"""What GDAL knows of a GeoTIFF, and the files and addresses that no reader may be led to."""

import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import rasterio
import tifffile
from support import noise_images, read

from augwise.data.choices import ReadChoices
from augwise.data.decode import decode_file
from augwise.data.decode.scenes import scene_place
from augwise.data.loading import load_images
from augwise.data.reading import Conversion, Reading
from augwise.errors import InputError
from augwise.progress import Progress
from augwise.sources import open_catalog

PLACE = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_400_000)}
NO_DATA = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>{}</NoDataValue></PAMRasterBand></PAMDataset>'


def geotiff(path, pixels, scale=1, offset=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    form = {"height": height, "width": width, "count": count, "dtype": pixels.dtype, "compress": "deflate"}
    with rasterio.open(path, "w", **{"driver": "GTiff"} | form | PLACE | options) as dataset:
        dataset.scales, dataset.offsets = [scale] * count, [offset] * count
        dataset.write(pixels.transpose(2, 0, 1))
    return path


def counts(height=32, width=48, bands=1, seed=0):
    return np.random.default_rng(seed).integers(1000, 2000, (height, width, bands), np.uint16)


def assembled(path, choices=""):
    """From its tiles, with NaN where there is none."""
    catalog = open_catalog(path, read=f"tile=16,{choices}")
    grid = catalog.parts[0].parent
    tiles = [catalog.decode(index, 16).pixels for index in range(len(catalog.ids))]
    pixels = np.full((grid.height, grid.width, tiles[0].shape[2]), np.nan)
    for part, tile in zip(catalog.parts, tiles, strict=True):
        pixels[np.ix_(*part.window)] = tile
    return pixels


def assert_read_as(path, expected, choices=""):
    np.testing.assert_allclose(decode_file(path, 999, ReadChoices.parse(choices)).pixels, expected, rtol=1e-6)
    np.testing.assert_allclose(assembled(path, choices), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("fill", "options"),
    [
        (np.nan, {"compress": "lerc"}),
        (np.nan, {"compress": "lerc_zstd", "nodata": np.nan}),
        (-9999, {"sparse_ok": True, "nodata": -9999}),
        (np.finfo(np.float32).min, {"sparse_ok": True, "nodata": np.finfo(np.float32).min, "compress": "none"}),
    ],
)
def test_gaps_in_lerc_and_sparse_files_are_no_data(tmp_path, fill, options):
    heights = counts().astype(np.float32)
    heights[:16, :20] = np.nan
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    assert_read_as(geotiff(tmp_path / "a.tif", np.nan_to_num(heights, nan=fill), **tiles, **options), heights)


def test_jpeg_that_is_interleaved_by_band_is_what_gdal_reads(tmp_path):
    path = geotiff(tmp_path / "a.tif", noise_images(1, 32, 48)[0], compress="jpeg", interleave="band")
    with rasterio.open(path) as dataset:
        assert_read_as(path, dataset.read().transpose(1, 2, 0))


def test_a_declared_scale_is_applied_after_no_data(tmp_path):
    stored = counts(bands=2)
    stored[:3] = 0
    path = geotiff(tmp_path / "a.tif", stored, 1e-4, -0.1, nodata=0)
    assert_read_as(path, np.where(stored, stored * 1e-4 - 0.1, np.nan))
    assert_read_as(path, np.where(stored, stored, np.nan), "scale=ignore")
    assert read(path)[0].reading.nodata == pytest.approx(-0.1)


def under(conversion, path):
    return load_images(open_catalog(path, read="tile=none"), 32, Progress(quiet=True), like=conversion).batch([0])


def test_a_model_is_given_the_units_that_it_was_fitted_on(tmp_path):
    before = geotiff(tmp_path / "before.tif", counts(), 1e-4)
    after = geotiff(tmp_path / "after.tif", counts() + 1000, 1e-4, -0.1)
    floats = geotiff(tmp_path / "floats.tif", counts() * np.float32(1e-4))
    for fitted in (before, floats):
        conversion = read(fitted)[0].conversion
        np.testing.assert_allclose(under(conversion, after).image(0), under(conversion, fitted).image(0), atol=1)

    plain = read(geotiff(tmp_path / "plain.tif", counts()))[0].conversion
    stored_earlier = Conversion(1, plain.value_range, Reading(channels=(1,), refuses_other_channels=True))
    for conversion in (plain, stored_earlier, Conversion(1, plain.value_range)):
        np.testing.assert_array_equal(under(conversion, before).image(0), counts())


@pytest.mark.parametrize(
    ("bands", "dtype", "opaque"), [(5, "u2", 65535), (3, "u2", 65535), (4, "u1", 255), (1, "f4", 255)]
)
def test_an_alpha_band_is_an_outline_and_no_band(tmp_path, bands, dtype, opaque):
    pixels = (counts(bands=bands + 1) // 10).astype(dtype)
    pixels[..., -1] = opaque * (np.arange(48) > 3)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, photometric="minisblack", extrasamples=[0] * (bands - 1) + [2], compression="zlib")
    assert_read_as(path, np.where(pixels[..., -1:], pixels[..., :-1], 0 if dtype == "u1" else np.nan))
    fitted_with_it = read(path, read="alpha=band")[0].conversion
    stored_earlier = Reading(channels=(bands + 1,), refuses_other_channels=True)
    found = under(Conversion(bands + 1, fitted_with_it.value_range, stored_earlier), path)
    np.testing.assert_array_equal(found.image(0), under(fitted_with_it, path).image(0))


@pytest.mark.parametrize("choices", ["tile=16", "tile=none"])
@pytest.mark.parametrize("data", ["data", "data/a.tif"])
def test_cached_pixels_follow_their_sidecar(tmp_path, data, choices):
    pixels = counts()
    pixels[:, :16] = 7
    geotiff(tmp_path / "data/a.tif", pixels)
    sidecar = tmp_path / "data/a.tif.aux.xml"

    def lowest():
        return read(tmp_path / data, read=choices)[0].value_range.low[0]

    assert lowest() == 7
    sidecar.write_text(NO_DATA.format(7))
    assert lowest() >= 1000
    sidecar.write_text(NO_DATA.format(8))
    assert lowest() == 7


def test_a_mask_beside_the_file_marks_no_data_in_an_archive_too(tmp_path):
    path = geotiff(tmp_path / "data/a.tif", counts())
    valid = np.broadcast_to(np.arange(48) > 3, (32, 48))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(valid)
    expected = np.where(valid[..., None], counts(), np.nan)
    assert_read_as(path, expected)
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ("a.tif", "a.tif.msk"):
            archive.write(path.with_name(name), name)
    np.testing.assert_array_equal(open_catalog(tmp_path / "data.zip").decode(0, 99).pixels, expected)


def test_a_scene_that_is_too_large_is_read_from_an_overview_under_its_mask(tmp_path, monkeypatch):
    path = geotiff(tmp_path / "a.tif", counts(64, 64))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(np.broadcast_to(np.arange(64) >= 16, (64, 64)))
        dataset.build_overviews([2, 4])
    with rasterio.open(path, overview_level=0) as dataset:
        expected = np.where(dataset.read_masks(1), dataset.read(1), np.nan)
    monkeypatch.setattr("augwise.data.decode.tiff.MAX_PIXELS", 40 * 40)
    np.testing.assert_array_equal(decode_file(path, 99).pixels[..., 0], expected)


@pytest.mark.parametrize(("name", "driver"), [("a.png", "PNG"), ("a.jp2", "JP2OpenJPEG")])
def test_a_scene_need_be_no_tiff(tmp_path, name, driver):
    lossless = {"reversible": True, "quality": 100} if driver != "PNG" else {}
    path = geotiff(tmp_path / name, counts(), driver=driver, compress=None, **lossless)
    np.testing.assert_array_equal(assembled(path), counts())
    assert scene_place(path) == {"crs": rasterio.CRS.from_epsg(32632), "transform": PLACE["transform"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its address on this machine, and its log. It is a process, since GDAL may hold the GIL while it waits."""
    folder = tmp_path_factory.mktemp("server")
    command = [sys.executable, "-u", "-m", "http.server", "0", "--bind", "127.0.0.1"]
    log = folder / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        yield re.search(r"http://[\d.:]+", process.stdout.readline().decode())[0], log
        process.terminate()


def vrt(source):
    """GDAL opens the source as soon as it opens this."""
    options = f"<GDALWarpOptions><SourceDataset>{source}</SourceDataset></GDALWarpOptions>"
    band = '<VRTRasterBand dataType="Byte" band="1" subClass="VRTWarpedRasterBand"/>'
    return f'<VRTDataset rasterXSize="48" rasterYSize="32" subClass="VRTWarpedDataset">{band}{options}</VRTDataset>'


def lead(way, path, target):
    """Make the file, or one beside it, name the target."""
    overviews = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{target}</MDI></Metadata>'
    if way == "tag":
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=target)
    elif way == ".aux.xml":
        srs = f"<SRS>{target.removeprefix('/vsicurl/')}</SRS><GeoTransform>0,1,0,0,0,-1</GeoTransform>"
        path.with_name(path.name + way).write_text(f"<PAMDataset>{srs}{overviews}</PAMDataset>")
    else:
        path.with_name(path.name + way).write_text(vrt(target))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("by_a_file_outside", [False, True])
@pytest.mark.parametrize("way", ["", ".ovr", ".msk", ".aux.xml", "tag"])
def test_no_file_leads_gdal_to_the_network_or_out_of_data(tmp_path, server, way, by_a_file_outside, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    address, log = server
    target = f"/vsicurl/{address}/{tmp_path.name}/a.tif"
    if by_a_file_outside:  # which gives itself away when it is opened
        (outside := tmp_path / "outside.vrt").write_text(vrt(target))
        target = str(outside)
    path = geotiff(tmp_path / "data/a.tif", counts(), compress="lerc")
    lead(way, path, target)

    for data in (path, path.parent, shutil.make_archive(tmp_path / "data", "zip", path.parent)):
        for choices in ("tile=16", "tile=none"):
            if way in (".ovr", ".aux.xml"):
                assert len(read(data, read=choices)[0]) in (1, 6)
                assert scene_place(path)
            else:
                with pytest.raises(InputError, match=r"a\.tif"):
                    read(data, read=choices)
    assert tmp_path.name not in log.read_text()

    with suppress(rasterio.RasterioIOError), rasterio.open(path) as unguarded:  # to show that the bait works
        unguarded.read(masked=True, out_shape=(1, 8, 12))
    assert tmp_path.name in log.read_text()


@pytest.mark.parametrize("axes", ["CYX", "ZYX"])
def test_each_file_of_an_ome_set_gives_its_own_planes(tmp_path, axes):
    """One for each position. The first lies outside DATA, where no other may look."""
    stacks = noise_images(6, 32, 48, 1)[..., 0].reshape(3, 2, 32, 48)
    paths = [tmp_path / "0.ome.tif", tmp_path / "data/1.ome.tif", tmp_path / "data/2.ome.tif"]
    sizes = f'SizeX="48" SizeY="32" SizeT="1" Size{axes[0]}="2" Size{"Z" if axes == "CYX" else "C"}="1"'
    images = "".join(
        f'<Image ID="Image:{n}"><Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}><TiffData IFD="0" PlaneCount="2">'
        f'<UUID FileName="{path}">urn:uuid:{n}</UUID></TiffData></Pixels></Image>'
        for n, path in enumerate(paths)
    )
    (tmp_path / "data").mkdir()
    for n, path in enumerate(paths):
        description = f'<?xml version="1.0"?><OME UUID="urn:uuid:{n}">{images}</OME>'
        tifffile.imwrite(path, stacks[n], description=description, metadata=None, photometric="minisblack")
    for path, stack in zip(paths[1:], stacks[1:], strict=True):
        assert_read_as(path, np.dstack(stack) if axes == "CYX" else stack[1, ..., None], "pages=middle")


def test_an_ome_file_for_each_time_keeps_its_channels(tmp_path):
    stacks = noise_images(4, 32, 48, 1)[..., 0].reshape(2, 2, 32, 48)
    files = "".join(
        f'<TiffData FirstT="{n}" IFD="0" PlaneCount="2"><UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData>'
        for n in range(2)
    )
    pixels = f'<Pixels DimensionOrder="XYCZT" SizeX="48" SizeY="32" SizeC="2" SizeZ="1" SizeT="2">{files}</Pixels>'
    for n, stack in enumerate(stacks):
        description = f'<?xml version="1.0"?><OME UUID="urn:uuid:{n}"><Image ID="Image:0">{pixels}</Image></OME>'
        tifffile.imwrite(tmp_path / f"{n}.ome.tif", stack, description=description, metadata=None, photometric=1)
    for n, stack in enumerate(stacks):
        assert_read_as(tmp_path / f"{n}.ome.tif", np.dstack(stack))
