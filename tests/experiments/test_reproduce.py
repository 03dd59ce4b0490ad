import filecmp
import html
import json
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from support import cli, cli_json, refusal, shrink_experiments, write_classes, write_copies

import augwise
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.experiments.datasets import DataSets
from augwise.experiments.design import SCALES
from augwise.experiments.measures import Concatenated, projecting
from augwise.experiments.reproduce import EXPERIMENTS
from augwise.models.registry import as_encoder
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.storage.run import RunFolder
from augwise.storage.tensors import read_tensors
from augwise.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    shrink_experiments(monkeypatch)
    monkeypatch.setattr("augwise.experiments.arcl._CPU_FINE_TUNING", (1, 0.05))
    monkeypatch.chdir(tmp_path)
    write_copies(Path("copies"))


def reproduce(name, **options):
    return augwise.reproduce(name, **{"data": "copies", "seeds": 1, "device": "cpu", "quiet": True} | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name not in ("adapt-methods", "finetune-views")])
def test_an_experiment_fills_its_tables_judges_its_claims_and_draws_its_figures(name, monkeypatch):
    monkeypatch.setattr("augwise.experiments.concentration._METHODS", {"SimCLR": "simclr"})
    result = cli_json("reproduce", name, "--data", "copies", "--seeds", 1, "--device", "cpu")
    entries = [
        entry for table in result["results"]["tables"] for row in table["rows"].values() for entry in row.values()
    ]
    most = 4 if name in ("arcl-length", "arcl-controls") else 1  # a worst pair may be further apart than two images
    assert entries and all(0 <= entry["ours"] <= most and entry["seeds"] == [entry["ours"]] for entry in entries)
    assert any("published" in entry for entry in entries) == (name not in ("concentration", "arcl-controls"))
    stored, *figures = result["files"]
    assert json.loads(Path(stored).read_text())["version"] == 1
    assert len(figures) == 1 + (name in ("richness", "looc-transfer")) and all(
        Image.open(f).width > 300 for f in figures
    )
    page = html.unescape(Path(result["report"]).read_text())
    assert result["results"]["claims"] and all(claim["claim"] in page for claim in result["results"]["claims"])


@pytest.mark.slow
def test_the_methods_adapt_a_pretrained_model_for_equal_work(default_teacher, monkeypatch):
    monkeypatch.setattr("augwise.experiments.adapting.LABELS", 24)
    monkeypatch.setattr("augwise.adaptation.plan._SPEEDS", {"cpu": 4e8})
    for seed, place in enumerate(("blood/train", "blood/test", "other-labs/bccd", "other-labs/jtsc")):
        write_classes(Path("copies", place), seed=seed)
    result = reproduce("adapt-methods")
    (table,) = result.results.tables
    assert list(table.rows) == ["no training", "SimCLR", "ArCL", "AAL", "LooC"] and len(table.columns) == 4
    assert len(result.results.claims) == 7
    planned = reproduce("adapt-methods", dry_run=True).runs
    steps = [cli_json(*shlex.split(run.command)[1:])["steps"] for run in planned]
    assert all(run.done for run in planned) and steps[0] == 0 and steps[2] == steps[3] == steps[1] // 2 > 0


@pytest.mark.slow
def test_the_worst_view_and_the_mean_train_a_student_for_equal_work(default_teacher, monkeypatch):
    monkeypatch.setattr("augwise.experiments.adapting.LABELS", 30)
    monkeypatch.setattr("augwise.experiments.finetuning.STUDENT", "test_convnext")
    monkeypatch.setattr("augwise.experiments.finetuning.TEACHER_SIZE", 28)
    monkeypatch.setattr("augwise.adaptation.plan._SPEEDS", {"cpu": 3e9})
    for seed, place in enumerate(("blood/train", "blood/test", "other-labs/bccd", "other-labs/jtsc")):
        write_classes(Path("copies", place), count=20 if seed else 40, seed=seed)
    (table,) = reproduce("finetune-views").results.tables
    assert len(table.columns) == 3 and all(row["clean"].ours > 0.9 for row in table.rows.values())
    planned = reproduce("finetune-views", dry_run=True).runs
    worst, mean = (cli_json(*shlex.split(run.command)[1:])["plan"]["recipe"]["steps"] for run in planned)
    assert all(run.done for run in planned) and worst / mean == pytest.approx(6 / 5, abs=0.1)


