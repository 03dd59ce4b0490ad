import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import QUICK, new_trainer, noise_images, read, without_batch_norm

import augwise
from augwise.device import Machine
from augwise.methods import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_micro_batches_give_the_whole_batchs_gradients(folder, method):
    def gradients(micro_batch):
        trainer, sizes = without_batch_norm(new_trainer(read(folder)[0], method=method)), []
        trainer.method.micro_batch = micro_batch
        trainer.method.encoder.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
        trainer.differentiate(batch := trainer.batch(0))
        flat = torch.cat([p.grad.flatten() for p in trainer.method.parameters() if p.requires_grad])
        return flat, max(sizes) / batch.views.shape[1]

    (whole, _), (parted, most) = gradients(None), gradients(3)
    assert (parted - whole).norm() < 2e-3 * whole.norm() and most <= 3


def test_the_option_reaches_the_method_and_may_change_on_resuming(folder, tmp_path):
    trainer = new_trainer(read(folder)[0])
    assert (
        type(trainer)(
            trainer.method.encoder, trainer.images, trainer.recipe, replace(trainer.machine, micro_batch=4)
        ).method.micro_batch
        == 4
    )

    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        augwise.train(folder, tmp_path, callback=stop, checkpoint_seconds=0, **QUICK)
    result = augwise.train(folder, tmp_path, resume=True, micro_batch=4, quiet=True)
    assert "4 images at a time" in " ".join(result.notices) and 0 < result.data_wait < 1


def test_native_crops_are_the_files_own_pixels(tmp_path, trained):
    images = noise_images(12, 40, 56)
    for image, views in zip(images, augwise.Policy.parse("crop(side=8)").views(images, 3, 8), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8), axis=(0, 1)).reshape(-1, 192)
        assert all((windows == (view * 255).round().flatten().numpy()).all(axis=1).any() for view in views)
    result = augwise.train(images, tmp_path, native_crops=16, init=trained.out, **QUICK | {"size": None})
    assert result.policy.startswith("crop(side=16)+flip") and result.size == 40
    assert augwise.load(tmp_path).spec.stored_side > 10_000
    assert augwise.diagnose(tmp_path, images, quiet=True).sample.pixel_size == 16


@pytest.mark.parametrize("ahead", [False, True])
def test_the_loader_makes_each_batch_once_and_later_ones_in_the_background_if_that_pays(folder, monkeypatch, ahead):
    monkeypatch.setattr(Machine, "prefetches", lambda *_: ahead)
    loader, made = new_trainer(read(folder)[0]).loader, []

    def make(steps):
        made.extend((step, threading.current_thread().name != "MainThread") for step in steps)
        return {step: step for step in steps}

    loader._make_together = make
    assert [loader.take(step) for step in (3, 4, 5)] == [3, 4, 5]
    assert made == [(3, False), (4, ahead), (5, ahead)]


def test_running_out_of_memory_after_training_names_a_remedy(folder, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("augwise.runs.job.measure_statistics", exhausted)
    with pytest.raises(augwise.AugwiseError, match=r"16 px do not fit.*--device cpu"):
        augwise.train(folder, tmp_path, **QUICK)
