"""From a catalogue to an ImageSet: one channel count, one range, and word of whatever was left out."""

from __future__ import annotations

import numpy as np

from augwise.data.cache.scan import Scan, scan
from augwise.data.cache.stores import build_store
from augwise.data.catalog import Catalog, Note
from augwise.data.imageset import Findings, ImageSet, Labels, Skipped, evenly_spaced
from augwise.data.pixels import PixelRange
from augwise.data.values import common_channels, measure_range, with_channels
from augwise.errors import InputError, listing
from augwise.progress import Progress

_IMAGES_FOR_RANGE, _LEAST_RANGE_USED, _CHECKED_SIDE = 1000, 0.02, 8
_OTHER_PAGES = "To choose, give --read pages=first, middle, max or channels."
_NOTES = {
    Note.FIRST_PAGE: f"have several pages, of which the first is read. {_OTHER_PAGES}",
    Note.BEST_PAGE: f"have several pages and a blank first one, so one with more contrast is read. {_OTHER_PAGES}",
    Note.PAGES_AS_BANDS: f"have several pages that are not marked, and are read as bands. {_OTHER_PAGES}",
    Note.ALPHA_AS_BAND: "call their last band alpha, but it looks measured and is kept. "
    "If it is transparency, give --read alpha=transparency.",
    Note.ALPHA_AS_TRANSPARENCY: "are partly transparent, and laid over white. "
    "If their last band is a measurement, give --read alpha=band.",
    Note.NO_DATA: "have no-data pixels, which stay out of the value range and become 0 (black). "
    "To name another value, give --read nodata=NUMBER or none.",
}


def load_images(
    catalog: Catalog,
    image_size: int,
    progress: Progress,
    channels: int | None = None,
    value_range: PixelRange | None = None,
    embedding: bool = False,
) -> ImageSet:
    """Images keep their aspect ratio, with a short side of at most `image_size`.

    `channels` and `value_range` are a trained encoder's; without them they come from the images. When `embedding`,
    a range that does not suit the images gets a notice.
    """
    for notice in catalog.notices:
        progress.notice(notice)
    found = scan(catalog, image_size, progress)
    kept, own_channels = _usable(found, progress)
    records, splits = found.records[kept], np.array(catalog.splits, dtype="U9")[kept]
    if channels and channels != own_channels:
        value_range = None  # an encoder's range says nothing of other bands
        remedy = "neighbouring channels are averaged" if own_channels > channels else "channels are repeated"
        progress.notice(
            f"The encoder takes {channels} channels and the images in {catalog.name} have {own_channels}, so {remedy}."
        )
    channels = channels or own_channels
    for note, sentence in _NOTES.items():
        if count := np.count_nonzero(records["notes"] & int(note)):
            progress.notice(f"{count:,} of the files {sentence}")
    if (deep := records["dtype"] > 0).any():
        for_training = deep & np.isin(splits, ("train", "unlabeled"))
        sample = evenly_spaced(kept[for_training if for_training.any() else deep], _IMAGES_FOR_RANGE)
        measured = measure_range(with_channels(found.image(index), channels) for index in sample)
        if embedding:
            _check_range(measured, value_range, catalog.name, progress)
        value_range = value_range or measured
    else:
        value_range = None
    usable = catalog if len(kept) == len(catalog.ids) else catalog.subset(kept.tolist(), labelled=True)
    columns = {name: Labels.from_names(names) for name, names in usable.columns.items()}
    return ImageSet(
        name=catalog.name,
        ids=usable.ids,
        splits=splits,
        held_out=catalog.held_out,
        columns={name: labels for name, labels in columns.items() if labels.classes},
        groups=None if usable.groups is None else Labels.from_names(usable.groups),
        native_shapes=records["native_shape"],
        digests=records["digest"],
        value_range=value_range,
        skipped=_skipped(found),
        _store=build_store(found, kept, channels, value_range),
        findings=Findings.from_sets(usable.findings) if usable.findings and any(usable.findings) else None,
    )


def check_every_file(catalog: Catalog, progress: Progress) -> None:
    """For --strict where only a sample is read, which would miss most unreadable files."""
    if catalog.strict:
        _usable(scan(catalog, _CHECKED_SIDE, progress), progress)


def _usable(found: Scan, progress: Progress) -> tuple[np.ndarray, int]:
    """The images that can be given one channel count, and that count. The others gain a reason."""
    counts, name = found.records["channels"], found.catalog.name
    common = common_channels(counts[counts > 0]) if counts.any() else -1
    fits = (counts == common) | ((counts == 1) & (common == 3))
    for index in np.flatnonzero(~fits & (counts > 0)).tolist():
        found.reasons[index] = f"{counts[index]} channels, where the others have {common}"
    named = listing(f"{file.path} ({file.reason})" for file in _skipped(found))
    if not fits.any():
        raise InputError(f"No image in {name} can be read: {named}. Replace or convert the files.")
    if found.reasons and found.catalog.strict:
        raise InputError(
            f"{len(found.reasons):,} of the files in {name} cannot be used: {named}. "
            "Mend or remove them, or leave out --strict to skip them."
        )
    if found.reasons:
        progress.notice(f"Skipped {len(found.reasons):,} of the files: {named}.")
    return np.flatnonzero(fits), common


def _skipped(found: Scan) -> list[Skipped]:
    return [Skipped(found.catalog.ids[index], reason) for index, reason in sorted(found.reasons.items())]


def _check_range(measured: PixelRange, expected: PixelRange | None, name: str, progress: Progress) -> None:
    found = f"The values in {name} run from about {min(measured.low):.5g} to {max(measured.high):.5g}"
    if expected is None:
        progress.notice(
            f"{found}, which becomes 0 to 1, as the encoder has no range for such images. Another folder would get "
            "another range, so embed images in one call if you want to compare them."
        )
        return
    low, high = np.array([expected.low, expected.high])
    starts, ends = (np.array([measured.low, measured.high]) - low) / (high - low)
    inside = ends.clip(0, 1) - starts.clip(0, 1)
    if (inside < _LEAST_RANGE_USED).all() or (inside < (ends - starts) / 2).all():
        progress.notice(
            f"{found}, but the encoder expects {low.min():.5g} to {high.max():.5g}, so it sees them as nearly flat "
            "or clipped. If they are in other units, convert them."
        )
