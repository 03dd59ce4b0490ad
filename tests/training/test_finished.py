"""What is finished is never computed again, by `train` or by `adapt`, whatever has changed about the machine."""

import pytest
import torch
from support import QUICK, snapshot

import augwise
from augwise.embeddings.embedder import Embedder
from augwise.training.trainer import Trainer

ADAPT = {"minutes": 0.002, "method": "simclr", "quiet": True, "device": "cpu"}
RUNS = {
    "train": (augwise.train, QUICK),
    "adapt": (augwise.adapt, ADAPT),
    "adapt with a student": (augwise.adapt, ADAPT | {"student": "test_resnet"}),
}
pytestmark = pytest.mark.usefixtures("default_teacher")


@pytest.fixture
def elsewhere(monkeypatch, tmp_path_factory):
    """Call it to go on with more threads, an empty cache, and no way to train."""

    def move():
        torch.set_num_threads(2)
        monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.delattr(Trainer, "step")

    yield move
    torch.set_num_threads(1)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_result_and_changes_no_file(name, folder, tmp_path, monkeypatch, elsewhere):
    verb, options = RUNS[name]
    first = verb(folder, tmp_path, **options)
    before = snapshot(tmp_path)
    elsewhere()
    monkeypatch.delattr(Embedder, "features_of")
    assert verb(folder, tmp_path, resume=True, quiet=True) == first
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_stopped_before_its_report_saves_no_encoder_again(name, folder, tmp_path, monkeypatch, elsewhere):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def encoders():
        files = [file for file in tmp_path.glob("*.safetensors") if file.stem != "checkpoint"]
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}

    verb, options = RUNS[name]
    with monkeypatch.context() as patch:
        patch.setattr("augwise.runs.job.embedding_figures", interrupt)
        patch.setattr("augwise.report.adaptation.embedding_figures", interrupt)
        with pytest.raises(KeyboardInterrupt):
            verb(folder, tmp_path, **options)
    before = encoders()
    elsewhere()
    verb(folder, tmp_path, resume=True, quiet=True)
    assert before and encoders() == before and (tmp_path / "report.html").exists()
