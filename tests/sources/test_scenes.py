import csv
import struct

import numpy as np
import pytest
import tifffile
from support import cli_json, new_encoder, read, refusal, save_image

import augwise
from augwise.data.catalog import UnreadableError
from augwise.data.decode import decode_file, rasters
from augwise.errors import InputError
from augwise.models.registry import save_encoder
from augwise.sources import open_catalog, scenes

NODATA = 42113


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(1, 250, shape).astype(dtype)


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **options)
    return path


def corner(path):
    x, y, _ = path.rpartition("/")[2].split("_")
    return int(y[1:]), int(x[1:])


GRAY = {"photometric": "minisblack"}
LAYOUTS = {
    "uncompressed": (noise(70, 100, 3), {}),
    "big-endian": (noise(70, 100, dtype=np.uint16) * 200, {"byteorder": ">"}),
    "strips": (noise(70, 100, 3), {"rowsperstrip": 9, "compression": "lzw", "predictor": True}),
    "one strip": (noise(70, 100), {"rowsperstrip": 70, "compression": "zstd"}),
    "tiles": (noise(70, 100, 3), {"tile": (48, 16), "compression": "zlib", "bigtiff": True}),
    "jpeg": (noise(70, 100, 3), {"tile": (48, 48), "compression": "jpeg"}),
    "planar": (noise(13, 70, 100, dtype=np.uint16), {"planarconfig": "separate", "tile": (16, 16), **GRAY}),
    "planar strips": (noise(3, 70, 100), {"planarconfig": "separate", "photometric": "rgb", "compression": "zlib"}),
    "floats": (noise(70, 100, 5, dtype=np.float32), {"planarconfig": "contig", "compression": "zlib", **GRAY}),
    "signed": (-noise(70, 100, dtype=np.int16), {"tile": (64, 64)}),
    "bands as pages": (noise(5, 70, 100, dtype=np.uint16), {"compression": "zlib", **GRAY}),
    "rows as pages": (noise(70, 100, 5, dtype=np.uint16), GRAY),
    "stack": (noise(2, 5, 70, 100), {"ome": True, "metadata": {"axes": "CZYX"}, "compression": "zlib", **GRAY}),
    "uncompressed stack": (noise(5, 2, 70, 100), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
    "palette": (noise(70, 100), {"colormap": noise(3, 256, dtype=np.uint16) * 256, "tile": (16, 16)}),
    "one bit": (noise(70, 100) > 100, {"rowsperstrip": 8, **GRAY}),
    "narrower than a tile": (noise(20, 100, 3), {"tile": (16, 16)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_are_the_windows_of_the_whole_picture(tmp_path, layout):
    pixels, options = LAYOUTS[layout]
    path = write(tmp_path / "scene.tif", pixels, **options)
    catalog = open_catalog(path, read="tile=32,pages=max" if "stack" in layout else "tile=32")
    whole = decode_file(path, 1000, catalog.choices).pixels
    covered = np.zeros(whole.shape[:2], bool)
    for index in np.random.default_rng(0).permutation(len(catalog.ids)):
        top, left = corner(catalog.ids[index])
        tile = catalog.decode(index, 32).pixels
        assert tile.shape[:2] == (min(32, len(whole)), 32)
        np.testing.assert_array_equal(tile, whole[top : top + 32, left : left + 32], strict=True)
        covered[top : top + 32, left : left + 32] = True
    assert covered.all()


def test_a_pyramid_is_read_at_full_size_under_its_mask(tmp_path):
    pixels = noise(64, 64, 3)
    valid = np.ones((64, 64), bool)
    valid[:32, :40] = False
    with tifffile.TiffWriter(tmp_path / "scene.tif") as tiff:
        options = {"tile": (16, 16), "compression": "zlib", "metadata": None}
        tiff.write(pixels, **options)
        tiff.write(valid, subfiletype=4, photometric="mask", **options)
        tiff.write(pixels[::2, ::2], subfiletype=1, **options)
    catalog = open_catalog(tmp_path / "scene.tif", read="tile=32")
    assert list(map(corner, catalog.ids)) == [(0, 32), (32, 0), (32, 32)]
    np.testing.assert_array_equal(catalog.decode(0, 32).pixels, (pixels * valid[..., None])[:32, 32:])


def test_blank_tiles_are_left_out_and_found_once(tmp_path, monkeypatch):
    pixels = noise(32, 96, dtype=np.uint16)
    pixels[:16, :16] = 0
    pixels[:16, 16:28] = 999  # most of a tile
    pixels[:16, 32:36] = 999
    tiles = [pixels[y : y + 16, x : x + 16] for y in (0, 16) for x in range(0, 96, 16)]
    sparse = {"shape": pixels.shape, "dtype": pixels.dtype, "tile": (16, 16), "compression": "zlib"}
    path = write(tmp_path / "scene.tif", iter([*tiles[:-1], None]), extratags=[(NODATA, "s", 0, "999")], **sparse)
    images, notices = read(path, read="tile=16")
    assert "9 tiles of 16 px" in notices and "Another 3 are blank" in notices
    assert corner(images.ids[0]) == (0, 32) and images.value_range.high[0] < 250

    with monkeypatch.context() as patch:
        patch.delattr(scenes, "_survey")
        assert open_catalog(path, read="tile=16").ids == images.ids
    assert len(open_catalog(write(path, pixels + 1), read="tile=16").ids) == 12
    with pytest.raises(InputError, match=r"Every tile .* is blank"):
        open_catalog(write(path, pixels * 0), read="tile=16")


def test_every_tile_agrees_on_the_last_band_and_on_the_depth(tmp_path):
    pixels = noise(32, 128, 4)
    pixels[:, :32, 3] = 255  # alone, it would pass for an outline
    catalog = open_catalog(write(tmp_path / "infrared.tif", pixels), read="tile=32")
    assert [catalog.decode(index, 32).pixels.shape[2] for index in range(4)] == [4] * 4
    pixels[..., 3] = 255
    pixels[:, :32, 3] = 0
    catalog = open_catalog(write(tmp_path / "outline.tif", pixels), read="tile=32")
    assert [catalog.decode(index, 32).pixels.shape[2] for index in range(len(catalog.ids))] == [3] * 3

    deep = noise(32, 64, dtype=np.uint16)
    deep[0, 40] = 4000
    assert open_catalog(write(tmp_path / "deep.tif", deep), read="tile=32").decode(0, 32).peak == 4000


def test_which_files_of_a_folder_are_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr(scenes, "MAX_PIXELS", 300 * 300)
    write(tmp_path / "large.tif", noise(300, 400))
    write(tmp_path / "small.tif", noise(40, 40))
    write(tmp_path / "out.large.map.tif", noise(2, 2))
    catalog = open_catalog(tmp_path)
    assert catalog.ids[3:] == ["large.tif/x144_y44_256px", "small.tif"]
    assert "1 of the images stay whole" in " ".join(catalog.notices)
    assert len(open_catalog(tmp_path, read="tile=20").ids) == 15 * 20 + 4
    for choice in ("tile=none", "rules=0.1"):
        assert "large.tif" in open_catalog(tmp_path, read=choice).ids
    for index in range(10):
        save_image(tmp_path / f"{index}.png")
    assert "large.tif" in open_catalog(tmp_path).ids


def claiming(path, side):
    """A file whose header says that it has so many pixels a side."""
    write(path, noise(16, 16), tile=(16, 16), compression="zlib", metadata=None)
    with tifffile.TiffFile(path) as tiff:
        places = [tiff.pages[0].tags[name].valueoffset for name in ("ImageWidth", "ImageLength")]
    content = bytearray(path.read_bytes())
    for place in places:
        struct.pack_into("<I", content, place, side)
    path.write_bytes(content)
    return path


def test_refusals_come_from_the_header_and_name_a_remedy(tmp_path, monkeypatch):
    assert "give --read tile=512" in refusal("inspect", claiming(tmp_path / "vast.tif", 400_000))
    assert "a part at a time" in refusal("inspect", claiming(tmp_path / "vast.tif", 2**31 - 1))
    assert "damaged" in refusal("inspect", claiming(tmp_path / "vast.tif", 20_000))
    bands = write(tmp_path / "bands.tif", noise(40, 40, 20), planarconfig="contig", **GRAY)
    assert "20 channels" in refusal("inspect", bands, "--read", "tile=16")
    assert "16" in refusal("inspect", bands, "--read", "tile=4")

    monkeypatch.setattr(rasters, "MOST_DECODED_BYTES", 3000)
    strip = write(tmp_path / "strip.tif", noise(64, 64), rowsperstrip=64, compression="zlib")
    assert "TILED=YES" in refusal("inspect", strip, "--read", "tile=16")
    write(tmp_path / "good.tif", noise(64, 64))
    images, notices = read(tmp_path, read="tile=16")
    assert len(images) == 16 and "Skipped 3 of the scenes" in notices
    assert [file.path for file in images.skipped] == ["bands.tif", "strip.tif", "vast.tif"]
    with pytest.raises(InputError, match="Cannot cut"):
        open_catalog(tmp_path, read="tile=16", strict=True)


def test_a_file_that_is_cut_short_gives_the_tiles_that_it_has(tmp_path):
    path = write(tmp_path / "scene.tif", noise(64, 64), tile=(16, 16), compression="zlib")
    path.write_bytes(path.read_bytes()[:-100])
    catalog = open_catalog(path, read="tile=16")
    with pytest.raises(UnreadableError, match="cut short"):
        catalog.decode(15, 16)
    assert len(read(path, read="tile=16")[0]) == 15


def test_groups_are_scenes_or_else_blocks_of_neighbours(tmp_path):
    pixels = noise(192, 192)
    pixels[::, :16] = pixels[:16] = 7  # sea along two sides, which touches many blocks
    one = write(tmp_path / "images/one.tif", pixels)
    images, _ = read(one, read="tile=16")
    assert images.group_name == "block"
    corners = np.array(list(map(corner, images.ids)))
    assert len(images.groups.classes) == len(np.unique(images.group_ids)) == 36
    for code in range(36):
        assert np.ptp(corners[images.groups.codes == code], axis=0).tolist() == [16, 16]
    assert len(np.unique(images.group_ids[(corners == 0).any(axis=1)])) == 1

    write(tmp_path / "images/two.tif", noise(64, 64, seed=1))
    assert set(open_catalog(one.parent, read="tile=16").groups) == {"one.tif", "two.tif"}
    assert open_catalog(one.parent, read="tile=16", group="block").group_name == "block"
    assert open_catalog(one.parent, read="tile=16", group="none").groups is None
    labels = tmp_path / "labels.csv"
    labels.write_text("path,label\none.tif/x16_y16_16px,a\none.tif/x96_y96_16px,b\n")
    assert open_catalog(one.parent, labels, read="tile=16").group_name == "block"
    labels.write_text(labels.read_text() + "two.tif/x0_y0_16px,b\n")
    assert open_catalog(one.parent, labels).group_name == "scene"


def test_a_large_cache_of_tiles_is_fetched_by_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("augwise.data.scan._MOST_BYTES_OF_TILES", 0)
    pixels = noise(32, 64, 3)
    images, _ = read(write(tmp_path / "scene.tif", pixels), read="tile=32")
    assert not images.resident
    np.testing.assert_array_equal(images.batch(np.array([1])).image(0), pixels[:, 32:])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    save_encoder(new_encoder(), path)
    return path


def painted(path, classes, **options):
    """Tiles of 16 px that lean to red or to green, and are black where the class is 255."""
    large = classes.repeat(16, axis=0).repeat(16, axis=1)[..., None]
    pixels = (noise(*large.shape[:2], 3) // 2 + 120 * (large == np.arange(3))) * (large != 255)
    return write(path, pixels.astype(np.uint8), tile=(32, 32), compression="zlib", **options)


@pytest.mark.slow
def test_predict_writes_the_map_and_its_classifier_keeps_the_size_of_tile(tmp_path, model):
    classes = np.random.default_rng(0).integers(0, 2, (6, 8), np.uint8)
    classes[0, 0] = 255
    scene = painted(tmp_path / "scene.tif", classes)
    table = tmp_path / "labels.csv"
    asked = augwise.suggest(model, scene, table, count=20, read="tile=16", quiet=True).suggested
    names = ["field", "wood <b>"]
    labels = [(path, names[classes[tuple(np.array(corner(path)) // 16)]]) for path in asked]
    with table.open("w") as file:
        csv.writer(file).writerows([("path", "label"), *labels])
    result = cli_json("predict", model, scene, "--labels", table, "--out", tmp_path / "first.csv")
    assert result["scene_maps"] == [str(tmp_path / "first.scene.map.tif")]
    np.testing.assert_array_equal(tifffile.imread(result["scene_maps"][0]), classes)
    page = (tmp_path / "first.html").read_text()
    assert "Map of scene.tif" in page and "wood <b>" not in page

    again = open_catalog(scene, tmp_path / "first.csv", read="tile=16")
    assert list(again.columns) == ["label"] and again.group_name == "block"

    later = painted(tmp_path / "later.tif", classes.T)
    result = augwise.predict(model, later, tmp_path / "later.csv", fit=result["classifier"], quiet=True)
    np.testing.assert_array_equal(tifffile.imread(result.scene_maps[0]), classes.T)


def test_a_scene_is_cut_like_the_images_that_are_learnt_from(tmp_path, model):
    for index in range(12):
        tile = painted(tmp_path / "tile.tif", np.array([[index % 2]]))
        save_image(tmp_path / f"chips/{index % 2}/{index}.png", tifffile.imread(tile) + np.uint8(index // 2))
    classes = np.array([[0, 1, 1], [0, 0, 1]], np.uint8)
    scene = painted(tmp_path / "scene.tif", classes)
    result = augwise.predict(model, scene, tmp_path / "out.csv", fit=tmp_path / "chips", robust="none", quiet=True)
    np.testing.assert_array_equal(tifffile.imread(result.scene_maps[0]), classes)


@pytest.mark.slow
def test_anomalies_writes_a_map_of_scores(tmp_path, model):
    classes = np.zeros((5, 6), np.uint8)
    classes[3, 4] = 2
    scene = painted(tmp_path / "scene.tif", classes)
    result = augwise.anomalies(model, scene, tmp_path / "out.csv", read="tile=16", size=32, quiet=True)
    scores = tifffile.imread(result.scene_maps[0])
    assert np.unravel_index(scores.argmax(), scores.shape) == (3, 4)
