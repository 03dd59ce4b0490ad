"""Every method and verb on a simulated accelerator, which raises at a mixed-device mistake and counts the copies."""

import json
import os
import shutil
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import noise_images
from torch import multiprocessing

import augwise
from augwise.data.pixels import PixelRange, Pixels
from augwise.device import Machine
from augwise.embeddings.extraction import Extractor, Views
from augwise.methods import METHODS
from augwise.models.framing import Framing
from augwise.training.trainer import Trainer
from augwise.views.ops import OPS

pytestmark = pytest.mark.slow

SMALL = {"policy": "standard", "batch_size": 8, "head_width": 16, "head_dim": 16, "optimizer": "sgd"}
SMALL |= {"backbone": "tiny", "size": 8, "epochs": 1, "precision": "float32", "quiet": True}
COMPARED = ["moco", "dino"]


def usual(file, **more):
    return lambda at: {"model": at.run, "data": at.data, **({"out": at.out / file} if file else {}), **more}


# Each verb's arguments, and a figure of its result.
VERBS = {
    "embed": (usual("a.npz"), lambda result: np.load(result.out)["embeddings"][:, 0].tolist()),
    "evaluate": (
        lambda at: usual(None, protocol="all", finetune_steps=1, sample=4, report=at.out / "a.html")(at),
        lambda result: [result.knn, result.linear],
    ),
    "diagnose": (
        lambda at: usual(None, sample=12, views=2, report=at.out / "a.html")(at),
        lambda result: result.alignment,
    ),
    "predict": (usual("a.csv"), lambda result: result.expected.accuracy),
    "explore": (usual("a.html"), lambda result: len(result.clusters)),
    "suggest": (usual("a.csv", count=3, labels="none"), lambda result: len(Path(result.out).read_text().splitlines())),
    "advise": (
        lambda at: {"data": at.data, "policy": ["crop", "gray"], "size": 8, "verify": 2},
        lambda result: [each.score for each in result.ranking],
    ),
    "finetune": (
        lambda at: {"model": at.teacher, "data": at.data, "out": at.out, "minutes": 1e-5, "ship": "both"},
        lambda result: result.candidates["teacher"].accuracy,
    ),
    "adapt": (
        lambda at: {"data": at.data, "out": at.out, "from_": at.teacher, "minutes": 1e-5, "student": "test_resnet"},
        lambda result: result.frozen.knn,
    ),
}


class StoppedError(Exception):
    pass


def train(counts, out, method, device="sim", resident=True, report=False, **options):
    """The loss and the counts of the second step. The report is the same code for every method, so few write it."""
    step, found = Trainer.step, {"read-backs": 0}

    def counted_step(trainer, number):
        counts.clear()
        with mock.patch.object(Pixels, "compact", autospec=True, side_effect=Pixels.compact) as gathering:
            loss = step(trainer, number)
        found.update(counts, gathers=gathering.call_count)
        found["loss"] = loss.item()
        if number == 1 and not report:
            raise StoppedError
        return loss

    options = SMALL | options
    images, folder = noise_images(2 * options["batch_size"], 8, 8), tempfile.mkdtemp(dir=out)
    memory = mock.patch.object(Machine, "activation_budget", lambda _: resident << 30)
    with mock.patch.object(Trainer, "step", counted_step), memory, suppress(StoppedError):
        augwise.train(images, folder, method=method, device=device, **options)
    return found


def own_loop(counts):
    # Beside a threshold, the least difference in rounding becomes a large one.
    policy, found = augwise.Policy.parse("+".join(name for name in OPS if name not in ("solarize", "jpeg"))), {}
    for images in (noise_images(4, 20, 30), noise_images(4, 20, 30, dtype=np.uint16)):
        on_device = torch.from_numpy(images).to("sim")
        counts.clear()
        views = policy.views(on_device, 3, 16)
        found[images.dtype.name] = [views.device.type, counts["read-backs"]]
        torch.testing.assert_close(views.cpu(), policy.views(images, 3, 16), atol=1e-4, rtol=0)
    z = torch.randn(4, 3, 5)
    assert augwise.theory.lipschitz(views, z) == pytest.approx(augwise.theory.lipschitz(views.cpu(), z))
    return found


def framed_on_both(counts):
    """The uploads of each rendering, of images in several shapes that are not sorted by them."""
    shapes, found = [(20, 30), (9, 100), (20, 30), (16, 16), (40, 12), (9, 100)], []
    framings = [Framing(0.875, squash, "bicubic") for squash in (False, True)] + [Framing(squares=(1, 3))]
    for framing, (dtype, low, high) in product(framings, [(np.uint8, 0, 255), (np.uint16, 900, 50_000)]):
        random = np.random.default_rng(0)
        images = [random.integers(np.iinfo(dtype).max, size=(*shape, 3), dtype=dtype) for shape in shapes]
        pixels = replace(Pixels.from_images(images), range=PixelRange((low, 0, low), (high,) * 3))
        counts.clear()
        views = framing.render(pixels, 16, torch.device("sim"))
        found.append(counts["uploads"])
        torch.testing.assert_close(views.cpu(), framing.render(pixels, 16), atol=1e-5, rtol=0)
    return found


