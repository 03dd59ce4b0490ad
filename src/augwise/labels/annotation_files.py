"""What is marked in each image, from a file that is named after it, as Pascal VOC, LabelMe and YOLO have them."""

from __future__ import annotations

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from augwise.data.catalog import File
from augwise.data.names import is_plain, is_yolo_run, mentions_masks, split_in
from augwise.errors import InputError, listing
from augwise.labels.annotations import DOCUMENT_ERRORS, Annotations, Marked, Marks, has_keys
from augwise.labels.text import content_of, text_of

YAML_SUFFIXES = (".yaml", ".yml")
ANNOTATION_SUFFIXES = (".json", ".xml", ".txt", ".names", *YAML_SUFFIXES)
_CLASS_LISTS = (".names", "classes.txt", *YAML_SUFFIXES)  # where YOLO keeps the names of its numbers
_USUAL_LISTS = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")

Files = Mapping[str, File]  # by their path


def annotations_at(path: Path, root: Path, ids: Sequence[str]) -> Annotations:
    """From the folder or the YAML file that the user has named. The images `ids` lie below `root`."""
    name = str(path)
    path = _absolute(path)
    if path.is_dir():
        # YOLO's list of classes may lie two levels up, as from train/labels/.
        above = (file for parent in path.parents[:2] for ending in _CLASS_LISTS for file in parent.glob("*" + ending))
        files = _files_below(path)
        return _by_names(name, files, ids, {file.as_posix(): file for file in sorted(above)} | files)
    config = _yolo_config(path)
    if not config:
        raise InputError(f"{name} names no classes or images. Give YOLO's data.yaml, or the folder of .txt files.")
    if not list(_entries(config)):
        return _by_names(name, _files_below(path.parent), ids, {name: path})
    for folder, top in ((path.parent, _absolute(root)), (path.parent.resolve(), root.resolve())):
        images = {f"{top.as_posix()}/{image}": image for image in ids}
        found = _by_paths(name, config, folder.as_posix(), images, lambda at: Path(at) if Path(at).is_file() else None)
        if found.images:
            return found
    raise InputError(
        f"No image of {root} has a label file under the paths in {name} "
        f"({listing(entry for _, entry in _entries(config))}). Mend them, or give the folder of .txt files."
    )


def annotations_among(files: Files, ids: Sequence[str]) -> Annotations:
    """From the files in DATA."""
    images = {image: image for image in ids}
    found = {}
    for path in (path for path in files if path.lower().endswith(YAML_SUFFIXES)):
        with suppress(InputError):  # nobody has asked for this file
            found[path] = _yolo_config(files[path])
    described = {path: _by_paths(path, found[path], posixpath.dirname(path), images, files.get) for path in found}
    chosen = _likeliest({path: each.images for path, each in described.items()})
    return described[chosen] if chosen else _by_names("the annotation files", files, ids, files)


def _absolute(path: Path) -> Path:
    return Path(posixpath.normpath(path.absolute().as_posix()))


def _files_below(folder: Path) -> dict[str, File]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in ANNOTATION_SUFFIXES and path.is_file())
    return {path.as_posix(): path for path in paths if not is_yolo_run(path.relative_to(folder).parts)}


def _likeliest(contents: Mapping[str, Any]) -> str | None:
    """Of the files that have something to say of the classes, the one with the usual name, or else the nearest."""
    ranks = {path: (posixpath.basename(path).lower() in _USUAL_LISTS, path.count("/")) for path in contents}
    paths = sorted((path for path in contents if contents[path]), key=lambda path: ranks[path], reverse=True)
    rivals = [path for path in paths if ranks[path] == ranks[paths[0]]]
    if any(contents[path] != contents[paths[0]] for path in rivals):
        raise InputError(f"{listing(rivals)} give different classes. Give the right YAML file with --labels.")
    return paths[0] if paths else None


# Files that are found by their names


