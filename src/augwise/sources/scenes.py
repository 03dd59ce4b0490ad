"""Replace each scene of a catalogue, a TIFF too large to be one image, by its tiles."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import tifffile

from augwise.data.cache.pixel_cache import cache_folder, short_hash
from augwise.data.cache.scan import in_parallel
from augwise.data.catalog import Catalog, Decoded, Note, Origin, UnreadableError
from augwise.data.choices import LARGEST_TILE, SMALLEST_TILE, ReadChoices
from augwise.data.decode import decode_file, explaining_damage
from augwise.data.decode.planes import MAX_PIXELS
from augwise.data.decode.tiff import TIFF_MAGIC, axes_of, pictures_of
from augwise.data.decode.windows import Scene
from augwise.data.imageset import Skipped
from augwise.data.parts import GROUPINGS, Grid, Part
from augwise.data.reading import Reading
from augwise.errors import AugwiseError, InputError, listing
from augwise.labels.columns import column_name
from augwise.labels.groups import mirror_the_classes
from augwise.progress import Progress
from augwise.sources.files import file_stamp, first_bytes, printable
from augwise.storage.files import atomic_writer
from augwise.storage.scratch import cache_limit

Value = TypeVar("Value")

# What `predict` ends the name of a scene's map with.
MAP_SUFFIX = ".map.tif"
_SUFFIXES = (".tif", ".tiff", ".btf")
_USUAL_SIDE = 256
# Each tile has a name, an embedding and a row of results in memory.
MOST_TILES = 1_000_000
# In a larger folder, no header is read to look for scenes.
_MOST_FILES_SEARCHED = 1000
# A huge file among more ordinary images than this is a stray, whose tiles would swamp them.
_MOST_IMAGES_PER_SCENE = 10
# A tile is left out if more than this share of it holds no data.
_MOST_MISSING = 0.5
_TILES_PER_JOB = 32
# As `Tile.path` ends, in the start of a table.
_TILE_PATH = re.compile(rb"/x\d+_y\d+_(\d{2,4})px\b")
_BYTES_SEARCHED = 1 << 16


def is_tiff(path: Path) -> bool:
    return first_bytes(path, len(TIFF_MAGIC[0])).startswith(TIFF_MAGIC)


def catalog_scene(path: Path) -> Catalog:
    """Of one file, which is still to be cut."""
    file = path.resolve()
    return Catalog(
        name=printable(str(path)),
        ids=[printable(path.name)],
        splits=["train"],
        columns={"label": [None]},
        decoder=lambda index, size, choices: decode_file(file, size, choices),
        origin=Origin(printable(str(file)), lambda index: file_stamp(str(file.parent), file.name)),
        layout="one TIFF",
    )


@dataclass(frozen=True)
class _Cut:
    scene: Scene
    tiles: list[Part]  # those that are not blank
    peak: float  # the largest value of all, so that every tile is taken for the same depth


def with_scenes_cut(
    catalog: Catalog, root: Path, tables: Sequence[str], like: Reading | None, progress: Progress
) -> Catalog:
    """`root` is the folder or the one file. The tiles are like those that the `tables` of labels name, or else
    `like` the images that a model was fitted on.
    """
    like = like or Reading()
    asked = catalog.choices.tile or like.tile
    if catalog.choices.tile is None and (named := _side_named_in(tables)):
        like = like.model_copy(update={"side": named})
        # Where a folder is cut without being asked, its smaller images stayed whole.
        unasked = asked is None and root.is_dir() and _grids(catalog, root, named)
        asked = None if unasked else named
    catalog = replace(catalog, choices=catalog.choices.model_copy(update={"tile": asked}))
    if asked == "none" or catalog.first_rules or catalog.origin is None:
        return catalog
    side = asked or int(np.clip(like.side or _USUAL_SIDE, SMALLEST_TILE, LARGEST_TILE))
    grids = _grids(catalog, root, side)
    if not grids:
        return catalog

    choices = like.applied_to(catalog.choices)
    scenes = {}
    refused = {}
    for index, grid in grids.items():
        try:
            _require_few_tiles([grid])
            scenes[index] = Scene(grid.file, choices, side)
        except UnreadableError as error:
            refused[index] = Skipped(grid.name, str(error))
    if refused:
        reasons = listing(f"{file.path} ({file.reason})" for file in refused.values())
        if catalog.strict or len(refused) == len(catalog.ids):
            raise InputError(f"Cannot cut into tiles: {reasons}.")
        catalog = replace(catalog, left_out=[*catalog.left_out, *refused.values()])
        catalog = catalog.with_notices(f"Skipped {len(refused):,} of the scenes: {reasons}.")
    try:
        _require_few_tiles([grids[index] for index in scenes])
    except UnreadableError as error:
        raise InputError(f"The scenes in {catalog.name} are too large together: {error}.") from None

    cuts = {index: _cut(scene, grids[index], choices, progress) for index, scene in scenes.items()}
    notices = _notices([grids[index] for index in cuts], list(cuts.values()), chosen=asked is not None)
    maps = {index for index, path in enumerate(catalog.ids) if path.endswith(MAP_SUFFIX)}
    tiled = _with_tiles(catalog, cuts, dropped=maps | refused.keys())
    if not tiled.ids:
        raise InputError(f"Every tile of {catalog.name} is blank. If it does hold data, give --read nodata=none.")
    if (whole := (tiled.parts or []).count(None)) and cuts and asked is None:
        notices.append(f"{whole:,} of the images stay whole. To cut every TIFF, give --read tile={side}.")
    return tiled.with_notices(*notices)


def _side_named_in(tables: Sequence[str]) -> int | None:
    for table in tables:
        found = _TILE_PATH.search(first_bytes(Path(table).expanduser(), _BYTES_SEARCHED))
        if found and SMALLEST_TILE <= int(found[1]) <= LARGEST_TILE:
            return int(found[1])
    return None


def _grids(catalog: Catalog, root: Path, side: int) -> dict[int, Grid]:
    """Of the images that are scenes, by their index."""
    every = catalog.choices.tile is not None or not root.is_dir()
    if not root.is_dir():
        files = {0: root} if is_tiff(root) else {}
    elif every or len(catalog.ids) <= _MOST_FILES_SEARCHED:
        files = {index: root / path for index, path in enumerate(catalog.ids) if path.lower().endswith(_SUFFIXES)}
    else:
        return {}
    grids = {}
    for index, file in files.items():
        # A damaged file is named when it is decoded.
        with suppress(UnreadableError), explaining_damage(), tifffile.TiffFile(file) as tiff:
            series = pictures_of(tiff)[0]
            lengths = dict(zip(axes_of(series, catalog.choices)[0], series.shape, strict=True))
            grid = Grid(catalog.ids[index], lengths["Y"], lengths["X"], side, file.resolve())
            # A class folder describes the whole picture, which an overview shows.
            shown_whole = series.is_pyramidal and catalog.columns["label"][index] is not None
            too_large = grid.height * grid.width > MAX_PIXELS and not shown_whole
            if grid.count > 1 and (every or too_large) and not grid.name.endswith(MAP_SUFFIX):
                grids[index] = grid
    return grids if every or len(catalog.ids) - len(grids) <= _MOST_IMAGES_PER_SCENE * len(grids) else {}


def _require_few_tiles(grids: Sequence[Grid]) -> None:
    count = sum(grid.rows * grid.columns for grid in grids)
    if count <= MOST_TILES:
        return
    side = 2 ** math.ceil(math.log2(grids[0].side * math.sqrt(count / MOST_TILES)))
    remedy = f"give --read tile={side}, or take" if side <= LARGEST_TILE else "take"
    raise UnreadableError(f"{count:,} tiles of {grids[0].side} px are over {MOST_TILES:,}; {remedy} a part at a time")


def _cut(scene: Scene, grid: Grid, choices: ReadChoices, progress: Progress) -> _Cut:
    """The whole scene is read to find its blank tiles, so the cache keeps what was found."""
    with ExitStack() as stack:
        saved = None
        if cache_limit() > 0:
            with suppress(OSError, AugwiseError):
                folder = stack.enter_context(cache_folder(printable(str(grid.file)) + choices.suffix(), grid.side))
                stamp = file_stamp(str(grid.file.parent), grid.file.name).encode(errors="surrogatepass")
                saved = folder / f"peaks-{short_hash(stamp):016x}.npy"
        peaks = np.zeros(0)
        if saved is not None:
            with suppress(OSError, ValueError, EOFError):
                peaks = np.load(saved)
        if peaks.shape != (grid.count,):
            peaks = _peaks(scene, grid, choices, progress)
            if saved is not None:
                with suppress(AugwiseError), atomic_writer(saved) as file:
                    np.save(file, peaks)
    kept = np.flatnonzero(~np.isnan(peaks))
    return _Cut(scene, list(map(grid.tile, kept.tolist())), float(peaks[kept].max(initial=0)))


def _peaks(scene: Scene, grid: Grid, choices: ReadChoices, progress: Progress) -> np.ndarray:
    """[tile]: the `peak` of each, or NaN if it is blank."""

    def peak(number: int) -> float:
        try:
            image = scene.decode(*grid.tile(number).window, grid.side, choices)
        except UnreadableError:
            return 0  # it is named when it is decoded again
        return np.nan if _is_blank(image) else image.peak

    jobs = [range(grid.count)[first : first + _TILES_PER_JOB] for first in range(0, grid.count, _TILES_PER_JOB)]
    peaks: list[float] = []
    with (
        warnings.catch_warnings(action="ignore"),
        progress.task(f"Looking through {grid.name}", grid.count) as advance,
        closing(in_parallel(lambda job: list(map(peak, job)), jobs)) as parts,
    ):
        for part in parts:
            peaks += part
            advance(len(part))
    return np.array(peaks, np.float32)


def _is_blank(image: Decoded) -> bool:
    """It holds little data, or is all black or all white, as a margin is that the file does not declare."""
    pixels = image.pixels
    if image.notes & Note.NO_DATA:
        measured = np.isfinite(pixels) if pixels.dtype == np.float32 else pixels
        return 1 - measured.any(axis=2).mean() > _MOST_MISSING
    return not pixels.any() or (pixels.dtype.kind == "u" and pixels.min() == np.iinfo(pixels.dtype).max)


def _notices(grids: Sequence[Grid], cuts: Sequence[_Cut], chosen: bool) -> list[str]:
    if not grids:
        return []
    count = sum(len(cut.tiles) for cut in cuts)
    blank = sum(grid.count for grid in grids) - count
    notice = f"Cut into {count:,} tiles of {grids[0].side} px: {listing((grid.name for grid in grids), 3)}."
    if blank:
        notice += f" Another {blank:,} are blank, and left out."
    if not chosen:
        notice += " For another size, give --read tile=PX."
    return [notice]


def _with_tiles(catalog: Catalog, cuts: dict[int, _Cut], dropped: set[int]) -> Catalog:
    """A tile has its scene's split and labels."""
    files: list[int] = []  # [image]: the index that it had, or that its scene had
    tiles: list[Part | None] = []
    for index in range(len(catalog.ids)):
        if index not in dropped:
            own = cuts[index].tiles if index in cuts else [None]
            files += [index] * len(own)
            tiles += own
    ids = [tile.path if tile else catalog.ids[file] for file, tile in zip(files, tiles, strict=True)]

    def repeated(values: list[Value]) -> list[Value]:
        return [values[file] for file in files]

    def decode(index: int, size: int, choices: ReadChoices) -> Decoded:
        if (tile := tiles[index]) is None:
            return catalog.decoder(files[index], size, choices)
        cut = cuts[files[index]]
        return replace(cut.scene.decode(*tile.window, size, choices), peak=cut.peak)

    def lookup(name: str) -> list[str | None] | None:
        if name in GROUPINGS:
            return [tile and (tile.parent.block(tile) if name == "block" else tile.parent.name) for tile in tiles]
        values = catalog.lookup(name)
        return values and repeated(values)

    assert catalog.origin is not None
    stamps = list(map(catalog.origin.stamp, range(len(catalog.ids))))
    return replace(
        catalog,
        ids=ids,
        splits=repeated(catalog.splits),
        columns={name: repeated(values) for name, values in catalog.columns.items()},
        decoder=decode,
        lookup=lookup,
        # Not whole: the tiles of another size may still be wanted.
        origin=Origin(catalog.origin.name, lambda index: f"{stamps[files[index]]} {ids[index]}", whole=False),
        parts=tiles if cuts else None,
        layout=f"{catalog.layout}; cut into tiles" if cuts else catalog.layout,
    )


