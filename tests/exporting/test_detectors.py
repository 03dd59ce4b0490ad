"""An exported detector gives the scores and flags of `anomalies`, and a map."""

import csv
from pathlib import Path

import numpy as np
import pytest
from exporting.shipping import Exported, decoded, vectors_of
from support import noise_images, refusal, save_image

import augwise


@pytest.mark.slow
def test_a_long_image_gets_the_score_of_anomalies_and_a_map_of_its_fault(teacher, tmp_path):
    images = noise_images(34, 150, 450) // 16 + 100
    images[-1, 20:60, 380:420] = (255, 0, 0)
    for index, image in enumerate(images):
        save_image(tmp_path / ("good" if index < 30 else "new") / f"{index}.png", image)
    found = augwise.anomalies(teacher, tmp_path / "new", tmp_path / "a.csv", good=tmp_path / "good", size=56)
    assert "a.detector.safetensors" in refusal(
        "export", teacher, "--classifier", found.out, "--out", tmp_path / "a.onnx"
    )

    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=found.detector, quiet=True)
    model = Exported(result.out)
    with Path(found.out).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4
    for row in rows:
        outputs = model(decoded(tmp_path / "new" / row["path"]))
        assert outputs["score"] == pytest.approx(float(row["score"]), rel=0.02)
        assert result.classes[outputs["label"]] == ("anomaly" if row["flagged"] else "good")

    faulty = model(images[-1])
    row, column = np.unravel_index(faulty["map"].argmax(), (4, 12))
    assert faulty["label"] == 1 and row <= 1 and column >= 10
    assert not faulty["unfamiliar"] and model(images[0] // 8)["unfamiliar"]
    assert "at most 5.0%) of good images are flagged" in Path(result.card).read_text()
    assert np.shape(vectors_of(result)["vectors"][0]["map"]) == (4, 12)
