"""However a run is stopped, resuming it gives the weights of a run that was never stopped."""

import errno
import filecmp
import json
import os
import signal
import time

import pytest
import torch
from support import QUICK, cli, refusal, start

import augwise
from augwise.errors import TrainingError
from augwise.storage.run import RunFolder
from augwise.storage.tensors import read_tensors
from augwise.training.loader import BatchLoader
from augwise.training.trainer import Trainer

OPTIONS = QUICK | {"method": "moco", "epochs": 15, "checkpoint_seconds": 0}
FLAGS = [part for name, value in OPTIONS.items() if name != "quiet" for part in ("--" + name.replace("_", "-"), value)]


@pytest.fixture(scope="module", autouse=True)
def _two_threads():
    """As users train, here and in the processes that are started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        torch.set_num_threads(2)
        yield
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def uninterrupted(folder, tmp_path_factory):
    return RunFolder(augwise.train(folder, tmp_path_factory.mktemp("whole"), **OPTIONS).out)


def assert_same_run(run, other):
    # On a failure in CI, pytest would spend hours on a diff of the bytes.
    assert filecmp.cmp(run.encoder, other.encoder, shallow=False)
    assert [row["step"] for row in run.read_metrics()] == [row["step"] for row in other.read_metrics()]


def wait_for_step(process, run, step):
    while len(run.read_metrics()) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def saved_step(run):
    return read_tensors(run.checkpoint, "checkpoint")[1]["position"]["steps"]


@pytest.mark.slow
def test_sigkill_at_several_moments_changes_no_bit(folder, uninterrupted, tmp_path):
    run = RunFolder(tmp_path / "run")
    for step, delay in ((1, 0), (12, 0.007)):
        with start("train", folder, "--out", run.path, "--resume", *FLAGS) as process:
            wait_for_step(process, run, step)
            time.sleep(delay)
            process.kill()
        assert not run.encoder.exists()
    moved = RunFolder(run.path.rename(tmp_path / "moved"))
    augwise.train(folder, moved.path, resume=True, quiet=True)
    assert_same_run(moved, uninterrupted)
    assert list(moved.path.glob("*.partial")) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_polite_signal_saves_the_step_in_progress(folder, uninterrupted, tmp_path, monkeypatch, number):
    run, step = RunFolder(tmp_path), Trainer.step

    def signalled_step(trainer, done):
        if done == 4:
            signal.raise_signal(number)
        return step(trainer, done)

    passed_on = []
    handler = signal.signal(number, lambda number, frame: passed_on.append(number))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", signalled_step)
        result = cli("train", folder, "--out", run.path, *FLAGS, "--checkpoint-seconds", 999)
    signal.signal(number, handler)
    assert passed_on == [number] and result.exit_code != 0 and "--resume" in result.stderr
    assert saved_step(run) == run.read_metrics()[-1]["step"] == 5
    augwise.train(folder, run.path, resume=True, quiet=True)
    assert_same_run(run, uninterrupted)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(folder, uninterrupted, tmp_path, monkeypatch):
    run = RunFolder(tmp_path)

    def fsync(descriptor):
        if len(run.read_metrics()) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = cli("train", folder, "--out", run.path, *FLAGS)
    assert result.exit_code == 1 and "No space left" in result.stderr and "--resume" in result.stderr
    assert saved_step(run) == 4
    augwise.train(folder, run.path, resume=True, quiet=True)
    assert_same_run(run, uninterrupted)


@pytest.mark.slow
def test_a_second_run_on_one_folder_is_refused(folder, uninterrupted):
    with uninterrupted.locked():
        for flag in ("--resume", "--overwrite"):
            assert "Another augwise process" in refusal("train", folder, "--out", uninterrupted.path, flag)


@pytest.mark.parametrize("spoilt", ["weight", "running_var"])
def test_numbers_that_are_not_finite_stop_the_run_and_spare_the_checkpoint(folder, tmp_path, monkeypatch, spoilt):
    step = Trainer.step

    def spoiling_step(trainer, number):
        if number == 3:
            getattr(trainer.method.projector[1], spoilt).data.fill_(torch.nan)
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", spoiling_step)
    with pytest.raises(TrainingError, match=r"no longer finite.*step 3 is kept.*--lr"):
        augwise.train(folder, tmp_path, **OPTIONS)
    assert all(
        tensor.isfinite().all() for tensor in read_tensors(RunFolder(tmp_path).checkpoint, "checkpoint")[0].values()
    )


def test_running_out_of_memory_is_explained(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(BatchLoader, "_make_together", lambda loader, steps: torch.empty(1 << 55))
    with pytest.raises(TrainingError, match="--batch-size"):
        augwise.train(folder, tmp_path, **OPTIONS)


def test_minutes_become_steps_once(folder, tmp_path):
    options = {name: value for name, value in QUICK.items() if name != "epochs"} | {"minutes": 0.005}
    first = augwise.train(folder, tmp_path, **options)
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["steps"] == first.steps
    assert augwise.train(folder, tmp_path, resume=True, **options) == first
