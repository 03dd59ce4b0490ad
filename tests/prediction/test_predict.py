import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, cli_json, new_encoder, refusal, save_image, write_classes

import augwise
from augwise.api.load import load
from augwise.models.encoder import Encoder
from augwise.models.registry import save_encoder


def rows_of(path):
    return {row["path"]: row for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())}


def test_few_labels_label_the_rest_and_a_wrong_one_is_found(folder, tmp_path):
    # Not a run: one on so few images whitens their noise, and then a wrong label also turns its nearest neighbour.
    save_encoder(new_encoder(), model := tmp_path / "encoder.safetensors")
    names = {"reds": "=red", "greens": "green", "blues": "blue"}
    given = {f"{kind}/{index}.png": name for kind, name in names.items() for index in range(10)} | {
        "reds/0.png": "blue"
    }
    (labels := tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{p},{n}\n" for p, n in given.items()))
    result = cli_json("predict", model, folder, "--fit", labels, "--out", tmp_path / "p.csv", "--suggest", 5)
    rows = rows_of(result["out"])
    assert [row["label"] for row in rows.values()] == ["blue"] * 20 + ["green"] * 20 + ["'=red"] * 20
    for row in rows.values():
        shares = [float(row[f"p_{name}"]) for name in names.values()]
        assert sum(shares) == pytest.approx(1, abs=1e-4) and float(row["confidence"]) == max(shares)
    assert [each["path"] for each in result["likely_wrong"]] == ["reds/0.png"] and rows["reds/0.png"]["likely_wrong"]
    picks = [each["path"] for each in result["label_next"]]
    assert [rows[path]["label_next"] for path in picks] == list("12345") and not set(picks) & given.keys()
    mapped = 6
    assert Path(result["report"]).read_text().count("<img") == 3 * 6 + mapped + 5 + 1 + result["unfamiliar"]
    expected = result["expected"]
    assert expected["low"] < expected["accuracy"] < expected["high"] and set(expected["recall"]) == set(names.values())
    assert any("taken as a random sample" in warning for warning in expected["warnings"])
    assert "among this command's inputs" in refusal(
        "predict", model, folder, "--fit", labels, "--out", labels, "--overwrite"
    )
    assert "--overwrite" in refusal("predict", model, folder, "--out", result["out"])
    assert augwise.inspect(folder, labels=result["out"]).classes == ["=red", "blue", "green"]


def test_a_saved_classifier_repeats_its_predictions_for_its_own_encoder_only(trained, folder, tmp_path):
    data = write_classes(tmp_path / "new", count=3, seed=5)
    first = augwise.predict(trained.out, data, tmp_path / "a.csv", fit=folder, quiet=True)
    shown = cli("predict", trained.out, data, "--fit", first.classifier, "--out", tmp_path / "b.csv").stdout
    assert rows_of(first.out) == rows_of(tmp_path / "b.csv") and "Expect about" in shown and "AUROC" not in shown
    page = Path(first.report).read_text()
    assert "Twice the labels should give about" in page and "likely to help" not in page  # one answer, not two
    with pytest.raises(augwise.InputError, match="another encoder"):
        augwise.predict(new_encoder(), data, tmp_path / "c.csv", fit=first.classifier)
    assert "no labels to learn from" in refusal("predict", trained.out, data / "reds", "--out", tmp_path / "c.csv")


def test_the_users_test_split_is_scored_and_never_learnt_from(trained, tmp_path):
    write_classes(tmp_path / "data/train", ("a", "b"), 8)
    write_classes(tmp_path / "data/test", ("b", "a", "c"), 4, seed=1)
    result = augwise.predict(trained.out, tmp_path / "data", tmp_path / "p.csv", quiet=True)
    assert (list(result.counts), result.cross_validation.images) == (["a", "b"], 16)
    assert (result.test.accuracy, result.test.test_images) == (0, 12)
    assert result.test.unlearnt == ["c"] and "never learnt" in Path(result.report).read_text()


def test_folders_that_are_no_classes_are_no_labels_and_no_file_is_replaced(trained, folder, tmp_path):
    data = write_classes(tmp_path / "new", ("batch 1", "batch 2"), 3)
    result = augwise.predict(trained.out, data, tmp_path / "a.csv", fit=folder, quiet=True)
    assert len(result.label_next) == 6 and not any(row["given_label"] for row in rows_of(result.out).values())
    (tmp_path / "b.html").write_text("notes")
    assert "b.html exists" in refusal("predict", trained.out, folder, "--out", tmp_path / "b.csv")


def test_a_classifier_brings_its_size_and_frame_and_refuses_any_other_preparation(folder, tmp_path):
    encoder = new_encoder()
    first = augwise.predict(encoder, folder, tmp_path / "a.csv", size=20, frame="whole", quiet=True)
    spec = load(encoder, classifier=first.classifier).spec
    assert (spec.size, spec.frame) == (20, "whole")
    shifted = Encoder(encoder.spec.model_copy(update={"mean": (0.1, 0.2, 0.3)}))
    shifted.load_state_dict(encoder.state_dict())
    for model, options in ((shifted, {}), (encoder, {"frame": "center"}), (encoder, {"size": 16})):
        with pytest.raises(augwise.InputError, match="prepared in another way"):
            load(model, classifier=first.classifier, **options)


def test_the_module_gives_predicts_probabilities_and_flags(tmp_path):
    random, encoder = np.random.RandomState(0), new_encoder()
    images = (random.randint(0, 60, (90, 16, 16, 3)) + 120 * np.eye(3)[np.arange(90) % 3, None, None]).astype(np.uint8)
    labelled = {"images": images[:60], "labels": np.arange(60) % 3}
    images[-1] = 255 * (np.indices((16, 16)).sum(axis=0) % 2)[..., None]
    result = augwise.predict(encoder, images[60:], tmp_path / "p.csv", fit=labelled, quiet=True)
    rows = rows_of(result.out).values()
    expected = np.array([[float(row[f"p_{name}"]) for name in "012"] for row in rows])
    flags = [row["unfamiliar"] == "yes" for row in rows]
    assert flags[-1] and sum(flags) <= 4 and (expected.argmax(axis=1) == np.arange(30) % 3)[:-1].all()

    module, batch = load(encoder, classifier=result.classifier), torch.from_numpy(images[60:]).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(module(batch).detach(), expected, atol=1e-4)
    assert module.classes == list("012") and module.unfamiliar(batch).tolist() == flags
    with pytest.raises(augwise.InputError, match="cannot hold a classifier"):
        augwise.export(encoder, tmp_path / "folder", classifier=result.classifier)


def test_several_findings_are_predicted_scored_and_suggested(tmp_path):
    random, encoder, names = np.random.RandomState(0), new_encoder(), ["red", "green", "blue"]
    present = random.rand(90, 3) < 0.4
    for index, own in enumerate(present):
        save_image(tmp_path / f"data/{index}.png", (random.randint(0, 60, (16, 16, 3)) + 150 * own).astype(np.uint8))
    cells = ["|".join(sorted(np.compress(own, names))) or "(no finding)" for own in present]
    (labels := tmp_path / "l.csv").write_text("path,label\n" + "".join(f"{i}.png,{cells[i]}\n" for i in range(60)))
    result = augwise.predict(encoder, tmp_path / "data", tmp_path / "p.csv", labels=labels, quiet=True)
    rows = rows_of(result.out)
    assert result.task == "multilabel" and [rows[f"{i}.png"]["label"] for i in range(60, 90)] == cells[60:]
    assert result.multilabel.auroc > 0.99 and set(result.expected.recall) == set(names)
    assert "Average precision" in Path(result.report).read_text()
    more = augwise.suggest(encoder, tmp_path / "data", tmp_path / "m.csv", labels=labels, count=10, quiet=True)
    assert [row["label"] for row in rows_of(more.out).values()] == cells[:60] + [""] * 10


def test_suggest_goes_from_no_labels_to_predict_and_keeps_the_users_rows_and_columns(trained, folder, tmp_path):
    first = cli_json("suggest", trained.out, folder, "--count", 20, "--out", tmp_path / "1.csv")
    rows = rows_of(first["out"])
    assert list(rows) == first["suggested"] and first["chosen_by"] == {"coverage": 16, "random": 4}
    assert not any(row["label"] for row in rows.values()) and "ignored" in first["notices"][0]
    lines = [f"{path};{path.split('/')[0]};{row['chosen_by']};-1,5 mm" for path, row in rows.items()]
    lines[-1] = lines[-1].replace(f";{first['suggested'][-1].split('/')[0]};", ";;")  # skipped
    (labels := tmp_path / "filled.csv").write_text("\n".join(["file;label;chosen_by;Depth", *lines]), "utf-16")
    second = augwise.suggest(trained.out, folder, tmp_path / "2.csv", labels=labels, count=10, quiet=True)
    again = list(rows_of(second.out).values())
    assert [";".join(row.values()) for row in again[:20]] == lines and len(again) == 30
    assert [row["path"] for row in again[20:]] == second.suggested and second.chosen_by["random"] == 2
    assert "inputs" in refusal("suggest", trained.out, folder, "--labels", labels, "--out", labels, "--overwrite")
    expected = augwise.predict(trained.out, folder, tmp_path / "p.csv", fit=second.out, quiet=True).expected
    assert expected.random_labels == 4 and not any("taken as a random" in each for each in expected.warnings)


def test_an_image_that_a_table_lists_without_a_label_takes_its_row_along(trained, folder, tmp_path):
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))
    patients = {path: f"p{index // 6}" for index, path in enumerate(paths)}
    (labels := tmp_path / "l.csv").write_text(
        "path,label,patient\n" + "".join(f"{p},,{n}\n" for p, n in patients.items())
    )
    result = augwise.suggest(trained.out, folder, tmp_path / "s.csv", labels=labels, group="patient", count=5)
    rows = rows_of(result.out)
    assert {path: row["patient"] for path, row in rows.items()} == patients and list(rows)[-5:] == result.suggested
    assert len(Path(result.out).read_text().splitlines()) == 61
