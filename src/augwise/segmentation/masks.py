"""Masks as files, and the legend that says which of their values, colours or names is which class.

In memory a mask is uint8 [height, width], of class numbers and UNMARKED.
"""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tifffile
from PIL import Image, ImageColor, ImageOps
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel

from augwise.data.catalog import UnreadableError
from augwise.data.decode import explaining_damage
from augwise.data.decode.rasters import declared_by, unplaced_allowed
from augwise.errors import InputError, listing
from augwise.labels.text import text_of
from augwise.storage.files import write_bytes

UNMARKED = 255
MOST_CLASSES = 32
NAMES_FILE = "classes.txt"
BACKGROUND = "background"
TIFF_SUFFIXES = (".tif", ".tiff")
MASK_SUFFIXES = (".png", ".bmp", ".gif", ".webp", ".jpg", ".jpeg", *TIFF_SUFFIXES)
_HALF = 128
# A JPEG is of a black and white mask if nearly all of it lies this near to either.
_JPEG_RINGING = 32
_JPEG_CLEAN_SHARE = 0.99
_COLOURS = ("#000000", "#2fb344", "#f03e3e", "#339af0", "#fcc419", "#cc5de8", "#22d3d3", "#ff922b", "#f783ac")


class Ink(NamedTuple):
    """What some pixels of a file hold. A palette gives both a value and a colour."""

    value: int | None = None
    colour: str | None = None  # as #rrggbb
    name: str | None = None
    transparent: bool = False

    @property
    def seen_colour(self) -> str:
        return self.colour or _hex([min(self.value or 0, 255)] * 3)

    def key(self, form: str) -> str:
        """What it is called in masks of this form, and by --unmarked."""
        return self.name or (self.seen_colour[1:] if form == "colour" else str(self.value))


class Drawing(NamedTuple):
    """One file, before it is known which ink is which class."""

    source: str
    numbers: np.ndarray  # uint8 [height, width]: places in `inks`
    inks: list[Ink]


class Legend(BaseModel):
    """For each class its name, and how a mask shows it."""

    names: list[str]
    values: list[int]
    colours: list[str]
    form: Literal["index", "palette", "colour"] = "palette"
    unmarked: list[str] = [str(UNMARKED)]  # the keys of the inks that are no class
    keeps_transparent: bool = False

    @classmethod
    def named(cls, names: Sequence[str]) -> Legend:
        """For new masks, in which the classes are numbered from 0."""
        return cls(names=list(names), values=list(range(len(names))), colours=_usual_colours(len(names)))

    @classmethod
    def of(cls, inks: Collection[Ink], unmarked: str | None = None, names: Mapping[str, str] | None = None) -> Legend:
        """From the inks of all the masks. `unmarked` is the user's option, and `names` are by the inks' keys."""
        keeps_transparent = unmarked == "none"
        inks = {ink for ink in inks if keeps_transparent or not ink.transparent}
        form = _form_of(inks)
        by_key = {ink.key(form): ink for ink in sorted(inks, key=lambda ink: ink.colour is not None)}
        if unmarked is None:
            # In a mask of black and white alone, white is the thing that was marked.
            ignored = [] if by_key.keys() == {"0", "255"} else [str(UNMARKED)]
        else:
            ignored = [] if keeps_transparent else [unmarked if unmarked in by_key else unmarked.lstrip("#").lower()]
            if not by_key.keys() >= set(ignored):
                raise InputError(f"No mask has the --unmarked {unmarked}. Choose from: {listing(sorted(by_key), 20)}.")
        keys = sorted(by_key.keys() - set(ignored), key=lambda key: (key != BACKGROUND, by_key[key].value or 0, key))
        if form == "colour":
            keys.sort()
        if len(keys) > MOST_CLASSES:
            raise _too_many("The masks together have", len(keys))
        kept = [by_key[key] for key in keys]
        usual = _usual_colours(len(keys))
        named = [(names or {}).get(key) or (names or {}).get(by_key[key].seen_colour) or key for key in keys]
        if len(set(named)) < len(named):
            raise InputError(f"Two of the masks' classes have the same name: {listing(named, 20)}. Rename one.")
        return cls(
            names=named,
            values=[n if ink.value is None or form == "colour" else ink.value for n, ink in enumerate(kept)],
            colours=[ink.seen_colour if form == "colour" else ink.colour or usual[n] for n, ink in enumerate(kept)],
            form=form,
            unmarked=ignored,
            keeps_transparent=keeps_transparent,
        )

    def mask_of(self, drawing: Drawing) -> np.ndarray:
        return np.array([self.number_of(ink, drawing.source) for ink in drawing.inks], np.uint8)[drawing.numbers]

    def number_of(self, ink: Ink, source: str) -> int:
        key = ink.key(self.form)
        if key in self.unmarked or (ink.transparent and not self.keeps_transparent):
            return UNMARKED
        if ink.name is not None:
            keys = self.names
        elif self.form == "colour" or ink.value is None:
            key, keys = ink.seen_colour, self.colours
        else:
            keys = list(map(str, self.values))
        if key not in keys:
            raise InputError(f"{source} has {key}, which is none of the classes {listing(keys, 20)}. Mend the mask.")
        return keys.index(key)

    @property
    def value_table(self) -> np.ndarray:
        """A mask's value for each class number. For UNMARKED it is 255, or the next below that is no class."""
        spare = max(set(range(UNMARKED + 1)) - set(self.values))
        table = np.full(UNMARKED + 1, spare, np.min_scalar_type(max(self.values)))
        table[: len(self.values)] = self.values
        return table

    @property
    def rgb(self) -> np.ndarray:
        """uint8 [class, 3]."""
        return np.array([ImageColor.getrgb(colour) for colour in self.colours], np.uint8)


