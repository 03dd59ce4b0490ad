"""The check for drift on satellite images, through the command line."""

import json

import numpy as np
import pytest
from PIL import Image
from support import cli, save_image

import augwise

pytestmark = pytest.mark.slow
CLASSES = ("Forest", "Highway", "River", "Residential")


def test_only_a_changed_folder_fails(real_model, real_data, tmp_path):
    def read(split, count):
        files = [file for name in CLASSES for file in sorted((real_data / "eurosat" / split / name).iterdir())[:count]]
        return {f"{file.parent.name}/{file.stem}.png": np.asarray(Image.open(file)) for file in files}

    for name, pixels in read("train", 25).items():
        save_image(tmp_path / "fitted" / name, pixels)
    fitted = augwise.predict(real_model, tmp_path / "fitted", tmp_path / "fitted.csv", size=56, quiet=True)

    new = np.stack(list(read("test", 15).values()))
    tinted = new.astype(float)
    tinted[::3] *= (1.6, 0.9, 0.55)
    frozen = new.astype(float)
    frozen[:15] = new[20] + np.random.default_rng(0).normal(0, 2, new[:15].shape)
    folders = {"usual": new, "tinted": tinted, "frozen": frozen, "black": np.zeros_like(new[:40])}
    found = {}
    for name, pixels in folders.items():
        np.save(data := tmp_path / f"{name}.npy", pixels.clip(0, 255).astype(np.uint8))
        flags = ("--fit", fitted.classifier, "--out", tmp_path / f"{name}.csv", "--fail-on-drift", "--json")
        finished = cli("predict", real_model, data, *flags)
        found[name] = json.loads(finished.stdout)
        assert finished.exit_code == (0 if name == "usual" else 3)
        assert bool(found[name].get("expected")) == (name == "usual")
    assert found["frozen"]["drift"]["codes"] == found["black"]["drift"]["codes"] == ["frozen"]
    assert "Those are" in found["tinted"]["drift"]["causes"][1]
