"""What an earlier release stored must open whole. Each archive here was packed by make.py."""

import csv
import json
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import augwise
from augwise.labels.table import LabelTable
from augwise.sources import open_catalog
from augwise.storage.files import FORMAT_VERSIONS

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name, autouse=True)
def _unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def holds(whole, part):
    """Every value of `part` is in `whole`, which may have gained keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items() if key != "version")
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_there_is_an_archive_of_the_current_formats():
    assert f"v{max(FORMAT_VERSIONS.values())}.tar.xz" in [path.name for path in ARCHIVES]


@pytest.mark.parametrize("model", ["finished", "exported", "adapted"])
def test_a_model_gives_the_embeddings_that_it_gave(model):
    if not Path(model).exists():
        pytest.skip("that release had no adapt")
    found, expected = (np.load(path) for path in (augwise.embed(model, "images", "now.npz").out, f"{model}.npz"))
    assert found["paths"].tolist() == expected["paths"].tolist()
    errors = np.linalg.norm(found["embeddings"] - expected["embeddings"], axis=1)
    assert errors.max() < 0.01 * np.linalg.norm(expected["embeddings"].std(axis=0))


def test_a_report_gains_a_result_and_loses_none():
    files = [Path("finished", name) for name in ("results.json", "figures.json")]
    before = [json.loads(file.read_text()) for file in files]
    result = augwise.evaluate("finished", "images", protocol="rotation")
    assert "not updated" not in " ".join(result.notices)
    assert holds([json.loads(file.read_text()) for file in files], before)
    page = Path(result.report).read_text()
    assert "How the policy was chosen" in page and "Fine-tuning" in page and "without labels</h2>" in page


def test_a_stopped_run_finishes_under_its_config_and_compares():
    result = augwise.train("images", "stopped", config="config.toml", resume=True)
    assert (result.steps, result.method, result.policy) == (6, "moco", "crop(scale=0.5)+jitter(strength=0.25)")
    assert augwise.compare(["finished", "stopped"]).runs["finished"].method == "looc++"


def test_a_classifier_still_fits_its_encoder():
    result = augwise.predict("finished", "images", "now.csv", fit="predictions.classifier.safetensors")
    rows = list(csv.DictReader(Path(result.out).read_text().splitlines()))
    expected = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert [float(row["p_a"]) for row in rows] == pytest.approx([float(row["p_a"]) for row in expected], abs=0.01)


def rows_of(table):
    return list(csv.DictReader(Path(table).read_text().splitlines()))


def column(rows, name):
    return [row.get(name) for row in rows]


def needs(name):
    if not Path(name).exists():
        pytest.skip(f"that release stored no {name}")


@pytest.mark.parametrize("name", ["careful", "findings-fit", "moved", "deep-fit", "adapted-fit", "close-up"])
def test_each_kind_of_classifier_gives_the_answers_that_it_gave(name):
    needs("answers.json")
    model, data = json.loads(Path("answers.json").read_text())[name]
    rows = rows_of(augwise.predict(model, data, "now.csv", fit=f"{name}.classifier.safetensors").out)
    expected = rows_of(f"{name}.answers.csv")
    for header in ("path", "label", "unfamiliar", "unsure"):
        assert column(rows, header) == column(expected, header), header
    for header in (header for header in expected[0] if header.startswith("p_")):
        assert np.array(column(rows, header), float) == pytest.approx(
            np.array(column(expected, header), float), abs=0.01
        )


def test_a_detector_gives_the_scores_that_it_gave():
    needs("scores.detector.safetensors")
    rows = rows_of(augwise.anomalies("teacher", "later", "now.csv", fit="scores.detector.safetensors").out)
    expected = rows_of("scores.answers.csv")
    assert column(rows, "flagged") == column(expected, "flagged")
    assert np.array(column(rows, "score"), float) == pytest.approx(np.array(column(expected, "score"), float), rel=0.01)


def assert_same_figures(table, stored, headers, **tolerance):
    for header in headers:
        found, expected = (np.array(column(rows_of(each), header), float) for each in (table, stored))
        assert found == pytest.approx(expected, **tolerance), header


def test_a_fine_tuned_run_gives_its_result_and_its_answers_again():
    needs("tuned")
    run = augwise.finetune("teacher", "many", "tuned", resume=True)
    assert run.shipped == "both" and run.held_out_labels + run.taught_labels == 22
    table = augwise.predict("tuned", "later", "now.csv", fit=run.classifier).out
    assert_same_figures(table, "tuned.answers.csv", ["p_a"], abs=0.01)


def test_a_number_and_a_segmenter_measure_what_they_measured():
    needs("areas.segmenter.safetensors")
    table = augwise.predict("teacher", "images", "values.csv", fit="number.classifier.safetensors").out
    assert_same_figures(table, "number.answers.csv", ["value", "low", "high"], rel=0.01)
    table = augwise.segment("teacher", "images", "now.csv", fit="areas.segmenter.safetensors").out
    assert_same_figures(table, "areas.answers.csv", ["area_1"], abs=0.02)


def test_a_table_of_labels_keeps_its_names_and_what_the_page_remembered():
    needs("page.csv")
    table = LabelTable.open(Path("page.csv"), partial(open_catalog, "images"))
    names = ["crack, hairline", "=good", "007"]
    assert {path: row.labels for path, row in table.entries.items()} == {f"{i}.png": (names[i % 3],) for i in range(9)}
    assert table.notes["classes"] == [*names, "unused"]
