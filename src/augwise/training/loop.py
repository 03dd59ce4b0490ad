"""The training loop: step, measure, save, and stop cleanly when asked to."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from augwise import distributed
from augwise.errors import TrainingError
from augwise.processes import deferred_signals
from augwise.progress import Progress
from augwise.storage.run import RunFolder
from augwise.training import monitor
from augwise.training.checkpoint import Position, State, load_checkpoint, restore, save_checkpoint, state_of
from augwise.training.monitor import Listener
from augwise.training.trainer import Trainer

_LOGS_PER_RUN = 100  # enough points for a curve
_MOST_STEPS_BETWEEN_LOGS = 50  # so that a long run shows a collapse early
CHECKPOINT_SECONDS = 30.0  # what a kill may cost
# However large the model, saving takes about this share of the time at most.
_SAVING_SHARE = 0.02
_STATUS = "loss {loss:.3g} (chance {chance:.3g})  spread {spread:.2f}  rank {rank:.0f}  data wait {data_wait:.0%}"


def fit(
    trainer: Trainer,
    run: RunFolder,
    progress: Progress,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    listeners: Sequence[Listener] = (),
) -> Position:
    """Train to the recipe's last step, from the run's checkpoint if it has one. Only rank 0 touches the run."""
    recipe = trainer.recipe
    main = distributed.is_main_process()
    start = _starting_position(trainer, run)
    if 0 < start.steps < recipe.steps:
        progress.say(f"Resuming after step {start.steps:,} of {recipe.steps:,}.")
    history = run.read_metrics() if main else []
    steps_between_logs = min(math.ceil(recipe.steps / _LOGS_PER_RUN), _MOST_STEPS_BETWEEN_LOGS)
    origin = time.perf_counter() - start.seconds
    now = start
    saved = start
    saving_seconds = 0.0
    losses: list[Tensor] = []
    status = ""
    with deferred_signals() as signals, progress.task("Training", recipe.steps, start.steps) as advance:
        for step in range(start.steps, recipe.steps):
            last = step + 1 == recipe.steps
            logging = main and (last or (step + 1) % steps_between_logs == 0)
            losses.append(trainer.step(step))
            now = Position(step + 1, time.perf_counter() - origin, start.seconds_waited + trainer.loader.seconds_waited)

            if logging:
                outputs = trainer.outputs
                _require_finite([*losses, *outputs["encoder"], *trainer.method.buffers()], now, saved)
                row = _metrics(trainer, now, torch.stack(losses).mean().item()) | monitor.embedding_metrics(outputs)
                history.append(row)
                for listener in (run.append_metrics, *listeners):
                    listener(dict(row))
                status = _STATUS.format(**row)
                if trainer.method.must_spread and (warning := monitor.collapse_warning(history, recipe.batch_size)):
                    progress.notice("collapse", warning)
                if trainer.replay and (cause := trainer.replay.failure):
                    progress.notice("no-cuda-graph", f"Training goes on without a CUDA graph, more slowly: {cause}.")
            if logging or not main:
                losses.clear()
            advance(1, status)

            stopping = distributed.anyone(bool(signals))
            wait = checkpoint_seconds and max(checkpoint_seconds, saving_seconds / _SAVING_SHARE)
            if main and (last or stopping or now.seconds - saved.seconds >= wait):
                _require_finite([*losses, *trainer.method.state_dict().values()], now, saved)
                save_checkpoint(run.checkpoint, trainer, now)
                saved = now
                saving_seconds = time.perf_counter() - origin - now.seconds
            if stopping:
                distributed.run_on_rank0(lambda: None)  # a launcher ends the job once one process is gone
                progress.say(f"Saved after step {now.steps:,}, from where --resume goes on.")
                if not signals:
                    raise KeyboardInterrupt
                break
    return now


def _starting_position(trainer: Trainer, run: RunFolder) -> Position:
    """Every process's trainer becomes rank 0's."""
    position = Position()

    def load() -> State | None:
        nonlocal position
        if run.checkpoint.exists():
            position = load_checkpoint(run.checkpoint, trainer)
        run.rewind_metrics(position.steps)
        return state_of(trainer, position) if trainer.machine.processes > 1 else None

    state = distributed.run_on_rank0(load)
    return position if state is None or distributed.is_main_process() else restore(trainer, state, run.checkpoint)


def _metrics(trainer: Trainer, now: Position, loss: float) -> dict[str, float]:
    recipe = trainer.recipe
    return {
        "step": now.steps,
        "epoch": now.steps / trainer.steps_per_epoch,
        "seconds": now.seconds,
        "view_size": recipe.view_size(now.steps - 1),
        "lr": recipe.lr * recipe.lr_factor(now.steps - 1),
        "data_wait": now.seconds_waited / now.seconds,
        "loss": loss,
        "chance": trainer.method.chance(recipe.batch_size),
    }


def _require_finite(tensors: list[Tensor], now: Position, saved: Position) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        kept = f"The checkpoint of step {saved.steps:,} is kept" if saved.steps else "Nothing was saved"
        raise TrainingError(
            f"By step {now.steps:,} the loss, the weights or the BatchNorm statistics were no longer finite. "
            f"{kept}. Start again with a lower --lr, or with --precision float32."
        )
