"""Masks: tell them from the images that they lie beside, find each image's own, and read what they mark."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from augwise.data.catalog import FULL_SIZE, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import IMAGE_SUFFIXES, decode_file, explaining_damage
from augwise.data.names import is_plain, mentions_masks, split_in, telling_words, without_mask_words, words
from augwise.errors import InputError
from augwise.sources.files import Folder

_QUICK_TEST = re.compile("mask|seg|trimap|gt|truth|ann|label", re.IGNORECASE)
_LOOKED_AT_SIZE = 4096  # shrinking would blur a mask's few values into many
_WITH_PALETTES = (".png", ".gif", ".bmp", ".webp")
# Zero is a mask's background if it has this share of the rim. Otherwise the rim's commonest value is.
_ZERO_RIM = 0.25


def without_masks(folders: Sequence[Folder]) -> tuple[list[Folder], list[str]]:
    """The folders of images that remain, and the paths of the masks."""
    below: dict[tuple[str, ...], list[Folder]] = defaultdict(list)
    for folder in folders:
        for depth in range(len(folder.levels) + 1):
            below[folder.levels[:depth]].append(folder)
    suspects = [levels for levels in below if levels and mentions_masks(levels[-1])]
    branches = [below[levels] for levels in suspects if _holds_masks(levels, below[levels], below[levels[:-1]])]
    dropped = {folder.prefix for branch in branches for folder in branch}
    kept, masks = [], []
    for folder in folders:
        found = set(folder.names) if folder.prefix in dropped else _masks_among(folder)
        masks += [folder.prefix + name for name in sorted(found)]
        images = [name for name in folder.names if name not in found]
        if images:
            kept.append(replace(folder, names=images))
    return kept, masks


def _holds_masks(levels: tuple[str, ...], branch: list[Folder], around: list[Folder]) -> bool:
    """The name is not enough: `mask` may be a class of faces, beside `no_mask`."""
    depth = len(levels) - 1
    name = levels[-1]
    beside = [folder for folder in around if not any(map(mentions_masks, folder.levels[depth : depth + 1]))]
    if not beside:
        return False
    siblings = {folder.levels[depth] for folder in beside if len(folder.levels) > depth}
    images = {_key(each) for folder in beside for each in folder.names}
    paired = bool(np.mean([_key(each) in images for folder in branch for each in folder.names]) >= 0.5)
    beside_images = any(is_plain(each) or _are_twins(each, name) for each in siblings)
    if beside_images and len(telling_words(name)) == 1:
        return paired or _is_flat(branch[0], branch[0].names[0])
    return paired and _is_flat(branch[0], branch[0].names[0])


def _are_twins(images: str, masks: str) -> bool:
    """As train/ or train_images/ and train_masks/ are."""
    return split_in(images) == split_in(masks) is not None and not telling_words(images) and "seg" not in words(masks)


def _masks_among(folder: Folder) -> set[str]:
    """Such as 12_mask.png beside 12.png."""
    if not _QUICK_TEST.search("".join(folder.names)):
        return set()
    suspects = {name for name in folder.names if mentions_masks(name)}
    images = {_key(name) for name in folder.names if name not in suspects}
    paired = {name for name in suspects if _key(name) in images}
    return paired if paired and (2 * len(paired) >= len(images) or _is_flat(folder, min(paired))) else set()


def _key(name: str) -> tuple[str, ...]:
    return without_mask_words(name.rpartition(".")[0])


def _is_flat(folder: Folder, name: str) -> bool:
    """A few values cover nearly all of it, even after JPEG."""
    try:
        pixels = decode_file(folder.file(name), _LOOKED_AT_SIZE).pixels
    except UnreadableError:
        return False
    counts = np.unique(pixels[..., 0], return_counts=True)[1]
    return bool(np.sort(counts)[-16:].sum() > 0.9 * counts.sum())


def mask_files(data: object, given: str | os.PathLike[str] | None, ids: Sequence[str]) -> dict[str, Path]:
    """By their paths in the user's folder of masks; or else the files that DATA, or a folder beside it, calls masks."""
    if given is not None:
        if not (folder := Path(given).expanduser()).is_dir():
            raise InputError(f"--masks {given} is no folder. Give one with a mask for each faulty image, by its name.")
        return _image_files(folder)
    if not isinstance(data, str | os.PathLike) or not (root := Path(data).expanduser().absolute()).is_dir():
        return {}
    images = set(ids)
    files = {name: path for name, path in _image_files(root).items() if name not in images and mentions_masks(name)}
    if is_plain(root.name) or root.name == "test":
        for beside in root.parent.iterdir():
            if beside.name.casefold() in ("ground_truth", "masks", "gt"):
                files |= {f"{beside.name}/{name}": path for name, path in _image_files(beside).items()}
    return files


def _image_files(root: Path) -> dict[str, Path]:
    paths = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("[!.]*"))}
    return {name: path for name, path in paths.items() if path.suffix.lower() in IMAGE_SUFFIXES}


def masks_of(ids: Sequence[str], files: dict[str, Path]) -> dict[int, list[Path]]:
    """By image. A mask or its folder has the image's name, and it lies in no other folder that the image does not."""
    by_name = defaultdict(list)
    for name, path in files.items():
        *folders, stem = PurePosixPath(name).with_suffix("").parts
        levels = [split_in(each) if mentions_masks(each) else each for each in folders if not is_plain(each)]
        places = [level for level in levels if level]
        by_name[without_mask_words(stem)].append((set(places), path))
        if places:
            by_name[without_mask_words(places[-1])].append((set(places[:-1]), path))
    found = {}
    for index, image in enumerate(map(PurePosixPath, ids)):
        around = {*image.parent.parts, *map(split_in, image.parent.parts)}
        fitting = [each for each in by_name.get(without_mask_words(image.stem), ()) if each[0] <= around]
        if fitting:
            closest = max(len(places) for places, _ in fitting)
            found[index] = [path for places, path in fitting if len(places) == closest]
    return found


def read_mask(path: Path, on_black: bool = False) -> np.ndarray:
    """[height, width] bool: what differs from its background, which the rim tells unless it is known to be black."""
    values = np.atleast_3d(_mask_values(path)).astype(np.float32)
    rim = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    colours, counts = np.unique(rim, axis=0, return_counts=True)
    background = 0 if on_black or np.mean(~rim.any(axis=1)) >= _ZERO_RIM else colours[counts.argmax()]
    differences = np.abs(values - background).max(axis=2)
    # Some masks number their faults from 1, and a JPEG has a faint halo.
    return differences > (differences.max() / 2 if path.suffix.lower() in (".jpg", ".jpeg") else 0)


def _mask_values(path: Path) -> np.ndarray:
    """A palette's numbers and not its colours, and zero for whatever is transparent."""
    if path.suffix.lower() not in _WITH_PALETTES:
        return decode_file(path, FULL_SIZE, ReadChoices(alpha="band")).pixels
    with explaining_damage(), Image.open(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if not picture.has_transparency_data:
            return np.asarray(picture)
        colours = np.asarray(picture.convert("RGBA"))
        return colours[..., :3] if colours[..., 3].all() else colours * (colours[..., 3:] > 0)
