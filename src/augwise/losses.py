"""Self-supervised losses as pure functions, for any training loop.

Each computes in float32 or wider, whatever the autocast type. Those that compare directions normalise their inputs.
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

__all__ = [
    "aal",
    "alignment",
    "arcl",
    "barlow_twins",
    "dino",
    "info_nce",
    "looc",
    "negative_cosine",
    "nt_xent",
    "uniformity",
    "vicreg",
]


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss (Chen et al. 2020), as the mean over the ordered pairs of an image's views.

    A pair's negatives are the views of the other images. The image's own further views are not negatives.

    Parameters
    ----------
    z : Tensor
        Projections [N,m,D] of two or more views of two or more images.
    temperature : float
        The cosines are divided by it.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.nt_xent(torch.randn(8, 2, 16), temperature=0.2)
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
    """ArCL's loss (Zhao et al. 2023, Algorithm 1), in which each image's least similar pair is its positive.

    The denominator sets the first view against all second views and the other images' first views.

    Parameters
    ----------
    z : Tensor
        Projections [N,m,D] of two or more views of two or more images.
    temperature : float
        The cosines are divided by it.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.arcl(torch.randn(8, 4, 16), temperature=0.2)
    """
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        return (_log_denominators(z, temperature) - _pair_similarities(z).amin(dim=1) / temperature).mean()


def aal(z: Tensor, temperature: float) -> Tensor:
    """ArCL's control, in which the mean over an image's pairs takes the place of the least similar one.

    Parameters
    ----------
    z : Tensor
        Projections [N,m,D] of two or more views of two or more images.
    temperature : float
        The cosines are divided by it.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.aal(torch.randn(8, 4, 16), temperature=0.2)
    """
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        return (_log_denominators(z, temperature) - _pair_similarities(z).mean(dim=1) / temperature).mean()


def looc(queries: Tensor, keys: Tensor, queues: Tensor, temperature: float, ignore: Tensor | None = None) -> Tensor:
    """LooC's loss (Xiao et al. 2021), over several embedding spaces.

    In space i the query picks key i. The image's other keys are negatives there, except in space 0.

    Parameters
    ----------
    queries : Tensor
        [N,space,D]: each image's query in every space.
    keys : Tensor
        [N,space,key,D], with as many keys as spaces.
    queues : Tensor
        [space,Q,D]: old keys, which are negatives.
    temperature : float
        The cosines are divided by it.
    ignore : Tensor, optional
        Booleans [N,Q], true where an entry of the queue is no negative, such as an old key of the same image.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> queries, keys, queues = torch.randn(8, 3, 16), torch.randn(8, 3, 3, 16), torch.randn(3, 64, 16)
    >>> loss = augwise.losses.looc(queries, keys, queues, temperature=0.2)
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
    """MoCo's loss (He et al. 2020), in which each query picks its own key from among a queue of others.

    Parameters
    ----------
    queries : Tensor
        [N,D].
    keys : Tensor
        [N,D]: each query's positive.
    queue : Tensor
        [Q,D]: old keys, which are negatives.
    temperature : float
        The cosines are divided by it.
    ignore : Tensor, optional
        Booleans [N,Q], true where an entry of the queue is no negative, such as an old key of the same image.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> queries, keys, queue = torch.randn(8, 16), torch.randn(8, 16), torch.randn(64, 16)
    >>> loss = augwise.losses.info_nce(queries, keys, queue, temperature=0.2)
    """
    with _full_precision(queries, keys, queue) as (queries, keys, queue):
        queries = normalize(queries, dim=-1) / temperature
        positives = (queries * normalize(keys, dim=-1)).sum(dim=-1)
        negatives = queries @ normalize(queue, dim=-1).T
        if ignore is not None:
            negatives = negatives.masked_fill(ignore, torch.finfo(negatives.dtype).min)
        return softplus(negatives.logsumexp(dim=1) - positives).mean()


def negative_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """SimSiam's loss (Chen and He 2021), the mean cosine with its sign changed. BYOL's is 2 plus twice this.

    Parameters
    ----------
    predictions : Tensor
        [...,D].
    targets : Tensor
        Of the same shape. No gradient reaches them.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.negative_cosine(torch.randn(8, 16), torch.randn(8, 16))
    """
    with _full_precision(predictions, targets.detach()) as (predictions, targets):
        return -(normalize(predictions, dim=-1) * normalize(targets, dim=-1)).sum(dim=-1).mean()


