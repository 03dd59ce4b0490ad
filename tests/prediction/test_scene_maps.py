import numpy as np
import pytest
import rasterio
import tifffile

from augwise.data.parts import Grid, Parent, Part
from augwise.prediction.scene_maps import reserve_scene_maps, write_scene_maps
from augwise.storage.outputs import Outputs

SCALE = (33550, "d", 3, (10, 20, 0))
TIE = (33922, "d", 6, (4, 6, 0, 500_000, 5_400_000, 0))
TURNED = (34264, "d", 16, (8, 6, 0, 500_000, 6, -8, 0, 5_400_000, 0, 0, 0, 0, 0, 0, 0, 1))


def write_scene_map(out, grid, raster, *legend):
    write_scene_maps({grid: out}, list(map(grid.tile, range(grid.count))), np.concatenate(raster), *legend)


def on_the_ground(path, column, row):
    """Of a place that is counted from the corner of the first pixel, as the GeoTIFF standard has it."""
    with tifffile.TiffFile(path) as tiff:
        tags = tiff.geotiff_metadata
    assert tags["ProjectedCSTypeGeoKey"] == 32632
    if tags["GTRasterTypeGeoKey"] == 2:
        column, row = column - 0.5, row - 0.5
    if "ModelTransformation" in tags:
        return (np.array(tags["ModelTransformation"]) @ (column, row, 0, 1))[:2]
    i, j, _, x, y, _ = tags["ModelTiepoint"]
    return x + (column - i) * tags["ModelPixelScale"][0], y - (row - j) * tags["ModelPixelScale"][1]


@pytest.mark.parametrize("tags", [[SCALE, TIE], [TURNED]])
@pytest.mark.parametrize("raster_type", [1, 2])
def test_the_map_lies_on_its_scene(tmp_path, tags, raster_type):
    keys = (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, raster_type, 3072, 0, 1, 32632))
    scene, out = tmp_path / "scene.tif", tmp_path / "map.tif"
    tifffile.imwrite(scene, np.zeros((40, 50), np.uint8), extratags=[*tags, keys])
    write_scene_map(out, Grid("scene.tif", 40, 50, 16, scene), np.zeros((3, 4), np.uint8), ["forêt"], ["#102030"])
    for column, row in ((0, 0), (3, 2)):
        np.testing.assert_allclose(on_the_ground(out, column, row), on_the_ground(scene, 16 * column, 16 * row), 1e-12)
    with tifffile.TiffFile(out) as tiff:
        assert '<Item name="CLASS_0">forêt</Item>' in tiff.pages[0].tags["GDAL_METADATA"].value
        assert (tiff.pages[0].colormap[:, 0] >> 8).tolist() == [16, 32, 48] and tiff.pages[0].nodata == 255


def test_a_world_file_places_the_map(tmp_path):
    scene, out = tmp_path / "scene.tif", tmp_path / "map.tif"
    tifffile.imwrite(scene, np.zeros((32, 32), np.uint8))
    scene.with_suffix(".tfw").write_text("10\n0\n0\n-10\n1005\n1995\n")
    write_scene_map(out, Grid("scene.tif", 32, 32, 16, scene), np.ones((2, 2, 3), np.uint8), ["a", "b", "c"])
    with tifffile.TiffFile(out) as tiff:
        assert tiff.pages[0].tags["ModelPixelScaleTag"].value[:2] == (160, 160)
        assert tiff.pages[0].tags["ModelTiepointTag"].value[:5] == (0, 0, 0, 1000, 2000)
        assert tiff.pages[0].samplesperpixel == 3
    assert Outputs().file(out, "--out", ".tif") == out  # augwise wrote it, so it may be replaced


def test_scenes_of_one_name_get_maps_of_their_own(tmp_path):
    tiles = [Grid(name, 32, 32, 16, tmp_path).tile(0) for name in ("may/a.tif", "june/a.tif")]
    assert len(set(reserve_scene_maps(tiles, tmp_path / "out.csv", Outputs()).values())) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "scene.tif.aux.xml",
            "<PAMDataset><SRS>EPSG:32632</SRS><GeoTransform>1000,10,0,2000,0,-10</GeoTransform></PAMDataset>",
        ),
        *((f"scene.{suffix}", "10\n0\n0\n-10\n1005\n1995\n") for suffix in ("TFW", "tifw", "wld")),
    ],
)
def test_a_sidecar_places_the_map_as_gdal_places_the_scene(tmp_path, name, content):
    tifffile.imwrite(scene := tmp_path / "scene.tif", np.zeros((32, 32), np.uint8))
    (tmp_path / name).write_text(content)
    write_scene_map(tmp_path / "map.tif", Grid("scene.tif", 32, 32, 16, scene), np.ones((2, 2), np.float32), ["score"])
    with rasterio.open(scene) as expected, rasterio.open(tmp_path / "map.tif") as found:
        assert (found.crs, found.bounds, found.descriptions) == (expected.crs, (1000, 1680, 1320, 2000), ("score",))


def test_control_points_are_carried_over(tmp_path):
    points = (33922, "d", 18, (0, 0, 0, 5, 50, 0, 32, 0, 0, 6, 50, 0, 0, 16, 0, 5, 49, 0))
    tifffile.imwrite(scene := tmp_path / "scene.tif", np.zeros((32, 32), np.uint8), extratags=[points])
    write_scene_map(tmp_path / "map.tif", Grid("scene.tif", 32, 32, 16, scene), np.ones((2, 2), np.float32), ["score"])
    with rasterio.open(tmp_path / "map.tif") as found:
        assert [(each.col, each.row, each.x, each.y) for each in found.gcps[0]] == [
            (0, 0, 5, 50),
            (2, 0, 6, 50),
            (0, 1, 5, 49),
        ]


def test_tiles_close_ups_and_slices_are_all_parts(tmp_path):
    grid = Grid("scene.tif", 40, 50, 16, tmp_path)
    assert [grid.cell(grid.tile(number)) for number in range(12)] == list(np.ndindex(3, 4))
    assert grid.tile(11).path == "scene.tif/x34_y24_16px"
    close_up = Part(Parent("a.png", 40, 50), 10.5, 5, 20, 25)
    assert close_up.box == (10.5 / 40, 0.1, 0.5, 0.5) and close_up.window == (range(10, 31), range(5, 30))
    assert Part(Parent("head.nii", 40, 50), 0, 0, 40, 50, page=7).path == "head.nii/page7"
