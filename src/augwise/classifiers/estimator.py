"""The classifier as a scikit-learn estimator. No verb imports this, as scikit-learn is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.validation import expected_of
from augwise.data.imageset import NO_LABEL, Findings, Labels
from augwise.errors import InputError


class FewLabelClassifier(ClassifierMixin, BaseEstimator):
    """The classifier that `predict` fits, for embeddings of your own. It follows scikit-learn's conventions.

    It is linear, learns from the unlabelled rows too, and has no setting to tune. Its probabilities are calibrated
    by cross-validation.

    Parameters
    ----------
    repeats : int
        How often the five folds are drawn, where there are under 100 labels.

    Attributes
    ----------
    classes_ : array [class]
        The class of each column of `predict_proba`.
    expected_ : Expected
        The `accuracy` to expect on the unlabelled rows, its interval from `low` to `high`, and each class's `recall`.
    label_distributions_ : array [row, class]
        The probabilities of the rows that it was fitted on. Those of a labelled row are cross-validated.
    doubted_ : list of int
        The rows whose label is likely wrong, the least believable first.

    Examples
    --------
    >>> embeddings = torch.randn(200, 16).numpy()
    >>> labels = (embeddings[:, 0] > 0).astype(int)
    >>> labels[40:] = -1
    >>> classifier = augwise.FewLabelClassifier().fit(embeddings, labels)
    >>> print(classifier.predict(embeddings[40:]), classifier.expected_.accuracy)
    """

    def __init__(self, repeats: int = 3) -> None:
        self.repeats = repeats

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        chosen_by: Sequence[str] | None = None,
    ) -> Self:
        """Learn from the embeddings `X` [row, feature] and the labels `y`, in which -1 means none.

        For several findings per row, `y` is [row, finding] of 0 and 1, with a row of -1 for no label. `groups` names
        each row's patient or site, and `chosen_by` is that column of `suggest`'s table.
        """
        features = self._features(X, fitting=True)
        labels, self.classes_ = _as_labels(y, len(features))
        group_ids = None if groups is None else np.unique(_per_row(groups, features, "groups"), return_inverse=True)[1]
        ways = None if chosen_by is None else _per_row(chosen_by, features, "chosen_by")
        self._fit = fit_labels(features, labels, group_ids, ways, classes=labels.classes, repeats=self.repeats)
        self.expected_ = expected_of(self._fit.held_out)
        self.label_distributions_ = self._fit.probabilities.numpy()
        self.doubted_ = self._fit.doubted
        return self

    def predict_proba(self, X: ArrayLike | Tensor) -> np.ndarray:
        """[row, class]. With several findings per row, each has a probability of its own."""
        check_is_fitted(self, "expected_")
        features = self._features(X).double()  # so that a row's answer does not depend on the size of the batch
        return self._fit.target.probabilities(self._fit.logits(features)).numpy()

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        """[row] of `classes_`, or with several findings [row, finding] of 0 and 1."""
        probabilities = torch.from_numpy(self.predict_proba(X))
        answers = self._fit.target.decide(probabilities).numpy()
        return self.classes_[answers] if self._fit.target.exclusive else answers.astype(np.int64)

    def score(self, X: ArrayLike | Tensor, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the rows that have a label."""
        truth = np.asarray(y)
        known = _has_label(truth)
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(accuracy_score(truth[known].tolist(), self.predict(X)[known].tolist(), sample_weight=weights))

    def _features(self, X: ArrayLike | Tensor, fitting: bool = False) -> Tensor:
        array = X.detach().float().cpu().numpy() if isinstance(X, Tensor) else X
        return torch.tensor(np.ascontiguousarray(validate_data(self, array, reset=fitting, dtype=np.float32)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _as_labels(y: ArrayLike, count: int) -> tuple[Labels | Findings, np.ndarray]:
    """The labels, and the value in `y` that each class stands for."""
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


def _per_row(values: Any, features: Tensor, name: str) -> np.ndarray:
    found = np.asarray(values)
    if found.shape != (len(features),):
        raise InputError(f"{name} has the shape {found.shape}. Give one for each of the {len(features):,} rows.")
    return found
