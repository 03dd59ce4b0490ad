"""One answer for a group of images, also where only the groups have labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import new_encoder, noise_images, refusal, save_image

import augwise
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.pooling import MEAN, Rule, calibration, members_of
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import CLASSES
from augwise.classifiers.validation import validate
from augwise.cli import summaries
from augwise.data.imageset import Findings, Labels
from augwise.data.scale import Numbers, Scale
from augwise.prediction.fitting import Embedded
from augwise.prediction.groups import fit_with_groups
from augwise.sources import open_catalog

GROUPS, SIZE = 30, 10
NUMBERS = np.arange(GROUPS).repeat(SIZE)
SICK = NUMBERS % 2 == 1
LESION = SICK & (np.arange(GROUPS * SIZE) % SIZE == 3)


def fitted(shown, labels):
    features = torch.randn(len(NUMBERS), 12, generator=torch.Generator().manual_seed(0))
    features[:, 0] += 7 * torch.as_tensor(shown)
    embedded = Embedded(features, torch.zeros(len(features), 0), NeighbourMetric(features, None, NUMBERS), NUMBERS)
    classifier = fit_with_groups(embedded, labels, Labels.from_names(NUMBERS.astype(str).tolist())).classifier
    pooling = classifier.info.pooling
    expected = pooling.evidence and validate(pooling.evidence.restored()).expected
    return classifier, classifier.decide(classifier(features)), pooling, expected


def classes(sick):
    return Labels.from_names(np.where(sick, "sick", "well").tolist())


def test_a_rule_is_the_mean_of_each_groups_highest_scores():
    logits = torch.randn(9, 3)
    numbers = np.array([5, 2, 5, 5, 2, 5, 5, 2, 5])
    for group, row in zip((2, 5), Rule(0.3, background=1).pooled(logits, members_of(numbers)), strict=True):
        own = logits[numbers == group]
        count = {2: 1, 5: 2}[group]
        assert row.tolist() == pytest.approx([np.mean(sorted(own[:, n] - own[:, 1])[-count:]) for n in range(3)])


def test_calibration_is_logistic_regression_on_the_pooled_score():
    score = torch.randn(2000)
    truth = (torch.rand(2000) < (3 * score - 1).sigmoid()).long()
    factor, bias = calibration(CLASSES, torch.stack([0 * score, score], dim=1), truth)
    reference = LogisticRegression(C=1e6).fit(score[:, None], truth)
    assert [factor, float(bias[1] - bias[0])] == pytest.approx([reference.coef_[0, 0], *reference.intercept_], rel=0.03)


def test_labels_of_groups_find_the_one_image_that_shows_them_and_promise_nothing_of_an_image():
    classifier, answers, pooling, expected = fitted(LESION, classes(SICK))
    assert pooling.from_witnesses and pooling.rule.background == classifier.info.classes.index("well")
    assert ((answers == 0).numpy() == LESION).mean() > 0.99
    assert expected.accuracy > 0.9 and classifier.info.expected is None


def test_a_few_labels_of_single_images_leave_those_of_groups_what_they_are():
    codes = classes(SICK).codes
    codes[NUMBERS == GROUPS - 1] = [1, 1, *[-1] * (SIZE - 2)]  # two harmless images of a sick patient
    _, _, pooling, expected = fitted(LESION, Labels(("sick", "well"), codes))
    assert pooling.from_witnesses and expected.labels == {"sick": 14, "well": 15}


def test_a_class_that_every_image_shows_is_pooled_by_the_mean():
    classifier, _, pooling, expected = fitted(SICK, classes(SICK))
    assert pooling.rule == MEAN and expected.accuracy == 1 and classifier.info.expected.accuracy > 0.95


def test_labels_that_no_image_shows_promise_nothing():
    _, _, pooling, expected = fitted(np.zeros(len(NUMBERS)), classes(SICK))
    assert pooling.rule == MEAN and expected.low < 0.5


def test_labels_of_images_make_a_group_what_any_of_them_shows():
    _, _, pooling, expected = fitted(LESION, classes(LESION))
    assert expected.labels == {"sick": 15, "well": 15} and expected.accuracy > 0.9 and not pooling.from_witnesses
    few = Labels(("sick", "well"), np.where(np.arange(len(NUMBERS)) % SIZE < 5, ~LESION, -1))
    _, _, pooling, expected = fitted(LESION, few)
    assert pooling.rule.share < 1 and expected is None  # the other images might show it


def test_findings_and_numbers_are_pooled_too():
    _, answers, pooling, expected = fitted(LESION, Findings.from_sets([["polyp"] if sick else [] for sick in SICK]))
    assert pooling.from_witnesses and (answers[:, 0].numpy() == LESION).mean() > 0.98 and expected.accuracy > 0.9
    values = NUMBERS / GROUPS
    classifier, _, _, expected = fitted(values, Numbers.on(Scale(), Labels.from_names(values.astype(str).tolist())))
    assert expected.error < classifier.info.expected.error / 2  # the mean of ten has a third of the noise


def write_patients(root, numbers, name="P{number}/{image}.png", count=8):
    """The third image of every second patient is red."""
    for number in numbers:
        for image, pixels in enumerate(noise_images(count, 16, 16, seed=number) // 2):
            pixels[..., 0] += np.uint8(120 * (number % 2 and image == 2))
            save_image(root / name.format(number=number, image=image, serial=number * count + image), pixels)
    return root


def write_table(path, numbers, name="P{}"):
    path.write_text("patient,label\n" + "".join(f"{name.format(n)},{['well', 'sick'][n % 2]}\n" for n in numbers))
    return path


def rows_of(path):
    with Path(path).open() as file:
        return {row.get("group") or row["path"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "key", "grouping"),
    [
        ("P{number}/{image}.png", "P{}", "folder"),
        ("P{number}/axial/{image}.png", "p{}", "folder2"),
        ("P{number}_slice{image}.png", "P{}", "prefix"),
        ("{number}/{serial}.png", "{}", "folder"),
    ],
)
def test_a_table_of_patients_finds_their_images(tmp_path, name, key, grouping):
    folder = write_patients(tmp_path / "images", range(1, 6), name, count=3)
    catalog = open_catalog(folder, write_table(tmp_path / "patients.csv", [90, 1, 2, 3, 4], key))
    assert catalog.group_name == grouping and len(set(catalog.groups)) == 5
    assert catalog.columns == {"label": [label for label in ("sick", "well", "sick", "well", None) for _ in range(3)]}


def test_ids_that_name_images_are_not_taken_for_the_few_folders_of_the_same_names(tmp_path):
    folder = write_patients(tmp_path / "images", range(2), "{number}/{serial}.png", count=3)
    catalog = open_catalog(folder, write_table(tmp_path / "patients.csv", range(6), "{}"))
    assert catalog.groups is None and catalog.columns["label"] == ["well", "sick"] * 3


def test_a_table_of_patients_is_joined_to_one_of_images(tmp_path):
    folder = write_patients(tmp_path / "images", range(4), "{serial}.png", count=3)
    (tmp_path / "images.csv").write_text("file,patient\n" + "".join(f"{n}.png,{n // 3}\n" for n in range(12)))
    catalog = open_catalog(folder, [write_table(tmp_path / "patients.csv", range(4), "{}"), tmp_path / "images.csv"])
    assert catalog.group_name == "patient"
    assert catalog.columns["label"] == [["well", "sick"][int(path[:-4]) // 3 % 2] for path in catalog.ids]


@pytest.mark.slow
def test_patients_are_answered_now_later_under_a_threshold_and_after_an_update(tmp_path):
    encoder, folder = new_encoder(), write_patients(tmp_path / "images", range(24))
    table = write_table(tmp_path / "patients.csv", range(20))
    first = augwise.predict(encoder, folder, tmp_path / "first.csv", fit=table, robust="none", quiet=True)
    rows = rows_of(tmp_path / "first.groups.csv")
    assert [(row["label"], row["images"]) for row in rows.values()] == [("well", "8"), ("sick", "8")] * 12
    assert rows["P23"]["telling"].startswith("P23/2.png|") and rows["P1"]["given_label"] == "sick"
    assert first.expected is None and first.expected_by_group.accuracy > 0.85 and not first.likely_wrong
    assert "P1" not in json.dumps(Classifier.load(first.classifier).info.pooling.model_dump())
    assert "no labels" in refusal("inspect", folder, "--labels", first.groups)
    assert open_catalog(folder, first.out).groups == open_catalog(folder, table).groups

    with pytest.raises(augwise.InputError, match="hold for only a few images"):
        augwise.finetune(encoder, folder, tmp_path / "run", labels=table, quiet=True)

    later = write_patients(tmp_path / "later", range(30, 42))
    options = {"fit": first.classifier, "quiet": True}
    applied = augwise.predict(encoder, later, tmp_path / "later.csv", **options)
    assert [row["label"] for row in rows_of(applied.groups).values()] == ["well", "sick"] * 6
    assert applied.expected_by_group == first.expected_by_group
    wary = augwise.predict(encoder, later, tmp_path / "wary.csv", threshold="sick=0.0001", **options)
    assert wary.by_group.counts["sick"] == 12 and wary.expected_by_group.recall["well"] < 0.5

    options["labels"] = write_table(tmp_path / "later-patients.csv", range(30, 42))
    scored = augwise.predict(encoder, later, tmp_path / "scored.csv", **options)
    assert scored.test is None and (scored.by_group.test.accuracy, scored.by_group.test.test_images) == (1, 12)
    updated = augwise.predict(encoder, later, tmp_path / "updated.csv", update=True, **options)
    assert updated.counts["sick"] == updated.by_group.counts["sick"] == 6 and updated.expected is None


@pytest.mark.slow
def test_a_group_has_a_value_with_its_own_interval(tmp_path):
    for number in range(16):
        for image, pixels in enumerate(noise_images(4, 16, 16, seed=number) // 3 + np.uint8(10 * number)):
            save_image(tmp_path / "images" / f"plot{number}_{image}.png", pixels)
    (tmp_path / "plots.csv").write_text("plot,label\n" + "".join(f"plot{n},{n + 0.5}\n" for n in range(16) if n != 7))
    options = {"fit": tmp_path / "plots.csv", "robust": "none", "quiet": True}
    result = augwise.predict(new_encoder(), tmp_path / "images", tmp_path / "out.csv", **options)
    row = rows_of(result.groups)["plot7"]
    assert float(row["low"]) < float(row["value"]) < float(row["high"]) and abs(float(row["value"]) - 7.5) < 2
    assert result.expected_by_group.error < result.expected_by_group.guessing / 2


@pytest.mark.slow
def test_whole_groups_are_suggested_labelled_and_learnt_from(tmp_path):
    encoder, folder = new_encoder(), write_patients(tmp_path / "images", range(1, 17), "{number}/{serial}.png")
    assert "--group" in refusal("suggest", "timm:resnet18", folder, "--out", tmp_path / "a.csv", "--whole-groups")
    options = {"group": "folder", "whole_groups": True, "quiet": True}
    first = augwise.suggest(encoder, folder, tmp_path / "first.csv", count=8, labels="none", **options)
    rows = [
        f"{name},{['well', 'sick'][int(name) % 2]},{row['chosen_by']}\n" for name, row in rows_of(first.out).items()
    ]
    assert len(rows) == 8
    Path(first.out).write_text("path,label,chosen_by\n" + "".join(rows))
    second = augwise.suggest(encoder, folder, tmp_path / "second.csv", count=3, labels=first.out, quiet=True)
    assert len(rows_of(second.out)) == 11 and set(second.suggested).isdisjoint(first.suggested)

    page = augwise.label(encoder, folder, second.out, tasks=tmp_path / "tasks.json", count=5, **options)
    asked = [task["data"] for task in json.loads(Path(page.tasks).read_text())]
    assert (page.images, page.labelled) == (16, 8) and [each["path"] for each in asked[:3]] == second.suggested
    result = augwise.predict(encoder, folder, tmp_path / "out.csv", fit=second.out, robust="none", quiet=True)
    assert sum(result.expected_by_group.labels.values()) == 8 and result.by_group.groups == 16


@pytest.mark.slow
def test_groups_are_called_groups_and_the_map_of_a_grade_is_of_its_value(tmp_path):
    folder, model = write_patients(tmp_path / "images", range(8), "P{number}_{image}.png", 3), new_encoder()
    asked = augwise.suggest(model, folder, tmp_path / "a.csv", group="prefix", whole_groups=True, quiet=True)
    assert "8 of the 8 groups to label" in summaries.suggest(asked)[0]
    options = {"task": "grade=well,sick", "robust": "none", "maps": tmp_path / "maps", "quiet": True}
    table = write_table(tmp_path / "patients.csv", range(8))
    page = Path(augwise.predict(model, folder, tmp_path / "b.csv", fit=table, **options).report).read_text()
    assert "Answers for each group, 8 in all" in page
    assert "what raises an image" in page and "where the classifier sees" not in page
