"""Masks as people have them give the same classes, and bad ones a clear error."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from segmentation.spots import COLOURS, as_strokes, spotted, write_spots
from support import noise_images, save_image

from augwise.data.loading import load_images
from augwise.errors import InputError
from augwise.progress import Progress
from augwise.segmentation.marks import Marks, without_masks_in
from augwise.segmentation.masks import Legend, read_mask, write_mask
from augwise.segmentation.polygons import outlines_in
from augwise.sources import open_catalog

STROKES = as_strokes(spotted(0)[1])
PALETTE = [0, 0, 0, 0, 128, 0, 128, 0, 0]


def found(images, masks, unmarked=None):
    """The legend, and the masks by their images."""
    progress = Progress(quiet=True)
    catalog = without_masks_in(open_catalog(images), images, masks)
    marks = Marks.find(masks, catalog, progress, unmarked)
    loaded = load_images(catalog, 8, progress)
    return marks.legend, {loaded.ids[index]: mask for index, mask in marks.of(loaded, range(len(loaded)))}


def with_palette(values, palette=PALETTE):
    picture = Image.fromarray(values)
    picture.putpalette(palette + [224] * (768 - len(palette)))
    return picture


def in_colour(mask):
    colours = np.array([(0, 0, 0, 255), (0, 128, 0, 255), (128, 0, 0, 255), (9, 9, 200, 0)], np.uint8)
    return colours[mask.clip(max=3)]


@pytest.mark.parametrize(
    ("name", "save", "names"),
    [
        ("0.png", Image.fromarray(STROKES).save, "0 1 2"),
        ("0_mask.png", Image.fromarray(STROKES).convert("RGB").save, "0 1 2"),
        ("0.png", with_palette(STROKES).save, "0 1 2"),
        ("0.png", Image.fromarray(np.where(STROKES == 2, 1000, STROKES.astype(np.uint16))).save, "0 1 1000"),
        ("0.png", Image.fromarray(in_colour(STROKES)).save, "000000 008000 800000"),
        ("0.tif", lambda path: tifffile.imwrite(path, STROKES.astype(np.int32)), "0 1 2"),
        ("0.tif", lambda path: tifffile.imwrite(path, np.where(STROKES == 255, np.nan, STROKES)), "0 1 2"),
    ],
)
def test_every_form_gives_the_same_mask_and_is_written_back_in_its_own_values(name, save, names, tmp_path):
    images, masks = write_spots(tmp_path, 2, marked=0)
    masks.mkdir()
    save(masks / name)
    legend, by_image = found(images, masks)
    assert legend.names == names.split() and list(by_image) == ["0.png"]
    np.testing.assert_array_equal(by_image["0.png"], STROKES)

    write_mask(tmp_path / "again.png", STROKES, legend)
    np.testing.assert_array_equal(read_mask(tmp_path / "again.png", legend), STROKES)
    written = np.asarray(Image.open(tmp_path / "again.png"))[STROKES == 2][0]
    assert written.tolist() == ([128, 0, 0, 255] if legend.form == "colour" else int(legend.names[2]))


def test_white_is_a_class_in_black_and_white_masks_and_another_value_can_be_unmarked(tmp_path):
    images, masks = write_spots(tmp_path, 2, 2, lambda mask: np.uint8(255) * (mask == 2))
    Image.open(masks / "1.png").save(masks / "1.jpg", quality=90)
    (masks / "1.png").unlink()
    legend, by_image = found(images, masks)
    assert legend.names == ["0", "255"]
    np.testing.assert_array_equal(by_image["1.png"], spotted(1)[1] == 2)

    images, masks = write_spots(tmp_path / "napari", 1, 1, lambda mask: as_strokes(mask) + np.uint8(1))
    (masks / "classes.txt").write_text("nothing\npaper\nleaf\nspot\n")
    legend, by_image = found(images, masks, unmarked="0")
    assert legend.names == ["paper", "leaf", "spot"]
    np.testing.assert_array_equal(by_image["0.png"], STROKES)


def test_palettes_that_number_their_colours_differently_are_read_by_colour(tmp_path):
    images, masks = write_spots(tmp_path, 2, 2)
    with_palette(spotted(0)[1]).save(masks / "0.png")
    with_palette(2 - spotted(1)[1], [*PALETTE[6:], *PALETTE[3:6], *PALETTE[:3]]).save(masks / "1.png")
    np.testing.assert_array_equal(found(images, masks)[1]["1.png"], spotted(1)[1])


def test_masks_may_lie_in_a_folder_of_the_data_or_beside_their_images(tmp_path):
    images, masks = write_spots(tmp_path, 3, 2)
    masks = masks.rename(images / "strokes")
    assert list(found(images, masks)[1]) == ["0.png", "1.png"]
    for mask in masks.iterdir():
        mask.rename(images / f"{mask.stem}_mask.png")
    assert list(found(images, images)[1]) == ["0.png", "1.png"]


@pytest.mark.parametrize(
    ("name", "pixels", "said"),
    [
        ("1.png", np.zeros((28, 42), np.uint8), "is 42 x 28 px, and 1.png is 84 x 56 px"),
        ("lost.png", STROKES, "have no image in .*: lost.png"),
        ("1.png", noise_images(1, 56, 84)[0], "different values or colours"),
        ("1.jpg", COLOURS[spotted(1)[1]].astype(np.uint8), "it is a JPEG"),
        ("0_mask.png", STROKES, "0.png has two masks"),
    ],
)
def test_a_bad_mask_is_named(name, pixels, said, tmp_path):
    images, masks = write_spots(tmp_path, 2, 1)
    save_image(masks / name, pixels)
    with pytest.raises(InputError, match=said):
        found(images, masks)


def test_a_mask_that_fits_two_images_is_refused_until_its_folder_tells(tmp_path):
    for site in "ab":
        save_image(tmp_path / "images" / site / "0.png", spotted(0)[0])
    mask = save_image(tmp_path / "masks/0.png", STROKES)
    with pytest.raises(InputError, match=r"may be of a/0\.png, b/0\.png"):
        found(tmp_path / "images", mask.parent)
    save_image(tmp_path / "sorted/b/0.png", STROKES)
    assert list(found(tmp_path / "images", tmp_path / "sorted")[1]) == ["b/0.png"]


# A spot from (20, 10) to (30, 16), which is listed before the leaf that it lies on.
SPOT, LEAF = [20, 10, 30, 10, 30, 16, 20, 16], [10, 5, 60, 5, 60, 40, 10, 40]
COCO = {
    "images": [{"id": n, "file_name": f"C:\\old\\{n}.png", "height": 56, "width": 84} for n in range(2)],
    "categories": [{"id": 7, "name": "spot"}, {"id": 3, "name": "leaf"}],
    "annotations": [
        {"image_id": 0, "category_id": 7, "segmentation": [SPOT]},
        {"image_id": 0, "category_id": 3, "segmentation": [LEAF]},
    ],
}
CVAT = """<annotations><image name="0.png" width="84" height="56">
<mask label="spot" rle="0, 60" left="20" top="10" width="10" height="6"/><tag label="seen"/>
<polygon label="leaf" points="10,5;60,5;60,40;10,40"/></image><image name="1.png" width="84" height="56"/>
</annotations>"""
LABELME = {
    "imagePath": "..\\its first name.png",
    "imageHeight": 56,
    "imageWidth": 84,
    "shapes": [
        {"label": "spot", "shape_type": "rectangle", "points": [[30, 16], [20, 10]]},
        {"label": "leaf", "shape_type": "polygon", "points": np.reshape(LEAF, (-1, 2)).tolist()},
    ],
}


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", json.dumps(COCO)), ("a.xml", CVAT), ("0.json", json.dumps(LABELME))]
)
def test_outlines_are_drawn_with_the_small_on_the_large(name, text, tmp_path):
    images, _ = write_spots(tmp_path, 2, 0)
    (tmp_path / name).write_text(text)
    expected = np.zeros((56, 84), np.uint8)
    expected[5:40, 10:60] = 1
    expected[10:16, 20:30] = 2
    for given in (tmp_path / name, tmp_path):
        legend, by_image = found(images, given)
        assert legend.names == ["background", "leaf", "spot"] and list(by_image) == ["0.png"]
        np.testing.assert_array_equal(by_image["0.png"], expected)


def test_with_shapes_of_background_the_rest_is_not_marked(tmp_path):
    images, _ = write_spots(tmp_path, 1, 0)
    shapes = [LABELME["shapes"][0], {"label": "_background_", "shape_type": "circle", "points": [[60, 30], [70, 30]]}]
    (tmp_path / "0.json").write_text(json.dumps(LABELME | {"shapes": shapes}))
    legend, by_image = found(images, tmp_path / "0.json")
    assert legend.names == ["background", "spot"] and by_image["0.png"][0, 0] == 255
    assert (by_image["0.png"] == 0).sum() == pytest.approx(100 * np.pi, rel=0.03)


def test_cocos_packed_runs_are_those_of_the_plain_ones(tmp_path):
    # By hand: 40 is "X1", since 40 = 8 + 32; the fourth run is stored as 2 - 5, and the fifth as 50 - 3.
    drawn = []
    for counts in ([40, 5, 3, 2, 50], "X153M_1"):
        annotation = {"image_id": 0, "category_id": 7, "segmentation": {"size": [10, 10], "counts": counts}}
        image = {"id": 0, "file_name": "0.png", "height": 10, "width": 10}
        (tmp_path / "a.json").write_text(json.dumps(COCO | {"images": [image], "annotations": [annotation]}))
        drawn.append(outlines_in(tmp_path / "a.json")[0].drawing().numbers)
    assert drawn[0][:, 4].tolist() == [1, 1, 1, 1, 1, 0, 0, 0, 1, 1] and drawn[0].sum() == 7
    np.testing.assert_array_equal(*drawn)


def test_a_mask_with_a_class_that_the_legend_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="has 2, which is none of the classes"):
        read_mask(save_image(tmp_path / "0.png", STROKES), Legend.named(["paper", "leaf"]))
