"""The files of annotation tools give each image's classes, with the flag or without."""

import json

import pytest
from support import save_image

from augwise import InputError
from augwise.sources import is_label_file, open_catalog

CLASSES = ["River", "Forest", "River Forest"]
CODES = {"a": [0], "b": [1, 1], "c": [2], "d": []}
EXPECTED = {"images/a.png": "River", "images/b.png": "Forest", "images/c.png": "River Forest", "images/d.png": None}


def names(codes):
    return [CLASSES[code] for code in codes]


def coco(codes_of):
    return {
        "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in codes_of],
        "annotations": [{"image_id": stem, "category_id": code + 1} for stem in codes_of for code in codes_of[stem]],
        "categories": [{"id": code, "name": name} for code, name in enumerate(CLASSES, 1)],
    }


def cvat(mark):
    images = (
        f'<image name="{stem}.png">' + "".join(f'<{mark} label="{name}"/>' for name in names(codes)) + "</image>"
        for stem, codes in CODES.items()
    )
    return f"<annotations>{''.join(images)}</annotations>"


def voc(codes):
    return "<annotation>" + "".join(f"<object><name>{name}</name></object>" for name in names(codes)) + "</annotation>"


def labelled(codes):
    return [{"label": name} for name in names(codes)]


# What --labels would be given, and the files.
EXPORTS = {
    "COCO": ("annotations/instances.json", coco(CODES)),
    "CVAT tags": ("annotations.xml", cvat("tag")),
    "CVAT boxes": ("annotations.xml", cvat("box")),
    "FiftyOne": ("labels.json", {"classes": CLASSES, "labels": {"a": 0, "b": 1, "c": 2, "d": None}}),
    "FiftyOne detections": ("labels.json", {"labels": {stem: labelled(codes) for stem, codes in CODES.items()}}),
    "FiftyOne samples": (
        "samples.json",
        {
            "samples": [
                {"filepath": f"images/{stem}.png", "gt": {"_cls": "Detections", "detections": labelled(codes)}}
                for stem, codes in CODES.items()
            ]
        },
    ),
    "Datumaro": (
        "annotations/default.json",
        {
            "categories": {"label": {"labels": [{"name": name} for name in CLASSES]}},
            "items": [{"id": s, "annotations": [{"label_id": c} for c in codes]} for s, codes in CODES.items()],
        },
    ),
    "Create ML's own keys": (
        "own.json",
        [{"imagefilename": f"{s}.png", "annotation": labelled(c)} for s, c in CODES.items()],
    ),
    "Create ML": ("a.createml.json", [{"image": f"{s}.png", "annotations": labelled(c)} for s, c in CODES.items()]),
}
FILE_FOR_EACH = {
    "Pascal VOC": ("Annotations", {f"Annotations/{stem}.xml": voc(codes) for stem, codes in CODES.items()}),
    "LabelMe": ("images", {f"images/{s}.json": {"imagePath": s, "shapes": labelled(c)} for s, c in CODES.items()}),
}
ALL = {kind: (path, {path: content}) for kind, (path, content) in EXPORTS.items()} | FILE_FOR_EACH


def build(root, files, images=EXPECTED):
    for image in images:
        save_image(root / image)
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def labels(catalog):
    return dict(zip(catalog.ids, catalog.findings or catalog.columns["label"], strict=True))


@pytest.mark.parametrize("kind", ALL)
def test_each_tool_gives_the_same_classes(tmp_path, kind):
    path, files = ALL[kind]
    build(tmp_path, files)
    found = open_catalog(tmp_path)
    assert labels(found) == labels(open_catalog(tmp_path, tmp_path / path)) == EXPECTED
    assert "nothing is marked in 1 of the images" in " ".join(found.notices) and "Not read" not in str(found.notices)
    assert list(labels(open_catalog(tmp_path / "images", tmp_path / path)).values()) == list(EXPECTED.values())
    assert open_catalog(tmp_path, read="task=multilabel").findings[2:] == [("River Forest",), ()]


def test_several_categories_in_an_image_are_findings(tmp_path):
    build(tmp_path, {"coco.json": coco({"a": [0, 1], "b": [2]})})
    assert open_catalog(tmp_path).findings == [("Forest", "River"), ("River Forest",), None, None]


