"""Several processes must embed what one does, and leave it in the cache."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support import cli_json, new_encoder, noise_images, read, refusal
from torch import multiprocessing

import augwise
from augwise import distributed
from augwise.device import Machine
from augwise.embeddings import extraction
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.extraction import with_helpers
from augwise.errors import LostProcessError
from augwise.progress import Progress

IMAGES = 600


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))


def embedder_of(encoder, **options):
    images = read(noise_images(IMAGES, 20, 24), 16)[0]
    return Embedder.of(encoder, images, Machine.choose("cpu"), Progress(quiet=True), **options)


def outputs(**options):
    """Of two networks in turn."""
    first, second = embedder_of(new_encoder(), **options), embedder_of(new_encoder(seed=1), **options)
    return [first.features, second.augmented(np.arange(48), augwise.Policy.parse("crop+jitter"), 2)]


def one_of_three(rank, out, dies_after):
    torch.set_num_threads(1)
    os.environ.update({"RANK": str(rank), "WORLD_SIZE": "3", distributed.RENDEZVOUS: (out / "meeting").as_uri()})
    extraction._PIXELS_PER_BATCH = 4 * 16 * 16
    forward, seen = extraction.Extractor._forward, []

    def counted(extractor, inputs):
        if rank == 2 and sum(seen) == dies_after:
            os._exit(0)
        seen.append(len(inputs))
        time.sleep(0.01)  # so that building a network takes no process out of the running
        return forward(extractor, inputs)

    extraction.Extractor._forward = counted
    try:
        with distributed.joined():
            found = with_helpers(outputs, Machine.choose("cpu"))
    except LostProcessError:
        found = None
    torch.save((found, sum(seen)), out / f"{rank}.pt")


def cached_images():
    return sum(model.images for model in augwise.cache().embeddings)


@pytest.mark.slow
def test_three_processes_embed_each_image_once_and_fill_the_cache(tmp_path, monkeypatch):
    multiprocessing.spawn(one_of_three, (tmp_path, None), nprocs=3)
    found, seen = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(3)), strict=True)
    assert sum(seen) == IMAGES + 48 and min(seen) > 0
    torch.testing.assert_close(list(found), [outputs(cached=False)] * 3, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(Embedder, "_batches", None)
    torch.testing.assert_close(outputs(), found[0], atol=0, rtol=0)


@pytest.mark.slow
def test_what_was_embedded_before_a_process_died_is_kept(tmp_path):
    multiprocessing.spawn(one_of_three, (tmp_path, 40), nprocs=3)
    assert [torch.load(tmp_path / f"{rank}.pt")[0] for rank in range(2)] == [None, None]
    assert 96 <= cached_images() < IMAGES
    torch.testing.assert_close(outputs(), outputs(cached=False), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_adapt_and_predict_give_one_processs_results(teacher, tmp_path, monkeypatch):
    data = tmp_path / "images.npz"
    np.savez(data, train_images=noise_images(700, 28, 28), train_labels=np.arange(700) % 2)
    found = []
    for devices in (1, 2):
        monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / f"cache{devices}"))
        run, flags = tmp_path / f"run{devices}", ("--devices", devices, "--device", "cpu")
        cli_json("adapt", data, "--out", run, "--from", teacher, "--minutes", 0.02, "--method", "simclr", *flags)
        result = cli_json("predict", run, data, "--out", tmp_path / f"{devices}.csv", "--robust", "none", *flags)
        assert result["images"] == 700
        with monkeypatch.context() as patch:
            patch.setattr(Embedder, "_batches", None)
            found.append(np.load(augwise.embed(run, data, tmp_path / "e.npz", device="cpu").out)["embeddings"])
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.slow
def test_a_refusal_in_a_job_is_one_plain_message(teacher, tmp_path):
    message = refusal(
        "embed", teacher, tmp_path / "nothing", "--out", tmp_path / "e.npz", "--devices", 2, "--device", "cpu"
    )
    assert message.count("Error") == 1 and "nothing" in message


def test_data_in_memory_needs_torchrun(teacher, tmp_path):
    with pytest.raises(augwise.InputError, match="torchrun"):
        augwise.embed(teacher, noise_images(4), tmp_path / "e.npz", devices=2, device="cpu")


@pytest.mark.slow
def test_a_second_machine_needs_neither_the_images_nor_the_model(teacher, tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    homes = [tmp_path / "0", tmp_path / "1"]
    for home in homes:
        home.mkdir()
    np.savez(homes[0] / "images.npz", train_images=noise_images(700, 28, 28))
    (homes[0] / "model").symlink_to(teacher)
    agents = []
    for node, home in enumerate(homes):
        job = f"--nnodes 2 --node-rank {node} --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
        embed = "-m augwise embed model images.npz --out e.npz --device cpu --json"
        command = [sys.executable, "-m", "torch.distributed.run", *job.split(), *embed.split()]
        environment = os.environ | {"AUGWISE_CACHE": str(home / "cache")}
        agents.append(subprocess.Popen(command, cwd=home, env=environment, stdout=-1, stderr=-1, text=True))
    try:
        (out, said), (other_out, other_said) = (agent.communicate(timeout=200) for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], said + other_said
    assert json.loads(out)["images"] == 700 and not other_out and not list(homes[1].iterdir())

    alone = augwise.embed(teacher, homes[0] / "images.npz", tmp_path / "alone.npz", device="cpu")
    np.testing.assert_allclose(np.load(homes[0] / "e.npz")["embeddings"], np.load(alone.out)["embeddings"], atol=1e-4)
    monkeypatch.setenv("AUGWISE_CACHE", str(homes[0] / "cache"))
    assert cached_images() == 700


def test_a_script_under_torchrun_embeds_alone_unless_it_asks_to_share(teacher, folder, tmp_path, monkeypatch):
    """After `train`, such a script often goes on in rank 0 only."""
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed, "joined", None)
    assert augwise.embed(teacher, folder, tmp_path / "e.npz", quiet=True).images == 60


def test_what_gloo_prints_on_connecting_stays_out_of_standard_output(monkeypatch, capfd):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: os.write(1, b"[Gloo] Rank 0 is connected\n"))
    for name in ("get_rank", "get_world_size", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, int)
    with distributed.joined():
        os.write(1, b"the result")
    assert capfd.readouterr().out == "the result"
