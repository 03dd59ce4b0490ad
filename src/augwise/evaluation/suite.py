"""Run the protocols that were asked for, sharing the features and the probes between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from augwise.data.imageset import target_of
from augwise.data.splits import probe_split
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.finetune import FinetuneScores, finetune
from augwise.evaluation.protocols import (
    DOMAINS,
    CorruptionScores,
    DomainScores,
    FewShotScores,
    RetrievalScores,
    RotationScores,
    ShippedClassifier,
    corruption,
    few_shot,
    retrieval,
    rotation,
    shift,
)
from augwise.evaluation.scores import COLUMN_PROTOCOLS, ColumnScores, Task, score_column
from augwise.models.encoder import Encoder
from augwise.models.statistics import untrained_baseline
from augwise.views.policy import Policy

PROTOCOLS = (*COLUMN_PROTOCOLS, "rotation", "few_shot", "shift", "corruption", "finetune", "retrieval")
DEFAULT_PROTOCOLS = ("knn", "linear")


class Evaluation(BaseModel):
    """`columns` has every label column's probes. The other protocols score the target alone."""

    model_config = ConfigDict(frozen=True)

    columns: dict[str, ColumnScores]
    rotation_probe: RotationScores | None = None
    few_shot: dict[str, FewShotScores] | None = None  # by the number of shots
    shift: dict[str, DomainScores] | None = None
    corruption: CorruptionScores | None = None
    finetune: FinetuneScores | None = None
    retrieval: RetrievalScores | None = None

    def updated(self, later: Evaluation) -> Evaluation:
        """With the later results, and those of protocols that were not run again."""
        return Evaluation.model_validate(_merged(*(part.model_dump(exclude_none=True) for part in (self, later))))


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


@dataclass
class Suite:
    encoder: Encoder
    embedder: Embedder
    k: int = 20
    shots: Sequence[int] = (5, 10)
    domains: Mapping[str, Policy] = field(default_factory=DOMAINS.copy)
    sample: int | None = None
    finetune_steps: int = 500
    # The name and features of the model that retrieval compares with, if not the untrained baseline.
    against: tuple[str, Tensor] | None = None

    @cached_property
    def untrained(self) -> Embedder:
        images, machine = self.embedder.images, self.embedder.machine
        untrained = untrained_baseline(self.encoder, images, machine.device)
        return Embedder.of(untrained, images, machine, self.embedder.progress, self.encoder.spec.fixed_statistics)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return tasks_of(self.embedder)

    @cached_property
    def untrained_tasks(self) -> dict[str, Task]:
        return tasks_of(self.untrained)

    @cached_property
    def _shipped(self) -> ShippedClassifier:
        return ShippedClassifier(self.tasks[str(self.embedder.images.target_name)], self.embedder)

    @property
    def rival(self) -> tuple[str, Tensor]:
        return self.against or ("untrained", self.untrained.features)

    def embed(self) -> None:
        """Make now the clean features that the probes will need."""
        _ = self.embedder.features
        if self.tasks:
            _ = self.untrained.features

    def run(self, protocols: Sequence[str]) -> Evaluation:
        def target() -> Task:
            return self.tasks[str(self.embedder.images.target_name)]

        steps = {
            "rotation": lambda: rotation(self.embedder, self.untrained, self.sample),
            "few_shot": self._few_shot,
            "shift": lambda: shift(self.embedder, target(), self._shipped, self.domains, self.sample),
            "corruption": lambda: corruption(self.embedder, target(), self._shipped, self.sample),
            "finetune": lambda: finetune(self.encoder, self.embedder, target(), self.finetune_steps),
            "retrieval": lambda: retrieval(target(), self.rival[1], self.rival[0]),
        }
        columns = self._columns(protocols) if set(protocols) & set(COLUMN_PROTOCOLS) else {}
        found: dict[str, Any] = {name: step() for name, step in steps.items() if name in protocols}
        return Evaluation(columns=columns, rotation_probe=found.pop("rotation", None), **found)

    def _columns(self, protocols: Sequence[str]) -> dict[str, ColumnScores]:
        progress = self.embedder.progress
        tasks = self.tasks
        baselines = self.untrained_tasks if tasks else {}
        columns = {}
        with progress.task("Probing", len(tasks)) as advance:
            for name, task in tasks.items():
                columns[name] = score_column(task, baselines[name], protocols, self.k)
                if (k := columns[name].k) not in (None, self.k):
                    progress.notice("k-lowered", f"k is {k}, not {self.k}: no more training images have a label.")
                if columns[name].expected:
                    progress.notice(
                        "suggested-labels",
                        "The labels were suggested, so they are no fair sample. The linear score is predict's expected "
                        "accuracy, which allows for that. The other scores do not, and may be far off.",
                    )
                advance()
        if (name := self.embedder.images.target_name or "") in columns:
            findings = self.embedder.images.findings
            more = {"pretrained": self.encoder.spec.fixed_statistics}
            columns[name] = columns[name].model_copy(
                update=more | {"multilabel": findings and tasks[name].scored_by_finding(findings)}
            )
        return columns

    def _few_shot(self) -> dict[str, FewShotScores]:
        task = self._shipped.task
        untrained = ShippedClassifier(self.untrained_tasks[str(self.embedder.images.target_name)], self.untrained)
        fewest = int(task.codes[task.split.fit].unique(return_counts=True)[1].min())
        if fewest < max(self.shots):
            self.embedder.progress.notice(
                "few-shots",
                f"The smallest class has {fewest} training images, so it gives only those to {max(self.shots)}-shot.",
            )
        return {str(shots): few_shot(self._shipped, untrained, shots) for shots in self.shots}


def tasks_of(embedder: Embedder) -> dict[str, Task]:
    """Every label column that can be scored, or none if the target cannot."""
    images, device = embedder.images, embedder.machine.device
    splits = {name: probe_split(images, labels) for name, labels in images.columns.items()}
    if target_of(splits) is None:
        return {}
    tasks = {}
    for name, split in splits.items():
        if split:
            tasks[name] = Task(
                embedder.features,
                images.columns[name],
                split,
                images.group_ids,
                embedder.few_label_basis,
                device,
                images.chosen_by,
                embedder.network.parts if isinstance(embedder.network, Encoder) else (),
            )
    return tasks


def target_task(embedder: Embedder) -> Task | None:
    return target_of(tasks_of(embedder))
