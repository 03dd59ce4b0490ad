import csv
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import typer
from PIL import Image
from support import DEVICES, QUICK, QUICK_FLAGS, cli, cli_json, new_encoder, noise_images, refusal, save_image
from tints import POLICY, tinted_noise

import augwise
from augwise.cli import app
from augwise.methods import METHODS
from augwise.training.options import Options

COMMANDS = {command.name: command.callback for command in app.registered_commands}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_its_function_take_the_same_options(name):
    shell_only = {"context", "json", "fail_on_drift"}  # they decide the output's form and the exit status
    flags = set(inspect.signature(COMMANDS[name]).parameters) - shell_only
    keywords = set(inspect.signature(getattr(augwise, name)).parameters)
    assert flags == keywords - {"misspelt", "callback"}


def test_train_shows_and_describes_every_option_and_refuses_any_other(folder, tmp_path):
    keywords = inspect.signature(augwise.train).parameters
    assert all(
        keywords[name].default is None and f"\n{name} : " in augwise.train.__doc__ for name in Options.model_fields
    )
    with pytest.raises(augwise.InputError, match="Did you mean 'batch_size'"):
        augwise.train(folder, tmp_path, batchsize=None)


def test_help_loads_nothing_heavy_and_names_every_method():
    command = [sys.executable, "-X", "importtime", "-m", "augwise", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "numba", "timm"}
    assert [name for name in METHODS if name not in "".join(result.stdout.split())] == []


@pytest.mark.parametrize("device", DEVICES)
def test_train_prints_one_object_and_fills_the_run_folder(tmp_path, device):
    images, labels = tinted_noise(480)
    np.savez(tmp_path / "tints.npz", images=images, labels=labels)
    flags = (*QUICK_FLAGS, "--backbone", "tiny", "--policy", POLICY, "--batch-size", 32, "--device", device)
    result = cli_json("train", tmp_path / "tints.npz", "--out", run := tmp_path / "run", *flags)
    assert (result["method"], result["policy"]) == ("simclr", POLICY)
    assert result["images_per_second"] == pytest.approx(24 * 32 / result["train_seconds"])
    assert result["knn"] > result["untrained"]["knn"] + 0.1 and result["linear"] > 0.5
    for name in ("run.json", "results.json", "holdout.json"):
        assert json.loads((run / name).read_text())["version"] >= 1
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 25)) and {"loss", "chance", "spread"} < set(rows[0])


def test_without_labels_no_accuracy_is_claimed_and_the_weights_are_the_same(tmp_path):
    images = noise_images(32)
    np.savez(
        tmp_path / "a.npz",
        train_images=images,
        train_labels=np.arange(32) % 2,
        test_images=noise_images(2, seed=1),
        test_labels=[0, 1],
    )
    with_labels = augwise.train(tmp_path / "a.npz", tmp_path / "with", **QUICK)
    without = augwise.train(tmp_path / "a.npz", tmp_path / "without", labels="none", **QUICK)
    assert "knn" in with_labels.to_dict() and not {"knn", "linear", "untrained"} & without.to_dict().keys()
    assert len({(tmp_path / run / "encoder.safetensors").read_bytes() for run in ("with", "without")}) == 1


def test_flags_win_over_a_config_file_and_settings_are_shown_in_plain_lines(folder, tmp_path):
    (tmp_path / "a.toml").write_text('method = "barlow"\nminutes = 60\nbatch-size = 4\n')
    result = cli("train", folder, "--out", tmp_path / "run", "--config", tmp_path / "a.toml", *QUICK_FLAGS)
    assert "barlow" in result.stderr and "2 epochs: 6 steps of 16 images" in result.stderr
    assert "\x1b" not in result.output and "Untrained" in result.stdout


def test_embed_gives_what_the_loaded_encoder_gives(trained, tmp_path):
    images = noise_images(3, 16, 16)
    for name, image in zip(("=1+1.png", "b,c.png", "é.png"), images, strict=True):
        save_image(tmp_path / "data" / name, image)
    for name in ("e.npz", "e.csv"):
        assert (
            cli_json("embed", trained.out, tmp_path / "data", "--out", tmp_path / name, "--device", "cpu")["images"]
            == 3
        )
    expected = augwise.load(trained.out)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).detach()
    with np.load(tmp_path / "e.npz") as file:
        assert file["paths"].tolist() == ["=1+1.png", "b,c.png", "é.png"]
        np.testing.assert_allclose(file["embeddings"], expected, atol=1e-3, rtol=1e-3)
    _, *rows = csv.reader((tmp_path / "e.csv").read_text(encoding="utf-8").splitlines())
    assert [row[0] for row in rows] == ["./=1+1.png", "b,c.png", "é.png"]
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, atol=1e-3, rtol=1e-3)


def test_a_quiet_command_still_names_the_files_that_it_skipped(trained, tmp_path):
    save_image(tmp_path / "images/whole.png", noise_images(1)[0])
    (tmp_path / "images/broken.png").write_text("no picture")
    result = cli("embed", trained.out, tmp_path / "images", "--out", tmp_path / "a.npz", "--quiet")
    assert "broken.png" in result.stdout and not result.stderr


