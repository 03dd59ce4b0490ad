"""What the name of a folder, a file or a cell says: a split, a mask, or nothing at all."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pred", "predict", "prediction"), "unlabeled"),
}
_PLAIN_WORDS = {
    *("image", "images", "img", "imgs", "jpegimages", "pictures", "photos", "frames", "tiles", "patches", "files"),
    *("data", "dataset", "set", "split", "input", "inputs", "all", "dir", "folder", "part", "shard", "of"),
    *("jpg", "jpeg", "png", "tif", "tiff", "dicom", "dcm", "npy"),
}
_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "trimap", "trimaps"),
    *("gt", "truth", "groundtruth", "ann", "annot", "annotation", "annotations", "label", "labels"),
}
# What a second sensor records of the thing in a photograph.
OTHER_SENSOR = re.compile(
    r"(?<![a-z])(?:(?:depth|disparity)(?:[ _-]?map)?s?|xyz|point[ _-]?clouds?|thermal|infrared|(?:lw)?ir)(?![a-z])",
    re.IGNORECASE,
)
_YOLO_RUN = re.compile(r"(^|/)runs/(detect|segment|classify|pose|obb|[\w-]+/exp\d*)(/|$)")
_PHOTO_WORDS = _PLAIN_WORDS | {"rgb", "color", "colour", "visible", "photo"}


def words(name: str) -> list[str]:
    """In small letters, without numbers: `seg_train2017` and `SegTrain` give seg and train."""
    spaced = re.sub(r"(?i)(?<![a-z])(train|test|val)(ing|id|idation)?(?=set|data|im)", r"\g<0> ", name)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spaced).casefold())


def telling_words(name: str) -> tuple[str, ...]:
    """Those that are not of a split, nor of any folder of images."""
    return tuple(word for word in words(name) if word not in _PLAIN_WORDS and word not in _SPLIT_WORDS)


def split_in(name: str) -> str | None:
    """The one split that the name mentions."""
    found = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def is_plain(name: str) -> bool:
    """Such as `images` or `data_part_2`, which no class is called."""
    return bool(found := words(name)) and _PLAIN_WORDS.issuperset(found)


def is_yolo_run(levels: Sequence[str]) -> bool:
    """Such folders hold its predictions, which look just like labels, and pictures with boxes drawn on them."""
    return bool(_YOLO_RUN.search("/".join(levels)))


def mentions_masks(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words(name))


def without_sensor_words(path: str) -> tuple[str, ...]:
    """What a depth map's path shares with its photograph's: `a/xyz/12.tiff` and `a/12_rgb.png` both give a and 12."""
    tokens = re.findall(r"[^\W\d_]+|\d+", OTHER_SENSOR.sub(" ", path.rpartition(".")[0]).casefold())
    return tuple(token for token in tokens if token not in _PHOTO_WORDS)


def without_mask_words(stem: str) -> tuple[str, ...]:
    """What a mask's name shares with its image's: `12_mask`, `mask_12`, `12_mask_2` and `image_12` all give 12."""
    tokens = re.findall(r"[^\W\d_]+|\d+", stem.casefold())
    end = next((place for place, token in enumerate(tokens) if place and token in _MASK_WORDS), len(tokens))
    return tuple(token for token in tokens[:end] if token not in _MASK_WORDS | _PLAIN_WORDS | {"sat", "rgb"})
