"""What a detector learns from the marks on a few faults and false alarms, which are masks as `segment` takes them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from augwise.classifiers.targets import means_good
from augwise.data.catalog import Catalog
from augwise.data.imageset import evenly_spaced
from augwise.data.loading import load_images
from augwise.data.reading import Conversion
from augwise.embeddings.patches import PatchExtractor
from augwise.errors import InputError, listing
from augwise.models.patches import PatchDistances
from augwise.segmentation.marks import Marks, whole_name
from augwise.segmentation.masks import BACKGROUND

# Beside those that `means_good`. The last two are the names of zero and of black, where classes have no others.
_HARMLESS = (BACKGROUND, "harmless", "false alarm", "false-alarm", "false_alarm", "0", "000000")
_MOST_IMAGES = 64  # their patches are held in memory
# A patch is of a fault if it has this share of as many marked pixels as the fullest one, however thin the stroke.
_LEAST_COVERED = 0.25
# A fault shows in the patches this far around it, which are therefore no false alarms.
_HALO = 2
_MOST_CENTRES = 512
_MOST_GOOD_PATCHES = 6000
_INVERSE_PENALTY = 0.1


@dataclass(frozen=True)
class Marked:
    """The marked images."""

    ids: list[str]
    keys: np.ndarray  # as in an ImageSet
    patches: Tensor  # [image, rows, columns, feature]
    faulty: np.ndarray  # [image, rows, columns] bool
    harmless: np.ndarray

    @classmethod
    def of(cls, marks: Marks, catalog: Catalog, conversion: Conversion, extractor: PatchExtractor) -> Marked:
        """A test split of the user's is not learnt from."""
        names = marks.legend.names
        is_harmless = np.array([means_good(name) or name.casefold() in _HARMLESS for name in names], bool)
        rows = [
            index
            for index, split in enumerate(catalog.splits)
            if whole_name(catalog, index) in marks and (catalog.held_out or split != "test")
        ]
        nothing = InputError(f"--marks marks nothing in {catalog.name}, outside of its test split. Mark a few images.")
        if not rows:
            raise nothing
        images = load_images(catalog.subset(rows), extractor.layout.stored_side, extractor.progress, like=conversion)
        marked = [index for index, mask in marks.of(images, range(len(images))) if (mask < len(names)).any()]
        if not marked:
            raise nothing
        indices = evenly_spaced(np.array(marked), _MOST_IMAGES)
        if len(indices) < len(marked):
            extractor.progress.notice("many-masks", f"It learns from {len(indices)} of {len(marked):,} marked images.")
        patches = torch.cat([batch.patches for batch in extractor.batches(images, indices, "Learning from marks")])

        def covered(mask: np.ndarray, classes: np.ndarray) -> np.ndarray:
            pixels = torch.from_numpy(np.isin(mask, np.flatnonzero(classes))).float()
            return adaptive_avg_pool2d(pixels[None], (patches.shape[1], patches.shape[2]))[0].numpy()

        faulty, harmless = [], []
        for _, mask in marks.of(images, indices.tolist()):
            shares = covered(mask, ~is_harmless)
            faulty.append(shares > _LEAST_COVERED * shares.max())
            harmless.append((covered(mask, is_harmless) > 0) & ~ndimage.maximum_filter(shares > 0, 2 * _HALO + 1))
        if np.any(faulty):
            extractor.progress.notice(
                "marked-faults",
                f"The marks of {listing(np.array(names)[~is_harmless])} are taken for faults. "
                "Those of a class called good or background are not.",
            )
        ids = [images.ids[index] for index in indices]
        return cls(ids, images.keys[indices], patches, np.stack(faulty), np.stack(harmless))

    @property
    def faulty_keys(self) -> np.ndarray:
        return self.keys[self.faulty.any(axis=(1, 2))]

    def false_alarms(self, maps: Tensor) -> tuple[Tensor, np.ndarray]:
        """The harmless patches that score higher in their `maps` than a typical good image, and the image of each."""
        hot = np.flatnonzero(self.harmless & (maps.numpy() > 1))
        hot = hot[np.argsort(-maps.numpy().ravel()[hot], kind="stable")[:_MOST_CENTRES]]
        return self.patches.flatten(0, 2)[hot], hot // maps[0].numel()


def with_false_alarms_as_usual(distances: PatchDistances, patches: Tensor, owners: np.ndarray) -> PatchDistances:
    """With a centre halfway from each patch to the nearest of another image. One of its own would give an image away.

    Only what is near them scores lower. A classifier of false alarms would take unknown faults for them too.
    """
    points = (patches - distances.mean) @ distances.whitening
    apart = torch.cdist(points, points).masked_fill(torch.from_numpy(owners[:, None] == owners), torch.inf)
    centres = (points + points[apart.argmin(dim=1)]) / 2
    return PatchDistances(distances.mean, distances.whitening, torch.cat([distances.centres, centres]))


def fit_likeness(faults: Tensor, good: Tensor, harmless: Tensor, distances: PatchDistances) -> Tensor:
    """[feature + 1]: the weights and the bias of a logistic regression of `faults` against the other patches."""
    from sklearn.linear_model import LogisticRegression

    drawn = np.random.RandomState(0).permutation(len(good))[:_MOST_GOOD_PATCHES]  # a frozen generator
    points = (torch.cat([faults, good[drawn], harmless]) - distances.mean) @ distances.whitening
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
    regression.fit(points.numpy(), np.arange(len(points)) < len(faults))
    weights = distances.whitening @ torch.from_numpy(regression.coef_[0]).float()
    return torch.cat([weights, (float(regression.intercept_[0]) - weights @ distances.mean)[None]])