def _form_of(inks: Collection[Ink]) -> Literal["index", "palette", "colour"]:
    """Programs that shrink PNGs number each file's palette anew, and then only the colours tell."""
    if any(ink.name for ink in inks):
        return "index"
    pairs = {(ink.value, ink.colour) for ink in inks if ink.colour}
    values = {value for value, _ in pairs}
    if None in values or len(values) < len(pairs):
        return "colour"
    return "palette" if pairs else "index"


def _usual_colours(count: int) -> list[str]:
    """After the first few, hues follow the golden angle."""
    further = (_hex(ImageColor.getrgb(f"hsl({number * 137 % 360},70%,55%)")) for number in range(count))
    return [*_COLOURS, *further][:count]


def _hex(colour: Sequence[int] | np.ndarray) -> str:
    return f"#{bytes(map(int, colour[:3])).hex()}"


def _too_many(subject: str, count: int) -> InputError:
    return InputError(
        f"{subject} {count:,} different values or colours, and each would be a class. At most {MOST_CLASSES} are "
        "taken. Save masks as PNG, without smoothing, and with one value for each class and not for each object."
    )


def names_in(folder: Path) -> dict[str, str]:
    """By value from classes.txt, whose first line names 0; and by colour from CVAT's labelmap.txt."""
    names: dict[str, str] = {}
    if (file := folder / NAMES_FILE).is_file():
        names |= {str(value): line.strip() for value, line in enumerate(text_of(file).splitlines())}
    for file in (each for each in (folder.parent / "labelmap.txt", folder / "labelmap.txt") if each.is_file()):
        for name, colour, *_ in (line.split(":") for line in text_of(file).splitlines() if ":" in line):
            if len(parts := [int(part) % 256 for part in colour.split(",") if part.strip().isdecimal()]) == 3:
                names[_hex(parts)] = name.strip()
    return names


def read_mask(path: Path, legend: Legend) -> np.ndarray:
    return legend.mask_of(read_drawing(path))


def read_drawing(path: Path) -> Drawing:
    try:
        with explaining_damage():
            pixels, palette, transparent = _tiff(path) if path.suffix.lower() in TIFF_SUFFIXES else _picture(path)
    except UnreadableError as error:
        raise InputError(f"The mask {path} cannot be read: {error}. Save it again as PNG, or remove it.") from None
    in_colour = pixels.ndim == 3 and bool(((pixels != pixels[..., :1]).any(axis=2) & ~transparent).any())
    if in_colour:
        codes = pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    else:
        codes = pixels[..., 0] if pixels.ndim == 3 else pixels
    present = np.unique(codes[~transparent])
    if len(present) > MOST_CLASSES + 1:
        raise _too_many(f"The mask {path} has", len(present))
    if not in_colour and ((present % 1 != 0) | (present < 0) | (present >= 1 << 16)).any():
        raise InputError(f"The mask {path} has the values {listing(present)}. Use whole numbers from 0 to 65535.")

    numbers = np.zeros(codes.shape, np.uint8)
    inks = []
    for number, code in enumerate(map(int, present)):
        numbers[codes == code] = number
        inks.append(Ink(colour=f"#{code:06x}") if in_colour else Ink(code, palette.get(code)))
    if transparent.any():
        numbers[transparent] = len(inks)
        inks.append(Ink(0, transparent=True))
    return Drawing(str(path), numbers, inks)


