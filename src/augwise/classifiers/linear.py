"""The linear probe: logistic regression by L-BFGS, with a softmax over classes or a sigmoid for each finding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from augwise.classifiers.targets import CLASSES, Target
from augwise.embeddings import chunks
from augwise.numerics import principal_axes

# Of the mean cross-entropy plus penalty / 2 * |weight|^2: scikit-learn's C is 1 / (penalty * images).
PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
UNTUNED_PENALTY = 1e-2
_SOLVER = {"maxiter": 200, "gtol": 1e-4, "ftol": 1e-7}


@dataclass(frozen=True)
class LinearProbe:
    weight: Tensor  # [feature, class], for features as they come
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias

    def predict(self, features: Tensor) -> Tensor:
        return self.logits(features).argmax(dim=1)


class LogisticProblem:
    """The features are decorrelated once. Solving in that basis takes far fewer steps to the same optimum.

    It is solved on the features' device, and the probe comes back to the CPU.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int | None = None,
        standardise: bool = True,
        target: Target = CLASSES,
    ) -> None:
        count, parts = len(features), features.split(chunks.ROWS)
        self._mean = torch.stack([part.sum(dim=0) for part in parts]).sum(dim=0) / count
        std = (torch.stack([(part - self._mean).square().sum(dim=0) for part in parts]).sum(dim=0) / count).sqrt()
        self._std = torch.where((std > 1e-6 * self._mean.abs().clamp(min=1)) & standardise, std, 1)
        if count < features.shape[1]:
            energies, basis = principal_axes(self._standard(features))  # the optimum lies in their span
        else:
            energies, basis = torch.linalg.eigh(sum((rows.T @ rows).double() for rows in map(self._standard, parts)))
        self._variances, self._basis = (energies.clamp(min=0) / count).float(), basis.float()
        shape = count, basis.shape[1]
        rotated = (chunks.empty(*shape) if features.is_cpu else features.new_empty(shape)).split(chunks.ROWS)
        for chunk, part in zip(rotated, parts, strict=True):
            chunk.copy_(self._standard(part) @ self._basis)
        self._chunks = list(zip(rotated, labels.to(features.device).split(chunks.ROWS), strict=True))
        self._count = count
        self._classes = classes or int(labels.max()) + 1
        self._target = target

    def _standard(self, features: Tensor) -> Tensor:
        return (features - self._mean) / self._std

    def solve(self, penalty: float) -> LinearProbe:
        target, classes, count = self._target, self._classes, self._count
        # About the inverse roots of the curvature, for each weight and last for the bias.
        scale = torch.cat([self._variances / classes + penalty, self._variances.new_tensor([1 / classes])]).rsqrt()

        def loss_and_gradient(both: Tensor) -> tuple[Tensor, Tensor]:
            """The weight is [class, feature]: with few classes, the products are several times as fast that way."""
            weight, bias = both[:, :-1], both[:, -1]
            loss, slope, bias_slope = penalty / 2 * weight.square().sum(), penalty * weight, torch.zeros_like(bias)
            for features, labels in self._chunks:
                logits = torch.addmm(bias, features, weight.T)
                marks = target.marks(labels, classes).to(logits)
                errors = target.probabilities(logits) - marks
                loss += target.loss(logits, marks).sum() / count
                slope.addmm_(errors.T, features, alpha=1 / count)
                bias_slope += errors.sum(dim=0) / count
            return loss, torch.column_stack([slope, bias_slope])

        both = minimise(loss_and_gradient, scale.expand(classes, -1))
        weight = self._basis @ both[:, :-1].T / self._std[:, None]
        return LinearProbe(weight.cpu(), (both[:, -1] - self._mean @ weight).cpu())


def minimise(loss_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]], scale: Tensor) -> Tensor:
    """By L-BFGS, from zero. `scale` has the shape of the unknowns, and says how large a step each should take."""
    from scipy.optimize import minimize

    def unscaled(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(scale).view(scale.shape) * scale

    def for_scipy(values: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = loss_and_gradient(unscaled(values))
        return float(loss), (gradient * scale).flatten().cpu().double().numpy()

    # The threads of SciPy's BLAS spin while torch's work, which makes a solve up to ten times as slow.
    with _thread_pools().limit(limits=1, user_api="blas"):
        return unscaled(minimize(for_scipy, np.zeros(scale.numel()), method="L-BFGS-B", jac=True, options=_SOLVER).x)


@cache
def _thread_pools() -> ThreadpoolController:
    """Those of the libraries that are loaded by now."""
    return ThreadpoolController()


def choose_penalty(features: Tensor, labels: Tensor, tune_features: Tensor, tune_labels: Tensor) -> float:
    """From the strongest penalty down, until two in a row do no better on the tuning images."""
    if not len(tune_labels):
        return UNTUNED_PENALTY
    problem = LogisticProblem(features, labels)
    correct: list[int] = []
    for penalty in PENALTIES:
        correct.append(int((problem.solve(penalty).predict(tune_features) == tune_labels).sum()))
        if len(correct) - correct.index(max(correct)) > 2:
            break
    return PENALTIES[correct.index(max(correct))]
