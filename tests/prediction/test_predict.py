import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, cli_json, new_encoder, refusal, write_classes

import augwise
from augwise.evaluation.cross_validation import Folded, untuned_probe
from augwise.prediction.classifier import calibrate
from augwise.prediction.review import worth_labelling


def rows_of(path):
    return {row["path"]: row for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())}


def test_few_labels_label_the_rest_and_a_wrong_one_is_found(trained, folder, tmp_path):
    names = {"reds": "=red", "greens": "green", "blues": "blue"}
    given = {f"{kind}/{index}.png": name for kind, name in names.items() for index in range(10)} | {
        "reds/0.png": "blue"
    }
    (labels := tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{p},{n}\n" for p, n in given.items()))
    result = cli_json("predict", trained.out, folder, "--fit", labels, "--out", tmp_path / "p.csv", "--suggest", 5)
    rows = rows_of(result["out"])
    assert [row["label"] for row in rows.values()] == ["blue"] * 20 + ["green"] * 20 + ["'=red"] * 20
    for row in rows.values():
        shares = [float(row[f"p_{name}"]) for name in names.values()]
        assert sum(shares) == pytest.approx(1, abs=1e-4) and float(row["confidence"]) == max(shares)
    assert [each["path"] for each in result["likely_wrong"]] == ["reds/0.png"] and rows["reds/0.png"]["likely_wrong"]
    picks = [each["path"] for each in result["label_next"]]
    assert [rows[path]["label_next"] for path in picks] == list("12345") and not set(picks) & given.keys()
    assert Path(result["report"]).read_text().count("<img") == 6
    assert "among this command's inputs" in refusal(
        "predict", trained.out, folder, "--fit", labels, "--out", labels, "--overwrite"
    )
    assert "--overwrite" in refusal("predict", trained.out, folder, "--out", result["out"])
    assert augwise.inspect(folder, labels=result["out"]).classes == ["=red", "blue", "green"]


def test_a_saved_classifier_repeats_its_predictions_for_its_own_encoder_only(trained, folder, tmp_path):
    data = write_classes(tmp_path / "new", count=3, seed=5)
    first = augwise.predict(trained.out, data, tmp_path / "a.csv", fit=folder, quiet=True)
    shown = cli("predict", trained.out, data, "--fit", first.classifier, "--out", tmp_path / "b.csv").stdout
    assert rows_of(first.out) == rows_of(tmp_path / "b.csv") and "AUROC" in shown
    with pytest.raises(augwise.InputError, match="another encoder"):
        augwise.predict(new_encoder(), data, tmp_path / "c.csv", fit=first.classifier)
    assert "no labels to learn from" in refusal("predict", trained.out, data / "reds", "--out", tmp_path / "c.csv")


def test_the_users_test_split_is_scored_and_never_learnt_from(trained, tmp_path):
    write_classes(tmp_path / "data/train", ("a", "b"), 8)
    write_classes(tmp_path / "data/test", ("b", "a", "c"), 4, seed=1)
    result = augwise.predict(trained.out, tmp_path / "data", tmp_path / "p.csv", quiet=True)
    assert (list(result.counts), result.cross_validation.images) == (["a", "b"], 16)
    assert (result.test.accuracy, result.test.test_images) == (0, 12)


@pytest.mark.parametrize("signal", [0.0, 0.1, 0.25])
def test_confidence_matches_accuracy_on_new_images(signal):
    codes = torch.arange(5300) % 4
    features = signal * torch.randn(4, 100)[codes] + torch.randn(5300, 100)
    temperature = calibrate(Folded(features[:300], codes[:300], None, "abcd"))
    confidence, said = (
        (untuned_probe(features[:300], codes[:300], 4).logits(features[300:]) / temperature).softmax(1).max(1)
    )
    assert confidence.mean().item() == pytest.approx((said == codes[300:]).float().mean().item(), abs=0.06)


def test_suggestions_are_unsure_and_not_copies_of_each_other():
    first = torch.tensor([0.5, 0.501, 0.502, 0.6, 0.99, 0.5])
    features = torch.eye(6)[[0, 0, 0, 1, 2, 3]]
    assert worth_labelling(torch.stack([first, 1 - first], dim=1), features, np.arange(5), None, 2) == [0, 3]


def test_folders_that_are_no_classes_are_no_labels_and_no_file_is_replaced(trained, folder, tmp_path):
    data = write_classes(tmp_path / "new", ("batch 1", "batch 2"), 3)
    result = augwise.predict(trained.out, data, tmp_path / "a.csv", fit=folder, quiet=True)
    assert len(result.label_next) == 6 and not any(row["given_label"] for row in rows_of(result.out).values())
    (tmp_path / "b.html").write_text("notes")
    assert "b.html exists" in refusal("predict", trained.out, folder, "--out", tmp_path / "b.csv")
