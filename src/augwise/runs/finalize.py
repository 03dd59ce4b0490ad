"""What follows training: the probes, a quick diagnosis, and the report."""

from __future__ import annotations

from torch import Tensor

from augwise import distributed
from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.embeddings.embedder import WHOLE_IMAGE_REMEDY, Embedder
from augwise.evaluation.sampling import choose_sample, default_sample
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, Suite
from augwise.models.encoder import Encoder
from augwise.models.registry import save_encoder
from augwise.models.statistics import measure_statistics
from augwise.progress import Progress
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import embedding_figures, view_rows
from augwise.report.verdict import against_start
from augwise.runs.record import RunRecord
from augwise.runs.results import RunResults, StoredResults, publish
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import LoaderState
from augwise.training.trainer import Trainer

_QUICK_SHARE, _QUICK_VIEWS = 0.5, 4


def finish_encoder(trainer: Trainer, run: RunFolder) -> Encoder:
    """The leader measures its statistics and saves it, and every process gets that one."""
    encoder = trainer.method.encoder

    def finish() -> dict[str, Tensor]:
        with trainer.machine.explaining_memory(f"Images of {encoder.spec.size} px", WHOLE_IMAGE_REMEDY):
            measure_statistics(encoder, trainer.images, trainer.machine.device)
        save_encoder(encoder, run.encoder)
        return {name: tensor.cpu() for name, tensor in encoder.state_dict().items()}

    encoder.load_state_dict(distributed.run_on_rank0(finish))
    return encoder


def conclude(
    trainer: Trainer, record: RunRecord, position: LoaderState, k: int, run: RunFolder, progress: Progress
) -> RunResults:
    """Every process embeds its share of the images, and the leader does the rest."""
    encoder = finish_encoder(trainer, run)
    suite = Suite(encoder, Embedder.of(encoder, trainer.images, trainer.machine, progress), k)
    suite.embed()
    return distributed.run_on_rank0(lambda: _report(suite, trainer, record, position, run, progress))


def _report(
    suite: Suite, trainer: Trainer, record: RunRecord, position: LoaderState, run: RunFolder, progress: Progress
) -> RunResults:
    images, recipe, encoder, embedder = trainer.images, trainer.recipe, suite.encoder, suite.embedder
    columns = suite.run(DEFAULT_PROTOCOLS).columns
    if record.advice and record.advice.labelled and any(scores.cross_validated for scores in columns.values()):
        progress.notice(
            "The policy was chosen with most of the labels that are cross-validated here, so the scores may read a "
            "little high. A test split of your own avoids that."
        )
    if record.before and columns:
        sentence, worse = against_start(next(iter(columns.values())), record.before)
        if worse:
            progress.notice(sentence)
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
        data_wait=position.seconds_waited / position.seconds,
        before=record.before,
        loss=last["loss"],
        chance_loss=last["chance"],
        findings=diagnosis.findings,
        notices=progress.notices,
        **RunResults.score_fields(columns),
    )
    target = images.target_name
    publish(run, StoredResults(**dict(results), target=target, diagnoses={"": diagnosis}), figures)
    return results