@pytest.mark.slow
def test_a_stopped_experiment_goes_on_to_the_same_result_and_its_runs_are_ordinary(monkeypatch):
    whole, step, steps = reproduce("looc-rotation", out="whole"), Trainer.step, []

    def counted(trainer, number):
        steps.append(number)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        reproduce("looc-rotation")
    planned = reproduce("looc-rotation", dry_run=True).runs
    assert [run.done for run in planned] == [True, True, False, False, False]
    shutil.rmtree("copies")
    assert reproduce("looc-rotation", data=None).results == whole.results and len(steps) == 8 + 9
    assert reproduce("looc-rotation", data=None).results == whole.results and len(steps) == 8 + 9

    words, folder = shlex.split(planned[1].command)[1:], planned[1].folder
    cli_json(*words, "--out", "by-hand", "--device", "cpu")
    assert filecmp.cmp(Path(folder, "encoder.safetensors"), "by-hand/encoder.safetensors", shallow=False)
    assert cli_json(*words)["linear"] == pytest.approx(whole.results.tables[0].rows["MoCo"]["top-1"].ours, abs=1e-4)


@pytest.mark.slow
def test_a_run_that_another_process_holds_is_passed_over_and_then_waited_for():
    first, *others = (Path(run.folder) for run in reproduce("looc-rotation", dry_run=True).runs)
    with ThreadPoolExecutor(1) as pool, FileLock(first / ".claim") as claim:
        result = pool.submit(reproduce, "looc-rotation")
        while not (result.done() or all((folder / "scores.json").exists() for folder in others)):
            time.sleep(0.05)
        assert not result.done() and not (first / "encoder.safetensors").exists()
        claim.release()
        assert "supervised" in result.result().results.tables[0].rows


@pytest.mark.slow
def test_runs_near_the_noise_get_more_seeds_and_are_shared():
    rows = reproduce("looc-rotation", seeds=2).results.tables[0].rows
    assert {len(entry.seeds) for row in rows.values() for entry in row.values()} == {2}
    shared = [Path(run.folder, "encoder.safetensors").exists() for run in reproduce("looc-transfer", dry_run=True).runs]
    assert shared == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("default", "value", "trained_again"),
    [("training.recipe._TINY_VIEW_SHARES", (1, 1), True), ("experiments.measures._VIEWS_FOR_SIGMA", 2, False)],
)
@pytest.mark.slow
def test_scores_are_not_reused_once_a_default_has_changed(default, value, trained_again, monkeypatch):
    monkeypatch.setattr("augwise.experiments.arcl._STACKED", {"ArCL": {3: 86.0, 4: 87.2}, "AAL": {3: 85.4, 4: 86.1}})
    first = Path(reproduce("mnist-cifar", dry_run=True).runs[0].folder)
    reproduce("mnist-cifar")
    stored = json.loads((first / "scores.json").read_text())
    stored["probes"] = {name: score | {"value": 0.123} for name, score in stored["probes"].items()}
    (first / "scores.json").write_text(json.dumps(stored))
    assert reproduce("mnist-cifar").results.tables[0].rows["SimCLR"]["linear"].ours == 0.123

    monkeypatch.setattr(f"augwise.{default}", value)
    assert not any(run.done for run in reproduce("mnist-cifar", dry_run=True).runs)
    again = reproduce("mnist-cifar")
    assert again.results.tables[0].rows["SimCLR"]["linear"].ours != 0.123
    assert any("a default has changed" in notice for notice in again.notices) == trained_again
    assert Path("reproduced/cpu/superseded", f"{first.name}-1", "encoder.safetensors").exists() == trained_again