def _by_names(name: str, files: Files, ids: Sequence[str], lists: Files) -> Annotations:
    """`lists` are the files among which YOLO's list of classes is looked for."""
    pairs = paired_with_images(files, ids)
    for suffix, reader in ((".xml", _pascal_voc), (".json", _labelme), (".txt", _yolo)):
        own = {path: image for path, image in pairs.items() if path.lower().endswith(suffix)}
        tried = (_marks_in(files[path], reader) for path in own)
        first = next((marks for marks in tried if marks is None or marks.shapes or marks.tags), None)
        if first is not None:  # or they are of some other kind, such as captions
            break
    else:
        return Annotations(name, {})

    own = _without_rivals(own)
    found: Marked = {}
    for path, image in own.items():
        marks = _required_marks(files[path], reader)
        if set(found.setdefault(image, marks).shapes) != set(marks.shapes):
            rivals = listing(each for each in own if own[each] == image)
            raise InputError(f"{rivals} mark {image} differently. Give the right folder with --labels.")
    if reader is not _yolo:
        return Annotations(name, found, list(own))
    names = {path: _class_names(file) for path, file in lists.items() if path.lower().endswith(_CLASS_LISTS)}
    chosen = _likeliest(names) or ""
    # Beside a YAML file the data set is finished. Otherwise nobody may have looked at an image without a file.
    folders = {image: posixpath.dirname(image) for image in (ids if chosen.lower().endswith(YAML_SUFFIXES) else found)}
    return Annotations(name, _named(found, names.get(chosen, {}), folders), [*own, *names], background=True)


def paired_with_images(files: Files, ids: Sequence[str]) -> dict[str, str]:
    """For each file that is named after an image, that image."""
    stems = set(map(_stem, files))
    namesakes: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for image in ids if stems else ():
        if _stem(image) in stems:
            namesakes[_stem(image)][_telling_folders(posixpath.dirname(image))] = image
    pairs = ((path, _own_image(path, namesakes[_stem(path)])) for path in files if _stem(path) in namesakes)
    return {path: image for path, image in pairs if image is not None}


def _without_rivals(pairs: Mapping[str, str]) -> dict[str, str]:
    """A folder such as predictions/ is not read at all if it has files for the images of one such as labels/."""
    distance = {path: len(_telling_folders(posixpath.dirname(path))) for path in pairs}
    nearest = {pairs[path]: distance[path] for path in sorted(pairs, key=lambda path: -distance[path])}
    rivals = {posixpath.dirname(path) for path, image in pairs.items() if distance[path] > nearest[image]}
    return {path: image for path, image in pairs.items() if posixpath.dirname(path) not in rivals}


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


@lru_cache(4096)
def _telling_folders(folder: str) -> tuple[str, ...]:
    """What images/train/ and labels/train/ have in common."""
    return tuple(name for name in folder.split("/") if name and not is_plain(name) and not mentions_masks(name))


def _own_image(path: str, namesakes: Mapping[tuple[str, ...], str]) -> str | None:
    """The one in the same folders, or else the only one, unless it is of another split."""
    folders = _telling_folders(posixpath.dirname(path))
    for start in range(len(folders) + 1):
        if folders[start:] in namesakes:
            return namesakes[folders[start:]]
    if len(namesakes) > 1:
        return None
    ((own, image),) = namesakes.items()
    splits = {split_in(name) for name in (*folders[-1:], *own)} - {None}
    return image if len(splits) < 2 else None


# YOLO's data.yaml


def _by_paths(
    name: str, config: Mapping[str, Any], folder: str, images: Mapping[str, str], find: Callable[[str], File | None]
) -> Annotations:
    """`images` are the ids by their paths, which start where `folder`, the YAML file's, and those of `find` do."""
    splits: dict[str, str] = {}  # by the image's path
    read = [name]
    for split, entry in _entries(config):
        for place in _places(entry, config.get("path") or "", folder):
            if place.lower().endswith(".txt") and (file := find(place)):
                read.append(place)
                members = _listed(file, posixpath.dirname(place), folder, images)
            else:
                members = [path for path in images if place == "." or path.startswith(place + "/")]
            if members:
                splits = dict.fromkeys(members, split) | splits
                break

    found: Marked = {}
    for path in splits:
        beside = path.rpartition(".")[0] + ".txt"
        for place in (re.sub(r"(.*/|^)images/", r"\1labels/", beside, count=1), beside):
            if file := find(place):
                found[images[path]] = _required_marks(file, _yolo)
                read.append(place)
                break
    by_image = {images[path]: split for path, split in splits.items()}
    divided = "train" in splits.values() and len(set(splits.values())) > 1
    return Annotations(name, _named(found, _names_in(config), by_image), read, True, by_image if divided else {})


