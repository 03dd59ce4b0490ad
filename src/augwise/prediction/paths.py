"""The three paths of `predict`: fit a classifier, apply a saved one, or update it. Each ends in an `Outcome`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.saved import SUFFIX, Classifier
from augwise.data.catalog import Catalog
from augwise.data.imageset import Findings, ImageSet, Labels
from augwise.data.names import words
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, embedding_early, images_for
from augwise.errors import InputError, listing
from augwise.labels.spelling import with_known_spellings
from augwise.models.encoder import Encoder
from augwise.prediction.answers import Predicted
from augwise.prediction.decisions import DecisionRule
from augwise.prediction.fitting import Embedded, checked_labels
from augwise.prediction.framing import framed_for_labels, suited_to_target
from augwise.prediction.group_answers import are_answered
from augwise.prediction.groups import fit_with_groups
from augwise.progress import Progress
from augwise.sources import Data, LabelsOption, is_label_file, label_files
from augwise.views.policy import Policy

_BATCH_WORDS = {
    *("batch", "lot", "session", "site", "lab", "hospital", "clinic", "camera", "cam", "scanner", "patient"),
    *("today", "yesterday", "week", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"),
}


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


@dataclass(frozen=True)
class Outcome:
    model: ImageClassifier
    embedder: Embedder  # of the predicted images
    predicted: Predicted
    learnt: Predicted | None  # for the images that it was just fitted on, which may be the same


@dataclass(frozen=True)
class Job:
    machine: Machine
    progress: Progress
    rule: DecisionRule
    robust: Policy | None
    suggest: int  # images to label next

    def fit(self, encoder: Encoder, labelled: Catalog, frame: str | None) -> Outcome:
        encoder, images = framed_for_labels(encoder, labelled, frame, self.machine, self.progress)
        return self._learn(encoder, images, checked_labels(images), prior=None)

    def learn(self, encoder: Encoder, labelled: Catalog) -> Outcome:
        """As `fit`, under the framing that the encoder has."""
        images = images_for(encoder.spec, labelled, self.progress)
        return self._learn(suited_to_target(encoder, labelled), images, checked_labels(images), prior=None)

    def update(self, saved: ImageClassifier, catalog: Catalog) -> Outcome:
        images = self._read(saved, catalog, learning=True)
        return self._learn(saved.encoder, images, saved.info.target.labels_of(images), saved.classifier.cpu())

    def apply(self, saved: ImageClassifier, catalog: Catalog) -> Outcome:
        classifier = saved.classifier.cpu()
        model = ImageClassifier(saved.encoder, self._under_rule(classifier) if self.rule.is_given else classifier)
        embedder = Embedder.of(model.encoder, self._read(model, catalog), self.machine, self.progress)
        return self._answer(model, embedder, learnt=None)

    def go_on(self, fitted: Outcome, catalog: Catalog) -> Outcome:
        """Apply what was just fitted to other images."""
        embedder = replace(fitted.embedder, images=self._read(fitted.model, catalog))
        return self._answer(fitted.model, embedder, fitted.learnt)

    def _read(self, model: ImageClassifier, catalog: Catalog, learning: bool = False) -> ImageSet:
        """As the images were read that the classifier was fitted on."""
        catalog = labelled_for(catalog, model.classes, self.progress, learning)
        return images_for(model.spec, catalog, self.progress, early=embedding_early(model.encoder, self.machine))

    def _learn(
        self, encoder: Encoder, images: ImageSet, labels: Labels | Findings | None, prior: Classifier | None
    ) -> Outcome:
        embedder = Embedder.of(encoder, images, self.machine, self.progress)
        embedded = Embedded.of(embedder)
        options = {"chosen_by": images.chosen_by, "rule": self.rule, "robust": self.robust, "encoder": encoder}
        fitted = fit_with_groups(embedded, labels, images.groups if are_answered(images) else None, prior, **options)
        if fitted.update and fitted.update.added:
            self.progress.notice(
                "classes-added",
                f"These classes are new to the classifier, and are added: {listing(fitted.update.added)}. "
                "If they are no classes, give --labels none.",
            )
        if (lonely := fitted.fit.unvalidated) and (fitted.update is None or fitted.update.new_site):
            self.progress.notice(
                "classes-not-validated",
                f"These classes have one labelled image or group, so they cannot be validated: {listing(lonely)}.",
            )
        learnt = Predicted.of(fitted.classifier, images, embedded, self.suggest, fitted)
        return Outcome(ImageClassifier(encoder, fitted.classifier), embedder, learnt, learnt)

    def _answer(self, model: ImageClassifier, embedder: Embedder, learnt: Predicted | None) -> Outcome:
        predicted = Predicted.of(model.classifier, embedder.images, Embedded.of(embedder), self.suggest)
        return Outcome(model, embedder, predicted, learnt)

    def _under_rule(self, saved: Classifier) -> Classifier:
        changed = self.rule.applied_to(saved)
        if self.rule.min_accuracy and changed.info.automatic is None:
            raise InputError(
                "This classifier does not know how accurate its surest answers are, which --min-accuracy needs. "
                "Fit it on more labels, or again if an earlier version saved it."
            )
        if saved.holds_examples:
            self.progress.notice(
                "examples-dropped",
                "This classifier tells unfamiliar images by the labelled images' own embeddings, which a new file does "
                "not hold. So the new one flags none. Fit it again on its labels to get that back.",
            )
        return changed


def labelled_for(catalog: Catalog, classes: Sequence[str], progress: Progress, learning: bool = False) -> Catalog:
    """With its labels as a saved classifier knows them. Folders that name none of its `classes` are no labels.

    While `learning`, such folders are new classes, unless they are named as batches are, and its classes are not.
    """
    if catalog.scale:  # they were read on the classifier's own scale
        return catalog
    catalog = with_known_spellings(catalog, classes)
    names = sorted({name for name in next(iter(catalog.columns.values()), ()) if name is not None})
    named_by_folders = names and not catalog.tabular and catalog.findings is None
    if not named_by_folders or not set(classes).isdisjoint(names):
        return catalog
    if learning:
        if _are_batches(classes) or not _are_batches(names):
            return catalog
        progress.notice(
            "folders-are-no-classes",
            f"These folders look like batches, so they are not learnt as classes: {listing(names)}. "
            "If they are classes, give them as a table with --labels.",
        )
    return replace(catalog, columns={})


def _are_batches(names: Sequence[str]) -> bool:
    return all(re.search(r"\d", name) or _BATCH_WORDS.intersection(words(name)) for name in names)