def test_each_split_has_its_own_annotations(tmp_path):
    files = {"annotations/instances_train.json": coco({"a": [0]}), "annotations/instances_val.json": coco({"a": [1]})}
    build(tmp_path, files, ["train/a.png", "val/a.png"])
    assert labels(open_catalog(tmp_path)) == {"train/a.png": "River", "val/a.png": "Forest"}


@pytest.mark.parametrize("name", ["via.json", "tracks.xml", "labels.txt", "images/a.txt", "sheet.csv"])
def test_a_file_that_is_not_read_is_named(tmp_path, name):
    build(tmp_path, {name: "something else", "README.txt": "hello"})
    assert f"Not read: {name}." in " ".join(open_catalog(tmp_path).notices)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", coco(CODES) | {"categories": []}, "missing or damaged"),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.xml", "<annotations>", "Export it again"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_catalog(build(tmp_path, {name: content}), tmp_path / name)


def test_a_parquet_file_without_images_is_a_table(tmp_path):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"path": ["a.png"], "label": ["x"]}), tmp_path / "labels.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"image": [b"..."], "label": ["x"]}), tmp_path / "images.parquet")
    assert is_label_file(tmp_path / "labels.parquet") and not is_label_file(tmp_path / "images.parquet")


def test_annotators_who_disagree_are_outvoted_or_listed(tmp_path):
    def task(stem, *choices, truth=None):
        annotations = [
            {"ground_truth": name == truth, "result": [{"from_name": "choice", "value": {"choices": [name]}}]}
            for name in choices
        ]
        return {"data": {"image": f"{stem}.png"}, "annotations": annotations}

    tasks = [task("a", "x", "y", "y"), task("b", "x", "y", "y", truth="x"), task("c", "x", "y"), task("d", "x", "x")]
    votes = "path,rater,label\n" + "".join(
        f"{s}.png,{n},{c}\n" for n, (s, c) in enumerate(["ax", "ay", "ay", "bx", "cx", "cy", "dx"])
    )
    build(tmp_path, {"export.json": tasks, "votes.csv": votes})
    for name in ("export.json", "votes.csv"):
        catalog = open_catalog(tmp_path / "images", tmp_path / name)
        assert list(catalog.columns.values()) == [["y", "x", None, "x"]]
        assert "these have no label: c.png" in " ".join(catalog.notices)


def yolo(folder, codes_of):
    return {f"{folder}/{stem}.txt": "".join(f"{n} .5 .5 .1 .1\n" for n in codes) for stem, codes in codes_of.items()}


NAMES = f"names: {CLASSES}\n"
OTHER_YAML = {"coco.yaml": "train: images/train\nval: images/val\nnames: {0: person, 1: bicycle}"}
PREDICTIONS = yolo("runs/detect/predict/labels", dict.fromkeys("abcde", (2,)))


@pytest.mark.parametrize("given", [None, "data.yaml"])
@pytest.mark.parametrize(
    ("paths", "train", "val"),
    [
        ("path: ../datasets/gone\ntrain: images/train\nval: images/val\n", "{}/train", "{}/val"),
        ("train: ../train/images\nval: ../valid/images\n", "train/{}", "valid/{}"),
        ("train: /content/set/train/images\nval: [/content/set/val/images]\n", "train/{}", "val/{}"),
        ("path: set\ntrain: first.txt\nval: second.txt\n", "set/{}", "set/{}"),
    ],
)
def test_yolo_is_read_by_the_paths_and_names_of_its_yaml(tmp_path, given, paths, train, val):
    images = [f"{train.format('images')}/{stem}.png" for stem in "abcd"] + [f"{val.format('images')}/e.png"]
    files = yolo(train.format("labels"), {"a": [0], "b": [1, 1], "c": []}) | yolo(val.format("labels"), {"e": [0]})
    files |= {"set/first.txt": "".join(f"./images/{stem}.png\n" for stem in "abcd"), "set/second.txt": "images/e.png"}
    files |= {"data.yaml": paths + NAMES} | OTHER_YAML | PREDICTIONS | yolo("guesses", {"a": [2], "d": [2]})
    build(tmp_path, files, [*images, "runs/detect/predict/a.png"])
    catalog = open_catalog(tmp_path, given and tmp_path / given)
    assert labels(catalog) == dict(zip(images, [("River",), ("Forest",), (), (), ("River",)], strict=True))
    assert catalog.splits == ["train"] * 4 + ["val"] and "background" in " ".join(catalog.notices)


