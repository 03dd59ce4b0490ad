from pathlib import Path

import torch
from support import cli_json
from torch import nn

import augwise


def test_any_models_are_ranked_by_what_predict_gets(folder, trained, tmp_path):
    def gray(images):
        return images.mean(dim=1).flatten(1)

    colour = nn.Sequential(nn.AdaptiveAvgPool2d(1))
    result = augwise.compare([gray, colour], tmp_path / "a.html", data=folder, quiet=True)
    assert result.summary[0].startswith("Sequential leads with 100.0% by predict's classifier")
    assert result.models["gray"].cross_validated.accuracy < 0.6 and "Sequential leads" in Path(result.out).read_text()


def test_a_run_lends_its_data_and_its_figure_is_predicts(folder, trained, teacher, tmp_path):
    found = cli_json("compare", trained.out, teacher, "--out", tmp_path / "a.html")
    assert list(found["runs"]) == [trained.out] and list(found["models"]) == [trained.out, teacher]
    predicted = augwise.predict(teacher, folder, tmp_path / "a.csv", quiet=True).cross_validation.accuracy["linear"]
    torch.testing.assert_close(found["models"][teacher]["cross_validated"]["accuracy"], predicted.accuracy)
