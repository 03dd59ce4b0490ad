"""All that `explore` finds: clusters, outliers and copies, by image number for the page and by path for the result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import ImageSet
from augwise.data.neighbours import kmeans_centres, nearest, nearest_others
from augwise.data.originals import Originals
from augwise.embeddings.chunks import ROWS, rows_of
from augwise.exploration.survey import Survey, best_first, identical, survey_images
from augwise.numerics import whitening
from augwise.progress import Progress

_CLUSTER_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
_IMAGES_PER_CLUSTER = 5  # at least, on average
_IMAGES_TO_CLUSTER = 4000  # the silhouette needs all their distances
_DIMENSIONS_TO_COUNT = 50  # principal components, which make the trial of each count quick
# Unless clusters stand this clearly apart, the silhouette favours two or three, which show little.
_CLEAR_SILHOUETTE = 0.5
# Then the most clusters that reach this share of the best silhouette are taken.
_NEARLY_AS_GOOD = 0.7

NEIGHBOURS = 20  # that are left out with an image, so that up to this many strays cannot vouch for each other
_LISTED_SHARE = 0.05
_FEWEST_LISTED = 12
_MOST_LISTED = 100
_NEIGHBOURHOODS_AT_ONCE = 512  # of 2,048 features, they take 170 MB

_EXAMPLES = 8  # of each cluster: one row of the page


def find_clusters(features: Tensor, seed: int) -> list[np.ndarray]:
    """By k-means on the unit embeddings. The largest cluster comes first, and in each the image nearest its centre."""
    sampled = np.random.default_rng(seed % 2**32).permutation(len(features))[:_IMAGES_TO_CLUSTER]
    unit = normalize(features[sampled]).numpy()
    centres = kmeans_centres(unit, _cluster_count(unit, seed), seed, starts=3)
    cosines, homes = (found[:, 0].numpy() for found in nearest(features, centres, 1))
    ranking = np.argsort(-cosines, kind="stable")
    return sorted((ranking[homes[ranking] == home] for home in np.unique(homes)), key=len, reverse=True)


def _cluster_count(unit: np.ndarray, seed: int) -> int:
    from sklearn.decomposition import PCA
    from sklearn.metrics import pairwise_distances, pairwise_distances_argmin, silhouette_score

    most = min(len(unit) // _IMAGES_PER_CLUSTER, len(np.unique(unit.round(4), axis=0)))
    if most < 2:
        return 1
    reduced = PCA(min(_DIMENSIONS_TO_COUNT, *unit.shape), random_state=0).fit_transform(unit)
    distances, scores = pairwise_distances(reduced), {}
    for count in (count for count in _CLUSTER_COUNTS if count <= most):
        homes = pairwise_distances_argmin(reduced, kmeans_centres(reduced, count, seed).numpy())
        scores[count] = silhouette_score(distances, homes, metric="precomputed")
    best = max(scores.values())
    least = _NEARLY_AS_GOOD * best if 0 < best < _CLEAR_SILHOUETTE else best
    return max(count for count, score in scores.items() if score >= least)


def rank_outliers(features: Tensor, neighbours: Tensor) -> np.ndarray:
    """The most unusual twentieth of the images, the most unusual first. `neighbours` is [image, neighbour].

    An image counts by the highest of three standardised scores:

    - its Mahalanobis distance from all images but its neighbours, which finds strays;
    - how many times that distance shrinks with its neighbours put back, which finds a foreign group that is tight;
    - how far its length is from its neighbours', since some encoders give a stray an odd length and a usual direction.
    """
    count = int(np.clip(_LISTED_SHARE * len(features), min(_FEWEST_LISTED, len(features) // 2), _MOST_LISTED))
    if count == 0:
        return np.zeros(0, np.int64)
    neighbours = neighbours[:, : min(NEIGHBOURS, max(2, len(features) // 5))]
    without_neighbours, with_neighbours = _left_out_distances(features, neighbours)
    lengths = features.norm(dim=1).double()
    odd_length = (lengths - lengths[neighbours].mean(dim=1)).abs()
    scores = [
        _standardised(without_neighbours),
        _standardised((without_neighbours / with_neighbours).log()),
        _standardised(odd_length, least_deviation=0.1 * float(lengths.mean())),
    ]
    return torch.stack(scores).amax(dim=0).argsort(descending=True, stable=True)[:count].numpy()


def _left_out_distances(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """[image] each: one plus the squared Mahalanobis distance, under a ridge, from the rest of the images.

    The rest lacks the image and its neighbours in the first, and only the image in the second. By Woodbury's identity
    both follow from the hat matrix of all the images, so nothing is fitted again.
    """
    mean = torch.stack([normalize(part).double().sum(dim=0) for part in features.split(ROWS)]).sum(0) / len(features)
    scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for part in features.split(ROWS):
        centred = normalize(part) - mean
        scatter += centred.T @ centred
    to_white = whitening(scatter, scatter.trace() / len(features) + 1e-9).float()
    whitened = torch.cat([(normalize(part) - mean.float()) @ to_white for part in features.split(ROWS)])

    neighbourhoods = torch.column_stack([torch.arange(len(features)), neighbours])
    without_neighbours, with_neighbours = [], []
    for rows in neighbourhoods.split(_NEIGHBOURHOODS_AT_ONCE):
        points = whitened[rows].double()
        residual = torch.eye(rows.shape[1]) - points @ points.mT
        without_neighbours.append(torch.linalg.inv(residual)[:, 0, 0])
        with_neighbours.append(1 / residual[:, 0, 0])
    return torch.cat(without_neighbours), torch.cat(with_neighbours)


def _standardised(scores: Tensor, least_deviation: float = 0) -> Tensor:
    return (scores - scores.mean()) / (scores.std().clamp(min=least_deviation) + 1e-6)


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
