"""Measures of embeddings z [N,m,D]."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise import losses
from augwise.errors import InputError

# An op that moves the pixels less than this does nothing to the images.
NO_MOVEMENT = 0.02


def alignment(z: Tensor) -> float:
    """The mean squared distance between two views of one image."""
    return float(losses.alignment(z.detach()))


def worst_alignment(z: Tensor) -> float:
    """The mean, over images, of the squared distance between the two views that are furthest apart."""
    return float(diameters(z).square().mean())


def misaligned_share(z: Tensor, epsilon: float) -> float:
    """R_epsilon: the share of images with two views more than `epsilon` apart."""
    return float((diameters(z) > epsilon).double().mean())


def movement(before: Tensor, after: Tensor, rounding: float = 0.0) -> float:
    """How far each row [N,D] has moved, as a share of the distance between two rows; 0 if that is mere `rounding`."""
    between = 2 * float(before.var(dim=0).sum())
    return (float((after - before).square().sum(dim=1).mean()) / between) ** 0.5 if between > rounding else 0.0


def view_distances(z: Tensor) -> Tensor:
    """[image, view, view]"""
    unit = _unit(z)
    return torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")


def diameters(z: Tensor) -> Tensor:
    return view_distances(z).amax(dim=(1, 2))


def class_centres(z: Tensor, labels: Tensor) -> Tensor:
    """[class, D], in the order of the sorted labels: the mean over all views, not normalised again."""
    means, codes = _unit(z).mean(dim=1), class_codes(labels, len(z))
    return torch.stack([means[codes == code].mean(dim=0) for code in range(int(codes.max()) + 1)])


def divergence(z: Tensor, labels: Tensor) -> float:
    """The largest inner product of two class centres. Lower means that the classes lie further apart."""
    centres = class_centres(z, labels)
    if len(centres) < 2:
        raise InputError("Divergence compares class centres, and there is one class. Pass labels of two or more.")
    return float((centres @ centres.T).fill_diagonal_(-torch.inf).max())


def uniformity(z: Tensor) -> float:
    """log E exp(-2 |x - y|^2) over distinct images, from z [N,D] or each image's first view."""
    return float(losses.uniformity((z[:, 0] if z.ndim == 3 else z).detach()))


def effective_rank(z: Tensor) -> float:
    """How many directions are in use: exp of the entropy of the singular values after centring; 0 if all are equal."""
    rows = normalize(z.detach().cpu().double().flatten(0, -2))
    centred = rows - rows.mean(dim=0)
    gram = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    if singular.max() <= 1e-6 * rows.norm():
        return 0.0
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


def info_nce_split(z: Tensor) -> tuple[float, float]:
    """(L1, L2), whose sum is InfoNCE with one negative at temperature 1. L1 is alignment / 2 - 1.

    L2 is the mean over each ordered pair of an image's views, and the same view of every other image.
    """
    first, unit = alignment(z) / 2 - 1, _unit(z)
    images, views = unit.shape[:2]
    own, second = unit @ unit.transpose(1, 2), 0.0
    for anchor in range(views):
        negatives = unit[:, anchor] @ unit[:, anchor].T
        for partner in set(range(views)) - {anchor}:
            second += float(torch.logaddexp(own[:, anchor, partner, None], negatives).fill_diagonal_(0).sum())
    return first, second / (images * (images - 1) * views * (views - 1))


def class_codes(labels: Tensor, images: int) -> Tensor:
    names = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if names.shape != (images,):
        raise InputError(f"Got labels of shape {list(names.shape)}. Pass one for each of the {images} images.")
    return torch.from_numpy(np.unique(names, return_inverse=True)[1])


def _unit(z: Tensor) -> Tensor:
    if z.ndim != 3 or not z.isfinite().all():
        raise InputError(f"Got z of shape {list(z.shape)}. Pass finite embeddings, shaped [image, view, feature].")
    return normalize(z.detach().cpu().to(torch.promote_types(z.dtype, torch.float32)), dim=-1)