def without_copied_groups(catalog: Catalog) -> Catalog:
    """A table that augwise wrote may repeat the scene or the block of some tiles. They are known of all."""
    if catalog.parts is None:
        return catalog

    def is_copy(name: str) -> bool:
        pairs = zip(catalog.columns[name], catalog.lookup(name) or (), strict=True)
        return all(not given or not own or given.endswith(own) or own.endswith(given) for given, own in pairs)

    copies = [name for name in GROUPINGS if name in catalog.columns and is_copy(name)]
    return replace(catalog, columns={name: values for name, values in catalog.columns.items() if name not in copies})


def with_tiles_grouped(catalog: Catalog, group: str | None) -> Catalog:
    """By their scene, unless there is another group. Nothing could be validated on one scene, so blocks stand in."""
    if catalog.parts is None or catalog.groups is not None or column_name(group or "") == "none":
        return catalog
    scenes = catalog.lookup("scene") or []
    labels = next(iter(catalog.columns.values()), [None] * len(scenes))
    learnt = [index for index, split in enumerate(catalog.splits) if split not in ("val", "test")]
    labelled = [index for index in learnt if labels[index]]
    several = len({scenes[index] for index in labelled or learnt} - {None}) > 1
    own_scenes = [scenes[index] for index in labelled]
    if several and not (labelled and mirror_the_classes(own_scenes, [labels[index] for index in labelled])):
        return replace(catalog, groups=scenes, group_name="scene").with_notices(
            "The tiles of a scene stay on one side of every split, so the scores are for a new scene. "
            "For the rest of these scenes, give --group block."
        )
    blocks = catalog.lookup("block") or []
    return replace(catalog, groups=blocks, group_name="block").with_notices(
        f"Neighbouring tiles are alike, so each of {len(set(blocks) - {None}):,} blocks of them stays on one side of "
        "every split. The scores are for this scene, and another may do worse."
    )
