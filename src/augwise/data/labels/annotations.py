"""The classes of each image, from the files of annotation tools. Where a box or an outline lies is not read.

A reader is one function. It gives None for a document that is not of its kind.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from augwise.data.catalog import File
from augwise.data.labels.text import as_text
from augwise.data.names import split_in
from augwise.errors import InputError

ANNOTATION_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names")
# What a damaged or foreign document raises on the way through a reader.
DOCUMENT_ERRORS = (AttributeError, TypeError, LookupError, ValueError, RecursionError, ElementTree.ParseError)

Classes = dict[str, list[str]]  # by the image's path


# One file for all the images


def classes_in_json(document: Any) -> Classes | None:
    readers = (_coco, _fiftyone, _fiftyone_samples, _datumaro, _create_ml)
    return next((found for reader in readers if (found := reader(document)) is not None), None)


def _has(document: Any, *keys: str) -> bool:
    return isinstance(document, dict) and all(key in document for key in keys)


def _coco(document: Any) -> Classes | None:
    if not _has(document, "images", "annotations", "categories"):
        return None
    names = {category["id"]: str(category["name"]) for category in document["categories"]}
    paths = {image["id"]: image.get("file_name") or image["coco_url"] for image in document["images"]}
    found: Classes = {path: [] for path in paths.values()}
    for annotation in document["annotations"]:
        for segment in annotation.get("segments_info", [annotation]):
            found[paths[annotation["image_id"]]].append(names[segment["category_id"]])
    return found


def _fiftyone(document: Any) -> Classes | None:
    """Its image classification and detection data sets."""
    if not (_has(document, "labels") and isinstance(document["labels"], dict)):
        return None
    classes = document.get("classes")

    def name(label: Any) -> str:
        label = label["label"] if isinstance(label, dict) else label
        return str(classes[label] if classes and isinstance(label, int) else label)

    return {path: list(map(name, _as_list(labels))) for path, labels in document["labels"].items()}


def _fiftyone_samples(document: Any) -> Classes | None:
    """Its own format, in which `ground_truth` is the usual field for labels."""
    if not (_has(document, "samples") and all(_has(sample, "filepath") for sample in document["samples"])):
        return None
    kinds = ("Classification", "Classifications", "Detections")
    samples = document["samples"]
    fields = {
        key for sample in samples for key, value in sample.items() if _has(value, "_cls") and value["_cls"] in kinds
    }
    if "ground_truth" not in fields and len(fields) != 1:
        return None
    field = "ground_truth" if "ground_truth" in fields else fields.pop()
    found = {}
    for sample in samples:
        value = sample.get(field) or {}
        labels = value.get("classifications") or value.get("detections") or [value]
        found[sample["filepath"]] = [label["label"] for label in labels if label.get("label")]
    return found


def _datumaro(document: Any) -> Classes | None:
    if not _has(document, "items", "categories"):
        return None
    names = [label["name"] for label in document["categories"]["label"]["labels"]]
    return {
        str(item["id"]): [names[each["label_id"]] for each in item["annotations"] if each.get("label_id") is not None]
        for item in document["items"]
    }


def _create_ml(document: Any) -> Classes | None:
    if not (document and isinstance(document, list) and all(_has(item, "image", "annotations") for item in document)):
        return None
    return {
        item["image"]: [each["label"] if isinstance(each, dict) else each for each in item["annotations"]]
        for item in document
    }


def classes_in_xml(root: ElementTree.Element) -> Classes | None:
    """CVAT's. An image's tags are its classes. Only in a file without tags do the shapes count."""
    if root.tag != "annotations" or root.find("image") is None:
        return None
    marks = "tag" if root.find("image/tag") is not None else "*[@label]"
    return {
        image.attrib["name"]: [mark.attrib["label"] for mark in image.findall(marks)] for image in root.findall("image")
    }


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


# One file for each image


@dataclass(frozen=True)
class AnnotationFiles:
    """Pascal VOC, LabelMe or YOLO: files that are named after their images."""

    name: str
    files: Mapping[str, File]  # by their path

    @classmethod
    def in_folder(cls, folder: Path) -> AnnotationFiles:
        """YOLO's list of classes may lie one level up."""
        paths = [*folder.rglob("*"), *folder.absolute().parent.glob("*.y*ml")]
        found = sorted(path for path in paths if path.suffix.lower() in ANNOTATION_SUFFIXES and path.is_file())
        return cls(str(folder), {path.as_posix(): path for path in found})

    def __str__(self) -> str:
        return self.name

    def paired_with(self, ids: Sequence[str]) -> dict[str, str]:
        """For each image that has a file, that file's path."""
        by_stem = defaultdict(list)
        for path in self.files:
            by_stem[_stem(path)].append(path)
        images_by_stem = defaultdict(list)
        for image in ids:
            if _stem(image) in by_stem:
                images_by_stem[_stem(image)].append(image)
        pairs: dict[str, str] = {}
        for stem, images in images_by_stem.items():
            for path in by_stem[stem]:
                nearest = _nearest(path, images)
                if nearest is not None:
                    pairs.setdefault(nearest, path)
        return pairs

    def classes(self, ids: Sequence[str]) -> Classes:
        """Nothing, if the files are of some other kind, such as captions."""
        found = {}
        for image, path in self.paired_with(ids).items():
            try:
                names = self._classes_in(path)
            except (OSError, *DOCUMENT_ERRORS) as error:
                raise InputError(f"Cannot read {self.files[path]}: {error}. Mend or remove it.") from None
            if names is None:
                return {}
            found[image] = names
        return found if any(found.values()) else {}

    def _classes_in(self, path: str) -> list[str] | None:
        content = _content(self.files[path])
        if path.lower().endswith(".xml"):
            return _pascal_voc(ElementTree.fromstring(content))
        if path.lower().endswith(".json"):
            return _labelme(json.loads(content))
        numbers = _yolo(content)
        return numbers and [self._yolo_names.get(number, number) for number in numbers]

    @cached_property
    def _yolo_names(self) -> dict[str, str]:
        import yaml

        for path, file in self.files.items():
            names: Any = None
            if path.lower().endswith((".names", "classes.txt")):
                names = [line.strip() for line in as_text(_content(file), path).splitlines()]
            elif path.lower().endswith((".yaml", ".yml")):
                try:
                    names = yaml.load(_content(file), yaml.BaseLoader).get("names")  # `no` stays a name
                except yaml.YAMLError:
                    raise ValueError(f"{path} is not valid YAML") from None
            if names:
                return names if isinstance(names, dict) else {str(code): name for code, name in enumerate(names)}
        return {}


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def _nearest(path: str, images: Iterable[str]) -> str | None:
    """Of the images with a file's name, the one that shares most folders with it. Never one of another split."""
    folders = PurePosixPath(path).parts[:-1]
    split = _split_of(folders[-2:])
    shared = {}
    for image in images:
        own = PurePosixPath(image).parts[:-1]
        if split is None or _split_of(own) in (None, split):
            shared[image] = len(set(own) & set(folders))
    best = [image for image, count in shared.items() if count == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _split_of(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_in, reversed(folders))), None)


def _content(file: File) -> bytes:
    with file.open("rb") as stream:
        return stream.read()


def _pascal_voc(root: ElementTree.Element) -> list[str] | None:
    if root.tag != "annotation":
        return None
    return [name.text.strip() for name in root.findall("object/name") if name.text]


def _labelme(document: Any) -> list[str] | None:
    """Its flags are of the whole image, so they come before its shapes."""
    if not _has(document, "shapes", "imagePath"):
        return None
    flags = [name for name, ticked in (document.get("flags") or {}).items() if ticked and name != "__ignore__"]
    return flags or [shape["label"] for shape in document["shapes"]]


def _yolo(content: bytes) -> list[str] | None:
    """Each line is a class's number, then at least four coordinates."""
    lines = [line.split() for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if all(len(words) >= 5 and words[0].isdigit() and words[1][-1].isdigit() for words in lines):
        return [words[0] for words in lines]
    return None
