"""From a catalogue to an ImageSet: one channel count, one range, and word of whatever was left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from augwise.data.cache import DTYPES, short_hash
from augwise.data.catalog import Catalog, Note
from augwise.data.choices import ReadChoices
from augwise.data.copies import copy_ids
from augwise.data.imageset import TRAINING_SPLITS, Findings, ImageSet, Labels, Skipped, evenly_spaced
from augwise.data.parts import PATH_GROUPINGS, grids_of, has_pages, stack_of
from augwise.data.pixels import (
    AS_EIGHT_BITS,
    FLOAT_OVERSHOOT,
    PixelRange,
    common_channels,
    gains_to_sixteen_bits,
    measure_range,
    with_channels,
)
from augwise.data.reading import Conversion, OtherDepth, Reading
from augwise.data.scale import Numbers
from augwise.data.scan import Scan, build_store, decoded_for_model, scan
from augwise.errors import InputError, listing
from augwise.progress import Progress

_IMAGES_FOR_RANGE = 1000
# Enough to tell an 8-bit folder from a deeper one.
_IMAGES_FOR_DEPTH = 48
# Images that span less of a model's range than this look flat to it.
_LEAST_RANGE_USED = 0.02
# Decoding to any size shows whether a file is readable.
_CHECKED_SIDE = 8
# Lossy formats leave this much colour in a gray 8-bit picture.
_GRAY_TOLERANCE = 2
_OTHER_PAGES = "To choose, give --read pages=first, middle, max, channels or all."
_NOTICES = {
    Note.FIRST_PAGE: f"have several pages, of which the first is read. {_OTHER_PAGES}",
    Note.MIDDLE_PAGE: f"are volumes, of which the middle slice is read. {_OTHER_PAGES}",
    Note.FIRST_VOLUME: "are of a series of volumes in time, of which the first is read.",
    Note.BEST_PAGE: f"have several pages and a blank first one, so one with more contrast is read. {_OTHER_PAGES}",
    Note.PAGES_AS_BANDS: f"have several pages that are not marked, and are read as bands. {_OTHER_PAGES}",
    Note.ALPHA_AS_BAND: "call their last band alpha, but it looks measured and is kept. "
    "If it is transparency, give --read alpha=transparency.",
    Note.ALPHA_AS_TRANSPARENCY: "are partly transparent, and laid over white. "
    "If their last band is a measurement, give --read alpha=band.",
    Note.OUTLINE: "have an alpha band, which marks where there is no data. To keep it, give --read alpha=band.",
    Note.NO_DATA: "have no-data pixels, which stay out of the value range and become 0 (black). "
    "To name another value, give --read nodata=NUMBER or none.",
    Note.SCALED: "declare a scale or an offset, which is applied. For the stored numbers, give --read scale=ignore.",
}
# By key of --read, the notes of the files that it has a say in.
_DECIDED_BY = {
    "alpha": Note.ALPHA_AS_BAND | Note.ALPHA_AS_TRANSPARENCY | Note.TRANSPARENCY | Note.OUTLINE,
    "pages": Note.FIRST_PAGE | Note.MIDDLE_PAGE | Note.BEST_PAGE | Note.PAGES_AS_BANDS,
    "nodata": Note.NO_DATA,
    "scale": Note.SCALED,
    "icc": Note.COLOUR_PROFILE,
}

Early = Callable[[ImageSet], None]


class NoUsableImageError(InputError):
    """Every file is unreadable, or has the wrong channels."""


def load_images(
    catalog: Catalog,
    image_size: int,
    progress: Progress,
    *,
    like: Conversion | None = None,
    embedding: bool = False,
    early: Early | None = None,
) -> ImageSet:
    """Images keep their aspect ratio, with a short side of at most `image_size`.

    `like` is the conversion of a model, or of another ImageSet. What it leaves open comes from these images. When
    `embedding`, a range that does not suit the images gets a notice. `early` may be shown parts of the images while
    the others are still being decoded.
    """
    like = like or Conversion()
    progress.pass_on(catalog.notices)
    ignore = catalog.ignore or (like.reading or Reading()).ignore
    if ignore and grids_of(catalog.parts):
        raise InputError(
            f"A region to ignore is a part of every image, and {catalog.name} is cut into tiles. Give "
            "--read tile=none, or fit without --ignore and mark such places in the scene as no-data."
        )
    catalog = replace(catalog, choices=like.applied_to(catalog.choices), ignore=ignore)
    found = scan(catalog, image_size, progress, early and partial(_show_early, like=like, early=early))
    return _loaded(_as_fitted(found, like, progress), like, embedding, progress)


def _show_early(part: Scan, like: Conversion, early: Early) -> None:
    """The range of deeper images may follow from all of them. What is wrong with a part is said of the whole."""
    if not part.records["dtype"].any():
        with suppress(InputError):
            early(_loaded(part, like, False, Progress(quiet=True)))


def _loaded(found: Scan, like: Conversion, embedding: bool, progress: Progress) -> ImageSet:
    kept = _usable(found, like.reading or Reading(), progress)
    _mention_other_sizes(found, kept, progress)
    conversion = _conversion(found, kept, like, progress)
    gains = _gains(found, kept, conversion, progress)
    if embedding:
        _check_range(found, kept, gains, conversion, like, progress)
    if like.value_range is None and conversion.value_range and not found.catalog.choices.range:
        _mention_outshone(found, kept, gains, conversion.value_range, progress)
    return _image_set(found, kept, conversion, gains, progress)


def conversion_from_sample(catalog: Catalog, image_size: int, like: Conversion) -> Conversion:
    """For a folder that is loaded in parts. It has the range of the whole, unless files differ in depth or fail."""
    if like.fitted:
        return like

    def of_sample(indices: np.ndarray, most: int) -> Conversion:
        sample = catalog.subset(evenly_spaced(indices, most).tolist())
        return load_images(sample, image_size, Progress(quiet=True), like=like).conversion

    everything = np.arange(len(catalog.ids))
    conversion = of_sample(everything, _IMAGES_FOR_DEPTH)
    if conversion.value_range is not None:
        training = np.flatnonzero(np.isin(catalog.splits, TRAINING_SPLITS))
        conversion = of_sample(training if len(training) else everything, _IMAGES_FOR_RANGE)
    assert conversion.reading is not None
    # The darkest image of a sample is not the folder's.
    return replace(conversion, reading=conversion.reading.model_copy(update={"other_depth": None}))


def check_every_file(catalog: Catalog, progress: Progress) -> None:
    """For --strict where only a sample is read, which would miss most unreadable files."""
    if catalog.strict:
        _usable(scan(catalog, _CHECKED_SIDE, progress), Reading(), progress)


def _as_fitted(found: Scan, like: Conversion, progress: Progress) -> Scan:
    """Read again, where the default would give a model other units or fewer bands than it was fitted on."""
    catalog, records = found.catalog, found.records
    if like.reading is None and not like.fitted:
        return found
    reading = like.reading or Reading()
    changes = {}
    scaled = np.count_nonzero(records["notes"] & int(Note.SCALED))
    if scaled and like.fitted and not reading.measured and catalog.choices.scale is None:
        changes["scale"] = "ignore"
        progress.notice(
            "scale-ignored",
            f"{scaled:,} of the files declare a scale or an offset. The model was fitted on stored numbers, so it is "
            "given those. If the offset has changed since, fit a new model.",
        )
    outlined = set(records["channels"][records["notes"] & int(Note.OUTLINE) > 0].tolist())
    known = reading.channels or (like.channels,)
    if any(count not in known and count + 1 in known for count in outlined):
        changes["alpha"] = "band"
    if not changes:
        return found
    return scan(replace(catalog, choices=catalog.choices.model_copy(update=changes)), found.image_size, progress)


def _usable(found: Scan, reading: Reading, progress: Progress) -> np.ndarray:
    """The images that are readable, and whose channels suit. The others gain a reason."""
    name = found.catalog.name
    counts = found.records["channels"]
    suits, wanted = _with_suitable_channels(found, reading)
    for index in np.flatnonzero(~suits & (counts > 0)).tolist():
        found.reasons[index] = f"{counts[index]} channels, where {wanted}"
    named = listing(f"{file.path} ({file.reason})" for file in _skipped(found))
    if counts.any() and not suits.any():
        raise NoUsableImageError(
            f"No image in {name} has the right channels: {named}. Give images like those, or fit again on these."
        )
    if not suits.any():
        raise NoUsableImageError(f"No image in {name} can be read: {named}. Replace or convert the files.")
    if found.reasons and found.catalog.strict:
        raise InputError(
            f"{len(found.reasons):,} of the files in {name} cannot be used: {named}. "
            "Mend or remove them, or leave out --strict to skip them."
        )
    if found.reasons:
        progress.notice("files-skipped", f"Skipped {len(found.reasons):,} of the files: {named}.")
    return np.flatnonzero(suits)


def _with_suitable_channels(found: Scan, reading: Reading) -> tuple[np.ndarray, str]:
    """[image] bool, and what is wanted in words. An image like the fitted ones suits, whatever lies beside it."""
    counts = found.records["channels"]
    allowed = set(reading.channels)
    if reading.refuses_other_channels:
        wanted = f"the model was fitted on images of {' or '.join(map(str, reading.channels))}"
    else:
        common = common_channels(counts[counts > 0]) if counts.any() else 1
        allowed.add(common)
        wanted = f"the others have {common}"
    if 3 in allowed:
        allowed.add(1)
    suits = np.isin(counts, list(allowed))
    if 1 in allowed and 3 not in allowed:  # many programs save a gray picture as RGB
        for index in np.flatnonzero(counts == 3).tolist():
            suits[index] = _is_gray(found.image(index))
    return suits, wanted


def _is_gray(image: np.ndarray) -> bool:
    tolerance = _GRAY_TOLERANCE if image.dtype == np.uint8 else 0
    return not (np.ptp(image, axis=2) > tolerance).any()


def _skipped(found: Scan) -> list[Skipped]:
    return [Skipped(found.catalog.ids[index], reason) for index, reason in sorted(found.reasons.items())]


def _mention_other_sizes(found: Scan, kept: np.ndarray, progress: Progress) -> None:
    if found.catalog.ignore is None:
        return
    height, width = found.catalog.ignore.ignored.shape
    if count := np.count_nonzero((found.records["native_shape"][kept] != (height, width)).any(axis=1)):
        progress.notice(
            "region-stretched",
            f"The region to ignore was given for images of {width} x {height} px. It is stretched over the {count:,} "
            f"in {found.catalog.name} that have another size.",
        )


def _conversion(found: Scan, kept: np.ndarray, like: Conversion, progress: Progress) -> Conversion:
    """`like`, with what it leaves open taken from the images."""
    own_channels = common_channels(found.records["channels"][kept])
    channels = like.channels or own_channels
    if channels != own_channels:
        remedy = "neighbouring channels are averaged" if own_channels > channels else "channels are repeated"
        progress.notice(
            "other-channels",
            f"The encoder takes {channels} channels and the images in {found.catalog.name} have {own_channels}, "
            f"so {remedy}.",
        )
    for note, sentence in _NOTICES.items():
        if count := np.count_nonzero(found.records["notes"][kept] & int(note)):
            progress.notice(str(note.name).lower().replace("_", "-"), f"{count:,} of the files {sentence}")
    value_range = _value_range(found, kept, like, channels)
    reading = _reading(found, kept, like, value_range)
    return Conversion(channels, value_range, reading, white=like.white if like.fitted else "fixed")


def _value_range(found: Scan, kept: np.ndarray, like: Conversion, channels: int) -> PixelRange | None:
    sample = _range_sample(found, kept)
    if (text := found.catalog.choices.range) and len(sample):
        given = PixelRange.parse(text, channels)
        if like.value_range and str(like.value_range) != str(given):
            raise InputError(
                f"--read range={text} conflicts with the model, whose range is {like.value_range}. "
                "Leave the flag out, or fit a new model with it."
            )
        return like.value_range or given
    if like.fitted or not len(sample):
        return like.value_range
    measured = measure_range(with_channels(found.image(index), channels) for index in sample)
    if like.white == "measured":
        return measured
    floats = (found.records["dtype"][kept] == DTYPES.index(np.dtype(np.float32))).any()
    in_units = floats and (min(measured.low) < 0 or max(measured.high) >= FLOAT_OVERSHOOT)
    return PixelRange.parse(str(measured), channels) if in_units else None  # as the flag would repeat it


def _range_sample(found: Scan, kept: np.ndarray) -> np.ndarray:
    """Of the images that are deeper than 8 bits: training images, if there are any."""
    deep = kept[found.records["dtype"][kept] > 0]
    training = deep[np.isin(np.array(found.catalog.splits)[deep], TRAINING_SPLITS)]
    return evenly_spaced(training if len(training) else deep, _IMAGES_FOR_RANGE)


def _reading(found: Scan, kept: np.ndarray, like: Conversion, value_range: PixelRange | None) -> Reading:
    """What a model that is fitted on these images remembers of them. A classifier's own reading stays as it is."""
    choices = found.catalog.choices.of_pixels()
    earlier = like.reading or Reading()
    if earlier.refuses_other_channels:
        return earlier
    records = found.records[kept]
    notes = np.bitwise_or.reduce(records["notes"])
    shaped_by_default = [key for key, mask in _DECIDED_BY.items() if notes & int(mask) and key not in choices]
    other_depth = earlier.other_depth
    peaks = records["peak"][records["dtype"] == DTYPES.index(np.dtype(np.uint16))]
    is_first = earlier == Reading() and not has_pages(found.catalog.parts)  # a dark slice has its volume's depth
    if is_first and value_range is not None and len(peaks) and not found.catalog.choices.range:
        other_depth = OtherDepth.beside(float(peaks.min()), float(peaks.max()))
    is_mixed = bool(records["dtype"].min() == 0 < records["dtype"].max())
    are_counts = (records["peak"] % 1 == 0).all() and records["peak"].max() != 1
    fills = Counter(records["fill"][np.isfinite(records["fill"])].tolist())
    grids = grids_of(found.catalog.parts)
    return Reading(
        channels=tuple(np.unique(records["channels"]).tolist()),
        dtype=DTYPES[records["dtype"].max()].name,
        choices=str(ReadChoices.parse(choices)),
        defaults=tuple(sorted({*earlier.defaults, *shaped_by_default})),
        other_depth=other_depth,
        eight_bits=earlier.eight_bits or (is_mixed and like.white == "measured"),
        guesses_white=False,
        side=grids[0].side if grids else int(np.median(records["native_shape"].min(axis=1))),
        tile=found.catalog.choices.tile,
        glass=found.catalog.choices.glass,
        **listed_as(found.catalog),
        measured=earlier.measured or bool(notes & int(Note.SCALED)) or not are_counts,
        nodata=fills.most_common(1)[0][0] if fills and "nodata" not in choices else None,
        ignore=found.catalog.ignore,
    )


