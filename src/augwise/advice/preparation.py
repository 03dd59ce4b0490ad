"""From a data set to advice: the sample, the proxy model, and a teacher where labels are few or none."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch.nn.functional import normalize

from augwise.adaptation import pretrained
from augwise.adaptation.projection import fit_parts, frozen_part
from augwise.advice.advisor import advise_on, erasures
from augwise.advice.proxy import ProxyModel, Training
from augwise.advice.results import Advice, Guidance
from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, TRAINING_SPLITS, ImageSet, Labels
from augwise.data.loading import load_images
from augwise.device import Machine, keep_freed_memory
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, ModelUnavailableError
from augwise.evaluation.sampling import sample_of
from augwise.models.backbones.joined import join
from augwise.models.backbones.tiny import TINY
from augwise.models.encoder import Encoder
from augwise.models.registry import ModelLike, as_encoder, model_name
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

# With this many labels, or half of all images labelled, no teacher is asked.
_ENOUGH_LABELS = 300
_GUIDED_IMAGES = 1500  # that the teacher embeds
_TEACHER_SIZE = 112  # a quarter of the cost of 224 px
_CLUSTERS = 20  # at most
_IMAGES_PER_CLUSTER = 10  # on average, at least
_FEWEST_PER_CLASS = 3  # one for each fold
_FEWEST_MULTILABEL = 50  # so many multi-label rows stand alone
# The share of the way from chance to perfect that a classifier must reach for its labels to be trusted.
_LEAST_SKILL = 0.25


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
    if np.isin(catalog.splits, TRAINING_SPLITS).sum() < 2:
        raise InputError(f"{catalog.name} has fewer than two images to train on. Add more of them.")
    size = size or max(8, min(_SIZE, typical_side(sample_of(catalog, 32, seed)[0])))
    most = int(np.clip(_IMAGES * (32 / size) ** 2, _FEWEST_LARGE_IMAGES, _IMAGES))
    opened = None if _has_enough_labels(catalog) else _open_teacher(teacher, catalog, progress)
    sample, available = sample_of(catalog, min(most, _GUIDED_IMAGES) if opened else most, seed)
    proxy, images = proxy_for(sample, list(given.values()), progress, seed, size, training or Training(), device)
    given = {name: for_channels(policy, images.channels, progress) for name, policy in given.items()}
    if guided := opened and _teachers_labels(*opened, sample, images, seed, proxy.machine, progress):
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


def _teachers_labels(
    teacher: Encoder, name: str, sample: Catalog, images: ImageSet, seed: int, machine: Machine, progress: Progress
) -> tuple[Labels, Guidance] | None:
    """The images' own labels spread over the rest, or else clusters. None if their own had better stand alone."""
    if images.findings and images.findings.known.sum() >= _FEWEST_MULTILABEL:
        return None
    from sklearn.cluster import KMeans
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    embeddings = _teachers_embeddings(teacher, sample, images.ids, machine, progress)
    target = images.target
    codes = np.full(len(images), NO_LABEL) if target is None else target.codes
    counts = np.bincount(codes[codes != NO_LABEL], minlength=1)
    known = (codes != NO_LABEL) & (counts[codes] >= _FEWEST_PER_CLASS)
    if target and not images.findings and (classes := len(np.unique(codes[known]))) > 1:
        classifier = LogisticRegression(C=30, class_weight="balanced", max_iter=500)
        folds = cross_val_score(classifier, embeddings[known], codes[known], scoring="balanced_accuracy", cv=3)
        if (folds.mean() - 1 / classes) / (1 - 1 / classes) < _LEAST_SKILL:
            return None
        guessed = classifier.fit(embeddings[known], codes[known]).predict(embeddings)
        return Labels(target.classes, np.where(codes == NO_LABEL, guessed, codes)), Guidance(model=name)
    count = int(np.clip(len(images) // _IMAGES_PER_CLUSTER, 2, _CLUSTERS))
    with warnings.catch_warnings(action="ignore"):  # copies of one image make fewer clusters than were asked for
        clusters = KMeans(count, n_init=4, random_state=seed % 2**32).fit_predict(embeddings)
    return Labels.from_names(list(map(str, clusters))), Guidance(model=name, clusters=count)


def _teachers_embeddings(
    teacher: Encoder, sample: Catalog, ids: list[str], machine: Machine, progress: Progress
) -> np.ndarray:
    """Of the images `ids`, with its inner layers, which still see the colour that it ignores."""
    images = load_images(sample, teacher.spec.stored_side, progress)
    encoder = pretrained.with_inner_layers(teacher, images, pretrained.bands_seen(teacher, images, None, progress))
    features = Embedder.of(encoder, images, machine, progress).features
    parts = fit_parts({"frozen": frozen_part(features[:, : teacher.dim])}, features)
    row_of = {name: row for row, name in enumerate(images.ids)}
    return normalize(join(parts, features, None)).numpy()[[row_of[name] for name in ids]]


def _has_enough_labels(catalog: Catalog) -> bool:
    training, target = np.isin(catalog.splits, TRAINING_SPLITS), catalog.target()
    codes = target.codes[training & (target.codes != NO_LABEL)] if target else np.zeros(0)
    return len(np.unique(codes)) > 1 and len(codes) >= min(_ENOUGH_LABELS, training.sum() / 2)


def _open_teacher(teacher: ModelLike | None, catalog: Catalog, progress: Progress) -> tuple[Encoder, str] | None:
    """At a size that is quick to embed, with its name. The default teacher may be out of reach; a named one may not."""
    if isinstance(teacher, str) and teacher.lower() == "none":
        progress.notice(
            "no-teacher", "No teacher is used, so the advice rests on your labels alone, and they are few or none."
        )
        return None
    model = pretrained.DEFAULT_MODEL if teacher is None else teacher
    try:
        encoder = as_encoder(model, catalog=catalog, progress=progress)
    except ModelUnavailableError as error:
        if teacher is not None:
            raise
        progress.notice(
            "no-teacher",
            f"No teacher is at hand, so the advice rests on your labels alone, and they are few or none. {error}",
        )
        return None
    return pretrained.at_size(encoder, min(encoder.spec.size, _TEACHER_SIZE)) or encoder, model_name(model)
