"""From a data set to advice: the sample, the proxy model, and a teacher where one is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from augwise.advice.advisor import advise_on
from augwise.advice.erasure import erasures
from augwise.advice.guide import GUIDED_IMAGES, Guide, has_enough_labels, open_teacher
from augwise.advice.proxy import ProxyModel, Training
from augwise.advice.results import Advice
from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, ImageSet
from augwise.data.loading import load_images
from augwise.device import Machine, keep_freed_memory
from augwise.errors import InputError
from augwise.evaluation.sampling import sample_of
from augwise.models.backbones.tiny import TINY
from augwise.models.registry import ModelLike
from augwise.progress import Progress
from augwise.sources import typical_side
from augwise.sources.stylised import with_stylised_copies
from augwise.training.options import Options
from augwise.views.policy import Policy, for_channels, native_side, stored_side, stylised_source
from augwise.views.render import compile_kernels

_SIZE = 24  # the proxy model sees the images this small
_TRAINING_SIZE = 32  # of the run that is advised, if it names none
_IMAGES = 3000  # of the sample, at 32 px or less
_FEWEST_LARGE_IMAGES = 1000  # of the sample, at any size


def advice_for(
    catalog: Catalog,
    given: Mapping[str, Policy],
    progress: Progress,
    seed: int,
    size: int | None = None,
    verify: int = 0,
    training: Training | None = None,
    teacher: ModelLike | None = None,
    device: str | None = None,
) -> tuple[Advice, ImageSet]:
    """With the sample, and the labels that it was judged by."""
    if any(map(native_side, given.values())):
        raise InputError("The advisor judges shrunk images, so it cannot judge crop(side=...). Give a scale instead.")
    if np.isin(catalog.splits, ("train", "unlabeled")).sum() < 2:
        raise InputError(f"{catalog.name} has fewer than two images to train on. Add more of them.")
    size = size or max(8, min(_SIZE, typical_side(sample_of(catalog, 32, seed)[0])))
    most = int(np.clip(_IMAGES * (32 / size) ** 2, _FEWEST_LARGE_IMAGES, _IMAGES))
    guide = None
    sample, available = sample_of(catalog, most, seed)
    opened = None if has_enough_labels(catalog) else open_teacher(teacher, catalog, progress)
    if opened:
        sample = sample_of(catalog, min(most, GUIDED_IMAGES), seed)[0]
        guide = Guide.of(*opened, sample, device, progress)
    proxy, images = proxy_for(sample, list(given.values()), progress, seed, size, training or Training(), device)
    given = {name: for_channels(policy, images.channels, progress) for name, policy in given.items()}
    if guided := guide and guide.labels_for(images, seed):
        columns = {images.target_name or "clusters": guided[0]}
        columns |= {name: labels for name, labels in images.columns.items() if name not in columns}
        guessed = replace(images, columns=columns, findings=None)
        advice = advise_on(guessed, available, proxy, given, verify, progress, by_teacher=True)
        if advice.labelled:
            own = images.target and guided[1].clusters is None and int((images.target.codes != NO_LABEL).sum())
            advice = advice.model_copy(update={"labelled": own or 0, "teacher": guided[1]})
        images = guessed
    else:
        advice = advise_on(images, available, proxy, given, verify, progress)
    if catalog.columns and not advice.labelled:
        progress.notice(
            "too-few-labels",
            "There are too few labels to judge by: that takes two classes with a few training images each.",
        )
    if not advice.labelled and not advice.ops:
        advice.ops = erasures(proxy)
    return advice, images


def advice_for_training(catalog: Catalog, options: Options, progress: Progress) -> tuple[Advice, ImageSet]:
    """What the policy auto runs."""
    progress.say("Choosing the policy. To skip this, give --policy.")
    training = training_of(options)
    advice, sample = advice_for(
        catalog, {}, progress, options.seed, training=training, teacher=options.teacher, device=options.device
    )
    if (heads := advice.recommended.heads) and "method" not in options.model_fields_set:
        progress.notice(
            "looc-advised",
            f"{' '.join(advice.recommended.reasons)} To use that: --method looc --heads {','.join(heads)}",
        )
    return advice, sample


def training_of(options: Options) -> Training:
    other = not options.init and options.backbone not in (None, TINY)
    return Training(options.size or _TRAINING_SIZE, slow=other and not Machine.choose(options.device).accelerated)


def proxy_for(
    sample: Catalog,
    policies: Sequence[Policy],
    progress: Progress,
    seed: int,
    size: int,
    training: Training,
    device: str | None = None,
) -> tuple[ProxyModel, ImageSet]:
    # At the size that training stores by default, so that both use one cache.
    images = load_images(sample, stored_side(Policy.parse("standard"), max(size, _TRAINING_SIZE)), progress)
    if len(images) < 2:
        raise InputError(f"{sample.name} has fewer than two images to train on that can be read. Add more of them.")
    if len(sources := set(filter(None, map(stylised_source, policies)))) > 1:
        raise InputError("The policies name several folders of stylised copies. Compare those one at a time.")
    images = with_stylised_copies(images, next(iter(sources), None), progress)
    keep_freed_memory()
    compile_kernels(images.batch(np.arange(1)), progress)
    training = replace(training, size=max(size, training.size))
    return ProxyModel(images, size, training, seed, Machine.choose(device)), images
