"""Replayed steps equal ordinary ones. On a CPU a recording of torch's calls stands in for the CUDA graph."""

import pytest
import torch
from support import QUICK, new_trainer, read
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import augwise
from augwise.classifiers.targets import CLASSES
from augwise.device import Machine
from augwise.methods import METHODS, SimCLR
from augwise.methods.supervised import TwoViews
from augwise.training.checkpoint import Position, load_checkpoint, save_checkpoint
from augwise.training.replay import STEPS_TO_SETTLE
from augwise.training.trainer import Trainer

STEPS = STEPS_TO_SETTLE + 3
SMALL = {"batch_size": 8, "view_sizes": (8,), "head_width": 16, "head_dim": 16, "backbone": "plain"}
ON_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


class Recording(TorchDispatchMode):
    """As a graph does, it repeats the same calls on the same memory, with every Python value as it was."""

    def __init__(self, device):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in function.tags or torch.Tag.dynamic_output_shape in function.tags:
            indexed_by_numbers = function is torch.ops.aten.index.Tensor and all(
                each is None or each.dtype == torch.int64 for each in args[1]
            )
            if not indexed_by_numbers:
                raise RuntimeError(f"{function} reads back from the device")
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        outputs = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.calls.append((function, inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)))
        return outputs

    def capture(self, work):
        with self:
            return work()

    @torch.no_grad()
    def replay(self):
        for function, (args, kwargs), outputs in self.calls:
            for kept, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                if kept is not None and kept is not new:
                    kept.copy_(new)


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr("augwise.training.replay.CudaGraph", Recording)
    monkeypatch.setattr(Machine, "replays", True)


@pytest.fixture(scope="module")
def images(folder):
    return read(folder)[0]


def losses_of(trainer, steps=range(STEPS)):
    return torch.stack([trainer.step(step) for step in steps])


def without_replays(trainer):
    trainer.replay.failure = "not wanted"
    return trainer


@pytest.mark.parametrize(
    ("method", "optimizer"), [*((name, "sgd") for name in METHODS), ("simclr", "muon"), ("simclr", "adamw")]
)
def test_replays_on_later_batches_train_exactly_as_ordinary_steps_do(method, optimizer, images, recorded):
    options = SMALL | {"method": method, "optimizer": optimizer} | ({"backbone": "tiny"} if "++" in method else {})
    replayed = new_trainer(images, **options)
    ordinary = Trainer(new_trainer(images, **options).method, images, replayed.recipe, replayed.machine)
    ordinary.method.load_state_dict(replayed.method.state_dict())
    assert torch.equal(losses_of(replayed), losses_of(without_replays(ordinary)))
    assert (replayed.replay.failure, replayed.replay.replayed) == (None, 3)
    torch.testing.assert_close(replayed.method.state_dict(), ordinary.method.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(replayed.outputs, ordinary.outputs, atol=0, rtol=0)


def student_trainer(images, worst=True, **options):
    torch.manual_seed(0)
    usual = new_trainer(images, **SMALL, optimizer="adamw", **options)
    encoder, marks = usual.method.encoder, torch.eye(3)[images.target.codes]
    method = TwoViews(encoder, torch.nn.Linear(encoder.dim, 3), marks, CLASSES.loss, worst)
    recipe = usual.recipe.model_copy(update={"head_lr": 0.01, "first_lr_share": 0.1})
    return Trainer(method, images, recipe, usual.machine)


def test_a_student_is_replayed_though_its_worst_view_differs_from_batch_to_batch(images, recorded):
    replayed = student_trainer(images)
    assert torch.equal(losses_of(replayed), losses_of(without_replays(student_trainer(images))))
    assert (replayed.replay.failure, replayed.replay.replayed) == (None, 3)


@pytest.mark.parametrize("worst", [True, False])
def test_a_students_loss_is_of_each_images_worse_view_or_of_both(worst, images):
    trainer = student_trainer(images, worst)
    method, batch = trainer.method.eval(), trainer.batch(0)
    codes = torch.from_numpy(images.target.codes)[batch.ids]
    by_view = torch.stack(
        [cross_entropy(method.network(batch.views[:, view]), codes, reduction="none") for view in (0, 1)]
    )
    torch.testing.assert_close(method.loss(batch), (by_view.amax(dim=0) if worst else by_view).mean())


@ON_CUDA
def test_a_student_is_replayed_on_cuda(images):
    trainer = student_trainer(images, device="cuda", precision="bfloat16")
    assert losses_of(trainer).isfinite().all() and trainer.replay.failure is None and trainer.replay.replayed


def test_a_run_resumes_exactly_across_new_view_sizes_and_unfrozen_weights(images, recorded, tmp_path):
    def trainer():
        start = new_trainer(images, **SMALL, method="moco", optimizer="adamw")
        phases = {"steps": 24, "view_sizes": (8, 12), "frozen_share": 0.27}
        return Trainer(start.method, images, start.recipe.model_copy(update=phases), start.machine)

    whole, resumed = trainer(), trainer()
    losses_of(whole, range(19))
    save_checkpoint(tmp_path / "saved", whole, Position(19))
    losses_of(resumed, range(STEPS_TO_SETTLE + 1))  # its graph is then of other tensors
    load_checkpoint(tmp_path / "saved", resumed)
    assert torch.equal(losses_of(whole, range(19, 24)), losses_of(resumed, range(19, 24)))
    assert (whole.replay.failure, whole.replay.replayed) == (None, 1 + 1 + 7)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda batch, loss: float(batch.plan.rows("crop")["height"].sum()), "differed from an ordinary step"),
        (lambda batch, loss: 1 / loss.item(), "reads back"),
    ],
)
@pytest.mark.slow
def test_a_loss_that_reads_from_python_trains_without_the_graph_and_says_so(
    factor, cause, folder, recorded, monkeypatch, tmp_path
):
    usual = SimCLR.loss
    monkeypatch.setattr(SimCLR, "loss", lambda self, batch: (loss := usual(self, batch)) * factor(batch, loss) / 100)
    options = QUICK | SMALL
    result = augwise.train(folder, tmp_path / "tried", **options)
    assert any("without a CUDA graph" in notice and cause in notice for notice in result.notices)
    monkeypatch.setattr("augwise.training.replay._ORDINARY_STEPS", 1000)
    assert augwise.train(folder, tmp_path / "ordinary", **options).loss == result.loss


@ON_CUDA
@pytest.mark.parametrize("optimizer", ["sgd", "muon", "adamw"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_replayed_on_cuda(method, optimizer, images):
    options = {"method": method, "optimizer": optimizer, "device": "cuda", "view_sizes": (16,), "epochs": 4}
    trainer = new_trainer(images, **options)
    assert losses_of(trainer).isfinite().all()
    assert (trainer.replay.failure, trainer.replay.replayed) == (None, 3)


def test_views_that_are_made_for_several_steps_at_once_are_each_steps_own(images):
    trainer = new_trainer(images, **SMALL | {"view_sizes": (8, 12)}, method="dino", epochs=4)
    alone = [trainer.batch(step) for step in range(trainer.recipe.steps)]
    trainer.loader._resident = torch.zeros(0)  # as on an accelerator. The CPU's renderer does not read it
    assert len(trainer.loader._steps_with(3)) > 5
    for step in range(3, trainer.recipe.steps):
        batch = trainer.loader.take(step)
        assert all(
            torch.equal(getattr(batch, name), getattr(alone[step], name)) for name in ("views", "ids", "local_views")
        )