def listed_as(catalog: Catalog) -> dict[str, Any]:
    """The fields of a Reading that say how stacks were taken apart, and images grouped."""
    grouping = catalog.group_name if catalog.group_name in PATH_GROUPINGS else None
    return {"all_pages": catalog.choices.pages == "all", "frames": catalog.choices.frames, "grouping": grouping}


def _gains(found: Scan, kept: np.ndarray, conversion: Conversion, progress: Progress) -> np.ndarray:
    """[image]: what its values are multiplied by, before the range applies. Each image decides its own."""
    records = found.records[kept]
    deep = records["dtype"] > 0
    is_integer = records["dtype"] == DTYPES.index(np.dtype(np.uint16))
    gains = np.ones(len(kept))
    if conversion.value_range is None:
        gains[deep] = gains_to_sixteen_bits(records["peak"], ~is_integer, conversion.white == "guessed")[deep]
        return gains
    reading = conversion.reading or Reading()
    if other := reading.other_depth:
        gains[is_integer & (records["peak"] > other.above) & (records["peak"] <= other.up_to)] = other.gain
    if reading.eight_bits:
        gains[is_integer & (records["peak"] <= np.iinfo(np.uint8).max)] = AS_EIGHT_BITS
    if other and (darker := np.count_nonzero(gains == other.gain)):
        progress.notice(
            "twelve-bits",
            f"The model was fitted on 16-bit images, and {darker:,} in {found.catalog.name} seem to have "
            f"12 bits, so their values are multiplied by {other.gain:g}.",
        )
    return gains


