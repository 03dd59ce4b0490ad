import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from support import QUICK, cli, cli_json, noise_images, refusal, write_classes

import augwise
from augwise import Policy
from augwise.advice import advisor, scoring
from augwise.advice.proxy import Learnt, Training, invariant_directions
from augwise.advice.scoring import Column, discount
from augwise.data.imageset import Findings
from augwise.data.splits import folds
from augwise.runs import setup as run_setup
from augwise.sources import folders

COUNT = 240
CROP_OR_STANDARD = {str(policy): policy for policy in (Policy.parse("crop"), scoring.STANDARD)}
TINT, STRIPES = np.arange(COUNT) % 2, np.arange(COUNT) // 2 % 2


@pytest.fixture(scope="module")
def striped(tmp_path_factory):
    """Stripes that lie or stand, in one of two tints of equal luminance."""
    root, random = tmp_path_factory.mktemp("striped"), np.random.default_rng(0)
    waves = np.sin(random.uniform(0.8, 1.6, (COUNT, 1)) * np.arange(16) + random.uniform(0, 6, (COUNT, 1)))
    gray = np.where(STRIPES[:, None, None], waves[:, None], waves[..., None]) * random.uniform(10, 30, (COUNT, 1, 1))
    tints = np.array([[12, -6, 0], [-12, 6, 0]])[TINT] + random.uniform(80, 170, (COUNT, 1))
    np.save(
        root / "images.npy",
        (gray[..., None] + tints[:, None, None] + random.normal(0, 4, (COUNT, 16, 16, 3))).astype(np.uint8),
    )
    rows = (f"images/{index},{TINT[index]},{STRIPES[index]}\n" for index in range(COUNT))
    (root / "labels.csv").write_text("path,tint,stripes\n" + "".join(rows))
    return root / "images.npy", "--labels", root / "labels.csv"


def test_the_directions_solve_the_generalised_eigenproblem():
    features = torch.randn(300, 1, 40) * torch.linspace(0.2, 3, 40) + torch.randn(300, 4, 40) @ torch.randn(40, 40) / 6
    ratios, directions = invariant_directions(features := features - features.mean(dim=(0, 1)))
    between = np.cov(features.mean(dim=1).T, bias=True)
    within = np.mean([np.cov(views.T) for views in features], axis=0)
    values, vectors = scipy.linalg.eigh(between, within + 0.03 * np.trace(within + between) / 40 * np.eye(40))
    np.testing.assert_allclose(ratios, values[::-1][:32], rtol=1e-3)
    np.testing.assert_allclose(directions[:, :4].abs(), abs(vectors / np.sqrt(1 + values))[:, ::-1][:, :4], atol=2e-3)


def test_what_is_explained_is_a_cross_validated_ridge_regression():
    codes = np.arange(90) % 3
    embeddings = torch.randn(90, 5) + 2 * torch.eye(3, 5)[codes]
    inputs = torch.nn.functional.normalize(embeddings).numpy() * 5**0.5
    given = cross_val_predict(Ridge(0.05 * 81), inputs, np.eye(3)[codes], cv=PredefinedSplit(folds(codes, None, 10)))
    np.testing.assert_allclose(
        Column(codes, None).explained(embeddings), (given[np.arange(90), codes] - 1 / 3) * 1.5, atol=1e-4
    )


@pytest.mark.parametrize(("target", "harmful", "harmless"), [("tint", "gray", "rotate"), ("stripes", "rotate", "gray")])
def test_an_op_that_erases_the_label_ranks_last(striped, target, harmful, harmless):
    typed = {"gray": "gray(p=0.9) + CROP(scale=0.5)", "rotate": "crop(scale=0.5)+rotate(p=0.75)"}
    found = cli_json("advise", *striped, "--target", target, "--policy", typed["gray"], "--policy", typed["rotate"])
    best, worst = found["ranking"]
    assert (best["policy"], worst["policy"], worst["tied"]) == (typed[harmless], typed[harmful], False)
    assert worst["behind"]["value"] == pytest.approx(best["score"] - worst["score"]) and 0 < worst["sigma"] <= 1
    effect = found["effects"][-1]
    assert (
        effect["op"].startswith(harmful) and effect["columns"][target]["value"] < -effect["columns"][target]["margin"]
    )
    assert found["recommended"]["policy"] == typed[harmless] and found["size"] == 16


@pytest.mark.slow
def test_a_head_is_recommended_where_the_policy_erases_a_column_and_its_command_runs(striped, tmp_path):
    flags = ("--target", "tint", "--policy", "crop(scale=0.5)+rotate(p=0.75)", "--report", tmp_path / "a.html")
    chosen = cli_json("advise", *striped, *flags)["recommended"]
    assert (chosen["method"], chosen["heads"]) == ("looc", ["rotate"]) and "'stripes' needs" in chosen["reasons"][0]
    result = cli_json(*shlex.split(chosen["command"])[1:], "--out", tmp_path / "run", "--epochs", 1)
    assert (result["method"], result["policy"], list(result["columns"])) == (
        "looc",
        chosen["policy"],
        ["tint", "stripes"],
    )
    assert cli_json("advise", *striped, "--policy", "crop(scale=0.5)")["recommended"]["method"] == "simclr"
    # This erases the stripes too, but a head for it has never been seen to pay.
    tilted = cli_json("advise", *striped, "--target", "tint", "--policy", "crop(scale=0.5)+tilt(degrees=180,p=1)")
    assert tilted["effects"][-1]["columns"] and tilted["recommended"]["method"] == "simclr"


