import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dots import GRADES, rows_of, write_dots, write_table
from PIL import Image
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
    assert "Twice the labels should give an error of" in page and "Learning curve" in page
    assert "Given against predicted" in page and "given (cells)" in page and "a quarter darker" in page
    options = {"fit": dots.fit.out, "task": "number", "quiet": True}
    again = augwise.predict(dots.model, dots.images, tmp_path / "again.csv", **options)
    assert again.expected.error == pytest.approx(expected.error) and again.expected.label_count == 50


def test_inspect_reads_numbers_and_grades_as_predict_does(dots):
    found, known = augwise.inspect(dots.images, labels=dots.table, quiet=True), list(dots.counts.values())[:50]
    assert (found.task, found.unit, found.classes) == ("number", "cells", [])
    assert found.numbers == {"min": min(known), "median": np.median(known), "max": max(known)}
    shown = cli("inspect", dots.images, "--labels", dots.table).stdout
    assert f"numbers     {min(known)} to {max(known)} cells" in shown
    grades = augwise.inspect(dots.images, labels=dots.grades, task="grade", quiet=True)
    assert grades.task == "grade" and grades.classes == [each for each in GRADES if each in grades.classes]


def test_grades_in_words_are_answered_in_words(dots, tmp_path):
    flags = ("--fit", dots.grades, "--task", "grade", "--robust", "none", "--out", tmp_path / "p.csv")
    result = cli_json("predict", dots.model, dots.images, *flags)
    assert result["task"] == "grade" and list(result["counts"]) == list(GRADES) and result["expected"]["kappa"] > 0.7
    assert all(row["label"] == GRADES[int(row["value"])] for row in rows_of(result["out"]).values())
    flags = ("--fit", result["classifier"], "--labels", dots.grades, "--out", tmp_path / "q.csv")
    assert "The weighted kappa is" in cli("predict", dots.model, dots.images, *flags).stdout
    for name, count in list(dots.counts.items())[50:]:
        (folder := tmp_path / "sorted" / GRADES[count // 10]).mkdir(parents=True, exist_ok=True)
        shutil.copy(dots.images / name, folder)
    by_folders = cli_json("predict", dots.model, tmp_path / "sorted", *flags[:2], "--out", tmp_path / "r.csv")
    assert by_folders["test"]["test_images"] == 40 and by_folders["test"]["kappa"] > 0.7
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


def test_suggest_keeps_the_numbers_as_they_were_typed_and_compare_ranks_by_error(dots, tmp_path):
    asked = augwise.suggest(dots.model, dots.images, tmp_path / "next.csv", count=10, labels=dots.table, quiet=True)
    rows = rows_of(asked.out)
    assert asked.chosen_by == {"coverage": 8, "random": 2} and rows["000.png"]["count"].endswith(" cells")
    assert [name for name, row in rows.items() if not row["count"]] == asked.suggested
    options = {"count": 5, "labels": dots.table, "fit": dots.fit.classifier, "quiet": True}
    assert len(augwise.suggest(dots.model, dots.images, tmp_path / "more.csv", **options).suggested) == 5

    save_encoder(new_encoder(seed=1), other := tmp_path / "other.safetensors")
    options = {"data": dots.images, "labels": dots.grades, "task": "grade", "quiet": True}
    compared = augwise.compare([dots.model, other], tmp_path / "compare.html", **options)
    errors = {name: each.cross_validated.error for name, each in compared.models.items()}
    assert compared.summary[0].startswith(f"{Path(min(errors, key=errors.get)).name} leads with a mean error")
    assert "weighted kappa" in Path(compared.out).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["number", "grade"])
def test_the_onnx_file_and_the_module_give_the_tables_values(dots, tmp_path, task):
    onnxruntime = pytest.importorskip("onnxruntime")
    table = dots.table if task == "number" else dots.grades
    fitted = augwise.predict(dots.model, dots.images, tmp_path / "p.csv", fit=table, task=task, quiet=True)
    exported = augwise.export(dots.model, tmp_path / "m.onnx", classifier=fitted.classifier, quiet=True)
    rows = list(rows_of(fitted.out).values())[50:]
    pixels = np.stack([np.asarray(Image.open(dots.images / row["path"])) for row in rows])
    found = dict(
        zip(exported.outputs, onnxruntime.InferenceSession(exported.out).run(None, {"pixels": pixels}), strict=True)
    )
    module = augwise.load(dots.model, classifier=fitted.classifier)
    own = module.outputs(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    for name in ("value", "low", "high"):
        in_table = pytest.approx([float(row[name]) for row in rows], abs=0.05)
        assert found[name] == in_table and own[name].detach().numpy() == in_table
    assert "Expected error" in Path(exported.card).read_text()
    if task == "grade":
        assert [exported.classes[place] for place in found["label"]] == [row["label"] for row in rows]
    else:
        options = {"classifier": fitted.classifier, "int8": dots.images, "quiet": True}
        assert augwise.export(dots.model, tmp_path / "small.onnx", **options).int8.agreement >= 0.99


@pytest.mark.slow
def test_a_published_model_measures_by_its_patches_wherever_the_classifier_goes(dots, teacher, tmp_path):
    options = {"robust": "none", "maps": tmp_path / "maps", "quiet": True}
    fitted = augwise.predict(teacher, dots.images, tmp_path / "p.csv", fit=dots.table, **options)
    module = augwise.load(teacher, classifier=fitted.classifier)
    assert module.encoder.dim == 3 * augwise.load(teacher).dim
    again = augwise.predict(teacher, dots.images, tmp_path / "q.csv", fit=fitted.classifier, quiet=True)
    assert rows_of(fitted.out)["089.png"]["value"] == rows_of(again.out)["089.png"]["value"]
    exported = augwise.export(teacher, tmp_path / "m.onnx", classifier=fitted.classifier, quiet=True)
    pixels = np.asarray(Image.open(dots.images / "089.png"))[None]
    (value,) = pytest.importorskip("onnxruntime").InferenceSession(exported.out).run(["value"], {"pixels": pixels})
    assert value[0] == pytest.approx(float(rows_of(fitted.out)["089.png"]["value"]), abs=0.5)
