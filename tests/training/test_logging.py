import sys
from pathlib import Path

import pytest
import torch
from support import QUICK, QUICK_FLAGS, new_trainer, read, refusal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import augwise
from augwise.evaluation.scores import Accuracy
from augwise.report.verdict import against_start
from augwise.storage.run import RunFolder


def test_tensorboard_and_a_callback_get_what_the_metrics_file_gets(folder, tmp_path):
    rows = []
    augwise.train(folder, tmp_path, tensorboard=True, callback=rows.append, **QUICK)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert rows == RunFolder(tmp_path).read_metrics()
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["loss"])) for row in rows
    ]


def test_tensorboard_without_its_extra_is_refused_before_any_work(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "augwise[tensorboard]" in refusal("train", folder, "--out", tmp_path / "run", *QUICK_FLAGS, "--tensorboard")
    assert not (tmp_path / "run").exists()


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