def _check_range(
    found: Scan, kept: np.ndarray, gains: np.ndarray, conversion: Conversion, like: Conversion, progress: Progress
) -> None:
    """Say how deep images are scaled if the model has no range for them, or if its range does not suit them."""
    expected = conversion.value_range
    sample = _range_sample(found, kept if expected is None else kept[gains == 1])
    if not len(sample) or (found.catalog.choices.range and like.value_range is None):
        return
    channels = conversion.channels
    assert channels is not None
    is_own = expected is not None and like.value_range is None
    measured = expected
    if measured is None or not is_own:
        measured = measure_range(with_channels(found.image(index), channels) for index in sample)
    start = f"The values in {found.catalog.name} run from about {min(measured.low):.5g} to {max(measured.high):.5g}"
    if expected is None:
        white = "65535, or 1 in floats"
        if like.white == "guessed":
            white = "1, 255, 4095 or 65535, whichever an image fits into"
        progress.notice(
            "fixed-range",
            f"{start}. The model has no range for such images, so white is {white}. If that leaves them dark or "
            f"clipped, give a range such as --read range={measured}, and the same for every folder.",
        )
    elif is_own:
        progress.notice(
            "measured-range",
            f"{start}, which becomes 0 to 1, as the encoder has no range for such images. A classifier keeps this "
            f"range. To embed another folder alike, give --read range={measured}.",
        )
    else:
        low, high = np.array([expected.low, expected.high])
        starts, ends = (np.array([measured.low, measured.high]) - low) / (high - low)
        inside = ends.clip(0, 1) - starts.clip(0, 1)
        if (inside < _LEAST_RANGE_USED).all() or (inside < (ends - starts) / 2).all():
            progress.notice(
                "unsuitable-range",
                f"{start}, but the encoder expects {low.min():.5g} to {high.max():.5g}, so it sees them as nearly "
                "flat or clipped. If they are in other units, convert them.",
            )


