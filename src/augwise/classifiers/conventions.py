"""scikit-learn's conventions for a classifier.

Importing scikit-learn takes half as long as importing torch, and `predict` must start quickly. So nothing here
inherits from it, and it is imported only when an array or one of its own tools asks for it.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from augwise.data.imageset import NO_LABEL, Findings, Labels
from augwise.errors import InputError, unknown

if TYPE_CHECKING:
    from sklearn.utils import Tags


class ScikitLearnClassifier:
    """What `BaseEstimator` and `ClassifierMixin` would give."""

    n_features_in_: int

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        raise NotImplementedError

    def score(self, X: ArrayLike | Tensor, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the rows that have a label."""
        from sklearn.metrics import accuracy_score

        truth = np.asarray(y)
        known = _has_label(truth)
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(accuracy_score(truth[known].tolist(), self.predict(X)[known].tolist(), sample_weight=weights))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        for name, value in params.items():
            if name not in self.get_params():
                raise unknown("parameter", name, self.get_params())
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({settings})"

    def __sklearn_tags__(self) -> Tags:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags(multi_label=True))


def as_features(estimator: ScikitLearnClassifier, X: ArrayLike | Tensor, fitting: bool = False) -> Tensor:
    """Checked as scikit-learn does. An embedder's tensor is used where it lies, as it may be larger than memory."""
    is_embeddings = isinstance(X, Tensor) and X.ndim == 2 and X.dtype == torch.float32 and X.is_cpu
    if fitting and isinstance(X, Tensor) and is_embeddings and X.sum().isfinite():
        estimator.n_features_in_ = X.shape[1]
        return X.detach()

    from sklearn.utils.validation import check_is_fitted, validate_data

    if not fitting:
        check_is_fitted(estimator, "probe_")
    array = X.detach().float().cpu().numpy() if isinstance(X, Tensor) else X
    return torch.tensor(np.ascontiguousarray(validate_data(estimator, array, reset=fitting, dtype=np.float32)))


def as_labels(y: ArrayLike | Labels | Findings, count: int) -> tuple[Labels | Findings, np.ndarray | None]:
    """The labels, and if they came as an array, the value in it that each class stands for."""
    if isinstance(y, Labels | Findings):
        return y, None

    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, column_or_1d

    if y is None:
        raise InputError("The classifier requires y to be passed, but the target y is None. Give the labels.")
    values = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    if len(values) != count:
        raise InputError(f"There are {count:,} rows and {len(values):,} labels. Give -1 for a row without a label.")
    if values.ndim == 2 and values.shape[1] > 1:
        known = _has_label(values)
        if not np.isin(values[known], (0, 1)).all():
            raise InputError("With several findings, a row of y is all 0 and 1, or all -1 if it has no label.")
        columns = np.arange(values.shape[1])
        return Findings(tuple(map(str, columns)), values == 1, known), columns

    values = column_or_1d(values, warn=True)
    known = _has_label(values)
    check_classification_targets(values[known])
    codes = np.full(count, NO_LABEL)
    classes, codes[known] = np.unique(values[known], return_inverse=True)
    return Labels(tuple(map(str, classes)), codes), classes


def _has_label(values: np.ndarray) -> np.ndarray:
    """[row]. In a list of names, NumPy has turned -1 into text."""
    missing = values == (str(NO_LABEL) if values.dtype.kind == "U" else NO_LABEL)
    return ~missing.reshape(len(values), -1).all(axis=1)
