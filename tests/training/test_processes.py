"""Several processes must do what one does, and a job must survive the loss of one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import QUICK, QUICK_FLAGS, new_trainer, read, refusal, start, without_batch_norm
from torch import multiprocessing

import augwise
from augwise import distributed
from augwise.device import Machine
from augwise.methods import METHODS
from augwise.models.encoder import Encoder
from augwise.runs.record import RunRecord
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import load_checkpoint
from augwise.training.trainer import Trainer


def outcomes(folder):
    """The batch is odd, so two processes have unequal shares of it."""
    images, found = read(folder)[0], {}
    for method in METHODS:
        trainer = without_batch_norm(new_trainer(images, method=method, batch_size=15, optimizer="sgd"))
        trainer.step(0)
        loss = trainer.differentiate(trainer.batch(1)).loss
        gradients = {name: p.grad for name, p in trainer.method.named_parameters() if p.requires_grad}
        queue = trainer.method.queue.state_dict() if hasattr(trainer.method, "queue") else {}
        found[method] = {"loss": loss, "gradients": gradients, "queue": queue}
    return found


def exchange():
    """The order of events in a backward pass through two layers, and the gradients. One parameter is not used."""
    unused, first, last = (torch.ones(1 << 17, requires_grad=True) for _ in range(3))
    events, start = [], distributed._start_averaging
    (hidden := first * (1 + distributed.rank())).register_hook(lambda _: events.append("first layer"))
    noting = mock.patch.object(distributed, "_start_averaging", lambda each: events.append("sent") or start(each))
    with noting, distributed.averaging_gradients([unused, first, last]):
        (hidden * last).sum().backward()
    return events[:3], unused.grad, first.grad.mean().item(), last.grad.mean().item()


def teacher(folder):
    trainer = new_trainer(read(folder)[0], method="byol", optimizer="sgd")
    trainer.step(0)
    return trainer.method.teacher.state_dict()


def one_of_two(rank, folder, out):
    torch.set_num_threads(1)
    os.environ.update({"RANK": str(rank), "WORLD_SIZE": "2", distributed.RENDEZVOUS: (out / "meeting").as_uri()})
    distributed._BUCKET_BYTES = 1 << 18  # so that a small network has several
    with distributed.joined():
        torch.save(outcomes(folder) | {"exchange": exchange(), "teacher": teacher(folder)}, out / f"{rank}.pt")


@pytest.fixture(scope="module")
def one_and_two(folder, tmp_path_factory):
    multiprocessing.spawn(one_of_two, (folder, out := tmp_path_factory.mktemp("ranks")), nprocs=2)
    return outcomes(folder), *(torch.load(out / f"{rank}.pt") for rank in range(2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_two_processes_have_one_processs_loss_gradients_and_queue(one_and_two, method):
    alone, first, second = (each[method] for each in one_and_two)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close((first["loss"], first["queue"]), (alone["loss"], alone["queue"]), atol=1e-4, rtol=1e-4)
    found, expected = (torch.cat([g.flatten() for g in each["gradients"].values()]) for each in (first, alone))
    assert (found - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.slow
def test_the_last_layers_gradients_are_sent_before_the_first_layers_are_known(one_and_two):
    assert one_and_two[1]["exchange"] == one_and_two[2]["exchange"] == (["sent", "first layer", "sent"], None, 1.5, 1.5)


@pytest.mark.slow
def test_every_process_has_the_same_teacher(one_and_two):
    torch.testing.assert_close(one_and_two[1]["teacher"], one_and_two[2]["teacher"], atol=0, rtol=0)


def test_an_error_of_nccl_is_shown_whole():
    with pytest.raises(augwise.AugwiseError, match="Last error: no space in /dev/shm"), distributed._contact():
        raise RuntimeError("NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nno space in /dev/shm")


@pytest.mark.slow
def test_two_torchrun_agents_without_a_shared_folder_choose_one_policy(folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agents = []
    for node in range(2):
        (home := tmp_path / str(node)).mkdir()
        job = f"--nnodes 2 --node-rank {node} --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
        train = ["train", folder, "--out", "run", *QUICK_FLAGS, "--policy", "auto", "--json"]
        command = [sys.executable, "-m", "torch.distributed.run", *job.split(), "-m", "augwise", *map(str, train)]
        environment = os.environ | {"AUGWISE_CACHE": str(home / "cache"), "OMP_NUM_THREADS": "1"}
        agents.append(subprocess.Popen(command, cwd=home, env=environment, stdout=-1, stderr=-1, text=True))
    try:
        (out, said), (other_out, other_said) = (agent.communicate(timeout=200) for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], said + other_said
    result = json.loads(out)
    assert (result["steps"], result["policy"]) == (6, result["advice"]["recommended"]["policy"])
    assert "2 processes" in said and "Choosing" in said and "Choosing" not in other_said and not other_out
    assert list(tmp_path.glob("0/cache/embeddings/*/60-*.npz"))
    assert (tmp_path / "0/run/report.html").exists() and not (tmp_path / "1/run").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the processes in /proc")
@pytest.mark.slow
def test_a_job_ends_with_a_killed_rank_stops_politely_and_resumes_with_fewer(folder, tmp_path):
    run = RunFolder(tmp_path)
    flags = ("--out", run.path, *QUICK_FLAGS, "--epochs", 10, "--method", "moco", "--devices", 2, "--resume")

    def interrupted(step, act, *more):
        with start("train", folder, *flags, *more) as job:
            while len(run.read_metrics()) < step:
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.01)
            ranks = list(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()))
            act(job, ranks)
            message = job.communicate(timeout=60)[1]
        assert "--resume" in message and "Traceback" not in message and not run.encoder.exists()
        assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)
        return job.returncode, message

    assert interrupted(4, lambda job, ranks: os.kill(ranks[1], signal.SIGKILL), "--checkpoint-seconds", 0)[0] == 1
    assert "Saved after step" in interrupted(9, lambda job, ranks: job.send_signal(signal.SIGINT))[1]
    stopped, record = run.read_metrics(), RunRecord.read(run)
    replay = Trainer(Encoder(record.encoder), read(folder)[0], record.recipe, Machine.choose("cpu"))
    assert load_checkpoint(run.checkpoint, replay).steps == len(stopped)
    augwise.train(folder, run.path, resume=True, quiet=True)
    rows = run.read_metrics()
    assert [row["step"] for row in rows] == list(range(1, 31)) and rows[: len(stopped)] == stopped
    assert rows[len(stopped)]["loss"] == pytest.approx(replay.step(len(stopped)).item(), rel=1e-5)


@pytest.mark.slow
def test_a_refusal_in_a_job_is_one_plain_message(folder, tmp_path):
    flags = ("--out", tmp_path / "run", *QUICK_FLAGS, "--batch-size", 3, "--devices", 2)
    assert "fewer than two images" in refusal("train", folder, *flags) and not (tmp_path / "run").exists()
    with pytest.raises(augwise.InputError, match="torchrun"):
        augwise.train(folder, tmp_path / "run", devices=2, callback=print, **QUICK)
