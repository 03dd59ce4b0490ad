from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from dots import GRADES, rows_of, write_dots, write_table
from support import cli, cli_json, new_encoder, refusal

import augwise
from augwise.models.registry import save_encoder


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    root = tmp_path_factory.mktemp("dots")
    counts = write_dots(root / "images")
    save_encoder(new_encoder(), model := root / "encoder.safetensors")
    known = dict(list(counts.items())[:50])
    table = write_table(root / "counts.csv", "count", {name: f"{count} cells" for name, count in known.items()})
    grades = write_table(root / "grades.csv", "label", {name: GRADES[count // 10] for name, count in known.items()})
    result = augwise.predict(model, root / "images", root / "p.csv", fit=table, quiet=True)
    return SimpleNamespace(model=model, images=root / "images", counts=counts, table=table, grades=grades, fit=result)


def test_counts_get_a_value_and_an_interval_and_the_table_can_be_given_back(dots, tmp_path):
    rows, expected = rows_of(dots.fit.out), dots.fit.expected
    value, low, high = (np.array([float(row[name]) for row in rows.values()]) for name in ("value", "low", "high"))
    truth = np.array(list(dots.counts.values()))
    assert dots.fit.task == "number" and expected.scale.unit == "cells" and (low <= value).all() & (value <= high).all()
    assert expected.error == pytest.approx(np.abs(value - truth)[:50].mean(), rel=0.25)
    assert np.abs(value - truth)[50:].mean() < 0.4 * expected.guessing
    assert ((low <= truth) & (truth <= high))[50:].mean() > 0.75
    page = Path(dots.fit.report).read_text()
    assert "Given against predicted" in page and "given (cells)" in page and "a quarter darker" in page
    options = {"fit": dots.fit.out, "task": "number", "quiet": True}
    again = augwise.predict(dots.model, dots.images, tmp_path / "again.csv", **options)
    assert again.expected.error == pytest.approx(expected.error) and again.expected.label_count == 50


def test_grades_in_words_are_answered_in_words(dots, tmp_path):
    flags = ("--fit", dots.grades, "--task", "grade", "--robust", "none", "--out", tmp_path / "p.csv")
    result = cli_json("predict", dots.model, dots.images, *flags)
    assert result["task"] == "grade" and list(result["counts"]) == list(GRADES) and result["expected"]["kappa"] > 0.7
    assert all(row["label"] == GRADES[int(row["value"])] for row in rows_of(result["out"]).values())
    flags = ("--fit", result["classifier"], "--labels", dots.grades, "--out", tmp_path / "q.csv")
    assert "The weighted kappa is" in cli("predict", dots.model, dots.images, *flags).stdout
    assert "gives a grade" in refusal("predict", dots.model, dots.images, *flags, "--task", "classes", "--overwrite")
    assert "low and high" in refusal("predict", dots.model, dots.images, *flags, "--min-accuracy", 0.9, "--overwrite")


def test_higher_counts_are_no_drift_and_an_update_follows_a_new_camera(dots, tmp_path):
    def predict(folder, name, **options):
        options = {"fit": dots.fit.classifier, "quiet": True} | options
        return augwise.predict(dots.model, tmp_path / folder, tmp_path / f"{name}.csv", **options)

    for name, count in write_dots(tmp_path / "week 2", 120, seed=1).items():
        if count < 15:
            (tmp_path / "week 2" / name).unlink()
    assert not predict("week 2", "higher").drift.detected

    counts = write_dots(tmp_path / "camera", seed=2, background=90)
    table = write_table(tmp_path / "new.csv", "count", dict(list(counts.items())[:30]))
    before = predict("camera", "before", labels=table)
    assert before.drift.detected and before.expected is None
    updated = predict("camera", "updated", labels=table, update=True, robust="none")
    assert updated.update.new_site and updated.expected.scale.unit == "cells"
    others = write_table(tmp_path / "others.csv", "count", dict(list(counts.items())[30:]))
    after = predict("camera", "after", labels=others, fit=updated.classifier)
    assert not after.drift.detected and after.test.error < 0.5 * before.test.error and after.test.held > 0.7
