"""Training on a simulated accelerator, which raises at a mixed-device mistake and counts what a real one waits for."""

import json
import traceback
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from support import new_trainer, noise_images, read
from torch import multiprocessing

import augwise
from augwise.data.pixels import Pixels
from augwise.device import Machine
from augwise.methods import METHODS
from augwise.views.ops import OPS

SMALL = {"policy": "standard", "batch_size": 8, "head_width": 16, "head_dim": 16, "optimizer": "sgd"}


class StoppedError(Exception):
    pass


def train(method, counts, out):
    """The losses on both devices, and the counts of one step. The report is the same code for all, so one writes it."""

    def losses(device):
        def note(row):
            rows.append(row["loss"])
            if row["step"] == 2 and (method, device) != ("dino", "sim"):
                raise StoppedError

        rows, options = [], SMALL | {"size": 8, "epochs": 1, "precision": "float32", "backbone": "tiny", "quiet": True}
        with suppress(StoppedError):
            augwise.train(
                noise_images(16), out / method / device, method=method, device=device, callback=note, **options
            )
        return rows

    return {"sim": losses("sim"), "cpu": losses("cpu")} | one_step(method, counts)


def one_step(method, counts, resident=True, **options):
    with mock.patch.object(Machine, "keeps_pixels", lambda *_: resident):
        trainer = new_trainer(read(noise_images(256, 16, 16))[0], method=method, device="sim", **SMALL | options)
    trainer.step(0)
    counts.clear()
    with mock.patch.object(Pixels, "compact", autospec=True, side_effect=Pixels.compact) as gathering:
        loss = trainer.step(1)
    return {"read-backs": 0, **counts, "gathers": gathering.call_count, "loss": loss.item()}


def own_loop(counts):
    policy, found = augwise.Policy.parse("+".join(OPS).replace("+solarize", "")), {}
    for images in (noise_images(4, 20, 30), noise_images(4, 20, 30, dtype=np.uint16)):
        on_device = torch.from_numpy(images).to("sim")
        counts.clear()
        with torch.autocast("sim", torch.bfloat16):
            views = policy.views(on_device, 3, 16)
        found[images.dtype.name] = [views.device.type, counts["read-backs"]]
        torch.testing.assert_close(views.cpu(), policy.views(images, 3, 16), atol=1e-4, rtol=0)
    z = torch.randn(4, 3, 5)
    assert augwise.theory.lipschitz(views, z) == pytest.approx(augwise.theory.lipschitz(views.cpu(), z))
    return found


def in_a_process_with_the_device(_, out):
    from simulated_device import counts

    checks = {method: partial(train, method, counts, out) for method in METHODS}
    checks |= {f"{name} streamed": partial(one_step, name, counts, resident=False) for name in ("simclr", "dino")}
    checks |= {
        f"{name} large": partial(one_step, name, counts, batch_size=256, view_sizes=8) for name in ("simclr", "moco")
    }
    found = {}
    for name, check in (checks | {"own loop": partial(own_loop, counts)}).items():
        try:
            found[name] = check()
        except Exception:
            found[name] = traceback.format_exc()
    (out / "found.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    multiprocessing.spawn(in_a_process_with_the_device, (out := tmp_path_factory.mktemp("simulated"),))
    found = json.loads((out / "found.json").read_text())
    return lambda name: pytest.fail(found[name], pytrace=False) if isinstance(found[name], str) else found[name]


@pytest.mark.parametrize("method", METHODS)
def test_train_gives_the_cpus_losses(seen, method):
    assert len(seen(method)["sim"]) == 2 and seen(method)["sim"] == pytest.approx(
        seen(method)["cpu"], rel=0.01, abs=1e-3
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_step_gathers_no_pixels_makes_three_copies_at_most_and_reads_nothing_back(seen, method):
    assert (seen(method)["gathers"], seen(method)["read-backs"]) == (0, 0) and 0 < seen(method)["uploads"] <= 3


@pytest.mark.parametrize("method", ["simclr", "dino"])
def test_pixels_that_do_not_fit_travel_with_the_plan_and_give_the_same_loss(seen, method):
    streamed = seen(f"{method} streamed")
    assert streamed["gathers"] > 0 and streamed["uploads"] <= 3 and streamed["loss"] == seen(method)["loss"]


def test_moco_makes_at_most_twice_simclrs_calls(seen):
    assert seen("moco large")["kernels"] <= 2 * seen("simclr large")["kernels"]


def test_a_policy_makes_views_on_the_images_device_under_autocast(seen):
    assert seen("own loop") == {"uint8": ["sim", 0], "uint16": ["sim", 0]}
