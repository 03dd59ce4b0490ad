"""What follows training: the probes, a quick diagnosis, and the report."""

from __future__ import annotations

import torch
from torch import Tensor

from augwise import distributed
from augwise.advice.results import Advice
from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY, with_helpers
from augwise.evaluation.sampling import choose_sample, default_sample
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, Suite
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.models.statistics import measure_statistics
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import embedding_figures, view_rows
from augwise.report.verdict import against_start
from augwise.runs.job import Run
from augwise.runs.results import RunReport, RunResults, StoredResults, publish
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import Position
from augwise.training.trainer import Trainer

_QUICK_SHARE = 0.5  # of the images that `diagnose` would look at
_QUICK_VIEWS = 4  # of each image: enough to see what the encoder ignores


class TrainResult(RunResults):
    out: str
    report: str
    advice: Advice | None = None  # under the policy auto


def finish_encoder(trainer: Trainer, run: RunFolder) -> Encoder:
    """Rank 0 measures its statistics and saves it, and every process gets that one.

    An encoder that is saved is final, since classifiers may have been fitted on it.
    """
    if distributed.run_on_rank0(run.encoder.exists):
        return distributed.run_on_rank0(lambda: as_encoder(run.encoder))
    encoder = trainer.method.encoder

    def finish() -> dict[str, Tensor]:
        memory = trainer.machine.explaining_memory(f"Images of {encoder.spec.size} px", WHOLE_IMAGE_REMEDY)
        with memory, torch.compiler.set_stance("force_eager"):  # these few passes are not worth compiling for
            measure_statistics(encoder, trainer.images, trainer.machine.device)
        save_encoder(encoder, run.encoder)
        return {name: tensor.cpu() for name, tensor in encoder.state_dict().items()}

    encoder.load_state_dict(distributed.run_on_rank0(finish))
    return encoder


def stored_result(run: Run) -> TrainResult | None:
    """Of a run that is finished, unless it is now asked to score with another `k`."""
    folder, record = run.folder, run.start.record
    if run.start.options.k != record.options.k or not (folder.encoder.exists() and folder.results.exists()):
        return None
    report = RunReport.read(folder)
    if not folder.report.exists():
        report.write()
    run.progress.say(f"The run in {folder.path} is finished already.")
    results = {name: getattr(report.results, name) for name in RunResults.model_fields}
    return TrainResult(**results, out=str(folder.path), report=str(folder.report), advice=record.advice)


def score_and_report(encoder: Encoder, run: Run, position: Position) -> TrainResult:
    """Every process embeds its share of the images, and rank 0 does the rest."""
    start, folder = run.start, run.folder
    suite = Suite(encoder, Embedder.of(encoder, start.images, start.machine, run.progress), start.options.k)
    with_helpers(suite.embed, start.machine)
    results = distributed.run_on_rank0(lambda: _report(suite, run, position))
    return TrainResult(**dict(results), out=str(folder.path), report=str(folder.report), advice=start.record.advice)


def _report(suite: Suite, run: Run, position: Position) -> RunResults:
    trainer, record, progress = run.trainer, run.start.record, run.progress
    images, recipe, encoder, embedder = trainer.images, trainer.recipe, suite.encoder, suite.embedder
    columns = suite.run(DEFAULT_PROTOCOLS).columns
    if record.advice and record.advice.labelled and any(scores.cross_validated for scores in columns.values()):
        progress.notice(
            "policy-saw-labels",
            "The policy was chosen with most of the labels that are cross-validated here, so the scores may be a "
            "little high. A test split of your own avoids that.",
        )
    if record.before and columns:
        sentence, worse = against_start(next(iter(columns.values())), record.before)
        if worse:
            progress.notice("training-gained-nothing", sentence)
    examiner = embedder.at_scale_of(trainer.policy)
    sample = choose_sample(
        images.training_indices,
        images.target,
        int(_QUICK_SHARE * default_sample(examiner.size)),
        recipe.seed,
        images.group_ids,
    )
    diagnosis = examine(examiner, sample, len(images.training_indices), trainer.policy, _QUICK_VIEWS, recipe.seed)
    diagnosis = with_findings(diagnosis, recipe.method_settings.get("heads", ()))

    figures = embedding_figures(images, embedder.features)
    figures.views = view_rows(images, trainer.policy, examiner.size, recipe.seed)
    figures.diagnoses[""] = diagnosis_figures(diagnosis, examiner, sample, recipe.seed)
    last = run.folder.read_metrics()[-1]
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
        data_wait=position.seconds_waited / position.seconds,
        before=record.before,
        loss=last["loss"],
        chance_loss=last["chance"],
        findings=diagnosis.findings,
        notices=progress.notices,
        **RunResults.score_fields(columns),
    )
    target = images.target_name
    publish(run.folder, StoredResults(**dict(results), target=target, diagnoses={"": diagnosis}), figures)
    return results
