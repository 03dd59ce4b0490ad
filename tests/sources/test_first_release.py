"""Under rules=0.1 the labels and splits are those that augwise 0.1 found, so that its runs resume."""

import pytest
from support import save_image

from augwise.sources import open_catalog

FLAT = [f"{n}.png" for n in range(4)]


def opened(root, images, table=None, **options):
    for path in images:
        save_image(root / "data" / path)
    if table:
        (root / "t.csv").write_text(table[0] + "".join(f"\n{n}.png,{row}" for n, row in enumerate(table[1:])))
    return open_catalog(root / "data", table and root / "t.csv", read="rules=0.1", **options)


@pytest.mark.parametrize(
    ("table", "group", "columns"),
    [
        (["path,category,label", "x,a", "y,b"], None, ["category", "label"]),
        (["path,label,patient_id", "a,1", "b,1", "a,2", "b,2"], None, ["label", "patient_id"]),
        (["path,label,lesion_id,patient_id", "a,1,1", "b,1,1", "a,2,2", "b,3,2"], "patient_id", ["label", "lesion_id"]),
    ],
)
def test_the_columns_keep_their_order_and_no_group_is_looked_for(tmp_path, table, group, columns):
    catalog = opened(tmp_path, FLAT, table, group=group)
    assert (list(catalog.columns), catalog.group_name) == (columns, group)


def test_corrections_of_predictions_are_not_read(tmp_path):
    table = ["path,label,confidence,given_label,p_a,p_b", "b,0.9,a,0.9,0.1", "b,0.9,,0.9,0.1"]
    assert opened(tmp_path, FLAT[:2], table).columns == {"label": ["a", None]}
    assert open_catalog(tmp_path / "data", tmp_path / "t.csv").columns == {"label": ["b", "b"]}


def test_products_are_classes_and_slides_are_not_read(tmp_path):
    paths = [f"{product}/{rest}/0.png" for product in "pq" for rest in ("test/dent", "test/good", "train/good")]
    save_image(tmp_path / "data/p/train/good/1.svs", format="TIFF")
    assert opened(tmp_path, paths).columns == {"label": list("pppqqq")}
