"""What `predict` learns from: DATA's own labels, a table, other labelled data, or a saved classifier."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from augwise.classifiers.saved import SUFFIX
from augwise.data.catalog import Catalog
from augwise.errors import InputError
from augwise.sources import Data, LabelsOption, is_label_file, label_files
from augwise.views.policy import Policy


@dataclass(frozen=True)
class FitSource:
    labels: LabelsOption
    other_data: Data | None = None
    classifier: Path | None = None

    @classmethod
    def of(cls, fit: Data | None, data: Data, labels: LabelsOption) -> FitSource:
        if not isinstance(fit, str | os.PathLike):
            return cls(labels, other_data=fit)
        path = Path(fit).expanduser()
        if path.suffix == ".safetensors":
            return cls(labels, classifier=path)
        if is_label_file(path):
            if label_files(labels):
                raise InputError("--fit and --labels both name a table of labels. Give one of them.")
            return cls(path)
        same = isinstance(data, str | os.PathLike) and path.resolve() == Path(data).resolve()
        return cls(labels, other_data=None if same else fit)

    def learnt_from(self, data: Data) -> Data:
        return data if self.other_data is None else self.other_data

    def check(self, update: bool, policy: Policy | None) -> None:
        if update and not self.classifier:
            raise InputError(f"--update starts from a saved classifier. Give its {SUFFIX} file as --fit.")
        if self.classifier and policy is not None and not update:
            raise InputError("A saved classifier has been fitted already, so --robust cannot change it. Leave it out.")

    def require_labels(self, catalog: Catalog) -> None:
        if not self.classifier and not catalog.columns:
            raise InputError(
                f"{catalog.name} has no labels to learn from. Give --fit class folders or a CSV of labels; "
                "augwise suggest chooses the images to label first."
            )


def without_foreign_classes(catalog: Catalog, classes: Sequence[str]) -> Catalog:
    """Folders that name none of the classifier's classes are no labels. A table's labels always are."""
    names = next(iter(catalog.columns.values()), ())
    foreign = not catalog.tabular and catalog.findings is None and set(classes).isdisjoint(names)
    return replace(catalog, columns={}) if foreign else catalog
