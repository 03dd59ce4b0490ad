"""The classes of each image, from the one file that COCO, CVAT and the like have. Where a box lies is not read.

A reader is one function. It gives None for a document that is not of its kind.
"""

from __future__ import annotations

from typing import Any
from xml.etree import ElementTree

ANNOTATION_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names")
# What a damaged or foreign document raises on the way through a reader.
DOCUMENT_ERRORS = (AttributeError, TypeError, LookupError, ValueError, RecursionError, ElementTree.ParseError)

Classes = dict[str, list[str]]  # by the image's path


def classes_in_json(document: Any) -> Classes | None:
    readers = (_coco, _fiftyone, _fiftyone_samples, _datumaro, _create_ml)
    return next((found for reader in readers if (found := reader(document)) is not None), None)


def _has(document: Any, *keys: str) -> bool:
    return isinstance(document, dict) and all(key in document for key in keys)


def _coco(document: Any) -> Classes | None:
    if not _has(document, "images", "annotations", "categories"):
        return None
    names = {category["id"]: category["name"].strip() for category in document["categories"]}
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
