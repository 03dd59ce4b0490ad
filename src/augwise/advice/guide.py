"""Where labels are few or none, a pretrained teacher supplies the classes that policies are judged by."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from augwise.adaptation import pretrained
from augwise.adaptation.projection import fit_parts, frozen_part
from augwise.advice.results import Guidance
from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, ImageSet, Labels
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, ModelUnavailableError
from augwise.models.backbones.joined import join
from augwise.models.encoder import Encoder
from augwise.models.registry import ModelLike, as_encoder, model_name
from augwise.progress import Progress

# With this many labels, or half of all images labelled, no teacher is asked.
_ENOUGH_LABELS = 300
GUIDED_IMAGES = 1500  # that the teacher embeds
_TEACHER_SIZE = 112  # a quarter of the cost of 224 px
_CLUSTERS = 20  # at most
_IMAGES_PER_CLUSTER = 10  # on average, at least
_FEWEST_PER_CLASS = 3  # one for each fold
_FEWEST_MULTILABEL = 50  # so many multi-label rows stand alone
# The share of the way from chance to perfect that a classifier must reach for its labels to be trusted.
_LEAST_SKILL = 0.25


@dataclass(frozen=True)
class Guide:
    """A teacher's features of some images, with its inner layers, which still see the colour that it ignores."""

    model: str
    ids: list[str]
    features: Tensor
    frozen_dim: int  # so many of them are its own embedding

    @classmethod
    def of(cls, teacher: Encoder, name: str, sample: Catalog, device: str | None, progress: Progress) -> Guide:
        images = load_images(sample, teacher.spec.stored_side, progress)
        encoder = pretrained.with_inner_layers(teacher, images, pretrained.bands_seen(teacher, images, None, progress))
        return cls(
            name, images.ids, Embedder.of(encoder, images, Machine.choose(device), progress).features, teacher.dim
        )

    def labels_for(self, images: ImageSet, seed: int) -> tuple[Labels, Guidance] | None:
        """The images' own labels spread over the rest, or else clusters. None if their own had better stand alone."""
        if images.findings and images.findings.known.sum() >= _FEWEST_MULTILABEL:
            return None
        from sklearn.cluster import KMeans
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score

        row_of = {name: row for row, name in enumerate(self.ids)}
        parts = fit_parts({"frozen": frozen_part(self.features[:, : self.frozen_dim])}, self.features)
        embeddings = normalize(join(parts, self.features, None)).numpy()
        embeddings = embeddings[[row_of[name] for name in images.ids]]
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
            return Labels(target.classes, np.where(codes == NO_LABEL, guessed, codes)), Guidance(model=self.model)
        count = int(np.clip(len(images) // _IMAGES_PER_CLUSTER, 2, _CLUSTERS))
        with warnings.catch_warnings(action="ignore"):  # copies of one image make fewer clusters than were asked for
            clusters = KMeans(count, n_init=4, random_state=seed % 2**32).fit_predict(embeddings)
        return Labels.from_names(list(map(str, clusters))), Guidance(model=self.model, clusters=count)


def has_enough_labels(catalog: Catalog) -> bool:
    training, target = np.isin(catalog.splits, ("train", "unlabeled")), catalog.target()
    codes = target.codes[training & (target.codes != NO_LABEL)] if target else np.zeros(0)
    return len(np.unique(codes)) > 1 and len(codes) >= min(_ENOUGH_LABELS, training.sum() / 2)


def open_teacher(teacher: ModelLike | None, catalog: Catalog, progress: Progress) -> tuple[Encoder, str] | None:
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
    with suppress(InputError):  # a network that takes one size only
        encoder = encoder.variant(size=min(encoder.spec.size, _TEACHER_SIZE))
    return encoder, model_name(model)