def _entries(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each split with a folder of its images, or with a text file that lists them."""
    for split in ("train", "val", "test"):
        given = config.get(split)
        for entry in given if isinstance(given, list) else [given]:
            if entry and isinstance(entry, str):
                yield split, entry


def _places(entry: str, base: str, folder: str) -> Iterator[str]:
    """Where a path may lead. Data sets are moved, and Roboflow writes ../train/images for train/images."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    yield posixpath.normpath(posixpath.join(folder, base.replace("\\", "/"), *parts))
    from_elsewhere = re.match(r"\.\.|[/\\]|\w:", entry)
    for start in range(len(parts) if from_elsewhere else 1):
        yield posixpath.normpath(posixpath.join(folder, *parts[start:]))


def _listed(file: File, home: str, folder: str, images: Collection[str]) -> list[str]:
    """The images that a text file lists, as seen from its `home` or from the YAML file's `folder`."""
    found = []
    for line in map(str.strip, text_of(file).splitlines()):
        places = (*_places(line, "", home), *_places(line, "", folder))
        found += [place for place in places if place in images][:1]
    return found


def _named(found: Marked, names: Mapping[str, str], sets: Mapping[str, str]) -> Marked:
    """With names for the numbers. An image without a file is background, unless none in its set has one."""
    annotated = {sets[image] for image in found}
    numbers = {image: found.get(image, Marks()).shapes for image in sets if sets[image] in annotated}
    return {image: Marks([names.get(number, number) for number in own]) for image, own in numbers.items()}


def _yolo_config(file: File) -> dict[str, Any]:
    """Nothing, if the YAML is of something else."""
    import yaml

    try:
        document = yaml.load(text_of(file), yaml.BaseLoader)  # which leaves a class called `no` as text
    except yaml.YAMLError:
        raise InputError(f"{file} is not valid YAML. Mend or remove it.") from None
    return document if has_keys(document, "names") or has_keys(document, "nc", "train") else {}


def _class_names(file: File) -> dict[str, str]:
    if file.name.lower().endswith(YAML_SUFFIXES):
        return _names_in(_yolo_config(file))
    return _names_in({"names": [line.strip() for line in text_of(file).splitlines()]})


def _names_in(config: Mapping[str, Any]) -> dict[str, str]:
    """By their numbers."""
    names = config.get("names")
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {str(number): name for number, name in pairs if name}


# One file. A reader gives None if it is of another kind.

Reader = Callable[[File], Marks | None]


def _marks_in(file: File, reader: Reader) -> Marks | None:
    try:
        return reader(file)
    except InputError:
        raise
    except DOCUMENT_ERRORS as error:
        raise InputError(f"Cannot read {file}: {error}. Mend or remove it.") from None


def _required_marks(file: File, reader: Reader) -> Marks:
    if (marks := _marks_in(file, reader)) is None:
        raise InputError(f"{file} is not of the kind of the files beside it. Mend or remove it.")
    return marks


def _pascal_voc(file: File) -> Marks | None:
    root = ElementTree.fromstring(content_of(file))
    if root.tag != "annotation":
        return None
    return Marks([name.text.strip() for name in root.findall("object/name") if name.text])


def _labelme(file: File) -> Marks | None:
    document = json.loads(content_of(file))
    if not has_keys(document, "shapes", "imagePath"):
        return None
    flags = [name for name, ticked in (document.get("flags") or {}).items() if ticked]
    fields = {key: value for key, value in document.items() if key not in ("shapes", "imageData")}
    return Marks([shape["label"] for shape in document["shapes"]], flags, fields)


def _yolo(file: File) -> Marks | None:
    """Each line is a class's number, then at least four coordinates."""
    lines = [line.split() for line in text_of(file).splitlines() if line.strip()]
    if all(len(words) >= 5 and words[0].isdigit() and words[1][-1].isdigit() for words in lines):
        return Marks([words[0] for words in lines])
    return None
