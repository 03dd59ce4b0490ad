from pathlib import Path

import pytest
import timm
import torch
from support import QUICK, new_trainer, read

import augwise
from augwise.evaluation.scores import Accuracy
from augwise.models.registry import as_encoder
from augwise.models.statistics import untrained_encoder
from augwise.report.verdict import against_start
from augwise.training.trainer import Trainer


def test_a_run_from_weights_is_measured_before_and_after(folder, trained, tmp_path):
    result = augwise.train(folder, tmp_path, init=trained.out, **QUICK)
    assert (result.before.knn, result.before.linear) == (trained.knn, trained.linear)
    assert "starting weights" in Path(result.report).read_text()
    scores = result.columns["label"].model_copy(update={"knn": 0.5, "linear": 0.6})
    sentence, worse = against_start(scores, Accuracy(knn=0.9, linear=0.6))
    assert (
        worse
        and "worse: from 90.0% to 50.0%" in sentence
        and not against_start(scores, Accuracy(knn=0.4, linear=0.6))[1]
    )


def test_pretrained_weights_wait_for_the_new_head(folder):
    trainer = new_trainer(read(folder)[0], init="timm:any", epochs=7)
    weight, moved = next(trainer.method.encoder.parameters()), []
    for step in range(3):
        before = weight.clone()
        trainer.step(step)
        moved.append(not torch.equal(before, weight))
    assert moved == [False, False, True] and trainer.recipe.lr == 0.01


def test_pretrained_weights_keep_their_batch_norm_statistics(folder, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, False, **options))
    augwise.train(folder, tmp_path, init="timm:test_resnet.r160_in1k", method="moco", **QUICK)
    start, end = (augwise.load(model) for model in ("timm:test_resnet.r160_in1k", tmp_path))
    torch.testing.assert_close(dict(end.named_buffers()), dict(start.named_buffers()), atol=0, rtol=0)
    assert not torch.equal(next(end.parameters()), next(start.parameters()))
    assert not untrained_encoder(end.spec, read(folder)[0]).spec.fixed_statistics


def half_frozen():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3), torch.nn.AdaptiveAvgPool2d(1))
    network[0].requires_grad_(False)
    return network


def changed(encoder, network):
    return [not torch.equal(*pair) for pair in zip(encoder.parameters(), network.parameters(), strict=True)]


def test_frozen_parameters_stay_frozen_after_the_wait_for_the_head(folder):
    images, usual = read(folder)[0], new_trainer(read(folder)[0], optimizer="adamw")
    encoder = as_encoder(network := half_frozen(), size=16)
    trainer = Trainer(encoder, images, usual.recipe.model_copy(update={"frozen_share": 0.5}), usual.machine)
    for step in range(trainer.recipe.steps):
        trainer.step(step)
    assert changed(encoder, network) == [False, False, True, True]


def test_frozen_parameters_stay_frozen_in_fine_tuning(folder, monkeypatch):
    tuned, network = [], half_frozen()
    monkeypatch.setattr("augwise.evaluation.finetune.measure_batch_norm", lambda encoder, *_: tuned.append(encoder))
    augwise.evaluate(network, folder, protocol="finetune", finetune_steps=3, size=16, quiet=True)
    # On balanced classes the last bias has next to no gradient.
    assert changed(tuned[-1], network)[:3] == [False, False, True]


def test_frozen_parameters_stay_frozen_when_a_run_resumes(folder, trained, tmp_path):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    encoder = augwise.load(trained.out)
    encoder.backbone.early.requires_grad_(False)
    with pytest.raises(KeyboardInterrupt):
        augwise.train(folder, tmp_path, init=encoder, callback=stop, checkpoint_seconds=0, **QUICK)
    result = augwise.train(folder, tmp_path, init=encoder, resume=True, **QUICK)
    assert changed(augwise.load(result.out), encoder) == [each.requires_grad for each in encoder.parameters()]
