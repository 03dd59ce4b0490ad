"""Replace each scene of a catalogue, a picture too large to be one image, by its tiles."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from augwise.data.cache import cache_folder, short_hash
from augwise.data.catalog import Catalog, Decoded, Note, Origin, UnreadableError
from augwise.data.choices import LARGEST_TILE, SMALLEST_TILE, ReadChoices
from augwise.data.decode import HEAD_BYTES, BandFiles, explaining_damage, is_slide_file
from augwise.data.decode.medical import DICOM_SUFFIXES
from augwise.data.decode.planes import MAX_ELONGATION, MAX_PIXELS
from augwise.data.decode.rasters import Window
from augwise.data.decode.scenes import Scene, extent_of, open_scene, scene_place
from augwise.data.decode.slides import SLIDE_SUFFIXES, Slide
from augwise.data.decode.tiff import TIFF_MAGIC
from augwise.data.imageset import Skipped
from augwise.data.parallel import as_jobs, in_threads
from augwise.data.parts import GROUPINGS, Grid, Part, grids_of
from augwise.data.reading import Reading
from augwise.errors import AugwiseError, InputError, listing
from augwise.labels.columns import column_name
from augwise.labels.groups import mirror_the_classes
from augwise.progress import Notice, Progress
from augwise.sources.cutting import in_parts
from augwise.sources.files import first_bytes, printable
from augwise.storage.files import atomic_writer
from augwise.storage.scratch import cache_limit

# What `predict` ends the name of a scene's map with.
MAP_SUFFIX = ".map.tif"
_TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
_USUAL_SIDE = 256
# Each tile has a name, an embedding and a row of results in memory.
MOST_TILES = 1_000_000
# In a larger folder, no header is read to look for scenes.
_MOST_FILES_SEARCHED = 1000
# A huge file among more ordinary images than this is a stray, whose tiles would swamp them.
_MOST_IMAGES_PER_SCENE = 10
# A tile is left out if more than this share of it holds no data.
_MOST_MISSING = 0.5
# Bare glass is light and nearly gray, and all but its specks are within a few levels of one colour.
_DARKEST_GLASS = 190
_GLASS_TINT = 30
_GLASS_NOISE = 16
_MOST_SPECKS = 0.01
_SIDE_SAMPLED = 32  # of a tile, to tell what it shows
# Between the brightest and the darkest channel of stained tissue, which is never green.
_LEAST_STAIN = 10
# As `Part.path` ends.
_TILE_PATH = re.compile(rb"/x\d+_y\d+_(\d{2,4})px\b")
_BYTES_SEARCHED = 1 << 16


class _Shows(IntEnum):
    NOTHING = 0
    GLASS = 1
    STAIN = 2
    OTHER = 3


@dataclass(frozen=True)
class _Cut:
    grid: Grid
    scene: Scene
    tiles: list[Part]  # those that show something
    glass: int  # how many were left out for showing only that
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
    if asked == "none":
        return catalog
    side = asked or int(np.clip(like.side or _USUAL_SIDE, SMALLEST_TILE, LARGEST_TILE))
    grids = _grids(catalog, root, side, like.side)
    if not grids or catalog.origin is None:
        return catalog

    choices = like.applied_to(catalog.choices)
    scenes = {}
    refused = {}
    for index, grid in grids.items():
        try:
            _require_few_tiles([grid])
            scenes[index] = open_scene(grid.file, choices, side)
        except UnreadableError as error:
            refused[index] = Skipped(grid.name, str(error))
    if refused:
        reasons = listing(f"{file.path} ({file.reason})" for file in refused.values())
        if catalog.strict or len(refused) == len(catalog.ids):
            raise InputError(f"Cannot cut into tiles: {reasons}.")
        catalog = replace(catalog, left_out=[*catalog.left_out, *refused.values()])
        catalog = catalog.with_notices(Notice("scenes-skipped", f"Skipped {len(refused):,} of the scenes: {reasons}."))
    try:
        _require_few_tiles([grids[index] for index in scenes])
    except UnreadableError as error:
        raise InputError(f"The scenes in {catalog.name} are too large together: {error}.") from None

    assert catalog.origin is not None
    cuts = {}
    for index, scene in scenes.items():
        survey = _cached_survey(scene, grids[index], catalog.origin, index, choices, progress)
        cuts[index] = _cut(scene, grids[index], survey, choices, tables)
    tiled = _with_tiles(catalog, cuts, dropped=set(refused))
    if not tiled.ids:
        remedy = "glass=keep" if any(cut.glass for cut in cuts.values()) else "nodata=none"
        raise InputError(f"Every tile of {catalog.name} is blank. If it does hold data, give --read {remedy}.")
    return tiled.with_notices(*_notices(list(cuts.values()), asked is not None, (tiled.parts or []).count(None)))


def _side_named_in(tables: Sequence[str]) -> int | None:
    for table in tables:
        found = _TILE_PATH.search(first_bytes(Path(table).expanduser(), _BYTES_SEARCHED))
        if found and SMALLEST_TILE <= int(found[1]) <= LARGEST_TILE:
            return int(found[1])
    return None


def _grids(catalog: Catalog, root: Path, side: int, fitted_side: int | None = None) -> dict[int, Grid]:
    """Of the images that are scenes, by their index."""
    asked = catalog.choices.tile is not None
    file_of = catalog.origin.file if catalog.origin else None
    if file_of is None or not (asked or len(catalog.ids) <= _MOST_FILES_SEARCHED):
        return {}
    alone = root.is_file()
    grids = {}
    for index, path in enumerate(catalog.ids):
        file = file_of(index)
        name = path.lower()
        if not isinstance(file, Path | BandFiles) or name.endswith(MAP_SUFFIX):
            continue
        head = first_bytes(file, HEAD_BYTES) if alone or name.endswith(DICOM_SUFFIXES) else b""
        is_slide = name.endswith(SLIDE_SUFFIXES) or is_slide_file(file, head)
        is_scene = (
            is_slide or name.endswith(_TIFF_SUFFIXES) or head.startswith(TIFF_MAGIC) or isinstance(file, BandFiles)
        )
        if not (is_scene or alone):
            continue
        with suppress(UnreadableError):  # a damaged file is named when it is decoded
            height, width, has_overviews = extent_of(file, catalog.choices)
            # A class folder describes the whole picture, which an overview shows.
            shown_whole = has_overviews and not is_slide and catalog.columns["label"][index] is not None
            too_large = height * width > MAX_PIXELS and not shown_whole
            # A file of the size that the model was fitted on gets the answer that it would get in a folder.
            is_usual = min(height, width) < 1.5 * (fitted_side or 0) and max(height, width) < MAX_ELONGATION * side
            grid = Grid(path, height, width, side, file)
            if grid.count > 1 and (asked or too_large or (alone and is_scene and not is_usual)):
                grids[index] = grid
    return grids if asked or len(catalog.ids) - len(grids) <= _MOST_IMAGES_PER_SCENE * len(grids) else {}


def _require_few_tiles(grids: Sequence[Grid]) -> None:
    count = sum(grid.count for grid in grids)
    if count <= MOST_TILES:
        return
    side = 2 ** math.ceil(math.log2(grids[0].side * math.sqrt(count / MOST_TILES)))
    remedy = f"give --read tile={side}, or take" if side <= LARGEST_TILE else "take"
    raise UnreadableError(f"{count:,} tiles of {grids[0].side} px are over {MOST_TILES:,}; {remedy} a part at a time")


def _cached_survey(
    scene: Scene, grid: Grid, origin: Origin, index: int, choices: ReadChoices, progress: Progress
) -> np.ndarray:
    """The whole scene is read to find its blank tiles, so the cache keeps what was found."""
    with ExitStack() as stack:
        saved = None
        if cache_limit() > 0:
            with suppress(OSError, ValueError, EOFError, AugwiseError):
                folder = stack.enter_context(cache_folder(origin.name + choices.suffix(), grid.side))
                saved = folder / f"tiles-{short_hash(origin.stamp(index).encode(errors='surrogatepass')):016x}.npy"
                if (survey := np.load(saved)).shape == (grid.count, 2):
                    return survey
        survey = _survey(scene, grid, choices.model_copy(update={"scale": "ignore"}), progress)
        if saved is not None:
            with suppress(AugwiseError), atomic_writer(saved) as file:
                np.save(file, survey)
        return survey


def _survey(scene: Scene, grid: Grid, choices: ReadChoices, progress: Progress) -> np.ndarray:
    """[tile, (what it shows, its peak)]."""

    def look(number: int) -> tuple[_Shows, float]:
        window = grid.tile(number).window
        with suppress(UnreadableError), explaining_damage():
            if isinstance(scene, Slide):
                return _shown_by_slide(scene, window, grid.side, choices), 0
            image = scene.decode(window, grid.side, choices)
            return _shown_by(image), image.peak
        return _Shows.OTHER, 0  # it is named when it is decoded again

    found: list[tuple[_Shows, float]] = []
    with (
        warnings.catch_warnings(action="ignore"),
        progress.task(f"Looking through {grid.name}", grid.count) as advance,
        closing(in_threads(lambda job: list(map(look, job.tolist())), as_jobs(np.arange(grid.count)))) as parts,
    ):
        for part in parts:
            found += part
            advance(len(part))
    return np.array(found, np.float32)


def _shown_by_slide(slide: Slide, window: Window, side: int, choices: ReadChoices) -> _Shows:
    """OpenSlide is slow for each pixel that it gives. So a small level is read, or else the top row first."""
    rows, columns = window
    level = slide.level_for(window, _SIDE_SAMPLED)
    if level == 0:
        step = max(1, len(rows) // _SIDE_SAMPLED)
        top = slide.decode((rows[:1], columns), side, choices).pixels[0, ::step]
        specks = np.count_nonzero(top.min(axis=1) < _DARKEST_GLASS - _GLASS_NOISE)
        if top.any() and specks > _MOST_SPECKS * len(top) * len(rows[::step]):  # too many, whatever the rest holds
            return _Shows.OTHER
    return _shown_by(slide.decode(window, side, choices, level))


def _shown_by(image: Decoded) -> _Shows:
    """Nothing, if it holds little data, or is all black or all white, as a margin is that the file does not declare."""
    pixels = image.pixels
    if image.notes & Note.NO_DATA:
        measured = np.isfinite(pixels) if pixels.dtype == np.float32 else pixels
        return _Shows.NOTHING if 1 - measured.any(axis=2).mean() > _MOST_MISSING else _Shows.OTHER
    step = max(1, len(pixels) // _SIDE_SAMPLED)
    sample = pixels[::step, ::step].transpose(2, 0, 1).reshape(pixels.shape[2], -1)
    colour = (sample.sum(axis=1, dtype=np.float64) / sample.shape[1]).tolist()
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
    if set(colour) in ({0}, {white}) and (pixels == colour[0]).all():
        return _Shows.NOTHING
    if pixels.dtype != np.uint8 or len(colour) != 3:
        return _Shows.OTHER
    tint = max(colour) - min(colour)
    is_light = min(colour) >= _DARKEST_GLASS and tint <= _GLASS_TINT
    if is_light and (np.abs(sample.T - colour) > _GLASS_NOISE).any(axis=1).mean() <= _MOST_SPECKS:
        return _Shows.GLASS
    return _Shows.STAIN if tint > _LEAST_STAIN and colour[1] < max(colour) else _Shows.OTHER


def _cut(scene: Scene, grid: Grid, survey: np.ndarray, choices: ReadChoices, tables: Sequence[str]) -> _Cut:
    """Snow and white paper look like glass. So a plain TIFF is a slide only if it is stained, and has no place."""
    shows, peaks = survey.T
    glass = np.flatnonzero(shows == _Shows.GLASS).tolist() if choices.glass != "keep" else []
    is_stained = np.count_nonzero(shows == _Shows.STAIN) > np.count_nonzero(shows == _Shows.OTHER)
    if glass and not (choices.glass or isinstance(scene, Slide) or (is_stained and not scene_place(grid.file))):
        glass = []
    if glass:  # a tile that someone has labelled stays
        ending = re.escape(printable(grid.file.name).encode()) + rb"/(x\d+_y\d+_\d+px)"
        named = {
            name.decode() for table in tables for name in re.findall(ending, first_bytes(Path(table).expanduser(), -1))
        }
        glass = [number for number in glass if grid.tile(number).path.rpartition("/")[2] not in named]
    kept = np.setdiff1d(np.flatnonzero(shows != _Shows.NOTHING), glass).astype(int)
    return _Cut(grid, scene, list(map(grid.tile, kept.tolist())), len(glass), float(peaks[kept].max(initial=0)))


def _notices(cuts: Sequence[_Cut], chosen: bool, whole: int) -> list[Notice]:
    if not cuts:
        return []
    side = cuts[0].grid.side
    count = sum(len(cut.tiles) for cut in cuts)
    glass = sum(cut.glass for cut in cuts)
    text = f"Cut into {count:,} tiles of {side} px: {listing((cut.grid.name for cut in cuts), 3)}."
    if blank := sum(cut.grid.count for cut in cuts) - count - glass:
        text += f" Another {blank:,} are blank, and left out."
    notices = [Notice("tiles", text if chosen else f"{text} For another size, give --read tile=PX.")]
    if glass:
        text = f"Left out {glass:,} tiles that show only bare glass. To keep them, give --read glass=keep."
        notices.append(Notice("bare-glass", text))
    if whole and not chosen:
        text = f"{whole:,} of the images stay whole. To cut every TIFF and slide, give --read tile={side}."
        notices.append(Notice("some-stay-whole", text))
    return notices


def _with_tiles(catalog: Catalog, cuts: dict[int, _Cut], dropped: set[int]) -> Catalog:
    def decode(index: int, tile: Part, size: int, choices: ReadChoices) -> Decoded:
        cut = cuts[index]
        with explaining_damage():
            image = cut.scene.decode(tile.window, size, choices)
        return image if image.peak >= cut.peak or image.notes & Note.SCALED else replace(image, peak=cut.peak)

    tiles = {index: cuts[index].tiles if index in cuts else [] for index in {*cuts, *dropped}}
    tiled = in_parts(catalog, tiles, decode, "tiles")
    grids = {cut.grid.name: cut.grid for cut in cuts.values()}

    def lookup(name: str) -> list[str | None] | None:
        if name == "scene":
            return [tile and tile.parent.name for tile in tiled.parts or ()]
        if name == "block":
            return [tile and grids[tile.parent.name].block(tile) for tile in tiled.parts or ()]
        return None

    return replace(tiled, metadata=tiled.metadata.with_lookup(lookup))


def without_copied_groups(catalog: Catalog) -> Catalog:
    """A table that augwise wrote may repeat the scene, the block or the file of some parts. They are known of all."""
    if catalog.parts is None:
        return catalog

    def is_copy(name: str) -> bool:
        if (known := catalog.metadata.lookup(name)) is None:
            return False
        pairs = zip(catalog.columns[name], known, strict=True)
        return all(not given or not own or given.endswith(own) or own.endswith(given) for given, own in pairs)

    copies = [name for name in GROUPINGS if name in catalog.columns and is_copy(name)]
    return replace(catalog, columns={name: values for name, values in catalog.columns.items() if name not in copies})


def with_tiles_grouped(catalog: Catalog, group: str | None) -> Catalog:
    """By their scene, unless there is another group. Nothing could be validated on one scene, so blocks stand in."""
    if not grids_of(catalog.parts) or catalog.groups is not None or column_name(group or "") == "none":
        return catalog
    scenes = catalog.metadata.lookup("scene") or []
    labels = next(iter(catalog.columns.values()), [None] * len(scenes))
    learnt = [index for index, split in enumerate(catalog.splits) if split not in ("val", "test")]
    labelled = [index for index in learnt if labels[index]]
    several = len({scenes[index] for index in labelled or learnt} - {None}) > 1
    own_scenes = [scenes[index] for index in labelled]
    if several and not (labelled and mirror_the_classes(own_scenes, [labels[index] for index in labelled])):
        return replace(catalog, groups=scenes, group_name="scene").with_notices(
            Notice(
                "grouped-by-scene",
                "The tiles of a scene stay on one side of every split, so the scores are for a new one. "
                "For the rest of these scenes, give --group block.",
            )
        )
    blocks = catalog.metadata.lookup("block") or []
    return replace(catalog, groups=blocks, group_name="block").with_notices(
        Notice(
            "grouped-by-block",
            f"Neighbouring tiles are alike, so each of {len(set(blocks) - {None}):,} blocks of them stays on one "
            "side of every split. The scores are for this scene, and another may do worse.",
        )
    )
