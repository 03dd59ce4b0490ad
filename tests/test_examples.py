import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def output(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_loss_falls_in_ones_own_loop(output):
    first, last = map(float, re.findall(r"\d+\.\d+", output("own_loop.py")))
    assert last < first - 0.5


def test_a_colour_blind_model_is_found_out(output):
    assert "ignores colour" in output("diagnose_own_model.py")


def test_scikit_learn_classifies_the_embeddings(output, trained, folder):
    assert "100.0% of 12 test images" in output("into_scikit_learn.py", trained.out, folder)
