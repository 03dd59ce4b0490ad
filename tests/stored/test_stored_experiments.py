"""The folder of an experiment that an earlier release began must still be found and read."""

import json
import shutil
from pathlib import Path

import pytest
from support import write_copies

from augwise.errors import InputError
from augwise.experiments.datasets import DataSets
from augwise.experiments.design import SCALES
from augwise.experiments.reproduce import EXPERIMENTS
from augwise.experiments.workspace import Workspace
from augwise.progress import Progress

STORED = Path(__file__).with_name("reproduced-v1")


def test_a_run_and_its_probes_keep_their_names():
    row = EXPERIMENTS["looc-rotation"][0](SCALES["cpu"]).grids[0].rows["MoCo"]
    assert [round(Workspace(STORED, 0).measured(cell, 1).mean, 1) for cell in row.values()] == [0.6, 0.6, 1.0]


def test_the_fingerprints_of_its_data_still_guard_it(tmp_path):
    shutil.copy(STORED / "fingerprints.json", write_copies(tmp_path))
    with pytest.raises(InputError, match="was begun with"):
        DataSets(tmp_path, None, SCALES["cpu"], Progress(quiet=True)).ready("cifar10")


@pytest.mark.parametrize(
    ("name", "released"), [("few_shot trials", "10"), ("knn temperature", "0.1"), ("measures views_for_sigma", "8")]
)
def test_scores_are_dropped_if_a_default_that_they_name_has_changed(name, released, tmp_path):
    run = EXPERIMENTS["looc-rotation"][0](SCALES["cpu"]).grids[0].rows["MoCo"]["top-1"].run
    workspace = Workspace(shutil.copytree(STORED, tmp_path / "runs"), 0)
    file = workspace.run_folder(run, 0).scores
    for value in (released, "another"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"probing": {name: value}}))
        assert bool(workspace.scores(run, 0)) == (value == released)
