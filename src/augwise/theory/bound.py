"""Theorem 1 of Huang et al. (2023): a bound on the error of the nearest-centre classifier, where it applies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from augwise.errors import InputError
from augwise.theory.measures import class_centres, class_codes, diameters, divergence
from augwise.theory.parts import Concentration

# The condition is strict, and rounding must not let two equal centres meet it.
_ROUNDING = 1e-5


class Bound(BaseModel):
    """The condition is `divergence < threshold`, with threshold = 1 - rho - sqrt(2 rho) - shrinkage / 2."""

    model_config = ConfigDict(frozen=True)

    condition_holds: bool
    error_bound: float | None = None  # (1 - sigma) + r_epsilon; None if the condition fails
    blame: str | None = None  # if it fails: a key of `terms`, "shrinkage" or "divergence"
    measured_error: float
    sigma: float
    delta: float
    epsilon: float
    r_epsilon: float
    lipschitz: float
    # These sum to rho. concentration: 2 (1 - sigma); misaligned: r_epsilon / the smallest class's share;
    # smoothness: sigma L delta; alignment: 2 sigma epsilon.
    terms: dict[str, float]
    rho: float
    shrinkage: float  # 1 - the smallest squared norm of a class centre
    divergence: float
    threshold: float


def error_bound(
    z: Tensor, labels: Tensor, curve: Sequence[Concentration], lipschitz: float, explain_at: float | None = None
) -> Bound:
    """Bound the error of the nearest-centre classifier, by the best of the curve's deltas and every epsilon.

    Parameters
    ----------
    z : Tensor
        Embeddings [N,m,D], whose view 0 is the image itself.
    labels : Tensor or array
        [N]: each image's class.
    curve : list of Concentration
        From `concentration_curve`.
    lipschitz : float
        The encoder's Lipschitz constant.
    explain_at : float, optional
        If the theorem's condition never holds, report its terms at this delta. By default they are reported where it
        comes closest to holding.

    Returns
    -------
    Bound
        Whether the condition holds, the bound if it does, and the terms of the condition.

    Examples
    --------
    >>> import torch
    >>> views, z, labels = torch.rand(8, 4, 12), torch.randn(8, 4, 16), torch.arange(8) % 2
    >>> curve = augwise.theory.concentration_curve(augwise.theory.augmented_distance(views), labels, [0.5, 1.0])
    >>> bound = augwise.theory.error_bound(z, labels, curve, augwise.theory.lipschitz(views, z))
    """
    if not 0 <= lipschitz < np.inf:
        raise InputError(
            f"The theorem needs a finite Lipschitz constant, not {lipschitz}. Use a deterministic encoder."
        )
    if not curve:
        raise InputError("The curve is empty. Pass concentration_curve's result for one delta or more.")
    codes, centres, overlap = class_codes(labels, len(z)), class_centres(z, labels), divergence(z, labels)
    shrinkage = 1 - float(centres.square().sum(dim=1).min())
    predictions = torch.cdist(normalize(z[:, 0].detach().cpu().to(centres), dim=-1), centres).argmin(dim=1)

    # R_epsilon changes only at an image's diameter, so these are all the epsilons worth trying.
    widths = np.sort(diameters(z).double().numpy())
    epsilons = np.unique(np.append(widths, 0.0))
    shares = 1 - np.searchsorted(widths, epsilons, side="right") / len(widths)
    sigmas, deltas = np.array([[point.sigma, point.delta] for point in curve]).T[..., None]  # [delta, 1]
    terms = {
        "concentration": 2 * (1 - sigmas),
        "misaligned": shares / (int(codes.bincount().min()) / len(codes)),
        "smoothness": sigmas * lipschitz * deltas,
        "alignment": 2 * sigmas * epsilons,
    }
    terms = dict(zip(terms, np.broadcast_arrays(*terms.values()), strict=True))  # each [delta, epsilon]
    rho = np.sum(list(terms.values()), axis=0)
    thresholds = 1 - rho - np.sqrt(2 * rho) - shrinkage / 2
    holds, bounds = overlap + _ROUNDING < thresholds, 1 - sigmas + shares

    if holds.any():
        ranking = np.where(holds & (bounds == bounds[holds].min()), rho, np.inf)
    else:
        distance = np.abs(deltas - (deltas if explain_at is None else explain_at))
        ranking = np.where(distance == distance.min(), rho, np.inf)
    at = row, column = divmod(int(ranking.argmin()), len(epsilons))
    chosen = {name: float(values[at]) for name, values in terms.items()}
    return Bound(
        condition_holds=bool(holds[at]),
        error_bound=float(bounds[at]) if holds[at] else None,
        blame=None if holds[at] else _costliest(chosen, shrinkage, overlap),
        measured_error=float((predictions != codes).double().mean()),
        sigma=curve[row].sigma,
        delta=curve[row].delta,
        epsilon=epsilons[column],
        r_epsilon=shares[column],
        lipschitz=lipschitz,
        terms=chosen,
        rho=rho[at],
        shrinkage=shrinkage,
        divergence=overlap,
        threshold=thresholds[at],
    )


def _costliest(terms: dict[str, float], shrinkage: float, overlap: float) -> str:
    """Which takes most of the room that the condition allows. Rho's terms share its square root in proportion."""
    rho = sum(terms.values())
    costs = {name: value * (1 + (2 / rho) ** 0.5) for name, value in terms.items() if value}
    costs |= {"shrinkage": shrinkage / 2, "divergence": overlap}
    return max(costs, key=costs.__getitem__)