def test_large_views_make_easy_policies_cost_more_and_a_slow_network_less(striped):
    easy, hard = (Learnt(None, None, ease) for ease in (3.0, 1.0))
    slow, usual, large = (
        discount(Policy(()), easy, each) / discount(Policy(()), hard, each)
        for each in (Training(slow=True), Training(), Training(96))
    )
    assert 1 > slow > usual > large
    default, plain = (
        cli_json("advise", *striped, "--policy", "flip", "--device", "cpu", *flags)
        for flags in ([], ["--backbone", "plain"])
    )
    assert plain["ranking"][0]["score"] > default["ranking"][0]["score"]
    assert "--backbone plain" in plain["recommended"]["command"]
    assert "resnet18" in refusal("advise", *striped, "--backbone", "resnet81")


def test_the_search_swaps_gray_for_mild_jitter_though_neither_half_gains_alone():
    def score(policy):
        ops = {op.name: op for op in policy.ops}
        jitter = getattr(ops.get("jitter"), "strength", 0)
        colour = {(True, 0): 5, (True, 0.5): 4, (False, 0.125): 6 if "blur" in ops else 0}
        return colour.get(("gray" in ops, jitter), 1)

    # From the standard policy, jitter goes first; then dropping gray, or adding jitter, would only lose.
    found = scoring.search(score, 3)
    assert "jitter(strength=0.125)" in str(found) and "gray" not in str(found)


def test_the_search_reaches_a_known_best_within_its_budget():
    wanted, calls = Policy.parse("crop(scale=0.6)+rotate+jitter(strength=1)+noise"), []

    def score(policy):
        calls.append(policy)
        return -len(set(policy.ops) ^ set(wanted.ops))

    assert scoring.search(score, 3) == wanted and len(calls) == len(set(calls)) <= scoring.MOST_POLICIES
    assert not {"gray", "stain", "dropout"} & {op.name for op in scoring.search(lambda policy: len(policy.ops), 1).ops}


def test_only_a_bounded_sample_of_training_images_is_decoded(tmp_path, monkeypatch):
    for split in ("train", "test", "unlabeled"):
        write_classes(tmp_path / split, count=6 if split == "train" else 20)
    paths, decode = set(), folders.decode_file
    monkeypatch.setattr(folders, "decode_file", lambda path, *rest: paths.add(path) or decode(path, *rest))
    monkeypatch.setattr("augwise.advice.preparation._FEWEST_LARGE_IMAGES", 10)
    monkeypatch.setattr("augwise.advice.preparation._IMAGES", 40)
    found = augwise.advise(tmp_path, policy="crop", teacher="none", quiet=True)
    assert (found.images, found.labelled, found.available, len(paths)) == (40, 18, 78, 40)
    assert {path.parts[-3] for path in paths} == {"train", "unlabeled"}


