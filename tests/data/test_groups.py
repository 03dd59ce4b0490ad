"""Each patient's images are nearly the same, and the label is the patient's coin toss: the true accuracy is chance."""

import shutil

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import QUICK, cli_json, noise_images, read, refusal

import augwise
from augwise.classifiers.metrics import Estimate, effective_count
from augwise.data.splits import folds, probe_split
from augwise.report.figures import embedding_figures
from augwise.sources import open_catalog

PATIENTS, EACH = 60, 5


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinic")
    looks = noise_images(PATIENTS, 4, 4).repeat(4, axis=1).repeat(4, axis=2).repeat(EACH, axis=0)
    exposures = np.tile(np.arange(EACH, dtype=np.uint8) * 16, PATIENTS)[:, None, None, None]  # so they are no copies
    np.save(root / "scans.npy", looks // 2 + exposures + noise_images(len(looks), 16, 16, seed=1) // 16)
    return root


def table(clinic, split=lambda index: ""):
    rows = (f"images/{i},{'ab'[i // EACH % 2]},p{i // EACH},{split(i)}\n" for i in range(PATIENTS * EACH))
    (clinic / "labels.csv").write_text("path,label,patient,split\n" + "".join(rows))
    return clinic / "labels.csv"


@pytest.mark.slow
def test_the_score_falls_to_chance_and_the_shortcut_is_named(clinic, tmp_path):
    data, labels = clinic / "scans.npy", table(clinic)
    run = augwise.train(data, tmp_path, labels=labels, group="patient", **QUICK)
    inflated = cli_json("evaluate", tmp_path, data, "--labels", labels, "--group", "none")
    assert min(inflated["knn"], inflated["linear"]) > 0.95
    assert "would be lost" in refusal("embed", tmp_path, data, "--labels", labels, "--out", labels)
    grouped = cli_json("evaluate", tmp_path, data, "--labels", labels)
    assert grouped["knn"] == run.knn < 0.65 and grouped["linear"] < 0.65 and list(grouped["columns"]) == ["label"]
    assert grouped["columns"]["label"]["effective_images"] < 2 * PATIENTS
    found = cli_json("diagnose", tmp_path, data, "--labels", labels, "--group", "patient")
    assert found["group"]["accuracy"] > 0.95 and found["group"]["chance"] == pytest.approx(4 / 119, abs=0.003)
    assert "shortcut" in [finding["topic"] for finding in found["findings"]]


@pytest.mark.slow
def test_the_advisor_finds_nothing_once_groups_are_kept_apart(clinic, tmp_path):
    def advised(toss, group):
        coins = np.random.default_rng(toss).permutation(PATIENTS) % 2
        rows = (f"images/{i},{coins[i // EACH]},p{i // EACH}\n" for i in range(PATIENTS * EACH))
        (labels := tmp_path / "labels.csv").write_text("path,label,patient\n" + "".join(rows))
        return augwise.advise(clinic / "scans.npy", policy="crop(scale=0.8)", labels=labels, group=group, quiet=True)

    inflated, grouped = ([advised(toss, group) for toss in range(5)] for group in ("none", None))
    scores = [np.mean([each.ranking[0].score for each in tosses]) for tosses in (inflated, grouped)]
    assert scores[0] > 0.08 and abs(scores[1]) < 0.04
    assert sum("noise" in " ".join(each.recommended.reasons) for each in grouped) >= 4


@pytest.mark.parametrize(
    ("split", "notice"),
    [
        (lambda i: "", ""),
        (lambda i: "test" if i % EACH == 0 else "train", "your splits are set aside"),
        (lambda i: "test" if i < 52 else "unlabeled" if i == 52 else "train", "1 of the groups"),
    ],
)
def test_no_group_is_on_two_sides_or_among_its_own_neighbours(clinic, split, notice):
    images, notices = read(clinic / "scans.npy", labels=table(clinic, split), group="patient")
    parts = probe_split(images, images.target)
    patients = [set(images.groups.codes[part]) for part in (parts.tune_fit, parts.tune, parts.test)]
    assert all(patients) and sum(map(len, patients)) == PATIENTS and notice in notices
    assert not set(images.groups.codes[images.training_indices]) & patients[2]


def test_pictured_neighbours_are_of_other_groups(clinic):
    images, _ = read(clinic / "scans.npy", labels=table(clinic, lambda i: "train"), group="patient", target="label")
    images.splits[:] = "train"
    for query, *neighbours in embedding_figures(images, torch.eye(PATIENTS).repeat_interleave(EACH, 0)).neighbours:
        patients = [int(tile.path.split("/")[1]) // EACH for tile in (query, *neighbours)]
        assert len(patients) == 8 and patients[0] not in patients[1:]


def test_a_wrong_group_is_refused(clinic):
    flags = ("inspect", clinic / "scans.npy", "--labels", table(clinic))
    assert "Did you mean 'patient'" in refusal(*flags, "--group", "pateint")
    assert "cannot be both" in refusal(*flags, "--group", "label", "--target", "label")


@given(st.integers(0, 1000))
def test_folds_keep_groups_whole_and_classes_even(seed):
    random = np.random.default_rng(seed)
    group_ids = random.integers(0, 80, 400)
    codes = random.choice(3, 80, p=[0.5, 0.3, 0.2])[group_ids]
    grouped, plain = (folds(codes, each, 5, seed) for each in (group_ids, None))
    assert len(set(zip(group_ids, grouped, strict=True))) == len(set(group_ids))
    for code in range(3):
        assert np.ptp(np.bincount(plain[codes == code], minlength=5)) <= 1
        assert np.ptp(np.bincount(grouped[codes == code], minlength=5)) <= np.bincount(group_ids).max()


def test_intervals_over_groups_cover_the_truth_and_plain_ones_do_not():
    random, group_ids, covered = np.random.default_rng(0), np.arange(300) // 15, []
    for _ in range(300):
        right = torch.from_numpy(random.random(300) < random.beta(1.4, 0.6, 20)[group_ids])
        covered.append([each.low < 0.7 < each.high for each in (Estimate.of(right, group_ids), Estimate.of(right))])
    grouped, plain = np.mean(covered, axis=0)
    assert 0.92 < grouped < 0.99 and plain < 0.7


@pytest.mark.parametrize("groups", [2, 4, 6, 40])
def test_copies_of_an_image_count_as_one(groups):
    group_ids = np.arange(groups * 7) // 7
    expected = (groups - 1) * (1.96 / scipy.stats.t.ppf(0.975, groups - 1)) ** 2
    assert effective_count(torch.from_numpy(group_ids % 2), group_ids) == pytest.approx(expected, rel=0.01)


def test_unlabelled_images_follow_their_group_and_leave_the_users_splits_alone(clinic, tmp_path):
    def row(i):
        label, split = ("ab"[i // EACH % 2], "test" if i < 50 else "train") if i % EACH == 0 else ("", "")
        return f"images/{i},{label},p{i // EACH},{split}\n"

    (tmp_path / "t.csv").write_text("path,label,patient,split\n" + "".join(map(row, range(PATIENTS * EACH))))
    images, notices = read(clinic / "scans.npy", labels=tmp_path / "t.csv", group="patient")
    assert images.indices("test").tolist() == list(range(50)) and not notices


@pytest.mark.parametrize("choice", [None, "holdout=fixed"])
def test_more_labels_do_not_move_a_grouped_hold_out(clinic, tmp_path, choice):
    def held(labelled):
        rows = (f"images/{i},{'ab'[i // 7 % 2] * (i in labelled)},p{i // EACH}\n" for i in range(PATIENTS * EACH))
        (tmp_path / "t.csv").write_text("path,label,patient\n" + "".join(rows))
        images, _ = read(clinic / "scans.npy", labels=tmp_path / "t.csv", group="patient", read=choice)
        return images.indices("test").tolist()

    first = held(range(0, 100, 3))
    assert 30 <= len(first) <= 90 and first == held(range(200)) == held(range(300 if choice else 299))


def opened_with(tmp_path, header, cells, **options):
    rows = (f"images/{i},{cells(i)}\n" for i in range(24))
    (tmp_path / "t.csv").write_text(f"image_id,{header}\n" + "".join(rows))
    return open_catalog(noise_images(24, 2, 2), tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    "column", ["lesion_id", "PatientID", "Patient ID", "anon_case_no", "slide", "subject", "scene"]
)
def test_an_id_that_repeats_is_the_group_and_is_named(tmp_path, column):
    def cells(i):
        return f"X{i // 4},{'ab'[i % 2]}"

    catalog = opened_with(tmp_path, f"{column},dx", cells)
    assert (list(catalog.columns), catalog.group_name, len(set(catalog.groups))) == (["dx"], column, 6)
    assert f"'{column}' is the group" in " ".join(catalog.notices)
    off = opened_with(tmp_path, f"{column},dx", cells, group="none")
    assert off.groups is None and off.target_name == "dx"
    assert opened_with(tmp_path, f"{column},dx", cells, read="rules=0.1").groups is None


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("patient_age", lambda i: 30 + i // 4),
        ("age_group", lambda i: f"{i // 4}0s"),
        ("age_group_id", lambda i: i // 4),
        ("group", lambda i: ["control", "treated"][i // 12]),
        ("group", lambda i: f"{i // 4}0-{i // 4}9"),
        ("scene", lambda i: ["street", "park", "beach", "hall"][i // 6]),
        ("sequence", lambda i: ["T1", "T2"][i // 12]),
        ("class_id", lambda i: i % 2),
        ("lesion_id", lambda i: i % 2),
        ("patient_id", lambda i: i),
        ("patient_id", lambda i: "unknown" if i > 3 else i),
    ],
)
def test_a_column_that_only_looks_like_a_group_is_none(tmp_path, column, value):
    assert opened_with(tmp_path, f"label,{column}", lambda i: f"{'ab'[i % 2]},{value(i)}").groups is None


def test_the_widest_group_is_taken_unless_it_is_all_there_is_to_learn(tmp_path):
    both = opened_with(tmp_path, "lesion_id,patient_id,label", lambda i: f"{i // 2},{i // 6},{'ab'[i % 2]}")
    assert (both.group_name, list(both.columns)) == ("patient_id", ["label"])
    assert opened_with(tmp_path, "patient_id", lambda i: i // 4).columns == {}
    assert opened_with(tmp_path, "person_id", lambda i: i // 4).target_name == "person_id"


def test_labels_that_miss_the_fixed_hold_out_can_still_be_scored(clinic, tmp_path):
    def opened(labelled):
        rows = (f"images/{i},{'ab'[i % 2] * (i in labelled)},p{i // EACH}\n" for i in range(PATIENTS * EACH))
        (tmp_path / "t.csv").write_text("path,label,patient\n" + "".join(rows))
        return read(clinic / "scans.npy", labels=tmp_path / "t.csv", group="patient")[0]

    images = opened(opened(range(10)).indices("train")[:20])
    split = probe_split(images, images.target)
    assert (len(split.fit), len(split.test)) == (15, 5)


@pytest.mark.parametrize("labels", [None, "none", "few.csv"])
def test_the_metadata_in_a_folder_gives_the_groups_whatever_gives_the_labels(folder, tmp_path, labels):
    data = shutil.copytree(folder, tmp_path / "data")
    rows = (f"{name}/{i}.png,P{i}\n" for name in ("reds", "blues") for i in range(5))
    (data / "metadata.csv").write_text("file_name,Patient\n" + "".join(rows))
    (tmp_path / "few.csv").write_text("path,label\nreds/0.png,a\nblues/1.png,b\n")
    assert open_catalog(data, tmp_path / labels if labels == "few.csv" else labels).group_name == "Patient"
