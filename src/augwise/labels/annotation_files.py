"""The classes of each image, from a file that is named after it, as Pascal VOC, LabelMe and YOLO have them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from augwise.data.catalog import File
from augwise.data.names import is_plain, mentions_masks, split_in
from augwise.errors import InputError
from augwise.labels.annotations import ANNOTATION_SUFFIXES, DOCUMENT_ERRORS, Classes
from augwise.labels.text import as_text

CLASS_LISTS = (".names", "classes.txt", ".yaml", ".yml")  # where YOLO keeps the names of its numbers


@dataclass(frozen=True)
class AnnotationFiles:
    name: str
    files: Mapping[str, File]  # by their path
    ids: Sequence[str]  # of the images

    @classmethod
    def in_folder(cls, folder: Path, ids: Sequence[str]) -> AnnotationFiles:
        """YOLO's list of classes may lie two levels up, as from train/labels/."""
        folder = folder.absolute()
        paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in ANNOTATION_SUFFIXES)
        for parent in folder.parents[:2]:
            paths += sorted(path for ending in CLASS_LISTS for path in parent.glob("*" + ending))
        return cls(str(folder), {path.as_posix(): path for path in paths if path.is_file()}, ids)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def image_of(self) -> dict[str, str]:
        """For each file that is named after an image, that image."""
        stems = set(map(_stem, self.files))
        namesakes: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
        for image in self.ids if stems else ():
            if _stem(image) in stems:
                namesakes[_stem(image)][_telling_folders(image.rpartition("/")[0])] = image
        pairs = ((path, _own_image(path, namesakes[_stem(path)])) for path in self.files if _stem(path) in namesakes)
        return {path: image for path, image in pairs if image is not None}

    @cached_property
    def suffix(self) -> str | None:
        """Of the files that are read. None if all are of some other kind, such as captions."""
        for suffix in (".xml", ".json", ".txt"):
            for path in self.image_of:
                if path.lower().endswith(suffix):
                    names = self._classes_in(path)
                    if names is None:
                        break
                    if names:
                        return suffix
        return None

    @property
    def paths(self) -> list[str]:
        """Of the files that are read."""
        return [path for path in self.image_of if self.suffix and path.lower().endswith(self.suffix)]

    @property
    def classes(self) -> Classes:
        found = {}
        for path in self.paths:
            names = self._classes_in(path)
            if names is None:
                raise InputError(f"{self.files[path]} is not of the kind of the files beside it. Mend or remove it.")
            found[self.image_of[path]] = names
        return found

    def _classes_in(self, path: str) -> list[str] | None:
        try:
            content = _content(self.files[path])
            if path.lower().endswith(".xml"):
                return _pascal_voc(ElementTree.fromstring(content))
            if path.lower().endswith(".json"):
                return _labelme(json.loads(content))
            numbers = _yolo(as_text(content, path))
        except (OSError, *DOCUMENT_ERRORS) as error:
            raise InputError(f"Cannot read {self.files[path]}: {error}. Mend or remove it.") from None
        return numbers and [self._yolo_names.get(number, number) for number in numbers]

    @cached_property
    def _yolo_names(self) -> dict[str, str]:
        for path, file in self.files.items():
            names = _class_list(file) if path.lower().endswith(CLASS_LISTS) else None
            if isinstance(names, dict):
                return names
            if isinstance(names, list):
                return {str(code): name for code, name in enumerate(names)}
        return {}


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


@lru_cache(4096)
def _telling_folders(folder: str) -> tuple[str, ...]:
    """What images/train/ and labels/train/ have in common."""
    return tuple(name for name in folder.split("/") if name and not is_plain(name) and not mentions_masks(name))


def _own_image(path: str, namesakes: Mapping[tuple[str, ...], str]) -> str | None:
    """The one in the same folders, or else the only one, unless it is of another split."""
    folders = _telling_folders(path.rpartition("/")[0])
    for start in range(len(folders) + 1):
        if folders[start:] in namesakes:
            return namesakes[folders[start:]]
    if len(namesakes) > 1:
        return None
    ((own, image),) = namesakes.items()
    splits = {split_in(name) for name in (*folders[-1:], *own)} - {None}
    return image if len(splits) < 2 else None


def _content(file: File) -> bytes:
    with file.open("rb") as stream:
        return stream.read()


def _class_list(file: File) -> Any:
    import yaml

    text = as_text(_content(file), str(file))
    if not file.name.lower().endswith((".yaml", ".yml")):
        return [line.strip() for line in text.splitlines()]
    try:
        document = yaml.load(text, yaml.BaseLoader)  # which leaves a class called `no` as text
    except yaml.YAMLError:
        raise InputError(f"{file} is not valid YAML. Mend or remove it.") from None
    return document.get("names") if isinstance(document, dict) else None


def _pascal_voc(root: ElementTree.Element) -> list[str] | None:
    if root.tag != "annotation":
        return None
    return [name.text.strip() for name in root.findall("object/name") if name.text]


def _labelme(document: Any) -> list[str] | None:
    """Its flags are of the whole image, so they come before its shapes."""
    if not (isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys()):
        return None
    flags = [name for name, ticked in (document.get("flags") or {}).items() if ticked and name != "__ignore__"]
    return flags or [shape["label"] for shape in document["shapes"]]


def _yolo(text: str) -> list[str] | None:
    """Each line is a class's number, then at least four coordinates."""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if all(len(words) >= 5 and words[0].isdigit() and words[1][-1].isdigit() for words in lines):
        return [words[0] for words in lines]
    return None
