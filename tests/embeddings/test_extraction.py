import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import new_encoder, noise_images, read, refusal

import augwise
from augwise.device import Machine
from augwise.embeddings import extraction
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.extraction import Extractor
from augwise.models.registry import as_encoder
from augwise.progress import Progress


@pytest.fixture(autouse=True)
def _batches_of_four_on_three_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extraction, "_PIXELS_PER_BATCH", 4 * 16 * 16)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def watched(encoder, count=70, machine=None):
    """An embedder, and a list that gains the thread, its cores and the images of each call of the network."""
    images = read(noise_images(count, 20, 24), 16)[0]
    embedder = Embedder.of(encoder, images, machine or Machine.choose("cpu"), Progress(quiet=True))
    calls = []
    embedder.network.register_forward_pre_hook(
        lambda _, inputs: calls.append((threading.current_thread(), torch.get_num_threads(), len(inputs[0])))
    )
    return embedder, calls


@torch.no_grad()
def one_by_one(encoder, images):
    views = [encoder.spec.framing.render(images.batch(np.array([row])), 16) for row in range(len(images))]
    return torch.cat([encoder(view) for view in views])


def test_each_core_takes_whole_batches_and_the_rows_keep_their_order():
    embedder, calls = watched(new_encoder())
    torch.testing.assert_close(embedder.features, one_by_one(new_encoder(), embedder.images), atol=1e-4, rtol=1e-4)
    threads, cores, images = zip(*calls, strict=True)
    assert len(set(threads)) == 3 and set(cores) == {1} and sum(images) == 70
    assert not any(thread.is_alive() for thread in threads)

    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert [torch.get_num_threads(), *later] == [3, 3]


def test_a_module_of_the_users_own_stays_in_the_callers_thread():
    embedder, calls = watched(as_encoder(torch.nn.Conv2d(3, 2, 16), size=16))
    assert embedder.features.shape == (70, 2)
    assert {call[:2] for call in calls} == {(threading.current_thread(), 3)}


def test_an_interruption_costs_only_the_batches_that_were_under_way(monkeypatch):
    embedder, _ = watched(new_encoder())
    advanced = []

    def advance(amount):
        advanced.append(amount)
        if sum(advanced) == 40:
            raise KeyboardInterrupt

    monkeypatch.setattr(embedder.progress, "_lines", lambda *_: advance)
    with pytest.raises(KeyboardInterrupt):
        embedder.features_of(np.arange(70))
    again, calls = watched(new_encoder())
    torch.testing.assert_close(again.features, one_by_one(new_encoder(), again.images), atol=1e-4, rtol=1e-4)
    assert sum(call[2] for call in calls) == 30


def linear(weight, bias):
    return lambda views: torch.nn.functional.linear(views.flatten(1), weight, torch.full((len(weight),), bias))


@pytest.mark.parametrize(
    ("count", "bias", "precision"), [(70, 0.0, "float16"), (70, 5000.0, "float32"), (10, 0.0, "float32")]
)
def test_half_precision_is_chosen_where_it_keeps_the_images_apart(count, bias, precision):
    """Beside a large part that all images share, what differs between them is rounded away."""
    embedder, _ = watched(new_encoder(), count)
    extractor = Extractor(linear(torch.randn(8, 3 * 16 * 16), bias), embedder.machine, stateless=True)
    assert extractor.in_half_if_harmless(embedder._views(np.arange(count))).precision == precision


def test_a_batch_that_overflows_float16_is_made_again_in_float32():
    embedder, _ = watched(new_encoder(), 8)
    views = embedder._views(np.arange(8))
    exact = Extractor(linear(torch.full((2, 3 * 16 * 16), 1000.0), 0.0), embedder.machine, stateless=True)
    assert torch.equal(replace(exact, precision="float16").whole(views), exact.whole(views))


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_saved_classifier_takes_bfloat16_whose_embeddings_are_cached_apart(
    has_bfloat16, teacher, folder, tmp_path, monkeypatch
):
    monkeypatch.undo()
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16, raising=False)
    common = {"device": "cpu", "quiet": True}

    def embeddings(**options):
        result = augwise.embed(teacher, folder, tmp_path / "e.npz", **common, **options)
        return np.load(result.out)["embeddings"], " ".join(result.notices)

    rounded, notices = embeddings(precision="bfloat16")
    exact, _ = embeddings()
    assert rounded.dtype == np.float32 and np.abs(rounded - exact).max() < 0.2
    assert np.array_equal(rounded, exact) == ("embeds in float32" in notices) == (not has_bfloat16)
    if has_bfloat16:
        fitted = augwise.predict(teacher, folder, tmp_path / "a.csv", robust="none", **common)
        later = augwise.predict(
            teacher, folder, tmp_path / "b.csv", fit=fitted.classifier, precision="bfloat16", **common
        )
        assert later.counts == {"blues": 20, "greens": 20, "reds": 20} and not later.drift.detected


def test_an_unknown_precision_and_no_devices_are_refused(teacher, folder, tmp_path):
    command = ("embed", teacher, folder, "--out", tmp_path / "e.npz")
    assert "Choose from: bfloat16, float16, float32" in refusal(*command, "--precision", "int8")
    assert "at least 1" in refusal(*command, "--devices", -1)
