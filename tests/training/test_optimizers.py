import numpy as np
import pytest
import torch
from support import new_trainer, read
from torch import nn

from augwise.progress import Progress
from augwise.runs.setup import new_start
from augwise.training.checkpoint import Position, load_checkpoint, save_checkpoint
from augwise.training.optimizers import build_optimizers, lr_factor, orthogonalise
from augwise.training.options import OPTIMIZERS, Options


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    core = left.T @ orthogonalise((left * values @ right)[None])[0] @ right.T
    torch.testing.assert_close(core, core.diagonal().diag(), atol=1e-4, rtol=0)
    assert core.diagonal().min() > 0.6 and core.diagonal().max() < 1.25


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_weight_matrices_decay(name):
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = [parameter.clone() for parameter in network.parameters()]
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in build_optimizers(name, network, lr=0.1, weight_decay=0.5):
        optimizer.step()
    assert network[0].weight.norm() < before[0].norm()
    torch.testing.assert_close(list(network.parameters())[1:], before[1:])


def test_the_rate_falls_evenly_towards_the_input():
    network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(12)))
    (optimizer,) = build_optimizers("adamw", network, lr=1.0, weight_decay=0, first_lr_share=0.8**11)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    for depth, layer in enumerate(network):
        assert rates[layer.weight] == rates[layer.bias] == pytest.approx(0.8 ** (11 - depth))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimiser_learns_and_resumes_exactly(folder, name, tmp_path):
    whole, resumed = (new_trainer(read(folder)[0], optimizer=name, epochs=5) for _ in range(2))
    batch, losses = whole.batch(0), []
    for step in range(15):
        if step == 12:
            save_checkpoint(tmp_path / "saved", whole, Position(step))
        losses.append(whole.learn(batch, step))
    for step in range(load_checkpoint(tmp_path / "saved", resumed).steps, 15):
        resumed.learn(batch, step)
    assert losses[-1] < losses[0]
    torch.testing.assert_close(resumed.method.state_dict(), whole.method.state_dict(), atol=0, rtol=0)


def test_the_rate_warms_up_then_falls_and_no_step_is_wasted():
    rates = np.array([lr_factor(step, 200) for step in range(200)])
    assert (np.diff(rates[:10]) > 0).all() and rates[9] == 1 and (np.diff(rates[9:]) < 0).all()
    assert 0 < rates[-1] < 1e-3
    assert lr_factor(0, 1) == 1


def test_the_rate_drops_as_torchs_milestones_do(folder):
    trainer = new_trainer(read(folder)[0], optimizer="sgd", lr=1, schedule="drops", epochs=5)
    reference = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    milestones = torch.optim.lr_scheduler.MultiStepLR(reference, [9, 12])
    for step in range(15):
        trainer.step(step)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(reference.param_groups[0]["lr"])
        reference.step()
        milestones.step()


def test_a_resnet_on_small_images_gets_muons_recipe_unless_an_optimiser_is_named(folder):
    def recipe(**options):
        options = Options(backbone="resnet10t", size=32, policy="standard", batch_size=8, device="cpu", **options)
        found = new_start(folder, options, Progress(quiet=True)).record.recipe
        return found.optimizer, found.method_settings["temperature"], found.view_sizes

    assert recipe() == ("muon", 0.2, (20, 24, 32))
    assert recipe(optimizer="sgd") == ("sgd", 0.5, (32,))