def test_without_labels_or_a_teacher_it_claims_nothing_and_names_what_ops_do():
    gray = augwise.advise(noise_images(30, channels=1).repeat(3, axis=3), quiet=True)
    assert [set(each) for each in gray.to_dict()["ranking"]] == [{"policy"}] and "gray" not in gray.recommended.policy
    assert gray.ops["gray"].movement < 0.01 < gray.ops["flip"].movement
    tinted = augwise.advise(noise_images(30) // 4 + noise_images(30, 1, 1) // 2, quiet=True)
    assert tinted.ops["gray"].erases["colour"] > 0.4 > 0.01 > tinted.ops["flip"].erases["colour"]
    assert tinted.recommended.policy == str(scoring.SAFEST) and "No teacher is at hand" in " ".join(tinted.notices)


@pytest.mark.parametrize("labelled", [0, 9])
def test_a_teachers_clusters_or_a_few_labels_spread_by_it_protect_colour(tmp_path, default_teacher, labelled):
    """The three colours have one luminance, so gray leaves nothing of them."""
    colours = np.array([[60, -31, 0], [-60, 31, 0], [0, -12, 60]])[np.arange(60) % 3, None, None]
    np.save(tmp_path / "images.npy", (noise_images(60, 20, 20, 1) // 4 + 90 + colours).astype(np.uint8))
    rows = [f"images/{index},{index % 3},{'train' if index < 9 else 'test'}" for index in range(12)]
    (tmp_path / "few.csv").write_text("\n".join(["path,label,split", *rows]))
    labels = tmp_path / "few.csv" if labelled else "none"
    found = augwise.advise(tmp_path / "images.npy", policy=["crop+gray(p=1)", "crop"], labels=labels, quiet=True)
    assert [each.policy for each in found.ranking] == ["crop", "crop+gray(p=1)"] and not found.ranking[1].tied
    assert (found.labelled, found.teacher.clusters) == ((9, None) if labelled else (0, 6))


def test_several_findings_are_judged_one_by_one():
    present = np.random.default_rng(0).random((200, 3)) < 0.3
    column = Column.of_findings(Findings(("a", "b", "c"), present, np.ones(200, bool)), None)
    knows = [column.explained(each).mean() for each in (torch.randn(200, 3), torch.from_numpy(present).float() - 0.5)]
    assert abs(knows[0]) < 0.05 and knows[1] > 0.9


@pytest.mark.parametrize(("share", "advised"), [(0.97, str(scoring.STANDARD)), (0.9, "crop")])
def test_a_search_leaves_the_standard_policy_only_for_a_clear_gain(folder, monkeypatch, share, advised):
    monkeypatch.setattr("augwise.advice.advisor._searched", lambda *_: CROP_OR_STANDARD)
    monkeypatch.setattr(advisor, "every_op", lambda channels: Policy.parse("flip"))
    monkeypatch.setattr(Column, "kept", lambda column, learnt: np.ones(len(column.rows)))
    monkeypatch.setattr(scoring, "discount", lambda policy, *_: share if policy == scoring.STANDARD else 1)
    found = augwise.advise(folder, quiet=True)
    assert (found.ranking[0].policy, found.recommended.policy) == ("crop", advised)


def test_verifying_drops_the_losers_early(striped, monkeypatch):
    monkeypatch.setattr("augwise.advice.advisor.STAGES", (2, 4, 6))
    flags = [word for policy in ("crop", "crop+flip", "crop+blur", "crop+gray(p=1)") for word in ("--policy", policy)]
    found = cli_json("advise", *striped, *flags, "--verify", 3)
    assert [trial["steps"] for trial in found["verified"]] == [6, 6, 2]
    assert found["recommended"]["policy"] == found["verified"][0]["policy"]
    assert "no labels" in refusal("advise", striped[0], "--verify", 2)


@pytest.mark.slow
def test_auto_is_the_default_is_explained_and_is_not_asked_again(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_POLICIES", 4)
    result = augwise.train(folder, tmp_path, **QUICK | {"policy": None, "size": 44})
    assert result.policy == result.advice.recommended.policy
    assert "How the policy was chosen" in Path(result.report).read_text()
    assert "may be a little high" in " ".join(result.notices) and "for tiny at 20 px" in " ".join(result.notices)
    monkeypatch.delattr(advisor, "search")
    assert cli("train", folder, "--out", tmp_path, "--resume", "--policy", "auto").exit_code == 0
    assert "augwise advise" in refusal("preview", folder, "--policy", "auto", "--out", tmp_path / "a.png")


@pytest.mark.parametrize(
    ("images_seen", "length"), [(15_000, None), (16_000, (166, 32)), (100_000, (500, 32)), (10**7, (1953, 256))]
)
def test_trials_are_a_small_share_of_a_long_run_and_never_longer_than_a_short_one(images_seen, length):
    assert run_setup.trial_length(SimpleNamespace(steps=images_seen / 256, batch_size=256)) == length


@pytest.mark.parametrize(("lead", "winner"), [(0, "crop"), (0.02, str(scoring.STANDARD))])
@pytest.mark.slow
def test_for_another_network_auto_takes_the_winner_of_real_trials(folder, tmp_path, monkeypatch, lead, winner):
    def judged(trainer, column):
        assert trainer.method.encoder.spec.backbone == "plain" and 0 <= knn(trainer, column) <= 1
        return 0.5 + lead * (trainer.recipe.policy == str(scoring.STANDARD))

    knn = advisor._cross_validated_knn
    monkeypatch.setattr(advisor, "_cross_validated_knn", judged)
    monkeypatch.setattr("augwise.runs.setup.trial_length", lambda recipe: (2, 8))
    monkeypatch.setattr("augwise.advice.advisor._searched", lambda *_: CROP_OR_STANDARD)
    monkeypatch.setattr(scoring, "discount", lambda policy, *_: 1 if policy != scoring.STANDARD else 0.01)
    result = augwise.train(folder, tmp_path / "auto", **QUICK | {"policy": None, "backbone": "plain"})
    assert result.policy == winner == result.advice.verified[0].policy and len(result.advice.verified) == 3
    assert "won a short real training" in Path(result.report).read_text()
    # The trials leave no trace in the run.
    augwise.train(folder, tmp_path / "given", **QUICK | {"policy": winner, "backbone": "plain"})
    assert len({(tmp_path / run / "encoder.safetensors").read_bytes() for run in ("auto", "given")}) == 1


@pytest.mark.parametrize("images", [np.zeros((12, 8, 8, 1), np.uint8), noise_images(12, 1, 1)], ids=["blank", "dots"])
def test_degenerate_images_get_finite_advice(images):
    found = augwise.advise({"images": images, "labels": np.arange(12) % 2}, policy=["none", "standard"], quiet=True)
    scores = [(each.score, each.class_distance) for each in found.ranking if each.score is not None]
    # Identical images are one group, which leaves nothing to cross-validate.
    assert np.isfinite(scores).all() and len(scores) == (2 if images.any() else 0) and found.recommended.policy
