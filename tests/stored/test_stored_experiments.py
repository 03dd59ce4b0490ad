"""The folder of an experiment that an earlier release began must still be found and read."""

import shutil
from pathlib import Path

import pytest
from support import write_copies

from augwise.errors import InputError
from augwise.experiments.datasets import DataSets
from augwise.experiments.index import EXPERIMENTS
from augwise.experiments.scales import SCALES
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
