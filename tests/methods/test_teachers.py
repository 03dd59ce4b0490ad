"""BYOL and DINO: their teacher, and DINO's views of two sizes."""

import numpy as np
import pytest
import torch
from lightly import loss as lightly
from support import new_encoder, new_trainer, read

from augwise.training.recipe import _local_size


@pytest.fixture(scope="module")
def images(folder):
    return read(folder)[0]


def test_the_teacher_stays_in_evaluation_mode_and_follows_weights_and_statistics(images):
    trainer = new_trainer(images, method="byol", momentum=0.75)
    method = trainer.method.train()
    assert not any(layer.training for layer in method.teacher.modules())
    before = {name: tensor.clone() for name, tensor in method.teacher.state_dict().items()}
    trainer.step(0)
    student, teacher = method.network.state_dict(), method.teacher.state_dict()
    moved = [name for name in before if student[name].is_floating_point() and not student[name].equal(before[name])]
    assert {"weight", "running_mean", "running_var"} <= {name.rpartition(".")[2] for name in moved}
    for name in moved:
        torch.testing.assert_close(teacher[name], 0.75 * before[name] + 0.25 * student[name])
    views = trainer.batch(1).views
    alone, together = method.teacher(views[:2, 0]), method.teacher(views.flatten(0, 1)).unflatten(0, (-1, 2))
    torch.testing.assert_close(alone, together[:2, 0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(method.targets(views), together - together.mean(dim=(0, 1)), atol=1e-4, rtol=1e-4)


def test_byol_matches_lightlys_loss(images):
    trainer = new_trainer(images, method="byol", momentum=0.99)
    trainer.step(0)
    method, batch, cosine = trainer.method.eval(), trainer.batch(1), lightly.NegativeCosineSimilarity()
    predictions = [method.predictor(method.network(view)) for view in batch.views.unbind(1)]
    targets = [method.teacher(view) for view in batch.views.unbind(1)]
    expected = 2 + cosine(predictions[0], targets[1]) + cosine(predictions[1], targets[0])
    torch.testing.assert_close(method.loss(batch), expected, atol=1e-4, rtol=0)


def test_dino_matches_lightlys_loss_and_centre_over_several_steps(images):
    trainer = new_trainer(images, method="dino", local_views=3, momentum=0.99)
    method, criterion = trainer.method.eval(), lightly.DINOLoss(512, teacher_temp=0.04)
    for step in range(3):
        batch = trainer.batch(step)
        large, small = batch.views.unbind(1), batch.local_views.unbind(1)
        expected = criterion(list(map(method.teacher, large)), list(map(method.network, large + small)))
        torch.testing.assert_close(trainer.learn(batch, step), expected.detach(), atol=1e-3, rtol=0)
    torch.testing.assert_close(method.centre, criterion.center.flatten(), atol=1e-5, rtol=0)


def test_local_views_are_smaller_and_show_less_of_the_image():
    ramp = np.broadcast_to(np.linspace(0, 255, 64).astype(np.uint8)[None, :, None, None], (16, 64, 64, 3))
    batch = new_trainer(read(ramp.copy())[0], method="dino", local_views=3, policy="crop(scale=0.2)").batch(0)
    assert batch.views.shape == (16, 2, 3, 16, 16) and batch.local_views.shape == (16, 3, 3, 8, 8)
    large, small = (
        (views.amax(dim=(2, 3, 4)) - views.amin(dim=(2, 3, 4))) for views in (batch.views, batch.local_views)
    )
    assert small.max() < (0.4 * 4 / 3) ** 0.5 < large.max() and small.mean() < 0.7 * large.mean()


def test_a_transformers_local_views_are_whole_patches(images):
    assert _local_size(new_encoder("test_vit", size=160), 160) == 80
    trainer = new_trainer(images, method="dino", backbone="test_vit", view_sizes=32, head_width=16, head_dim=16)
    assert trainer.batch(0).local_views.shape[-1] == 16 and trainer.step(0).isfinite()
