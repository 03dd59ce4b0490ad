"""What follows training: the probes, a quick diagnosis, and the report."""

from __future__ import annotations

from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.diagnosis.sampling import choose_sample, default_sample
from augwise.evaluation.embedder import Embedder
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, Suite
from augwise.progress import Progress
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import embedding_figures, view_rows
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import Position
from augwise.training.trainer import Trainer
from augwise.workflows.run_report import RunResults, StoredResults, publish

_QUICK_SHARE, _QUICK_VIEWS = 0.5, 4


def conclude(trainer: Trainer, position: Position, k: int, run: RunFolder, progress: Progress) -> RunResults:
    images, recipe, encoder = trainer.images, trainer.recipe, trainer.method.encoder
    embedder = Embedder.of(encoder, images, trainer.machine, progress)
    columns = Suite(encoder, embedder, k).run(DEFAULT_PROTOCOLS).columns
    sample = choose_sample(
        trainer.indices, images.target, int(_QUICK_SHARE * default_sample(embedder.size)), recipe.seed
    )
    diagnosis = examine(embedder, sample, len(trainer.indices), trainer.policy, _QUICK_VIEWS, recipe.seed)
    diagnosis = with_findings(diagnosis, recipe.method_settings.get("heads", ()))

    figures = embedding_figures(images, embedder.features)
    figures.views = view_rows(images, trainer.policy, embedder.size, recipe.seed)
    figures.diagnoses[""] = diagnosis_figures(diagnosis, embedder, sample, recipe.seed)
    last = run.read_metrics()[-1]
    results = RunResults(
        method=recipe.method,
        policy=recipe.policy,
        backbone=encoder.spec.backbone,
        size=embedder.size,
        batch_size=recipe.batch_size,
        steps=position.steps,
        epochs=position.steps / trainer.steps_per_epoch,
        train_seconds=position.seconds,
        images_per_second=position.steps * recipe.batch_size / position.seconds,
        loss=last["loss"],
        chance_loss=last["chance"],
        findings=diagnosis.findings,
        notices=progress.notices,
        **RunResults.score_fields(columns),
    )
    target = next(iter(images.columns), None)
    publish(run, StoredResults(**dict(results), target=target, diagnoses={"": diagnosis}), figures)
    return results
