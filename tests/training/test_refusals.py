"""A mistake is refused before any work, with its cause and its remedy, and nothing of the user's changes."""

import json
import shutil

import numpy as np
import pytest
from support import QUICK, QUICK_FLAGS, noise_images, refusal, save_image, snapshot, write_classes

import augwise


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.out, tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epoch", 3], "--epochs"),
        (["--method", "simclear"], "Did you mean 'simclr'"),
        (["--policy", "crop+jiter"], "Did you mean 'jitter'"),
        (["--backbone", "resnt18"], "Did you mean 'resnet18'"),
        (["--optimizer", "adam"], "Did you mean 'adamw'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--epochs", 0], "greater than or equal to 1"),
        (["--lr", "nan"], "finite"),
        (["--epochs", 1, "--minutes", 1], "Give one of them"),
        (["--method", "barlow", "--temperature", 1], "barlow has no --temperature"),
        (["--resume", "--overwrite"], "Give one of them"),
        (["--init", "nowhere"], "nowhere is no model"),
        (["--target", "lable"], "Did you mean 'label'"),
    ],
)
def test_a_bad_option_creates_nothing(folder, tmp_path, flags, message):
    assert message in refusal("train", folder, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_keyword_or_config_key_is_refused(folder, tmp_path):
    with pytest.raises(augwise.InputError, match="Did you mean 'batch_size'"):
        augwise.train(folder, tmp_path / "run", batchsize=8)
    (tmp_path / "a.toml").write_text("epohcs = 3")
    assert "Did you mean 'epochs'" in refusal(
        "train", folder, "--out", tmp_path / "run", "--config", tmp_path / "a.toml"
    )


def test_a_run_is_replaced_only_by_a_valid_overwrite(folder, run):
    (run / "notes.txt").write_text("mine")
    before = snapshot(run)
    assert "--resume" in refusal("train", folder, "--out", run)
    refusal("train", folder / "absent", "--out", run, "--overwrite")
    assert "would delete the weights" in refusal("train", folder, "--out", run, "--overwrite", "--init", run)
    assert snapshot(run) == before
    augwise.train(folder, run, overwrite=True, seed=1, **QUICK)
    assert (run / "encoder.safetensors").read_bytes() != before[run / "encoder.safetensors"]
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_no_run_is_never_touched(folder, tmp_path):
    (tmp_path / "results.json").write_text("my thesis")
    assert "no augwise run" in refusal("train", folder, "--out", tmp_path, "--overwrite")
    assert snapshot(tmp_path) == {tmp_path / "results.json": b"my thesis"}


def test_resuming_shows_what_differs(folder, run, tmp_path):
    before = snapshot(run)
    assert "--epochs is 2 in the run, not 3" in refusal("train", folder, "--out", run, "--resume", "--epochs", 3)
    save_image(shutil.copytree(folder, tmp_path / "more") / "reds" / "new.png")
    message = refusal("train", tmp_path / "more", "--out", run, "--resume")
    assert "48 train" in message and "49 train" in message
    assert snapshot(run) == before


@pytest.mark.slow
def test_weights_that_do_not_fit_are_listed(folder, run, tmp_path):
    message = refusal("train", folder, "--out", tmp_path / "new", "--init", run, "--backbone", "resnet18")
    assert "missing: conv1.weight" in message and "unexpected:" in message


@pytest.mark.parametrize("name", ["run.json", "checkpoint.safetensors"])
def test_a_damaged_file_is_named(folder, run, name):
    (run / name).write_bytes((run / name).read_bytes()[:150])
    (run / "results.json").unlink()  # a finished run does not read its checkpoint
    assert name in refusal("train", folder, "--out", run, "--resume")


def test_a_later_format_asks_for_an_upgrade(folder, run):
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"version": 99}))
    assert "Upgrade augwise" in refusal("train", folder, "--out", run, "--resume")


def test_one_image_is_refused(tmp_path):
    save_image(tmp_path / "data" / "a.png")
    assert "fewer than two images" in refusal("train", tmp_path / "data", "--out", tmp_path / "run", *QUICK_FLAGS)


def test_few_images_and_a_class_of_one_get_notices(tmp_path):
    save_image(write_classes(tmp_path / "data", ("a", "b"), 4) / "lonely" / "x.png")
    result = augwise.train(tmp_path / "data", tmp_path / "run", **QUICK)
    for phrase in ("a batch holds 7", "k is 7, not 20", "single training image: lonely"):
        assert phrase in " ".join(result.notices)


def test_collapse_is_warned_of_and_healthy_training_is_not(trained, tmp_path):
    same = np.repeat(noise_images(1), 32, axis=0)
    assert "collapsing" in " ".join(augwise.train(same, tmp_path, **QUICK | {"policy": "none"}).notices)
    assert "collapsing" not in " ".join(trained.notices)
