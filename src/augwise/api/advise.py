from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from augwise.advice.advisor import advise_on
from augwise.advice.proxy import ProxyModel
from augwise.advice.results import Advice
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import check_every_file, load_images
from augwise.data.sources import Data, LabelsOption, open_catalog, typical_side
from augwise.data.stylised import with_stylised_copies
from augwise.device import keep_freed_memory
from augwise.errors import InputError, require_within
from augwise.evaluation.sampling import sample_of
from augwise.progress import Progress
from augwise.report.page import write_advice
from augwise.result import Result
from augwise.storage.outputs import Outputs
from augwise.training.options import Options, flag
from augwise.views.policy import (
    Policies,
    Policy,
    for_channels,
    native_side,
    parse_several,
    stored_side,
    stylised_source,
)
from augwise.views.render import compile_kernels

_SIZE, _LARGEST_SIZE, _TRAINING_SIZE = 24, 128, 32
_IMAGES, _FEWEST_LARGE_IMAGES = 3000, 1000


class AdviseResult(Result, Advice):
    data: str
    report: str | None


def advise(
    data: Data,
    *,
    policy: Policies = None,
    size: int | None = None,
    verify: int = 0,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> AdviseResult:
    """Rank the given policies for `data`, or search for one, without training. Only training images are read.

    `verify` settles that many of the best by short real training.
    """
    given, progress = parse_several(policy), Progress(quiet)
    require_within("size", _SIZE if size is None else size, 8, _LARGEST_SIZE)
    require_within("verify", verify or 2, 2, 32)
    page = Outputs(data, labels, overwrite=overwrite).page(report)
    catalog = open_catalog(data, labels, target, group, strict)
    if verify and not catalog.columns:
        raise InputError(f"--verify compares accuracies, and {catalog.name} has no labels. Add some, or leave it out.")
    check_every_file(catalog, progress)
    advice, images = advice_for(catalog, given, progress, seed, size, verify)
    flags = {"policy": advice.recommended.policy, "labels": labels, "target": target, "group": group}
    if heads := advice.recommended.heads:
        flags |= {"method": advice.recommended.method, "heads": ",".join(heads)}
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"
    words = [word for option, value in flags.items() if value is not None for word in (flag(option), str(value))]
    advice.recommended.command = shlex.join(
        ["augwise", "train", name, "--out", f"runs/{Path(name).stem or 'first'}", *words]
    )
    if page is not None:
        write_advice(advice, images, seed, progress.notices, page)
    return AdviseResult(**dict(advice), data=catalog.name, report=page and str(page), notices=progress.notices)


def advice_for_training(catalog: Catalog, options: Options, progress: Progress) -> Advice:
    """What the policy auto runs."""
    progress.say("Choosing the policy. To skip this, give --policy.")
    advice, _ = advice_for(catalog, {}, progress, options.seed, training_size=options.size or _TRAINING_SIZE)
    if (heads := advice.recommended.heads) and "method" not in options.model_fields_set:
        progress.notice(f"{' '.join(advice.recommended.reasons)} To use that: --method looc --heads {','.join(heads)}")
    return advice


def proxy_for(
    catalog: Catalog, policies: Sequence[Policy], progress: Progress, seed: int, size: int | None, training_size: int
) -> tuple[ProxyModel, ImageSet, int]:
    """With the sample that it works on, and how many images that was drawn from."""
    if np.isin(catalog.splits, ("train", "unlabeled")).sum() < 2:
        raise InputError(f"{catalog.name} has fewer than two images to train on. Add more of them.")
    size = size or max(8, min(_SIZE, typical_side(sample_of(catalog, 32, seed)[0])))
    sample, available = sample_of(
        catalog, int(np.clip(_IMAGES * (32 / size) ** 2, _FEWEST_LARGE_IMAGES, _IMAGES)), seed
    )
    # At the side that training stores by default, so that both use one cache.
    images = load_images(sample, stored_side(Policy.parse("standard"), max(size, _TRAINING_SIZE)), progress)
    if len(images) < 2:
        raise InputError(f"{catalog.name} has fewer than two images to train on that can be read. Add more of them.")
    if len(sources := set(filter(None, map(stylised_source, policies)))) > 1:
        raise InputError("The policies name several folders of stylised copies. Compare those one at a time.")
    images = with_stylised_copies(images, next(iter(sources), None), progress)
    keep_freed_memory()
    compile_kernels(images.batch(np.arange(1)), progress)
    return ProxyModel(images, size, max(size, training_size), seed), images, available


def advice_for(
    catalog: Catalog,
    given: Mapping[str, Policy],
    progress: Progress,
    seed: int,
    size: int | None = None,
    verify: int = 0,
    training_size: int = _TRAINING_SIZE,
) -> tuple[Advice, ImageSet]:
    if any(map(native_side, given.values())):
        raise InputError("The advisor judges shrunk images, so it cannot judge crop(side=...). Give a scale instead.")
    proxy, images, available = proxy_for(catalog, list(given.values()), progress, seed, size, training_size)
    given = {name: for_channels(policy, images.channels, progress) for name, policy in given.items()}
    advice = advise_on(images, available, proxy, given, verify, progress)
    if catalog.columns and not advice.labelled:
        progress.notice("There are too few labels to judge by: that takes two classes with a few training images each.")
    return advice, images
