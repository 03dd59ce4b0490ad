"""Tell segmentation masks from the images that they lie beside."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from augwise.data.catalog import UnreadableError
from augwise.data.decode import decode_file
from augwise.data.names import is_plain, mentions_masks, split_in, telling_words, without_mask_words, words
from augwise.sources.files import Folder

_QUICK_TEST = re.compile("mask|seg|trimap|gt|truth|ann|label", re.IGNORECASE)
_LOOKED_AT_SIZE = 4096  # shrinking would blur a mask's few values into many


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
