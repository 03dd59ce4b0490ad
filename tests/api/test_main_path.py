"""From a folder to a shipped file, on each device that this machine has. `make gpu-check` runs the CUDA case."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import DEVICES, write_classes

import augwise


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_what_a_device_fits_holds_on_the_cpu_and_in_the_exported_file(device, folder, teacher, tmp_path):
    there = {"device": device, "quiet": True}
    run = augwise.adapt(folder, tmp_path / "run", from_=teacher, minutes=0.002, method="simclr", **there).out
    assert len(augwise.suggest(run, folder, tmp_path / "s.csv", labels="none", count=5, **there).suggested) == 5
    fitted = augwise.predict(run, folder, tmp_path / "p.csv", maps=tmp_path / "maps", **there)
    assert fitted.expected.accuracy > 0.9
    # The first table gives a labelled image its cross-validated probabilities, so the saved classifier is asked anew.
    on_device = augwise.predict(run, folder, tmp_path / "device.csv", fit=fitted.classifier, **there)
    on_cpu = augwise.predict(run, folder, tmp_path / "cpu.csv", fit=fitted.classifier, device="cpu", quiet=True)
    exported = augwise.export(run, tmp_path / "c.onnx", classifier=fitted.classifier, quiet=True)

    session = onnxruntime.InferenceSession(exported.out)
    for result in (on_device, on_cpu):
        for row in csv.DictReader(Path(result.out).read_text(encoding="utf-8-sig").splitlines()):
            (found,) = session.run(["probabilities"], {"pixels": np.array(Image.open(folder / row["path"]))[None]})
            expected = [float(value) for name, value in row.items() if name.startswith("p_")]
            np.testing.assert_allclose(found[0], expected, atol=0.001 if device == "cpu" else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_what_a_device_fine_tunes_holds_on_the_cpu(device, teacher, tmp_path):
    images, later = write_classes(tmp_path / "images", count=40), tmp_path / "later.csv"
    run = augwise.finetune(teacher, images, tmp_path / "run", minutes=0.002, ship="both", device=device, quiet=True)
    augwise.predict(run.out, images, later, labels="none", fit=run.classifier, device="cpu", quiet=True)
    rows = csv.DictReader(later.read_text(encoding="utf-8-sig").splitlines())
    assert run.expected.accuracy > 0.8
    assert np.mean([row["label"] == Path(row["path"]).parent.name for row in rows]) > 0.9
