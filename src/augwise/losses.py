"""Self-supervised losses as pure functions, for any training loop.

Each normalises its inputs and computes in float32 or wider, whatever the autocast type.
N counts images, m the views of an image, and D the features.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from augwise.errors import InputError

__all__ = ["alignment", "barlow_twins", "info_nce", "negative_cosine", "nt_xent", "uniformity"]


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss on z [N,m,D], the mean over ordered pairs of an image's views.

    A pair's negatives are the views of the other images; the image's own further views are not.
    """
    _require_views(z)
    with _full_precision(z) as (z,):
        images, views, _ = z.shape
        z = normalize(z, dim=-1)
        scaled = z / temperature
        own = scaled @ z.transpose(1, 2)  # [image, view, view]
        others = (scaled.flatten(0, 1) @ z.flatten(0, 1).T).view(images, views, images, views)
        others.diagonal(dim1=0, dim2=2).fill_(-math.inf)
        negatives = others.flatten(2).logsumexp(dim=2, keepdim=True)
        pairs = softplus(negatives - own) * (1 - torch.eye(views, device=z.device))
        return pairs.sum() / (images * views * (views - 1))


def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, ignore: Tensor | None = None) -> Tensor:
    """MoCo's loss: each of queries [N,D] picks its row of keys [N,D] from among queue [Q,D].

    `ignore` [N,Q] is true where an entry is no negative, such as an old key of the same image.
    """
    with _full_precision(queries, keys, queue) as (queries, keys, queue):
        queries = normalize(queries, dim=-1) / temperature
        positives = (queries * normalize(keys, dim=-1)).sum(dim=-1)
        negatives = queries @ normalize(queue, dim=-1).T
        if ignore is not None:
            negatives = negatives.masked_fill(ignore, torch.finfo(negatives.dtype).min)
        return softplus(negatives.logsumexp(dim=1) - positives).mean()


def negative_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """SimSiam's loss on two tensors [...,D]. No gradient reaches the targets."""
    with _full_precision(predictions, targets.detach()) as (predictions, targets):
        return -(normalize(predictions, dim=-1) * normalize(targets, dim=-1)).sum(dim=-1).mean()


def barlow_twins(z: Tensor, redundancy_weight: float = 0.005) -> Tensor:
    """The distance of the two views' cross-correlation from the identity, on z [N,2,D]."""
    _require_views(z, exactly_two=True)
    with _full_precision(z) as (z,):
        centred = z - z.mean(dim=0)
        z = centred * (centred.square().mean(dim=0) + 1e-5).rsqrt()
        correlation = z[:, 0].T @ z[:, 1] / len(z)
        diagonal = correlation.diagonal()
        redundancy = correlation.square().sum() - diagonal.square().sum()
        return (1 - diagonal).square().sum() + redundancy_weight * redundancy


def alignment(z: Tensor) -> Tensor:
    """The mean squared distance between two views of one image, on z [N,m,D]."""
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        deviations = (z - z.mean(dim=1, keepdim=True)).square().sum(dim=(1, 2))
        return 2 * deviations.mean() / (z.shape[1] - 1)


def uniformity(z: Tensor) -> Tensor:
    """log E exp(-2 |x - y|^2) over pairs of distinct rows of z [N,D]."""
    if z.ndim != 2 or len(z) < 2:
        raise InputError(f"Got z of shape {list(z.shape)}. Pass [N,D] with at least 2 images.")
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        exponents = (4 * z @ z.T - 4).fill_diagonal_(-math.inf)
        return exponents.logsumexp(dim=(0, 1)) - math.log(len(z) * (len(z) - 1))


@contextmanager
def _full_precision(*tensors: Tensor) -> Iterator[list[Tensor]]:
    with torch.autocast(tensors[0].device.type, enabled=False):
        yield [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


def _require_views(z: Tensor, exactly_two: bool = False) -> None:
    if z.ndim != 3 or min(z.shape[:2]) < 2 or (exactly_two and z.shape[1] != 2):
        views = "2 views" if exactly_two else "2 or more views"
        raise InputError(
            f"Got z of shape {list(z.shape)}. Pass [image, view, feature] with 2 or more images and {views}, "
            "as torch.stack([z1, z2], dim=1) gives."
        )
