"""What the export of COCO, CVAT, Label Studio and the like marks in each image. Where a box lies is not read.

A reader is one function. It gives None for a document that is not of its kind.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from augwise.errors import listing
from augwise.labels.chosen_by import CHOSEN_BY
from augwise.labels.findings import NO_FINDING, findings_cell
from augwise.labels.text import Row
from augwise.progress import Notice

# What a damaged or foreign document raises on the way through a reader.
DOCUMENT_ERRORS = (AttributeError, TypeError, LookupError, ValueError, RecursionError, ElementTree.ParseError)
# Tags about the work on an image, and not about what it shows.
_WORKFLOW = re.compile(r"__ignore__|(needs?[ _-]|to[ _-])?review(ed)?|verified|labell?ed|annotated", re.IGNORECASE)


@dataclass
class Marks:
    """Of one image."""

    shapes: Sequence[str] = ()  # the classes of its boxes and outlines
    tags: Sequence[str] = ()  # those of the whole image
    fields: Mapping[str, Any] = field(default_factory=dict)  # whatever else is said of it, such as its burst

    def __post_init__(self) -> None:
        self.shapes = [name for name in self.shapes if name and name != "__ignore__"]
        self.tags = [name for name in self.tags if name and not _WORKFLOW.fullmatch(name)]


Marked = dict[str, Marks]  # by the image's path


@dataclass(frozen=True)
class Annotations:
    name: str
    images: Marked
    files: Sequence[str] = ()  # the paths of those that were read, if there is one for each image
    background: bool = False  # an image without a mark is known to show nothing
    splits: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def chosen_kind(self) -> tuple[str, list[Notice]]:
        """Whether the `tags` or the `shapes` are the classes, of all images alike."""
        tags = [marks.tags for marks in self.images.values() if marks.tags]
        shapes = [marks.shapes for marks in self.images.values() if marks.shapes]
        if not (tags and shapes):
            return "tags" if tags else "shapes", []
        names = {"tags": set().union(*tags), "shapes": set().union(*shapes)}
        tags_classify = len(names["tags"]) > 1 and len(tags) >= len(shapes)
        kind, other = ("tags", "shapes") if tags_classify else ("shapes", "tags")
        text = (
            f"In {self.name}, the classes are those of the {kind} ({listing(sorted(names[kind]))}). "
            f"For the {other} ({listing(sorted(names[other]))}), give --target {other}."
        )
        return kind, [Notice("tags-or-shapes", text)]


def marks_in_json(document: Any) -> Marked | None:
    readers = (_coco, _fiftyone, _fiftyone_samples, _datumaro, _create_ml)
    return next((found for reader in readers if (found := reader(document)) is not None), None)


def has_keys(document: Any, *keys: str) -> bool:
    return isinstance(document, dict) and all(key in document for key in keys)


def _coco(document: Any) -> Marked | None:
    if not has_keys(document, "images", "annotations", "categories"):
        return None
    names = {category["id"]: category["name"].strip() for category in document["categories"]}
    images = {image["id"]: image for image in document["images"]}
    paths = {key: image.get("file_name") or image["coco_url"] for key, image in images.items()}
    shapes: dict[str, list[str]] = {path: [] for path in paths.values()}
    for annotation in document["annotations"]:
        for segment in annotation.get("segments_info", [annotation]):
            shapes[paths[annotation["image_id"]]].append(names[segment["category_id"]])
    return {path: Marks(shapes[path], fields=images[key]) for key, path in paths.items()}


def _fiftyone(document: Any) -> Marked | None:
    """Its image classification and detection data sets."""
    if not (has_keys(document, "labels") and isinstance(document["labels"], dict)):
        return None
    classes = document.get("classes")

    def names(labels: Any) -> list[str]:
        found = (_label_of(each) for each in (labels if isinstance(labels, list) else [labels]) if each is not None)
        return [str(classes[label] if classes and isinstance(label, int) else label) for label in found]

    return {path: Marks(names(labels)) for path, labels in document["labels"].items()}


def _fiftyone_samples(document: Any) -> Marked | None:
    """Its own format, in which `ground_truth` is the usual field for labels."""
    if not (has_keys(document, "samples") and all(has_keys(sample, "filepath") for sample in document["samples"])):
        return None
    kinds = ("Classification", "Classifications", "Detections")
    samples = document["samples"]
    items = (item for sample in samples for item in sample.items())
    keys = {key for key, value in items if has_keys(value, "_cls") and value["_cls"] in kinds}
    if "ground_truth" not in keys and len(keys) != 1:
        return None
    key = "ground_truth" if "ground_truth" in keys else keys.pop()
    found = {}
    for sample in samples:
        value = sample.get(key) or {}
        labels = value.get("classifications") or value.get("detections") or [value]
        found[sample["filepath"]] = Marks([label.get("label") for label in labels], fields=sample)
    return found


def _datumaro(document: Any) -> Marked | None:
    if not has_keys(document, "items", "categories"):
        return None
    names = [label["name"] for label in document["categories"]["label"]["labels"]]
    found = {}
    for item in document["items"]:
        named = [each for each in item["annotations"] if each.get("label_id") is not None]
        shapes = [names[each["label_id"]] for each in named if each.get("type") != "label"]
        tags = [names[each["label_id"]] for each in named if each.get("type") == "label"]
        found[str(item["id"])] = Marks(shapes, tags, item.get("attr") or {})
    return found


def _create_ml(document: Any) -> Marked | None:
    """Apple's own keys are `imagefilename` and `annotation`. Other tools write `image` and `annotations`."""
    if not (document and isinstance(document, list) and all(isinstance(item, dict) for item in document)):
        return None
    found = {}
    for item in document:
        fields = {key.lower(): value for key, value in item.items()}
        path = fields.get("imagefilename") or fields.get("image")
        shapes = fields.get("annotation", fields.get("annotations"))
        if not (isinstance(path, str) and isinstance(shapes, list)):
            return None
        found[path] = Marks(list(map(_label_of, shapes)), fields=item)
    return found


