"""What every method must do, whatever its loss."""

import numpy as np
import pytest
import torch
from support import new_trainer, read

from augwise.methods import METHODS
from augwise.training.checkpoint import Position, load_checkpoint, save_checkpoint

every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module")
def images(folder):
    return read(folder)[0]


@every_method
@pytest.mark.slow
def test_the_loss_falls_on_one_batch_and_every_weight_learns(images, method):
    # DINO's targets are nearly uniform until its teacher has the BatchNorm statistics.
    trainer = new_trainer(images, method=method, epochs=16 if method == "dino" else 8, lr=0.02)
    before = {name: weight.clone() for name, weight in trainer.method.named_parameters()}
    batch = trainer.batch(0)
    losses = [trainer.learn(batch, step).item() for step in range(trainer.recipe.steps)]
    assert losses[-1] < losses[0] - 0.3
    assert [name for name, weight in trainer.method.named_parameters() if torch.equal(weight, before[name])] == []


@every_method
def test_chance_is_the_loss_of_projections_that_say_nothing(images, method):
    trainer = new_trainer(images, method=method, batch_size=48, head_dim=1024)
    for module in trainer.method.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, inputs, output: torch.randn_like(output))
    with torch.no_grad():
        losses = [trainer.method.loss(trainer.batch(0)).item() for _ in range(4)]
    assert np.mean(losses) == pytest.approx(trainer.method.chance(48), rel=0.06, abs=0.02)


@every_method
def test_a_checkpoint_continues_bit_for_bit(images, method, tmp_path):
    whole, resumed = (new_trainer(images, method=method) for _ in range(2))
    for step in range(whole.recipe.steps):
        if step == 2:
            save_checkpoint(tmp_path / "saved", whole, Position(step))
        whole.step(step)
    for step in range(load_checkpoint(tmp_path / "saved", resumed).steps, resumed.recipe.steps):
        resumed.step(step)
    torch.testing.assert_close(resumed.method.state_dict(), whole.method.state_dict(), atol=0, rtol=0)


@every_method
@pytest.mark.slow
def test_bfloat16_gives_about_the_float32_loss(images, method):
    exact, reduced = (new_trainer(images, method=method, precision=p).step(0) for p in ("float32", "bfloat16"))
    assert reduced.dtype == torch.float32
    assert reduced.item() == pytest.approx(exact.item(), rel=0.05, abs=0.02)
