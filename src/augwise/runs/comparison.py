"""The models that `compare` is given, and what can be said of each."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from augwise.classifiers.scoring import measure_images, measure_numbers
from augwise.data.catalog import Catalog
from augwise.data.scale import Numbers
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError
from augwise.models.registry import ModelLike, as_encoder, model_name
from augwise.prediction.framing import suited_to_target
from augwise.progress import Progress
from augwise.report.comparison import ModelScores
from augwise.report.figures import embedding_figures
from augwise.runs.adaptation import AdaptRecord
from augwise.runs.record import describe_encoder
from augwise.runs.results import RunReport
from augwise.storage.run import RunFolder, is_adaptation, is_any_run, is_run


@dataclass(frozen=True)
class ComparedModels:
    models: dict[str, ModelLike]  # by the name as given
    reports: dict[str, RunReport]  # of those that are runs of `train`

    @classmethod
    def of(cls, given: Sequence[ModelLike]) -> ComparedModels:
        models: dict[str, ModelLike] = {}
        for model in [] if isinstance(given, str | os.PathLike) else given:
            name = model_name(model)
            models[f"{name} {len(models) + 1}" if name in models and callable(model) else name] = model
        if len(models) < 2:
            raise InputError("There is nothing to compare. Give two or more different models.")
        runs = {name: RunFolder(name) for name, model in models.items() if not callable(model)}
        for run in runs.values():
            if is_run(run.path) and not run.results.is_file():
                raise InputError(f"The run in {run.path} is not finished. Finish it with augwise train --resume.")
        return cls(models, {name: RunReport.read(run) for name, run in runs.items() if is_run(run.path)})

    @property
    def all_have_results(self) -> bool:
        return len(self.reports) == len(self.models)

    @property
    def first_run(self) -> str | None:
        """Of any verb. It remembers the groups of its own data."""
        return next((name for name in self.models if is_any_run(RunFolder(name).path)), None)

    def data_of_a_run(self, progress: Progress) -> str:
        adapted = [AdaptRecord.read(run).data for run in map(RunFolder, self.models) if is_adaptation(run.path)]
        for name in adapted + [report.record.data.name for report in self.reports.values()]:
            if Path(name).exists():
                progress.say(f"Scoring the models on {name}. For other images, give --data.")
                return name
        raise InputError("Only runs of augwise train hold their own scores. Give --data, with labelled images.")

    def trained_on_the_same_data(self, progress: Progress) -> bool:
        if not (same := len({report.record.data.source_fingerprint for report in self.reports.values()}) == 1):
            progress.notice(
                "runs-differ",
                "These runs differ in their images, splits or labels, so their accuracies do not compare.",
            )
        return same

    def stored_entries(self) -> list[ModelScores]:
        return [self._stored(name, short) for name, short in self._short_names().items()]

    def entries_on(
        self, catalog: Catalog, size: int | None, frame: str | None, machine: Machine, progress: Progress
    ) -> list[ModelScores]:
        # All are loaded first, so that a misspelt name costs no wait.
        encoders = {name: as_encoder(each, None, size, frame, catalog, progress) for name, each in self.models.items()}
        entries = []
        for name, short in self._short_names().items():
            encoder = suited_to_target(encoders[name], catalog)
            embedder = Embedder.of(encoder, images_for(encoder.spec, catalog, progress), machine, progress)
            labels = embedder.images.target
            measure = (
                measure_numbers(embedder, labels)
                if isinstance(labels, Numbers)
                else measure_images(embedder, encoder.parts)
            )
            if not measure:
                progress.notice(
                    "too-few-labels", f"{catalog.name} has no labels of two classes, so only the maps can be compared."
                )
            if name in self.reports:
                entry = self._stored(name, short)
            else:
                entry = ModelScores(short, {"backbone": describe_encoder(encoder)})
            figures = embedding_figures(embedder.images, embedder.features)
            entries.append(replace(entry, columns={}, measure=measure, figures=figures))
        return entries

    def _short_names(self) -> dict[str, str]:
        short = {name: Path(name).resolve().name if Path(name).exists() else name for name in self.models}
        return short if len(set(short.values())) == len(short) else {name: name for name in short}

    def _stored(self, name: str, short: str) -> ModelScores:
        report = self.reports[name]
        return ModelScores(
            short,
            report.record.summary,
            report.results.columns,
            report.results.evaluations,
            report.results.diagnoses.get(""),
            report.figures,
            report.run.read_metrics(),
        )