def _label_of(mark: Any) -> Any:
    return mark["label"] if isinstance(mark, dict) else mark


def marks_in_xml(root: ElementTree.Element) -> Marked | None:
    """CVAT's."""
    if root.tag != "annotations" or root.find("image") is None:
        return None
    found = {}
    for image in root.findall("image"):
        named = image.findall("*[@label]")
        shapes = [mark.attrib["label"] for mark in named if mark.tag != "tag"]
        tags = [mark.attrib["label"] for mark in named if mark.tag == "tag"]
        found[image.attrib["name"]] = Marks(shapes, tags, image.attrib)
    return found


# Label Studio exports JSON with whole tasks, and CSV or JSON-MIN with a row for each annotation.

# Its own numbers would pass for file names and labels.
_BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
# The tasks that augwise writes have these for the browser, and name the file in `path`.
_SHOWN = {"image", "preview"}
STUDIO_ANSWER = "choice"


def is_studio_task(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), dict) and "annotations" in value


def studio_records(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A record for each annotation that counts, as the CSV export would have it."""
    annotations = [each for each in task["annotations"] if not each.get("was_cancelled")]
    ground_truth = [each for each in annotations if each.get("ground_truth")]
    for annotation in ground_truth or annotations or [{}]:
        answers: dict[str, list[str]] = {}
        for result in annotation.get("result", ()):
            if names := _names_in(result.get("value", {})):
                answers.setdefault(result.get("from_name", STUDIO_ANSWER), []).extend(names)
        cells = {name: _cell(names) for name, names in answers.items()} or {STUDIO_ANSWER: ""}
        data = {key: value for key, value in task["data"].items() if key not in cells}
        yield cells | data | {"annotation_id": "", "annotator": ""}


def is_studio_export(rows: list[Row]) -> bool:
    return bool(rows) and {"annotation_id", "annotator"} <= {cell.casefold() for cell in rows[0][1]}


def without_bookkeeping(rows: list[Row]) -> list[Row]:
    """The answer, `choice` by default, comes first."""
    (first_line, titles), *below = rows
    names = [title.casefold() for title in titles]
    dropped = _BOOKKEEPING | _SHOWN if {"path", CHOSEN_BY} <= set(names) else _BOOKKEEPING
    kept = [place for place, name in enumerate(names) if name not in dropped]
    kept.sort(key=lambda place: names[place] != STUDIO_ANSWER)
    result = [(first_line, [titles[place] for place in kept])]
    for line, cells in below:
        result.append((line, [_plain(cells[place]) if place < len(cells) else "" for place in kept]))
    return result


def _plain(cell: str) -> str:
    """Several choices, or boxes, are exported as JSON within a cell."""
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, AttributeError, TypeError, IndexError):
            value = json.loads(cell)
            results = value if isinstance(value, list) else [value]
            if names := [name for result in results for name in _names_in(result)]:
                return _cell(names)
    return cell


def _names_in(value: dict[str, Any]) -> list[str]:
    """Of choices, of a taxonomy's leaves, or of a region such as a box."""
    regions = [name for key, names in value.items() if key.endswith("labels") for name in names]
    return [*value.get("choices", ()), *(path[-1] for path in value.get("taxonomy", ())), *regions]


def _cell(names: Iterable[str]) -> str:
    return findings_cell(name for name in names if name != NO_FINDING)
