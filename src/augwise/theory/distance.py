"""Distances in pixel space, between images and between their views."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from augwise.device import with_float64
from augwise.errors import InputError
from augwise.views.policy import Policy

# Views in a tile. Few rows waste little beside the diagonal; many columns keep the product efficient.
_TILE_ROWS, _TILE_COLUMNS = 256, 2048
_MOST_TILE_VALUES = 1 << 25
# |a|^2 + |b|^2 - 2ab cancels. Below this share of |a|^2 + |b|^2, float32 leaves the distance under four digits.
_CANCELLATION = 2e-3
# One view embedded in two batches can differ by this much.
_ROUNDING = 1e-2


def nested_views(
    images: np.ndarray | Tensor, policies: Sequence[str | Policy], n_views: int = 8, size: int = 32, seed: int = 0
) -> list[Tensor]:
    """Make sets of views that grow with each policy, so that no augmented distance grows along the list.

    Parameters
    ----------
    images : array or Tensor
        uint8 or uint16 [N,H,W,C].
    policies : list of str or Policy
        From the poorest to the richest.
    n_views : int
        The number of views that each policy adds.
    size : int
        The size of a view in pixels.
    seed : int
        Decides every random choice.

    Returns
    -------
    list of Tensor
        For each policy, [N,m,C,size,size]: the image itself, then the views under each policy up to that one.

    Examples
    --------
    >>> import torch
    >>> images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    >>> poor, rich = augwise.theory.nested_views(images, ["crop", "crop+jitter"], n_views=4)
    """
    parts = [Policy.parse("none").views(images, 1, size)]
    parts += [Policy.parse(policy).views(images, n_views, size, seed + i) for i, policy in enumerate(policies)]
    views = torch.cat(parts, dim=1)
    return [views[:, : 1 + n_views * count] for count in range(1, len(parts))]


@torch.no_grad()
def augmented_distance(views: Tensor) -> Tensor:
    """The least Euclidean distance between a view of one image and a view of another, for all pairs of images.

    Parameters
    ----------
    views : Tensor
        [N,m,...]. The theory counts an image among its own views, as `nested_views` does.

    Returns
    -------
    Tensor
        [N,N], on the views' device.

    Examples
    --------
    >>> import torch
    >>> distances = augwise.theory.augmented_distance(torch.rand(8, 4, 3, 16, 16))
    """
    views = torch.as_tensor(views)
    if views.ndim < 2 or 0 in views.shape:
        raise InputError(f"Got views of shape {list(views.shape)}. Pass [image, view, ...].")
    distances = views.new_zeros(len(views), len(views), dtype=torch.promote_types(views.dtype, torch.float32))
    for rows, columns, squared in _tiles(views):
        distances[rows, columns] = squared.sqrt_()
    for row in range(0, len(views), _TILE_ROWS):  # mirrored in strips, to need no second matrix
        strip = slice(row, row + _TILE_ROWS)
        corner = distances[strip, strip].triu(1)
        distances[strip, strip], distances[strip, :row] = corner + corner.T, distances[:row, strip].T
    return distances


@torch.no_grad()
def lipschitz(views: Tensor, z: Tensor) -> float:
    """The largest |f(a) - f(b)| / |a - b| over all pairs of views.

    Parameters
    ----------
    views : Tensor
        [N,m,...].
    z : Tensor
        Their embeddings [N,m,D], which are normalised first.

    Returns
    -------
    float
        It is exact for these views, and a lower bound on the encoder's Lipschitz constant. It is infinite if equal
        views have different embeddings.

    Examples
    --------
    >>> import torch
    >>> constant = augwise.theory.lipschitz(torch.rand(8, 4, 3, 16, 16), torch.randn(8, 4, 16))
    """
    if views.shape[:2] != z.shape[:2]:
        raise InputError(f"Got views {list(views.shape)} and z {list(z.shape)}. Pass one embedding for each view.")
    inputs = augmented_distance(views.flatten(0, 1)[:, None])
    outputs = augmented_distance(torch.nn.functional.normalize(z, dim=-1).flatten(0, 1)[:, None]).to(inputs.device)
    same = (inputs == 0) & (outputs < _ROUNDING)
    return float(outputs.div_(inputs).masked_fill_(same, 0).max())


def _tiles(views: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Squared distances for blocks of images that cover the upper triangle."""
    count, per_image = views.shape[:2]
    dtype, most = torch.promote_types(views.dtype, torch.float32), _MOST_TILE_VALUES // views[0].numel()
    tall, wide = (max(1, min(limit // per_image, most)) for limit in (_TILE_ROWS, _TILE_COLUMNS))
    # Distances ignore a common shift, and centred values cancel less.
    centre = views[:: max(1, count // 64), 0].to(dtype).mean(dim=0)

    def centred(images: slice) -> tuple[Tensor, Tensor]:
        flat = (views[images] - centre).reshape(-1, centre.numel())
        return flat, torch.linalg.vector_norm(flat, dim=1).square_()

    for left in range(0, count, wide):
        right = min(left + wide, count)
        across, across_norms = centred(slice(left, right))
        if not across_norms.isfinite().all():
            raise InputError("The views hold values that are not finite. Replace them, or leave those images out.")
        for top in range(0, right, tall):
            rows, columns = slice(top, min(top + tall, right)), slice(max(left, top), right)
            (down, down_norms), skipped = centred(rows), (columns.start - left) * per_image
            with torch.autocast(views.device.type, enabled=False):
                squared = torch.addmm(across_norms[skipped:], down, across[skipped:].T, alpha=-2)
            squared = squared.add_(down_norms[:, None]).unflatten(0, (-1, per_image)).amin(dim=1)
            squared = squared.unflatten(1, (-1, per_image)).amin(dim=2)
            scales = [norms.view(-1, per_image).amax(dim=1) for norms in (down_norms, across_norms[skipped:])]
            doubtful = (squared <= _CANCELLATION * (scales[0][:, None] + scales[1])).triu_(top - columns.start + 1)
            _refine(squared, doubtful, views[rows], views[columns])
            yield rows, columns, squared.clamp_(min=0)


def _refine(squared: Tensor, doubtful: Tensor, row_views: Tensor, column_views: Tensor) -> None:
    """Compute again in float64 the rows and columns that hold a near-duplicate."""
    rows, columns = doubtful.any(dim=1).nonzero()[:, 0], doubtful.any(dim=0).nonzero()[:, 0]
    if not len(rows):
        return
    device, per_image = with_float64(squared.device), row_views.shape[1]
    down, across = (
        part.reshape(len(part) * per_image, -1).to(device).double() for part in (row_views[rows], column_views[columns])
    )
    down, across = down - down[0], across - down[0]
    norms = down.square().sum(dim=1, keepdim=True) + across.square().sum(dim=1)
    exact = torch.addmm(norms, down, across.T, alpha=-2)
    exact.masked_fill_(exact <= math.sqrt(down.shape[1]) * 1e-15 * norms, 0)  # what is left of identical views
    exact = exact.view(len(rows), per_image, len(columns), per_image).amin(dim=(1, 3))
    squared[rows[:, None], columns] = exact.to(squared.dtype).to(squared.device)
