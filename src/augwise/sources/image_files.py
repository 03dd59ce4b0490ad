"""Which files of a folder are images, and which of them are one image together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from augwise.data.choices import ReadChoices
from augwise.data.decode import (
    ARRAY_SUFFIXES,
    HEAD_BYTES,
    PICTURE_SUFFIXES,
    STACK_SUFFIXES,
    BandFiles,
    is_one_band,
    starts_an_image,
)
from augwise.data.decode.medical import DICOM_SUFFIXES, is_dicom_slide, largest_levels
from augwise.data.decode.slides import SLIDE_SUFFIXES
from augwise.data.names import mentions_masks
from augwise.errors import listing
from augwise.progress import Notice
from augwise.sources.files import Folder, first_bytes, printable

_NO_SUFFIX = re.compile(r"[^.]*|.*\.\d+")  # as in IM0001, or a DICOM UID
# In the order of their channels. Numbered bands follow, by their number.
_NAMED_BANDS = ("red", "green", "blue", "yellow", "rededge", "nir", "swir", "vv", "vh", "hh", "hv")
# As in plot4_B08.tif, T32UMU_B8A_20m.jp2, cell_ch01.tif or 17_green.png.
_BAND_FILE = re.compile(
    rf"(?:(?P<image>.*)[ _.-])?(?P<band>(?:b|band|ch|channel|w)_?\d\d?a?|{'|'.join(_NAMED_BANDS)})(?:_\d+m)?\.\w+",
    re.IGNORECASE,
)
# Beside such a file, plate_B02.tif is a well, and no band.
_WELL_FILE = re.compile(r"(?:.*[ _.-])?[ac-p]\d\d?\.\w+", re.IGNORECASE)


def image_files(folders: Sequence[Folder], with_stacks: bool = False) -> list[Folder]:
    """Arrays are images only where they outnumber the pictures. Else they are features or sources."""
    found = [[name for name in folder.names if _is_picture(folder, name)] for folder in folders]
    arrays = [[name for name in folder.names if name.lower().endswith(ARRAY_SUFFIXES)] for folder in folders]
    paths = (folder.prefix + name for folder, names in zip(folders, found, strict=True) for name in names)
    count = sum(map(len, arrays))
    if count > 1 and count > sum(not mentions_masks(path) for path in paths):
        found = [pictures + own for pictures, own in zip(found, arrays, strict=True)]
    if with_stacks:
        for folder, names in zip(folders, found, strict=True):
            names += (name for name in folder.names if name.lower().endswith(STACK_SUFFIXES))
    return [replace(folder, names=sorted(names)) for folder, names in zip(folders, found, strict=True) if names]


def _is_picture(folder: Folder, name: str) -> bool:
    if name.lower().endswith(PICTURE_SUFFIXES + DICOM_SUFFIXES + SLIDE_SUFFIXES):
        return True
    return (
        bool(_NO_SUFFIX.fullmatch(name))
        and name != "DICOMDIR"
        and starts_an_image(first_bytes(folder.file(name), HEAD_BYTES))
    )


def with_files_joined(images: Sequence[Folder], choices: ReadChoices) -> tuple[list[Folder], list[Notice]]:
    """One name for the files of an image's bands, and for those of a DICOM slide's levels."""
    folders = list(map(_with_one_file_per_slide, images))
    return (folders, []) if choices.bands == "separate" else _with_bands_joined(folders)


def _with_one_file_per_slide(folder: Folder) -> Folder:
    names = [name for name in folder.names if not name.lower().endswith(PICTURE_SUFFIXES + ARRAY_SUFFIXES)]
    if len(names) < 2 or not is_dicom_slide(first_bytes(folder.file(names[0]), HEAD_BYTES)):
        return folder
    others = set(names) - {file.name for file in largest_levels(list(map(folder.file, names)))}
    return replace(folder, names=[name for name in folder.names if name not in others])


def _with_bands_joined(folders: list[Folder]) -> tuple[list[Folder], list[Notice]]:
    """If most files are gray, and named after an image and one of the same few bands."""
    if not any(_BAND_FILE.fullmatch(name) for folder in folders for name in folder.names[:50]):
        return folders, []
    sets = list(map(_band_files, folders))
    kinds = Counter(frozenset(files) for own in sets for files in own.values() if len(files) > 1)
    if not kinds:
        return folders, []
    usual, count = max(kinds.items(), key=lambda kind: len(kind[0]) * kind[1])
    bands = sorted(usual, key=_band_order)
    others = [name for folder in folders for name in folder.names if not _BAND_FILE.fullmatch(name)]
    wells = any(map(_WELL_FILE.fullmatch, others))
    pairs = zip(folders, sets, strict=True)
    sample = next(folder.file(files[bands[0]]) for folder, own in pairs for files in own.values() if bands[0] in files)
    if wells or count * len(bands) < sum(not mentions_masks(name) for name in others) or not is_one_band(sample):
        return folders, []

    # Where each image has a folder of its own, as BigEarthNet's have, that folder is no class.
    named = [(folder.levels[-1:], image) for folder, own in zip(folders, sets, strict=True) for image in own]
    own_folders = all(len(own) < 2 for own in sets) and (
        len({image for _, image in named}) == 1 or all(image.startswith(level) for level, image in named)
    )
    joined = []
    left_out = []
    for folder, own in zip(folders, sets, strict=True):
        used = {name for files in own.values() for band, name in files.items() if band in usual}
        left_out += [printable(folder.prefix + name) for name in folder.names if name not in used]
        if used:
            joined.append(_as_images(replace(folder, levels=folder.levels[:-1]) if own_folders else folder, own, bands))
    text = f"The files of the bands {listing(bands, len(bands))} are read as one image each, in that order."
    if left_out:
        text += f" The other {len(left_out):,} are left out: {listing(left_out, 3)}."
    return joined, [Notice("bands-joined", f"{text} To read each file by itself, give --read bands=separate.")]


def _band_files(folder: Folder) -> dict[str, dict[str, str]]:
    """By image and band, the name of its file."""
    found: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_BAND_FILE.fullmatch, folder.names)):
        found.setdefault(match["image"] or "bands", {})[match["band"]] = match.string
    return found


def _band_order(band: str) -> tuple[int, str]:
    if band.lower() in _NAMED_BANDS:
        return _NAMED_BANDS.index(band.lower()), band
    return len(_NAMED_BANDS) + int(re.sub(r"\D", "", band)), band


def _as_images(folder: Folder, sets: dict[str, dict[str, str]], bands: Sequence[str]) -> Folder:
    def file(image: str) -> BandFiles:
        names = sets[image]
        return BandFiles(image, tuple((band, folder.file(names[band]) if band in names else None) for band in bands))

    def stamp(image: str) -> str:
        return " ".join(folder.stamp(sets[image][band]) if band in sets[image] else band for band in bands)

    names = sorted(image for image, files in sets.items() if not files.keys().isdisjoint(bands))
    return replace(folder, names=names, file=file, stamp=stamp)