def extracted_on_both(counts):
    """How many batches had been read back when each forward pass began, and the batch sizes by memory."""
    pixels, found = Pixels.from_array(noise_images(10, 20, 30)), []
    views = Views(pixels.select, np.arange(10), 16, Framing(interpolation="bicubic"))

    def network(images):
        found.append(counts["read-backs"])
        return images.mean(dim=(2, 3))

    extractor = Extractor(network, Machine.choose("sim"), stateless=True)
    counts.clear()
    with mock.patch.object(Extractor, "batch_size", return_value=3):
        outputs = extractor.whole(views)
    torch.testing.assert_close(outputs, views.render(torch.device("cpu")).mean(dim=(2, 3)))
    sizes = []
    for budget in (2e9, 8e9, 40e9):
        with mock.patch.object(Machine, "activation_budget", return_value=int(budget)):
            sizes.append(extractor.batch_size(replace(views, size=224)))
    return {"read": found, "sizes": sizes}


def verb_on_both(name, counts, out, folder, run, teacher):
    """A figure of the verb's result, from the device and from the CPU, and how many calls the device was given."""
    call, figure = VERBS[name]

    def on(device):
        places = SimpleNamespace(data=folder, run=run, teacher=teacher, out=Path(tempfile.mkdtemp(dir=out)))
        return figure(getattr(augwise, name)(**call(places), device=device, quiet=True))

    counts.clear()
    with mock.patch("augwise.advice.advisor.STAGES", (1, 2, 3)):
        return {"sim": on("sim"), "kernels": counts["kernels"], "cpu": on("cpu")}


def in_a_process_with_the_device(_, out, *inputs):
    from simulated_device import counts

    torch.set_num_threads(1)
    # Or the device would find its embeddings made.
    os.environ.update(AUGWISE_CACHE=str(out / "cache"), AUGWISE_CACHE_GB="0")
    run = partial(train, counts, out)
    checks = {method: partial(run, method, report=method == "dino") for method in METHODS}
    checks |= {f"{method} cpu": partial(run, method, device="cpu") for method in COMPARED}
    checks |= {"dino streamed": partial(run, "dino", resident=False), "moco 256": partial(run, "moco", batch_size=256)}
    checks |= {name: partial(verb_on_both, name, counts, out, *inputs) for name in VERBS}
    checks |= {"framed": partial(framed_on_both, counts), "extracted": partial(extracted_on_both, counts)}
    found = {}
    for name, check in (checks | {"own loop": partial(own_loop, counts)}).items():
        try:
            found[name] = check()
        except Exception:
            found[name] = traceback.format_exc()
    (out / "found.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def seen(tmp_path_factory, folder, trained, teacher):
    run = shutil.copytree(trained.out, (out := tmp_path_factory.mktemp("simulated")) / "run")
    multiprocessing.spawn(in_a_process_with_the_device, (out, folder, run, teacher))
    found = json.loads((out / "found.json").read_text())
    return lambda name: pytest.fail(found[name], pytrace=False) if isinstance(found[name], str) else found[name]


@pytest.mark.parametrize("method", COMPARED)
def test_train_gives_the_cpus_loss(seen, method):
    assert seen(method)["loss"] == pytest.approx(seen(f"{method} cpu")["loss"], rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_of_train_gathers_no_pixels_makes_three_copies_at_most_and_reads_nothing_back(seen, method):
    assert (seen(method)["gathers"], seen(method)["read-backs"]) == (0, 0) and 0 < seen(method)["uploads"] <= 3


def test_pixels_that_do_not_fit_travel_with_the_plan_and_give_the_same_loss(seen):
    streamed = seen("dino streamed")
    assert streamed["gathers"] > 0 and streamed["uploads"] <= 3 and streamed["loss"] == seen("dino")["loss"]


def test_moco_makes_at_most_twice_simclrs_calls_however_many_splits_it_has(seen):
    assert max(seen("moco")["kernels"], seen("moco 256")["kernels"]) <= 2 * seen("simclr")["kernels"]


def test_a_policy_makes_views_on_the_images_device(seen):
    assert seen("own loop") == {"uint8": ["sim", 0], "uint16": ["sim", 0]}


def test_a_batch_is_resized_on_the_device_after_one_copy(seen):
    assert seen("framed") == [1] * 6


def test_a_batch_is_read_back_after_the_next_has_begun_and_grows_with_the_memory(seen):
    assert seen("extracted") == {"read": [0, 0, 1, 2], "sizes": [62, 159, 256]}


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_works_on_the_device_and_gives_the_cpus_result(seen, verb):
    assert seen(verb)["kernels"] > 0 and seen(verb)["sim"] == pytest.approx(seen(verb)["cpu"], abs=0.01)
