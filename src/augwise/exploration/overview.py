"""All that `explore` finds, by image number for the page and by path for the result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import ImageSet
from augwise.evaluation.knn import nearest
from augwise.exploration.duplicates import find_duplicates, identical
from augwise.exploration.neighbours import kmeans_centres, nearest_neighbours
from augwise.exploration.originals import Originals
from augwise.exploration.survey import survey_images
from augwise.progress import Progress

# So many that a few strays cannot vouch for each other.
_NEIGHBOURS = 30
_FEWEST_OUTLIERS, _MOST_OUTLIERS, _EXAMPLES = 12, 100, 8
_CLUSTER_COUNTS, _IMAGES_PER_CLUSTER = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24), 5
_IMAGES_TO_CLUSTER, _DIMENSIONS_TO_COUNT = 4000, 50
# Unless clusters stand this clearly apart, the silhouette favours two or three, which show little. Then the most that
# reach this share of its best are taken.
_CLEAR_SILHOUETTE, _NEARLY_AS_GOOD = 0.5, 0.7


class Cluster(BaseModel):
    size: int
    examples: list[str]  # the most typical first


class Exploration(BaseModel):
    images: int
    clusters: list[Cluster]  # the largest first
    duplicates: list[list[str]]
    # Those groups of `duplicates` that have the same pixels, lie in several splits, or have several labels.
    exact_duplicates: list[list[str]]
    duplicates_across_splits: list[list[str]]
    duplicates_across_labels: list[list[str]]
    outliers: list[str]  # the most unusual first
    blank: list[str]
    blurred: list[str]


@dataclass(frozen=True)
class Duplicates:
    members: np.ndarray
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
    groups = find_duplicates(originals, survey, images.native_shapes, progress)
    splits = own_splits(images)
    with progress.if_slow("Finding neighbours and clusters."):
        cosines, neighbours = nearest_neighbours(features, _NEIGHBOURS, seed)
        clusters = find_clusters(features, seed)
    copies = np.zeros(len(images), bool)
    for group in groups:
        copies[group[1:]] = True
    return Overview(
        thumbnails=survey.thumbnails,
        neighbours=neighbours,
        clusters=clusters,
        examples=[
            (members if copies[members].all() else members[~copies[members]])[:_EXAMPLES] for members in clusters
        ],
        duplicates=[
            Duplicates(
                members=group,
                exact=identical(originals, survey, group),
                across_splits=len(set(splits[group])) > 1,
                across_labels=images.target is not None and len(set(map(images.target.name, group)) - {None}) > 1,
            )
            for group in groups
        ],
        outliers=rank_outliers(features, cosines, neighbours),
        blank=survey.blank(),
        blurred=survey.blurred(),
    )


def own_splits(images: ImageSet) -> np.ndarray:
    """Without the test split that augwise holds out, which the user never made."""
    return np.where(images.held_out & (images.splits == "test"), "train", images.splits)


def rank_outliers(features: Tensor, cosines: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """The twentieth of the images that lie furthest from their neighbours, the furthest first.

    One encoder gives a stray an odd direction, and another an odd length. So both the cosine and the Euclidean
    distance are standardised, and the larger counts.
    """
    if not (count := np.clip(len(cosines) // 20, min(_FEWEST_OUTLIERS, len(cosines) // 2), _MOST_OUTLIERS)):
        return np.zeros(0, np.int64)
    cosines, neighbours = (values[:, : max(2, len(values) // 5)] for values in (cosines, neighbours))
    lengths = features.norm(dim=1).double().numpy()
    own, theirs = lengths[:, None], lengths[neighbours]
    euclidean = np.sqrt((own**2 + theirs**2 - 2 * own * theirs * cosines).clip(0))
    distances = np.stack([1 - cosines, euclidean / (lengths.mean() + 1e-12)]).mean(axis=2).T
    scores = (distances - distances.mean(axis=0)) / (distances.std(axis=0) + 1e-5)
    return np.argsort(-scores.max(axis=1), kind="stable")[:count]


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
