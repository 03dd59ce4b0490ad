import numpy as np
import pytest
from PIL import Image

from augwise.sources.masks import mask_files, masks_of, read_mask

LAYOUTS = {
    "several products": {
        "nut/test/good/0.png": [],
        "nut/test/dent/0.png": ["nut/ground_truth/dent/0_mask.png"],
        "screw/test/dent/0.png": ["screw/ground_truth/dent/0_mask.png"],
    },
    "a folder for each image": {
        "test/dent/000.png": ["ground_truth/dent/000/000.png"],
        "test/dent/001.png": ["ground_truth/dent/001/000.png", "ground_truth/dent/001/001.png"],
    },
    "beside the images' folder": {
        "Data/Images/Anomaly/0.JPG": ["Data/Masks/Anomaly/0.png"],
        "Data/Images/Ok/0.JPG": [],
    },
    "within a split": {"test_public/bad/0_lit.png": ["test_public/ground_truth/bad/0_lit_mask.png"], "a/0_lit.png": []},
    "within a class": {"test/hole/rgb/0.png": ["test/hole/gt/0.png"], "train/good/rgb/0.png": []},
    "beside the image": {"kos01/Part0.jpg": ["kos01/Part0_label.bmp"], "kos02/Part0.jpg": ["kos02/Part0_label.bmp"]},
    "a folder for each split": {"train/0.png": ["train_masks/0.png"], "test/0.png": ["test_masks/0.png"]},
    "a class that is called mask": {"mask/0.png": [], "bare/0.png": []},
}


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_image_gets_its_own_masks(layout, tmp_path):
    touch(tmp_path, [*layout, *(mask for masks in layout.values() for mask in masks)])
    ids = list(layout)
    found = masks_of(ids, mask_files(tmp_path, None, ids))
    assert found == {
        index: [tmp_path / mask for mask in layout[name]] for index, name in enumerate(ids) if layout[name]
    }


@pytest.mark.parametrize(
    ("data", "masks", "given"), [("test", "ground_truth", 0), ("Images", "Masks", 0), ("a", "b", 1)]
)
def test_masks_may_lie_outside_of_data(data, masks, given, tmp_path):
    touch(tmp_path, [f"{data}/crack/part-1.jpg", f"{masks}/part-1.png"])
    ids = ["crack/part-1.jpg"]
    files = mask_files(tmp_path / data, tmp_path / masks if given else None, ids)
    assert masks_of(ids, files) == {0: [tmp_path / masks / "part-1.png"]}


@pytest.mark.parametrize(
    ("name", "mode", "background", "fault", "options"),
    [
        ("numbered.png", "L", 0, 1, {}),
        ("inverted.png", "L", 255, 0, {}),
        ("bilevel.png", "1", 0, 1, {}),
        ("deep.tif", "I;16", 0, 2, {}),
        ("lossy.jpg", "L", 0, 255, {}),
        ("white on clear.png", "RGBA", (255, 255, 255, 0), (255, 255, 255, 255), {}),
        ("black on clear.png", "LA", (0, 0), (0, 128), {}),
        ("red on black.png", "RGBA", (0, 0, 0, 255), (255, 0, 0, 255), {}),
        ("viridis.png", "RGB", (68, 1, 84), (253, 231, 37), {}),
        ("palette.png", "P", 0, 1, {}),
        ("clear palette.png", "P", 2, 1, {"transparency": 2}),
    ],
)
def test_a_mask_marks_what_differs_from_its_background(name, mode, background, fault, options, tmp_path):
    picture = Image.new(mode, (40, 24), background)
    if mode == "P":
        picture.putpalette([90, 0, 90, 255, 255, 255, 0, 0, 0])
    picture.paste(Image.new(mode, (10, 6), fault), (0, 3))
    picture.save(tmp_path / name, **options)
    expected = np.zeros((24, 40), bool)
    expected[3:9, :10] = True
    np.testing.assert_array_equal(read_mask(tmp_path / name), expected)
