"""What `predict` learns from: DATA's own labels, a table, other labelled data, or a saved classifier."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from augwise.data.catalog import Catalog
from augwise.data.choices import ReadOption
from augwise.data.sources import Data, LabelsOption, is_label_file, label_files, open_catalog
from augwise.errors import InputError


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

    def open(
        self, data: Data, target: str | None, group: str | None, strict: bool, read: ReadOption
    ) -> tuple[Catalog, Catalog]:
        """What is learnt from, and what is to be labelled. They are one object unless there is other data."""
        learnt = open_catalog(self.learnt_from(data), self.labels, target, group, strict, read)
        if not self.classifier and not learnt.columns:
            raise InputError(
                f"{learnt.name} has no labels to learn from. Give --fit class folders or a CSV of labels; "
                "augwise suggest chooses the images to label first."
            )
        return learnt, learnt if self.other_data is None else open_catalog(data, strict=strict, read=read)


def without_foreign_classes(catalog: Catalog, classes: Sequence[str]) -> Catalog:
    """Folders that name none of the classifier's classes are no labels. A table's labels always are."""
    names = next(iter(catalog.columns.values()), ())
    foreign = not catalog.tabular and catalog.findings is None and set(classes).isdisjoint(names)
    return replace(catalog, columns={}) if foreign else catalog
