import sys

import pytest
from support import QUICK, QUICK_FLAGS, refusal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import augwise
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