def test_evaluate_runs_the_protocols_asked_for_on_a_moved_run(folder, trained, tmp_path):
    run = shutil.copytree(trained.out, tmp_path / "moved")
    only = cli_json("evaluate", run, folder, "--protocol", "knn")
    assert only["knn"] == trained.knn and "linear" not in only
    assert cli_json("evaluate", run, folder, "--protocol", "knn", "linear")["linear"] == trained.linear
    assert "Did you mean 'linear'" in refusal("evaluate", run, folder, "--protocol", "liner")
    assert "no labels" in refusal("evaluate", run, folder / "reds")


def test_preview_draws_the_policy(folder, tmp_path):
    def colourfulness(policy):
        cli_json("preview", folder, "--policy", policy, "--out", tmp_path / "a.png")
        with Image.open(tmp_path / "a.png") as sheet:
            return np.ptp(np.asarray(sheet)[:, 160:], axis=2).max()

    assert colourfulness("gray(p=1)") == 0 and colourfulness("flip") > 100


@pytest.mark.slow
def test_the_demo_ships_a_classifier_notices_drift_and_spares_an_earlier_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/demo").mkdir(parents=True)
    monkeypatch.setattr("augwise.sources.named._REPEATS", {"train": 4, "test": 4})
    monkeypatch.setattr("augwise.advice.scoring.MOST_POLICIES", 6)
    result = cli_json("demo", "--minutes", 0.01)
    assert Path(result["out"]) == Path("runs/demo-2")
    assert list(result["columns"]) == ["shape", "colour", "orientation"]
    assert result["method"] == result["advice"]["recommended"]["method"] and result["findings"]
    assert "generated" in Path(result["report"]).read_text()
    assert sum(result["prediction"]["expected"]["labels"].values()) == 100
    assert result["later"]["drift"]["detected"] and "expected" not in result["later"]
    assert Path(result["export"]["out"]).is_file()


def test_an_encoders_range_is_kept_and_other_units_get_a_notice(tmp_path):
    def embedded(model, images):
        result = augwise.embed(model, images, tmp_path / "e.npz", device="cpu", quiet=True)
        return np.load(tmp_path / "e.npz")["embeddings"], " ".join(result.notices)

    deep = new_encoder(value_range={"low": (0, 0, 0), "high": (4000, 4000, 4000)})
    images = noise_images(4, 16, 16, 3, np.uint16) // 32
    (tmp_path / "data").mkdir()
    for name, image in {"a": images[1, ..., 0], "b": images[0]}.items():
        tifffile.imwrite(tmp_path / "data" / f"{name}.tif", image)
    expected = deep(torch.from_numpy(images[:1] / 4000).permute(0, 3, 1, 2)).detach()
    found, notices = embedded(deep, tmp_path / "data")
    np.testing.assert_allclose(found[1:], expected, atol=1e-4)
    assert notices == ""
    assert "expects 0 to 4000" in embedded(deep, images / 4000)[1]
    assert "white is 65535" in embedded(new_encoder(), images)[1]


def test_a_runs_report_knows_its_data_by_content_and_is_never_replaced(tmp_path):
    own, other = noise_images(32), noise_images(32, seed=1)
    augwise.train(own, tmp_path, **QUICK)
    np.save(tmp_path / "own.npy", own)
    augwise.diagnose(tmp_path, tmp_path / "own.npy", views=3, quiet=True)
    augwise.diagnose(tmp_path, other, views=2, report=tmp_path / "report.html", quiet=True)
    stored = json.loads((tmp_path / "results.json").read_text())["diagnoses"]
    assert [(name[:8], found["sample"]["views"]) for name, found in stored.items()] == [("", 3), ("an array", 2)]
    assert "Training curves" in (tmp_path / "report.html").read_text()


def test_no_page_replaces_another_runs_report(trained, folder, tmp_path):
    first, second, other = (shutil.copytree(trained.out, tmp_path / name) for name in "abc")
    for words in (("evaluate", first, folder, "--report"), ("diagnose", first, folder, "--report")):
        assert "would be lost" in refusal(*words, other / "report.html")
    assert "would be lost" in refusal("compare", first, second, "--out", other / "report.html")
    (tmp_path / "link.html").symlink_to(first / "report.html")
    assert "would be lost" in refusal("compare", first, second, "--out", tmp_path / "link.html")


def test_two_inputs_for_one_flag_are_refused_and_a_later_setting_is_named(folder, tmp_path):
    assert "as a and as b" in refusal("inspect", folder, "--target", "a", "--target", "b")
    result = cli("preview", folder, "--out", tmp_path / "a.png", "--size", 16, "--size", 24)
    assert "at 24 px" in result.stdout and "as 16 and as 24" in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_spelt_as_its_keyword_and_has_a_help(name):
    command = typer.main.get_command(app).commands[name]
    for each in (each for each in command.params if each.param_type_name == "option"):
        assert each.help and each.opts == [f"--{each.name.rstrip('_').replace('_', '-')}"]
