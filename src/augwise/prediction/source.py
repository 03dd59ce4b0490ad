"""What `predict` learns from: DATA's own labels, a table, other labelled data, or a saved classifier."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from augwise.classifiers.saved import SUFFIX
from augwise.data.catalog import Catalog
from augwise.errors import InputError, listing
from augwise.labels.spelling import with_known_spellings
from augwise.progress import Progress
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


def labelled_for(catalog: Catalog, classes: Sequence[str], progress: Progress, learning: bool = False) -> Catalog:
    """With its labels as a saved classifier knows them. Folders that name none of its `classes` are no labels.

    While `learning`, such folders are new classes, unless they are numbered as batches and days are.
    """
    catalog = with_known_spellings(catalog, classes)
    names = sorted(set(next(iter(catalog.columns.values()), ())) - {None})
    named_by_folders = names and not catalog.tabular and catalog.findings is None
    if not named_by_folders or not set(classes).isdisjoint(names):
        return catalog
    if learning:
        if _are_numbered(classes) or not _are_numbered(names):
            return catalog
        progress.notice(
            "folders-are-no-classes",
            f"These folders look like batches, so they are not learnt as classes: {listing(names)}. "
            "If they are classes, give them as a table with --labels.",
        )
    return replace(catalog, columns={})


def _are_numbered(names: Sequence[str]) -> bool:
    return all(re.search(r"\d", name) for name in names)