def barlow_twins(z: Tensor, redundancy_weight: float = 0.005) -> Tensor:
    """The distance of two views' cross-correlation matrix from the identity (Zbontar et al. 2021).

    Parameters
    ----------
    z : Tensor
        Projections [N,2,D] of two views of each image.
    redundancy_weight : float
        The weight of the entries off the diagonal, which the paper calls lambda.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.barlow_twins(torch.randn(8, 2, 16))
    """
    _require_views(z, exactly_two=True)
    with _full_precision(z) as (z,):
        centred = z - z.mean(dim=0)
        z = centred * (centred.square().mean(dim=0) + 1e-5).rsqrt()
        correlation = z[:, 0].T @ z[:, 1] / len(z)
        diagonal = correlation.diagonal()
        redundancy = correlation.square().sum() - diagonal.square().sum()
        return (1 - diagonal).square().sum() + redundancy_weight * redundancy


def vicreg(z: Tensor, invariance_weight: float = 25.0, variance_weight: float = 25.0) -> Tensor:
    """VICReg's loss (Bardes et al. 2022): two views agree, each feature varies, and no two features covary.

    The projections are not normalised, and the covariance term has the weight 1.

    Parameters
    ----------
    z : Tensor
        Projections [N,2,D] of two views of each image.
    invariance_weight : float
        The weight of the mean squared difference between the views.
    variance_weight : float
        The weight of the amount by which the features' standard deviations fall short of 1.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.vicreg(torch.randn(8, 2, 16))
    """
    _require_views(z, exactly_two=True)
    with _full_precision(z) as (z,):
        centred = (z - z.mean(dim=0)).transpose(0, 1)  # [view, image, feature]
        covariances = centred.transpose(1, 2) @ centred / (len(z) - 1)
        variances = covariances.diagonal(dim1=1, dim2=2)
        invariance = (z[:, 0] - z[:, 1]).square().mean()
        variance = (1 - (variances + 1e-4).sqrt()).relu().mean()
        covariance = (covariances.square().sum() - variances.square().sum()) / z.shape[2]
        return invariance_weight * invariance + variance_weight * variance + covariance


def dino(student: Tensor, teacher: Tensor, temperature: float = 0.1, teacher_temperature: float = 0.04) -> Tensor:
    """DINO's loss (Caron et al. 2021): the cross-entropy from the teacher on one view to the student on another.

    Parameters
    ----------
    student : Tensor
        Scores [N,m,K] for K prototypes, with the views that the teacher sees first.
    teacher : Tensor
        Scores [N,g,K] of the first g views, less their running mean. No gradient reaches them.
    temperature : float
        The student's scores are divided by it.
    teacher_temperature : float
        The teacher's scores are divided by it. The lower it is, the sharper the targets are.

    Returns
    -------
    Tensor
        The loss, as a scalar.

    Examples
    --------
    >>> import torch
    >>> student, teacher, centre = torch.randn(8, 6, 32), torch.randn(8, 2, 32), torch.zeros(32)
    >>> loss = augwise.losses.dino(student, teacher - centre)
    """
    matched = student.ndim == teacher.ndim == 3 and student.shape[::2] == teacher.shape[::2]
    if not matched or not 1 <= teacher.shape[1] <= student.shape[1] or student.shape[1] < 2:
        raise InputError(
            f"Got shapes {list(student.shape)} and {list(teacher.shape)}. Pass the student's [image, view, prototype] "
            "for 2 or more views, and the teacher's for the first of those views."
        )
    with _full_precision(student, teacher.detach()) as (student, teacher):
        targets, predictions = (
            (teacher / teacher_temperature).softmax(dim=2),
            (student / temperature).log_softmax(dim=2),
        )
        entropies = -(targets @ predictions.transpose(1, 2)).mean(dim=0)  # [teacher's view, student's view]
        return (entropies.sum() - entropies.diagonal().sum()) / (entropies.numel() - len(entropies))


def alignment(z: Tensor) -> Tensor:
    """The mean squared distance between two normalised views of one image (Wang and Isola 2020).

    Parameters
    ----------
    z : Tensor
        Projections [N,m,D] of two or more views of two or more images.

    Returns
    -------
    Tensor
        A scalar from 0 to 4.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.alignment(torch.randn(8, 2, 16))
    """
    _require_views(z)
    with _full_precision(z) as (z,):
        z = normalize(z, dim=-1)
        deviations = (z - z.mean(dim=1, keepdim=True)).square().sum(dim=(1, 2))
        return 2 * deviations.mean() / (z.shape[1] - 1)


def uniformity(z: Tensor) -> Tensor:
    """How evenly the images spread over the sphere (Wang and Isola 2020). Lower is more even.

    Parameters
    ----------
    z : Tensor
        Projections [N,D] of two or more images.

    Returns
    -------
    Tensor
        log E exp(-2 |x - y|^2) over pairs of distinct images, as a scalar.

    Examples
    --------
    >>> import torch
    >>> loss = augwise.losses.uniformity(torch.randn(8, 16))
    """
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