@pytest.mark.slow
def test_long_scores_count_without_their_weights_and_with_every_seed(monkeypatch):
    whole = reproduce("looc-heads", scale="long", seeds=2).results
    for file in list(Path("reproduced/long/runs").glob("*/*")):
        if file.name != "scores.json":
            file.unlink()
    monkeypatch.delattr(Trainer, "step")
    assert reproduce("looc-heads", scale="long").results.tables == whole.tables
    assert len(whole.tables[0].rows["MoCo, as wide"]["CIFAR-10"].seeds) == 2
    assert not any(run.done for run in reproduce("looc-heads", scale="long", epochs=2, dry_run=True).runs)


def test_the_controls_embed_as_their_parts_do():
    run = augwise.train("copies/cifar10.npz", "run", policy="flip", epochs=1, size=8, device="cpu").out
    encoder, quiet = as_encoder(run), Progress(quiet=True)
    images = images_for(encoder.spec, open_catalog("copies/cifar10.npz"), quiet)
    one = Embedder.of(encoder, images, Machine.choose("cpu"), quiet, cached=False)
    np.testing.assert_allclose(Concatenated.joining([one, one]).features, one.features.repeat(1, 2), atol=1e-5)
    head = read_tensors(Path(run, "checkpoint.safetensors"), "checkpoint")[0]
    last = max(name for name in head if name.startswith("method/projector") and head[name].ndim == 2)
    assert projecting(one, RunFolder(run)).features.shape == (len(images), len(head[last]))


def test_arcl_continues_the_head_of_the_moco_run_that_it_starts_from():
    first = augwise.train("copies/cifar10.npz", "moco", method="looc", heads="none", policy="flip", epochs=1, size=8)
    augwise.train("copies/cifar10.npz", "arcl", method="moco-arcl", init=first.out, policy="flip", epochs=1, lr=1e-9)
    before, after = (read_tensors(Path(run, "checkpoint.safetensors"), "checkpoint")[0] for run in ("moco", "arcl"))
    np.testing.assert_allclose(after["method/projector.0.weight"], before["method/projector.0.0.weight"], atol=1e-6)


@pytest.mark.slow
def test_a_missing_transfer_set_loses_its_columns_and_a_missing_source_is_refused_before_any_run():
    for name in ("flowers", "eurosat"):
        Path(f"copies/{name}.npz").unlink()
    result = reproduce("looc-transfer")
    assert result.results.tables[0].columns == ["CIFAR-10"] and len(result.results.claims) == 1
    assert "The columns of flowers are left out" in " ".join(result.notices)
    Path("copies/cifar100.npz").unlink()
    assert "cifar100.npz" in refusal("reproduce", "strength", "--data", "copies", "--out", "other")
    assert not Path("other/cpu/runs").exists()


def test_stored_scores_are_never_mixed_with_other_data():
    sets = DataSets(Path("reproduced/cpu/data"), Path("copies"), SCALES["cpu"], Progress(quiet=True))
    shutil.copy(sets.ready("eurosat"), sets.ready("cifar10"))
    assert "choose another --out" in refusal("reproduce", "richness")


def test_listing_a_dry_run_and_refusals_write_nothing():
    assert list(cli_json("reproduce", "--list")["experiments"]) == list(EXPERIMENTS)
    shown = cli("reproduce", "arcl-transfer", "--scale", "paper", "--dry-run", "--data", "copies").stdout
    assert "imagenet" in shown and "missing" in shown and shown.count("augwise train") == 13
    assert "Did you mean 'richness'" in refusal("reproduce", "richnes")
    assert "or paper" in refusal("reproduce", "richness", "--scale", "huge")
    assert "--scale paper" in refusal("reproduce", "richness", "--scale", "gpu")
    assert "--list" in refusal("reproduce")
    assert "no folder" in refusal("reproduce", "richness", "--data", "nowhere")
    assert not Path("reproduced").exists()
