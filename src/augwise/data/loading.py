"""Decode a catalogue once, in parallel, into an ImageSet."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from augwise.data.catalog import Catalog, Decoded, UnreadableError
from augwise.data.imageset import ImageSet, Labels, Skipped
from augwise.data.pixels import PixelRange
from augwise.data.splits import hold_out_if_needed
from augwise.data.values import common_channels, measure_range, pack, with_channels
from augwise.errors import InputError, listing
from augwise.progress import Progress

_IMAGES_PER_JOB = 32
_MOST_THREADS = 16
_LEAST_RANGE_USED = 0.02


def load_images(
    catalog: Catalog,
    side: int,
    progress: Progress,
    strict: bool = False,
    channels: int | None = None,
    value_range: PixelRange | None = None,
) -> ImageSet:
    """Images keep their aspect ratio, with a short side of at most `side`.

    `channels` and `value_range` are a trained encoder's; without them they come from the images.
    """
    for notice in catalog.notices:
        progress.notice(notice)
    decoded, reasons = _decode_all(catalog, side, progress)
    arrays = _with_same_channels(decoded, reasons, channels, catalog.name, progress)
    skipped = [Skipped(catalog.ids[index], reason) for index, reason in sorted(reasons.items())]
    _report_skipped(skipped, len(arrays), catalog.name, strict, progress)
    for remark, count in Counter(image.remark for image in decoded.values() if image.remark).items():
        progress.notice(f"{count:,} of the files have {remark}.")

    kept, images = list(arrays), list(arrays.values())
    ids = [catalog.ids[index] for index in kept]
    splits = np.array([catalog.splits[index] for index in kept], dtype="U9")
    columns = {name: Labels.from_names([names[i] for i in kept]) for name, names in catalog.columns.items()}
    columns = {name: labels for name, labels in columns.items() if labels.classes}
    held_out = hold_out_if_needed(ids, splits, next(iter(columns.values()), None))

    deep = [index for index, image in enumerate(images) if image.dtype != np.uint8]
    if deep:
        for_training = [index for index in deep if splits[index] in ("train", "unlabeled")]
        measured = measure_range([images[index] for index in for_training or deep])
        if channels and common_channels([decoded[index].pixels for index in kept]) != channels:
            value_range = None  # an encoder's range says nothing of other bands
        if channels:
            _check_range(measured, value_range, catalog.name, progress)
        value_range = value_range or measured
    else:
        value_range = None
    shapes = np.array([decoded[index].native_shape for index in kept])
    store = pack(images, value_range)
    return ImageSet(catalog.name, ids, splits, held_out, columns, shapes, value_range, skipped, store)


def _decode_all(catalog: Catalog, side: int, progress: Progress) -> tuple[dict[int, Decoded], dict[int, str]]:
    def decode_job(first: int) -> list[Decoded | str]:
        results: list[Decoded | str] = []
        for index in range(first, min(first + _IMAGES_PER_JOB, len(catalog.ids))):
            try:
                results.append(catalog.decode(index, side))
            except UnreadableError as error:
                results.append(str(error))
        return results

    results: list[Decoded | str] = []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        with warnings.catch_warnings(action="ignore"), progress.task("Reading", len(catalog.ids)) as advance:
            for job in pool.map(decode_job, range(0, len(catalog.ids), _IMAGES_PER_JOB)):
                results += job
                advance(len(job))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the remaining files
    return (
        {index: result for index, result in enumerate(results) if isinstance(result, Decoded)},
        {index: result for index, result in enumerate(results) if isinstance(result, str)},
    )


def _with_same_channels(
    decoded: dict[int, Decoded], reasons: dict[int, str], wanted: int | None, name: str, progress: Progress
) -> dict[int, np.ndarray]:
    """The images that can be given one channel count. The others are added to `reasons`."""
    if not decoded:
        return {}
    found = common_channels([image.pixels for image in decoded.values()])
    if wanted and wanted != found:
        remedy = "neighbouring channels are averaged" if found > wanted else "channels are repeated"
        progress.notice(f"The encoder takes {wanted} channels and the images in {name} have {found}, so {remedy}.")
    arrays = {}
    for index, image in decoded.items():
        if image.pixels.shape[2] == found or (image.pixels.shape[2], found) == (1, 3):
            arrays[index] = with_channels(image.pixels, wanted or found)
        else:
            reasons[index] = f"{image.pixels.shape[2]} channels, where the others have {found}"
    return arrays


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


def _report_skipped(skipped: list[Skipped], usable: int, name: str, strict: bool, progress: Progress) -> None:
    named = listing(f"{file.path} ({file.reason})" for file in skipped)
    if not usable:
        raise InputError(f"No image in {name} can be read: {named}. Replace or convert the files.")
    if skipped and strict:
        raise InputError(
            f"{len(skipped):,} of the files in {name} cannot be used: {named}. "
            "Mend or remove them, or leave out --strict to skip them."
        )
    if skipped:
        progress.notice(f"Skipped {len(skipped):,} of the files: {named}.")
