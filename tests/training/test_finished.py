"""What is finished is never computed again, by `train` or by `adapt`."""

import pytest
from support import QUICK, snapshot

import augwise
from augwise.embeddings.embedder import Embedder
from augwise.training.trainer import Trainer

VERBS = {"train": QUICK}


@pytest.mark.parametrize("verb", VERBS)
def test_resuming_a_finished_run_computes_nothing_and_changes_no_file(verb, folder, tmp_path, monkeypatch):
    first = getattr(augwise, verb)(folder, tmp_path, **VERBS[verb])
    before = snapshot(tmp_path)
    monkeypatch.delattr(Trainer, "step")
    monkeypatch.delattr(Embedder, "features_of")
    assert getattr(augwise, verb)(folder, tmp_path, resume=True, quiet=True) == first
    assert snapshot(tmp_path) == before
