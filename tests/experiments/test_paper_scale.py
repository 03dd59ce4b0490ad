"""The published recipes build and take a step, at a batch and a view size that a CPU can hold."""

import pytest
import torch
from support import noise_images

import augwise
from augwise.experiments.design import SCALES, SUPERVISED
from augwise.experiments.reproduce import EXPERIMENTS
from augwise.experiments.results import Measured, judge
from augwise.experiments.runner import supervised_trainer
from augwise.models.registry import save_encoder
from augwise.progress import Progress
from augwise.runs.setup import new_start
from augwise.training.options import read_options
from augwise.training.trainer import Trainer

DESIGNS = {
    name: build(SCALES["paper"])
    for name, (build, _) in EXPERIMENTS.items()
    if name not in ("adapt-methods", "finetune-views")
}
# One run stands for those that differ only in these, which the test sets itself, or in their data.
ALIKE = {"epochs": 1, "batch_size": 2}
RUNS = {
    (str(sorted((run.options | ALIKE).items())), bool(run.init)): run
    for design in DESIGNS.values()
    for run in design.runs()
}


@pytest.fixture(scope="module")
def data():
    images = noise_images(8, 32, 32)
    return {"train_images": images[:2], "train_labels": [0, 1], "test_images": images[2:4], "test_labels": [0, 1]}


def start(run, data, **more):
    options = run.but(epochs=1, batch_size=2, view_sizes=32, device="cpu", **more).options
    method = None if options["method"] == SUPERVISED else options["method"]
    return new_start(data, read_options(None, options | {"method": method}), Progress(quiet=True))


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS.values(), ids=[run.name(0) for run in RUNS.values()])
def test_a_run_takes_a_step(run, data, tmp_path):
    init = None
    if run.init:
        save_encoder(start(run.init, data).encoder, init := tmp_path / "start.safetensors")
    begun = start(run, data, init=init)
    if run.options["method"] == SUPERVISED:
        trainer = supervised_trainer(begun)
    else:
        trainer = Trainer(begun.encoder, begun.images, begun.record.recipe, begun.machine)
    before = [parameter.clone() for parameter in trainer.method.projector.parameters()]
    assert trainer.step(0).isfinite()
    assert not all(map(torch.equal, before, trainer.method.projector.parameters()))
    spec = begun.encoder.spec
    assert (spec.size, spec.small_stem) in ((32, spec.backbone != "plain"), (224, False))


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_every_run_has_valid_options(name, data):
    for run in DESIGNS[name].runs():
        assert start(run, data, backbone="tiny", size=8).record.recipe.steps == 1


@pytest.mark.parametrize("name", DESIGNS)
def test_the_published_figures_bear_out_each_claim_that_they_cover(name):
    """A check on the copied figures, and on which way round the claims are."""
    for claim in DESIGNS[name].claims:
        if all(cell.published for cell in claim.cells()):
            assert judge(claim, lambda cell: Measured([cell.published], 0)).verdict == "holds", claim.text
        else:
            assert name == "concentration" or claim.text.startswith("Added")


def test_the_gpu_scale_is_three_runs_of_the_papers_recipe(tmp_path):
    commands = [run.command for run in augwise.reproduce("arcl-shift", scale="gpu", out=tmp_path, dry_run=True).runs]
    recipe = ("--backbone resnet18", "--batch-size 256", "--optimizer sgd", "--lr 0.06", "--policy concentration")
    assert all(flag in command for command in commands for flag in recipe)
    assert sorted(("--method arcl" in each, "--epochs 200" in each) for each in commands) == [(0, 0), (0, 1), (1, 0)]
    with pytest.raises(augwise.InputError, match="arcl-shift alone"):
        augwise.reproduce("richness", scale="gpu", out=tmp_path, dry_run=True)
