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

__all__ = ["aal", "alignment", "arcl", "barlow_twins", "info_nce", "looc", "negative_cosine", "nt_xent", "uniformity"]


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


def arcl(z: Tensor, temperature: float) -> Tensor:
    """ArCL's loss on z [N,m,D] (Zhao et al. 2023, Algorithm 1): each image's least similar pair is its positive.

    The denominator sets the first view against all second views and the other images' first views.
    """
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        return (_log_denominators(z, temperature) - _pair_similarities(z).amin(dim=1) / temperature).mean()


def aal(z: Tensor, temperature: float) -> Tensor:
    """ArCL's control on z [N,m,D]: the mean over an image's pairs takes the place of the worst."""
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        return (_log_denominators(z, temperature) - _pair_similarities(z).mean(dim=1) / temperature).mean()


def looc(queries: Tensor, keys: Tensor, queues: Tensor, temperature: float, ignore: Tensor | None = None) -> Tensor:
    """LooC's loss (Xiao et al. 2021) on queries [N,space,D], keys [N,space,key,D] and queues [space,Q,D].

    In space i the query picks key i. The image's other keys are negatives there, except in space 0.
    `ignore` [N,Q] is true where a queue's entry is no negative.
    """
    images, spaces, dim = queries.shape if queries.ndim == 3 else (0, 0, 0)
    if keys.shape != (images, spaces, spaces, dim) or queues.ndim != 3 or queues.shape[::2] != (spaces, dim):
        raise InputError(
            f"Got shapes {[list(tensor.shape) for tensor in (queries, keys, queues)]}. "
            "Pass queries [N,space,D], keys [N,space,key,D] with one key per space, and queues [space,Q,D]."
        )
    with _full_precision(queries, keys, queues) as (queries, keys, queues):
        queries = normalize(queries, dim=-1) / temperature
        own = torch.einsum("nsd,nskd->snk", queries, normalize(keys, dim=-1))
        queued = queries.transpose(0, 1) @ normalize(queues, dim=-1).transpose(1, 2)  # [space, image, entry]
        if ignore is not None:
            queued = queued.masked_fill(ignore, torch.finfo(queued.dtype).min)
        candidates = torch.cat([own[:1, :, 0], own[1:].logsumexp(dim=2)])
        return (torch.logaddexp(candidates, queued.logsumexp(dim=2)) - own.diagonal(dim1=0, dim2=2).T).mean()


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


def _pair_similarities(unit: Tensor) -> Tensor:
    """[image, pair of distinct views]"""
    first, second = torch.triu_indices(unit.shape[1], unit.shape[1], 1, device=unit.device)
    return (unit @ unit.transpose(1, 2))[:, first, second]


def _log_denominators(unit: Tensor, temperature: float) -> Tensor:
    logits = unit[:, 0] / temperature @ torch.cat([unit[:, 0], unit[:, 1]]).T
    logits.diagonal().fill_(-math.inf)
    return logits.logsumexp(dim=1)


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
