"""Measures of embeddings z [N,m,D], and of what an op does to images."""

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
    """The mean squared distance between two views of one image.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.

    Returns
    -------
    float
        From 0, if all the views of each image agree, to 4.

    Examples
    --------
    >>> import torch
    >>> distance = augwise.theory.alignment(torch.randn(8, 4, 16))
    """
    return float(losses.alignment(z.detach()))


def worst_alignment(z: Tensor) -> float:
    """The mean, over images, of the squared distance between the two views that are furthest apart.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.

    Returns
    -------
    float
        From 0 to 4. This is what ArCL lowers.

    Examples
    --------
    >>> import torch
    >>> distance = augwise.theory.worst_alignment(torch.randn(8, 4, 16))
    """
    return float(diameters(z).square().mean())


def misaligned_share(z: Tensor, epsilon: float) -> float:
    """The share of the images that have two views more than `epsilon` apart.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.
    epsilon : float
        A distance between unit vectors, from 0 to 2.

    Returns
    -------
    float
        The paper's R_epsilon.

    Examples
    --------
    >>> import torch
    >>> share = augwise.theory.misaligned_share(torch.randn(8, 4, 16), epsilon=0.5)
    """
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
    """The mean embedding of each class, over all the views of its images.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.
    labels : Tensor or array
        [N]: each image's class.

    Returns
    -------
    Tensor
        [class,D], in the order of the sorted labels. The means are not normalised again.

    Examples
    --------
    >>> import torch
    >>> centres = augwise.theory.class_centres(torch.randn(8, 4, 16), torch.arange(8) % 2)
    """
    means, codes = _unit(z).mean(dim=1), class_codes(labels, len(z))
    return torch.stack([means[codes == code].mean(dim=0) for code in range(int(codes.max()) + 1)])


def divergence(z: Tensor, labels: Tensor) -> float:
    """The largest inner product of two class centres.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.
    labels : Tensor or array
        [N]: each image's class, of two or more.

    Returns
    -------
    float
        Lower means that the classes lie further apart.

    Examples
    --------
    >>> import torch
    >>> overlap = augwise.theory.divergence(torch.randn(8, 4, 16), torch.arange(8) % 2)
    """
    centres = class_centres(z, labels)
    if len(centres) < 2:
        raise InputError("Divergence compares class centres, and there is one class. Pass labels of two or more.")
    return float((centres @ centres.T).fill_diagonal_(-torch.inf).max())


def uniformity(z: Tensor) -> float:
    """How evenly the images spread over the sphere. Lower is more even.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,D], or [N,m,D], of which each image's first view is used.

    Returns
    -------
    float
        log E exp(-2 |x - y|^2) over pairs of distinct images.

    Examples
    --------
    >>> import torch
    >>> spread = augwise.theory.uniformity(torch.randn(8, 16))
    """
    return float(losses.uniformity((z[:, 0] if z.ndim == 3 else z).detach()))


def effective_rank(z: Tensor) -> float:
    """How many directions the embeddings use.

    Parameters
    ----------
    z : Tensor
        Embeddings [...,D]. They are normalised and centred first.

    Returns
    -------
    float
        The exponential of the entropy of the singular values, or 0 if all the embeddings are equal.

    Examples
    --------
    >>> import torch
    >>> rank = augwise.theory.effective_rank(torch.randn(64, 16))
    """
    rows = normalize(z.detach().cpu().double().flatten(0, -2))
    centred = rows - rows.mean(dim=0)
    gram = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    if singular.max() <= 1e-6 * rows.norm():
        return 0.0
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


def info_nce_split(z: Tensor) -> tuple[float, float]:
    """Split InfoNCE, with one negative at temperature 1, into the paper's two terms.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D] of m views of each image. They are normalised first.

    Returns
    -------
    (float, float)
        L1 and L2, whose sum is the loss. L1 is alignment / 2 - 1. L2 is the mean over each ordered pair of an image's
        views, and the same view of every other image.

    Examples
    --------
    >>> import torch
    >>> first, second = augwise.theory.info_nce_split(torch.randn(8, 4, 16))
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


def properties(views: Tensor) -> dict[str, Tensor]:
    """Plain properties of images, which an op may erase and an encoder may ignore. Each is [view, number]."""
    gray = views.mean(dim=1)
    down, across = gray.diff(dim=1)[:, :, 1:], gray.diff(dim=2)[:, 1:]
    energy = (down.square() + across.square()).mean(dim=(1, 2))[:, None] + 1e-8
    directions = torch.stack([down.square() - across.square(), 2 * down * across], dim=1).mean(dim=(2, 3))
    contrast = gray.std(dim=(1, 2))[:, None] + 1e-4
    coarse = torch.nn.functional.adaptive_avg_pool2d(gray, 3).flatten(1)
    return {
        "colour": (views - gray[:, None]).mean(dim=(2, 3)),
        "brightness": gray.mean(dim=(1, 2))[:, None],
        "contrast": contrast,
        "fine detail": (energy.sqrt() / contrast).log(),
        "orientation": directions / energy,
        "layout": (coarse - coarse.mean(dim=1, keepdim=True)) / contrast,
    }
