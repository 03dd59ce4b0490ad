"""A quantised file is written only if it labels images like the float file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from exporting.shipping import Exported, decoded
from support import cli, noise_images, refusal, save_image, write_classes

import augwise


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "operator"), [("transformer", "MatMulInteger"), ("convolutions", "QuantizeLinear")])
def test_int8_keeps_the_labels_of_new_images_whatever_shares_their_batch(
    kind, operator, teacher, trained, folder, tmp_path
):
    model = teacher if kind == "transformer" else trained.out
    fitted = augwise.predict(model, folder, tmp_path / "p.csv", robust="none", quiet=True)
    more = write_classes(tmp_path / "more", count=50, seed=1)
    result = augwise.export(model, tmp_path / "a.onnx", classifier=fitted.classifier, int8=more, quiet=True)
    assert (result.int8.calibration_images, result.int8.images) == (50, 100)
    assert result.int8.agreement >= 0.99 and result.int8.speedup > 0
    assert operator in {node.op_type for node in onnx.load(result.out).graph.node}
    assert "8-bit integers" in Path(result.card).read_text()

    exported = Exported(result.out)
    for file in folder.glob("*/1.png"):
        alone = exported(decoded(file))
        assert result.classes[alone["label"]] == file.parent.name
        among = exported(decoded(file), *noise_images(2, 20, 24))
        np.testing.assert_allclose(among["probabilities"], alone["probabilities"], atol=1e-3)


@pytest.mark.slow
def test_nothing_is_written_if_labels_change(teacher, folder, tmp_path, monkeypatch):
    fitted = augwise.predict(teacher, folder, tmp_path / "p.csv", robust="none", quiet=True)
    monkeypatch.setattr("augwise.exporting.int8._LARGEST_WEIGHT", 0.01)  # every weight is rounded away
    monkeypatch.setattr("augwise.exporting.int8._SHARES", (1.0,))
    with pytest.raises(augwise.AugwiseError, match=r"of 40 images .* keep the float file's label, and 99% must"):
        augwise.export(teacher, tmp_path / "out/a.onnx", classifier=fitted.classifier, int8=folder, quiet=True)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_a_file_that_is_neither_smaller_nor_faster_is_not_recommended(teacher, folder, tmp_path, monkeypatch):
    fitted = augwise.predict(teacher, folder, tmp_path / "p.csv", robust="none", quiet=True)
    monkeypatch.setattr("augwise.exporting.onnx_file.Session.milliseconds", lambda self, image: 1.0)
    monkeypatch.setattr("augwise.exporting.int8._SHARES", (0.25,))
    said = cli("export", teacher, "--classifier", fitted.classifier, "--int8", folder, "--out", tmp_path / "a.onnx")
    assert "Nothing was gained" in said.stdout and "Ship it" not in said.stdout


def test_copies_of_one_image_are_too_few(teacher, fitted, tmp_path):
    for index in range(30):
        save_image(tmp_path / "copies" / f"{index}.png", noise_images(1)[0])
    flags = ("--classifier", fitted.classifier, "--int8", tmp_path / "copies", "--out", tmp_path / "a.onnx")
    assert "at least 20 different images" in refusal("export", teacher, *flags)
