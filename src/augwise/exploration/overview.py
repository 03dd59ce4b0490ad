"""All that `explore` finds, by image number for the page and by path for the result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.data.neighbours import nearest_others
from augwise.data.originals import Originals
from augwise.embeddings.chunks import rows_of
from augwise.exploration.clusters import find_clusters
from augwise.exploration.outliers import NEIGHBOURS, rank_outliers
from augwise.exploration.survey import Survey, best_first, identical, survey_images
from augwise.progress import Progress

_EXAMPLES = 8  # of each cluster: one row of the page


class Cluster(BaseModel):
    size: int
    examples: list[str]  # the most typical first


class Exploration(BaseModel):
    images: int
    clusters: list[Cluster]  # the largest first
    duplicates: list[list[str]]  # in each, the copy with the most detail first
    # Those groups of `duplicates` that have the same pixels, lie in several splits, or have several labels.
    exact_duplicates: list[list[str]]
    duplicates_across_splits: list[list[str]]
    duplicates_across_labels: list[list[str]]
    outliers: list[str]  # the most unusual first
    blank: list[str]
    blurred: list[str]


@dataclass(frozen=True)
class Duplicates:
    members: np.ndarray  # the best copy first
    exact: bool
    across_splits: bool
    across_labels: bool


@dataclass(frozen=True)
class Overview:
    thumbnails: np.ndarray  # [image, size, size, RGB]
    neighbours: np.ndarray  # [image, neighbour]
    clusters: list[np.ndarray]  # each with its most typical image first
    examples: list[np.ndarray]  # of each cluster
    duplicates: list[Duplicates]
    outliers: np.ndarray
    blank: np.ndarray
    blurred: np.ndarray

    def named(self, ids: list[str]) -> Exploration:
        def paths(indices: np.ndarray) -> list[str]:
            return [ids[index] for index in indices]

        clusters = zip(self.clusters, self.examples, strict=True)
        return Exploration(
            images=len(ids),
            clusters=[Cluster(size=len(members), examples=paths(examples)) for members, examples in clusters],
            duplicates=[paths(group.members) for group in self.duplicates],
            exact_duplicates=[paths(group.members) for group in self.duplicates if group.exact],
            duplicates_across_splits=[paths(group.members) for group in self.duplicates if group.across_splits],
            duplicates_across_labels=[paths(group.members) for group in self.duplicates if group.across_labels],
            outliers=paths(self.outliers),
            blank=paths(self.blank),
            blurred=paths(self.blurred),
        )


def overview_of(images: ImageSet, originals: Originals, features: Tensor, seed: int, progress: Progress) -> Overview:
    survey = survey_images(originals, images.native_shapes, progress)
    duplicates = _duplicates(images, originals, survey, progress)
    spare = np.zeros(len(images), bool)
    for group in duplicates:
        spare[group.members[1:]] = True

    with progress.if_slow("Finding neighbours and clusters."):
        neighbours = nearest_others(features, NEIGHBOURS, seed=seed)[1]
        clusters = find_clusters(features, seed)
        # The copies of an ordinary image would pass for a small foreign group.
        distinct = np.flatnonzero(~spare)
        if spare.any():
            distinct_features = rows_of(features, distinct)
            outliers = rank_outliers(distinct_features, nearest_others(distinct_features, NEIGHBOURS, seed=seed)[1])
        else:
            outliers = rank_outliers(features, neighbours)

    without_copies = [members if spare[members].all() else members[~spare[members]] for members in clusters]
    return Overview(
        thumbnails=survey.thumbnails,
        neighbours=neighbours.numpy(),
        clusters=clusters,
        examples=[members[:_EXAMPLES] for members in without_copies],
        duplicates=duplicates,
        outliers=distinct[outliers],
        blank=survey.blank(),
        blurred=survey.blurred(),
    )


def _duplicates(images: ImageSet, originals: Originals, survey: Survey, progress: Progress) -> list[Duplicates]:
    splits = own_splits(images)
    duplicates = []
    with progress.task("Choosing the best copies", len(survey.copies)) as advance:
        for group in survey.copies:
            exact = identical(originals, group)
            labels = {images.target.name(index) for index in group} - {None} if images.target else set()
            duplicates.append(
                Duplicates(
                    members=group if exact else best_first(originals, group, images.native_shapes),
                    exact=exact,
                    across_splits=len(set(splits[group])) > 1,
                    across_labels=len(labels) > 1,
                )
            )
            advance()
    return duplicates


def own_splits(images: ImageSet) -> np.ndarray:
    """Without the test split that augwise holds out, which the user never made."""
    return np.where(images.held_out & (images.splits == "test"), "train", images.splits)