def test_the_yaml_that_is_named_decides_and_must_fit(tmp_path):
    files = yolo("labels/train", {"a": [0], "b": [1]}) | OTHER_YAML | {"mine.yaml": "train: images/train\n" + NAMES}
    build(tmp_path, files | {"far.yaml": "train: x\n" + NAMES}, ["images/train/a.png", "images/train/b.png"])
    for data in (tmp_path, tmp_path / "images/train"):
        assert open_catalog(data, tmp_path / "mine.yaml").columns == {"label": ["River", "Forest"]}
    assert not (unasked := open_catalog(tmp_path)).columns and "give different classes" in " ".join(unasked.notices)
    with pytest.raises(InputError, match="under the paths in"):
        open_catalog(tmp_path, tmp_path / "far.yaml")


@pytest.mark.parametrize("given", [None, "labels", "."])
@pytest.mark.parametrize(
    ("names", "missing"), [({"data.yaml": NAMES}, ()), ({"labels/classes.txt": "\n".join(CLASSES)}, None)]
)
def test_a_folder_of_yolo_files_is_read_without_the_predictions_near_it(tmp_path, given, names, missing):
    files = yolo("labels", {"a": [0], "b": [1], "c": []}) | yolo("guesses/labels", {"a": [2], "d": [2]})
    build(tmp_path, files | names | OTHER_YAML | PREDICTIONS)
    assert open_catalog(tmp_path, given and tmp_path / given).findings == [("River",), ("Forest",), (), missing]


@pytest.mark.parametrize("tool", ["CVAT", "LabelMe"])
@pytest.mark.parametrize(
    ("tags", "kind"),
    [
        ({"a": "blurry"}, "shapes"),
        ({"a": "blurry", "d": "dark"}, "shapes"),
        (dict.fromkeys("abcd", "batch 1"), "shapes"),
        (dict(zip("abcd", ["reviewed", "__ignore__"] * 2, strict=True)), None),
        (dict(zip("abcd", ["day", "night"] * 2, strict=True)), "tags"),
    ],
)
def test_tags_or_shapes_are_chosen_once_for_all_images(tmp_path, tool, tags, kind):
    xml = cvat("box")
    files = {}
    for stem, codes in CODES.items():
        flags = {tags[stem]: True} if stem in tags else {}
        xml = xml.replace(f'"{stem}.png">', f'"{stem}.png">' + "".join(f'<tag label="{name}"/>' for name in flags))
        files[f"images/{stem}.json"] = {"imagePath": stem, "shapes": labelled(codes), "flags": flags}
    catalog = open_catalog(build(tmp_path, {"annotations.xml": xml} if tool == "CVAT" else files))
    expected = {"shapes": EXPECTED, "tags": {f"images/{stem}.png": tags.get(stem) for stem in CODES}}
    assert labels(catalog) == expected[kind or "shapes"]
    if kind:
        assert f"the classes are those of the {kind}" in " ".join(catalog.notices)
        for name, column in expected.items():
            assert open_catalog(tmp_path, target=name).columns[name] == list(column.values())


@pytest.mark.parametrize("key", ["seq_id", "burst", "CaptureEventID", "video_id"])
def test_a_burst_is_a_group_in_annotations_and_tables_alike(tmp_path, key):
    document = coco({str(n): [n // 5 % 2] for n in range(30)})
    rows = f"path,label,seq_num,{key}\n"
    for n, image in enumerate(document["images"]):
        image |= {"seq_num": n % 5, key: f"b{n // 5}", "location": n // 10}
        rows += f"{n}.png,{n // 5 % 2},{n % 5},b{n // 5}\n"
    build(tmp_path, {"a.json": document, "t.csv": rows}, [f"{n}.png" for n in range(30)])
    for given in (None, tmp_path / "a.json", tmp_path / "t.csv"):
        catalog = open_catalog(tmp_path, given)
        assert catalog.groups == [f"b{int(path[:-4]) // 5}" for path in catalog.ids]
        assert list(catalog.columns) == ["label"]
    assert set(open_catalog(tmp_path, group="location").groups) == {"0", "1", "2"}


def test_a_folder_of_pictures_beside_images_does_not_hide_the_annotations(tmp_path):
    files = yolo("labels", {"a": [0], "b": [1]}) | {"data.yaml": "train: images\n" + NAMES}
    build(tmp_path, files, ["images/a.png", "images/b.png", "drawn/a.png"])
    assert labels(open_catalog(tmp_path)) == {"drawn/a.png": None, "images/a.png": "River", "images/b.png": "Forest"}