# Values [height, width] or colours [height, width, 3], a palette, and where it is transparent.
_Decoded = tuple[np.ndarray, dict[int, str], np.ndarray]


def _picture(path: Path) -> _Decoded:
    with Image.open(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.format == "JPEG":
            gray = np.asarray(picture.convert("L"))
            if np.mean(np.minimum(gray, 255 - gray) < _JPEG_RINGING) < _JPEG_CLEAN_SHARE:
                raise UnreadableError("it is a JPEG, whose compression turns a few colours into hundreds")
            return np.uint8(255) * (gray >= _HALF), {}, np.zeros(gray.shape, bool)
        transparent = np.zeros(picture.size[::-1], bool)
        if picture.mode == "I;16":  # Pillow would cut it to 8 bits before it looked for the transparent value
            transparent = np.asarray(picture) == picture.info.get("transparency")
        elif picture.has_transparency_data:
            transparent = np.asarray(picture.convert("RGBA").getchannel("A")) < _HALF
        if picture.mode == "P":
            colours = np.reshape(picture.getpalette() or [], (-1, 3))
            return np.asarray(picture), dict(enumerate(map(_hex, colours))), transparent
        is_plain = picture.mode.startswith(("L", "I")) and len(picture.getbands()) == 1
        return np.asarray(picture if is_plain else picture.convert("RGB")), {}, transparent


def _tiff(path: Path) -> _Decoded:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        pixels = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()
        nodata = declared_by(path, page).nodata
        palette = {} if page.colormap is None else dict(enumerate(map(_hex, page.colormap.T >> 8)))
    bands = np.atleast_3d(np.uint8(255) * pixels if pixels.dtype == bool else pixels)
    transparent = ((bands == nodata) | np.isnan(bands)).all(axis=2)
    if bands.shape[2] in (2, 4):
        transparent |= bands[..., -1] < _HALF
    return (bands[..., :3] if bands.shape[2] > 2 else bands[..., 0]), palette, transparent


def write_mask(path: Path, mask: np.ndarray, legend: Legend, predicted: bool = False) -> None:
    """As a PNG in the legend's form, transparent where it is UNMARKED. A `predicted` one may be replaced unasked."""
    options: dict[str, Any] = {}
    if legend.form == "colour":
        colours = np.zeros((UNMARKED + 1, 4), np.uint8)
        colours[: len(legend.names)] = np.insert(legend.rgb, 3, 255, axis=1)
        picture = Image.fromarray(colours[:, : 4 if UNMARKED in mask else 3][mask])
    else:
        picture = Image.fromarray(legend.value_table[mask])
        if UNMARKED in mask:
            options["transparency"] = int(legend.value_table[UNMARKED])
        if legend.form == "palette":
            palette = np.zeros((256, 3), np.uint8)
            palette[legend.values] = legend.rgb
            picture.putpalette(palette.tobytes())
    if predicted:
        options["pnginfo"] = PngInfo()
        options["pnginfo"].add_text("Software", "augwise")
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=3, **options)
    write_bytes(path, content.getvalue())


def write_scene_mask(path: Path, mask: np.ndarray, legend: Legend, place: Mapping[str, Any]) -> None:
    """As a GeoTIFF with a palette, which has no data where it is UNMARKED. `place` is from `scene_place`."""
    import rasterio

    values, spare = legend.value_table[mask], int(legend.value_table[UNMARKED])
    form = {"count": 1, "height": len(mask), "width": mask.shape[1], "dtype": values.dtype, "nodata": spare}
    form |= {**place, "crs": place.get("crs") or rasterio.CRS(), "photometric": "palette", "tiled": True}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        with unplaced_allowed(), memory.open(driver="GTiff", compress="deflate", **form) as written:
            names = {f"CLASS_{value}": name for value, name in zip(legend.values, legend.names, strict=True)}
            written.update_tags(TIFFTAG_SOFTWARE="augwise map", **names)
            written.write_colormap(1, dict(zip(legend.values, map(tuple, legend.rgb.tolist()), strict=True)))
            written.write(values, 1)
        write_bytes(path, memory.read())
