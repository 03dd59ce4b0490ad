"""One rule for what may be replaced, over every verb that writes a file."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import cli, noise_images, refusal, snapshot

import augwise
from augwise.cli import app
from augwise.storage.files import write_bytes

# The words before the output's path, and its suffix.
WRITERS = [
    ("preview DATA --out", ".png"),
    ("advise DATA --policy crop --report", ".html"),
    ("evaluate RUN DATA --report", ".html"),
    ("diagnose RUN DATA --sample 8 --views 2 --report", ".html"),
    ("compare RUN OTHER --out", ".html"),
    ("embed RUN DATA --out", ".npz"),
    ("embed RUN DATA --out", ".csv"),
    ("predict RUN DATA --out", ".csv"),
    ("predict RUN DATA --out TABLE --report", ".html"),
    ("anomalies RUN DATA --out", ".csv"),
    ("segment RUN DATA --masks MASKS --out", ".csv"),
    ("explore RUN DATA --out", ".html"),
    ("suggest RUN DATA --count 3 --out", ".csv"),
    ("export RUN --out", ".onnx"),
]
FOLDER_WRITERS = ["train DATA --out", "adapt DATA --out", "finetune RUN DATA --out", "demo --out", "export RUN --out"]


@pytest.fixture
def words(folder, trained, tmp_path):
    places = {"TABLE": tmp_path / "table.csv", "DATA": shutil.copytree(folder, tmp_path / "data")}
    places["MASKS"] = tmp_path / "masks"
    places |= {name: shutil.copytree(trained.out, tmp_path / name) for name in ("RUN", "OTHER")}
    return lambda command: [places.get(word, word) for word in command.split()]


def test_every_verb_with_an_output_is_listed():
    listed = {command.split()[0] for command in [*FOLDER_WRITERS, *(command for command, _ in WRITERS)]}
    assert {each.name for each in app.registered_commands} - listed == {
        "cache",
        "inspect",
        "label",
        "reproduce",
    }


@pytest.mark.parametrize(("command", "suffix"), WRITERS)
def test_a_file_of_the_users_needs_overwrite(command, suffix, words, tmp_path):
    (path := tmp_path / f"mine{suffix}").write_text("my notes")
    before = snapshot(tmp_path)
    assert "--overwrite" in refusal(*words(command), path) and snapshot(tmp_path) == before


@pytest.mark.parametrize(("command", "suffix"), [each for each in WRITERS if each[1] in (".png", ".npz", ".csv")])
def test_an_input_is_never_replaced(command, suffix, words, tmp_path):
    np.savez(tmp_path / "in.npz", images=noise_images(4), embeddings=np.zeros(4), paths=np.zeros(4))
    (tmp_path / "labels.csv").write_text("path,label\nreds/0.png,a\nblues/0.png,b\n")
    path = tmp_path / {".png": "data/reds/1.png", ".npz": "in.npz", ".csv": "labels.csv"}[suffix]
    given = words(command.replace("DATA", str(path)) if suffix == ".npz" else command)
    before, labels = snapshot(tmp_path), ["--labels", path] * (suffix == ".csv")
    assert "inputs" in refusal(*given, path, *labels, "--overwrite") and snapshot(tmp_path) == before


@pytest.mark.parametrize("command", FOLDER_WRITERS)
def test_a_folder_of_the_users_is_left_alone(command, words, tmp_path):
    before = snapshot(tmp_path)
    assert "left alone" in refusal(*words(command), tmp_path / "data", "--overwrite") and snapshot(tmp_path) == before


@pytest.mark.parametrize(("command", "suffix"), [WRITERS[index] for index in (0, 1, 5, 6)])
def test_augwises_own_file_is_replaced_and_any_other_when_asked(command, suffix, words, tmp_path):
    (path := tmp_path / f"out{suffix}").write_text("my notes")
    assert [cli(*words(command), path, *flags).exit_code for flags in (["--overwrite"], [])] == [0, 0]


def test_a_classifier_is_never_replaced_unasked(folder, trained, tmp_path):
    result = augwise.predict(trained.out, folder, tmp_path / "a.csv", robust="none", quiet=True)
    (tmp_path / "a.csv").unlink()
    before = snapshot(tmp_path)
    assert "a.classifier.safetensors exists" in refusal("predict", trained.out, folder, "--out", result.out)
    flags = ("--fit", result.classifier, "--threshold", "reds=0.2", "--out", result.out, "--overwrite")
    assert "inputs" in refusal("predict", trained.out, folder, *flags) and snapshot(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_writer_leaves_the_old_file_and_nothing_stray(stop, tmp_path):
    write_bytes(path := tmp_path / "a.csv", b"old")
    script = f"""
import os, pathlib, sys
from augwise.storage import files
with files.atomic_writer(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half"), file.flush(), os.kill(os.getpid(), {int(stop)})
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -stop and path.read_bytes() == b"old"
    write_bytes(path, b"new")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("command", ["anomalies RUN DATA --out", "embed RUN DATA --out"])
def test_a_table_of_predictions_is_kept_whichever_verb_would_replace_it(command, words, tmp_path):
    (path := tmp_path / "corrected.csv").write_text("path,label,confidence,given_label\nreds/0.png,blues,0.9,\n")
    before = snapshot(tmp_path)
    assert "--overwrite" in refusal(*words(command), path) and snapshot(tmp_path) == before


def test_the_longest_name_is_written_and_a_longer_one_is_refused_as_such(words, tmp_path):
    write_bytes(path := tmp_path / f"{'a' * 251}.png", b"whole")
    assert path.read_bytes() == b"whole"
    assert "too long" in refusal(*words("preview DATA --out"), tmp_path / f"{'a' * 252}.png")