def _mention_outshone(found: Scan, kept: np.ndarray, gains: np.ndarray, span: PixelRange, progress: Progress) -> None:
    """MRI has no unit, so one scanner's values may be a hundred times another's. They then set the range for all."""
    is_deep = found.records["dtype"][kept] > 0  # the range is not for 8-bit images
    deep = kept[is_deep]
    low, high = min(span.low), max(span.high)
    is_dark = found.records["peak"][deep] * gains[is_deep] < low + _LEAST_RANGE_USED * (high - low)
    catalog = found.catalog
    stacks = [stack_of(part) for part in catalog.parts] if catalog.parts else [None] * len(catalog.ids)
    files = np.array([stack.name if (stack := stacks[image]) else catalog.ids[image] for image in deep.tolist()])
    bright = np.unique(files[~is_dark]).tolist()  # a volume with blank slices is not dark
    count = len(set(files))
    if 0 < len(bright) < count / 2 and not grids_of(catalog.parts):
        progress.notice(
            "outshone",
            f"{count - len(bright):,} of the files are nearly black in the range {low:.5g} to {high:.5g}, "
            f"since these have far higher values: {listing(bright, 3)}. If they are in other units, convert them, "
            "or give --read range=LOW:HIGH.",
        )


def _image_set(
    found: Scan, kept: np.ndarray, conversion: Conversion, gains: np.ndarray, progress: Progress
) -> ImageSet:
    catalog = found.catalog
    records = found.records[kept]
    usable = catalog if len(kept) == len(catalog.ids) else catalog.subset(kept.tolist(), labelled=True)
    columns = {name: Labels.from_names(names) for name, names in usable.columns.items()}
    if catalog.scale and (name := catalog.target_name):
        columns[name] = Numbers.on(catalog.scale, columns[name])
    deep = records["dtype"] > 0
    for_the_eye = replace(usable, choices=catalog.choices.model_copy(update={"jpeg": "draft"}))
    cache = (catalog.cache_name, found.image_size) if catalog.cache_name else None
    # A digest is of the bytes alone, which a blank image shares with itself turned.
    keys = records["digest"] + records["shape"][:, 0].astype(np.uint64)
    for gain in np.unique(gains[deep]).tolist():
        keys[deep & (gains == gain)] ^= np.uint64(short_hash(f"{conversion.value_range!r} {gain}".encode()))
    return ImageSet(
        name=catalog.name,
        ids=usable.ids,
        splits=np.array(usable.splits, dtype="U9"),
        held_out=catalog.held_out,
        columns={name: labels for name, labels in columns.items() if labels.classes},
        groups=None if usable.groups is None else Labels.from_names(usable.groups),
        group_name=usable.group_name,
        chosen_by=usable.chosen_by or [""] * len(kept),
        native_shapes=records["native_shape"],
        digests=records["digest"],
        keys=keys,
        value_range=conversion.value_range if deep.any() else None,
        conversion=conversion,
        skipped=_skipped(found) + catalog.left_out,
        original=lambda index, side: decoded_for_model(for_the_eye, index, side).pixels,
        find_copies=partial(copy_ids, cache=cache, progress=progress),
        _store=build_store(found, kept, conversion, gains),
        findings=Findings.from_sets(usable.findings) if usable.findings and any(usable.findings) else None,
        parts=usable.parts,
    )
