"""The numbers in the papers' tables, from the protocols of `evaluate`. A probe names one of these methods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

from augwise import theory
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.evaluation.finetune import finetune
from augwise.evaluation.protocols import (
    DOMAINS,
    DomainScores,
    PapersProbe,
    corruption,
    shift,
    trial_accuracies,
    turns_told_right,
)
from augwise.evaluation.sampling import choose_sample
from augwise.evaluation.scores import Task
from augwise.evaluation.suite import target_task
from augwise.models.backbones.tiny import Decorrelation
from augwise.models.encoder import Encoder
from augwise.runs.record import RunRecord
from augwise.storage.run import RunFolder
from augwise.storage.tensors import read_tensors
from augwise.theory.measures import diameters
from augwise.theory.parts import typical_concentration
from augwise.views.draw import shuffled
from augwise.views.policy import Policy
from augwise.views.render import render, render_clean

_IMAGES_FOR_SIGMA = 1000  # every pair of them is compared
_VIEWS_FOR_SIGMA = 8  # the clean image included
_IMAGES_FOR_ALIGNMENT = 2000


class Score(BaseModel):
    value: float
    images: int | None = None  # if it is a share of so many test images
    variance: float | None = None  # if it is another mean over them

    @property
    def sampling_variance(self) -> float | None:
        return self.value * (1 - self.value) / self.images if self.images else self.variance


@dataclass
class Measures:
    """Of one encoder on one data set. They share its features and its linear probe."""

    encoder: Encoder
    embedder: Embedder
    _domains: dict[tuple[str, int | None], DomainScores] = field(default_factory=dict)

    @cached_property
    def task(self) -> Task:
        """As in the papers, a probe that was tuned on `val` then learns from it too."""
        if (task := target_task(self.embedder)) is None:
            raise InputError(f"{self.embedder.images.name} has no labels to score with. Give a copy that has them.")
        task.split = replace(task.split, fit=np.union1d(task.split.fit, task.split.tune))
        return task

    def knn(self, k: int) -> Score:
        return self._share(self.task.scored(["knn"], k)[0].knn)

    def linear(self, kind: str = "linear") -> Score:
        return self._share(getattr(self.task.scored(["linear"], 0)[0], kind))

    def shifted(self, domain: str, sample: int | None, kind: str = "accuracy") -> Score:
        if (key := (domain, sample)) not in self._domains:
            self._domains[key] = shift(
                self.embedder, self.task, PapersProbe(self.task), {domain: DOMAINS[domain]}, sample
            )[domain]
        return self._share(getattr(self._domains[key], kind))

    def worst_pair(self, policy: str, views: int) -> Score:
        """The squared distance of a test image's two furthest views. Of two views, that is the alignment.

        It is a share of the squared distance between images, or a collapsed encoder would score best.
        """
        test = shuffled(self.embedder.images.scored_indices, "alignment")[:_IMAGES_FOR_ALIGNMENT]
        z = normalize(self.embedder.planned(test, self.embedder.plan(test, Policy.parse(policy), views)), dim=-1)
        shares = diameters(z).square() / (2 * z.flatten(0, 1).var(dim=0).sum())
        return Score(value=float(shares.mean()), variance=float(shares.var()) / len(shares))

    def fine_tuned(self, steps: int, lr: float | None, kind: str = "accuracy") -> Score:
        return self._share(getattr(finetune(self.encoder, self.embedder, self.task, steps, lr), kind))

    def few_shot(self, shots: int) -> Score:
        return self._share(float(trial_accuracies(self.task, PapersProbe(self.task), shots).mean()))

    def rotation(self, sample: int) -> Score:
        right = turns_told_right(self.embedder, sample)
        return Score(value=float(right.double().mean()), images=len(right))

    def corrupted(self, sample: int) -> Score:
        found = corruption(self.embedder, self.task, PapersProbe(self.task), sample)
        return Score(value=found.accuracy, images=found.test_images)

    def centre_error(self, policy: str) -> Score:
        """As the theory defines it: a centre is the mean over a class's views, here one of each image."""
        embedder, task, fit = self.embedder, self.task, self.task.split.fit
        z = embedder.planned(fit, embedder.plan(fit, Policy.parse(policy)))
        distances = torch.cdist(normalize(task.features[task.split.test]), theory.class_centres(z, task.codes[fit]))
        return self._share(1 - task.share_right(task.codes[fit].unique()[distances.argmin(dim=1)]))

    def clean_centre_error(self) -> Score:
        return self._share(1 - self._share(self.task.scored(["centers"], 0)[0].centers).value)

    def dispersion(self, policy: str) -> Score:
        """1 - sigma. It is the policy's and the data's: of the encoder it takes only the seed."""
        embedder, images, seed = self.embedder, self.embedder.images, self.encoder.spec.seed
        assert images.target is not None
        sample = choose_sample(images.training_indices, images.target, _IMAGES_FOR_SIGMA, seed)
        pixels, codes = images.batch(sample), torch.from_numpy(images.target.codes[sample])
        clean = render_clean(pixels, embedder.size)[:, None]
        views = render(pixels, embedder.plan(sample, Policy.parse(policy), _VIEWS_FOR_SIGMA - 1, seed), embedder.size)
        return Score(value=1 - typical_concentration(torch.cat([clean, views], dim=1), codes)[0])

    def _share(self, value: float | None) -> Score:
        if value is None:
            raise InputError(f"{self.embedder.images.name} has too few classes for this table. Give the whole set.")
        return Score(value=value, images=len(self.task.truth))


def projecting(embedder: Embedder, run: RunFolder) -> Embedder:
    """The function that the loss aligns: the backbone and its head as training left them, at the last view size."""
    record, (tensors, _) = RunRecord.read(run), read_tensors(run.checkpoint, "checkpoint")
    method = record.recipe.build_method(Encoder(record.encoder))
    method.load_state_dict({name: tensors[f"method/{name}"] for name in method.state_dict()})
    for layer in method.modules():
        if isinstance(layer, Decorrelation):  # a continued run inherits it, though the head has never seen it
            layer.reset()
    embedder.machine.place(network := method.network.eval())
    return replace(embedder, network=network, size=record.recipe.view_sizes[-1])


@dataclass(frozen=True)
class Concatenated(Embedder):
    parts: Sequence[Embedder] = ()

    @classmethod
    def joining(cls, parts: Sequence[Embedder]) -> Embedder:
        def network(images: Tensor) -> Tensor:
            return torch.cat([part.network(images) for part in parts], dim=1)

        first = parts[0]
        return cls(network, first.images, first.size, first.framing, first.machine, first.progress, parts=parts)

    @cached_property
    def few_label_basis(self) -> Tensor | None:
        bases = [basis for part in self.parts if (basis := part.few_label_basis) is not None]
        return torch.block_diag(*bases) if bases else None
