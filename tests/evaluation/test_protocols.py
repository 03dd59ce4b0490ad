"""Each protocol, on features or networks whose right score is known."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.neighbors import NearestCentroid, NearestNeighbors
from sklearn.preprocessing import normalize
from support import cli, cli_json, new_encoder, noise_images, read, refusal, snapshot

import augwise
from augwise.data.imageset import Labels
from augwise.data.splits import ProbeSplit, probe_split
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.evaluation import corruptions, protocols
from augwise.evaluation.protocols import PapersProbe, ShippedClassifier, retrieval, rotation, shift
from augwise.evaluation.scores import Task
from augwise.evaluation.suite import PROTOCOLS
from augwise.models.framing import Framing
from augwise.progress import Progress


@pytest.fixture(scope="module")
def task():
    x, y = make_classification(900, 20, n_informative=8, n_classes=8, weights=[0.3] + [0.1] * 6, random_state=0)
    split = ProbeSplit(np.arange(600), np.arange(600, 900), np.arange(500), np.arange(500, 600))
    return Task(torch.from_numpy(x).float(), Labels(tuple("abcdefgh"), y), split)


def embedder_of(network, data):
    return Embedder(network, read(data)[0], 16, Framing(), Machine.choose("cpu"), Progress(quiet=True))


def test_centres_top5_and_mean_per_class_match_scikit_learn(task):
    found, unit = task.scored(["linear", "centers"], 1)[0].model_dump(), normalize(task.features)
    logits, codes = task.probe.logits(task.features[600:]).numpy(), task.codes.numpy()
    assert found["centers"] == NearestCentroid().fit(unit[:600], codes[:600]).score(unit[600:], codes[600:])
    assert found["top5"] == metrics.top_k_accuracy_score(codes[600:], logits, k=5)
    assert found["mean_per_class"] == pytest.approx(metrics.balanced_accuracy_score(codes[600:], logits.argmax(1)))


def test_top5_is_left_out_with_five_classes_or_fewer(trained):
    assert "top5" not in trained.to_dict() and "mean_per_class" in trained.to_dict()


def test_retrieval_matches_scikit_learn(task):
    rows = NearestNeighbors(n_neighbors=10, metric="cosine").fit(task.features[:600]).kneighbors(task.features[600:])[1]
    scores = retrieval(task, torch.eye(8)[task.codes], "an oracle")
    assert scores.precision == pytest.approx((task.codes[rows] == task.truth[:, None]).double().mean())
    assert scores.low < scores.precision < scores.high < scores.against.precision == 1


def test_few_shot_draws_its_shots_from_train_and_gives_students_interval(task):
    draws = [protocols.support(task, 5, trial) for trial in range(10)]
    assert len(set(map(frozenset, draws))) == 10
    assert all(draw.max() < 600 and task.codes[draw].bincount().tolist() == [5] * 8 for draw in draws)
    learner = ShippedClassifier(task, None)
    scores, trials = protocols.few_shot(learner, learner, 5), protocols.trial_accuracies(task, learner, 5).numpy()
    expected = stats.t.interval(0.95, 9, trials.mean(), stats.sem(trials))
    assert (scores.low, scores.high) == pytest.approx(expected, abs=1e-4)


def test_rotation_is_found_only_by_features_that_keep_it():
    sky_on_top = noise_images(60, 16, 16) // 2
    sky_on_top[:, :5] += 120
    seeing = embedder_of(lambda views: views.flatten(1), sky_on_top)
    scores = rotation(seeing, replace(seeing, network=lambda views: views.flatten(2).amax(dim=2)), None)
    assert (scores.accuracy, scores.untrained, scores.test_images, scores.train_images) == (1, 0.25, 12, 48)


def test_a_refitted_probe_survives_a_shift_that_keeps_the_information(folder):
    embedder = embedder_of(lambda views: views.mean(dim=(2, 3)), folder)
    task = Task(embedder.features, embedder.images.target, probe_split(embedder.images, embedder.images.target))
    domains = {"same": "flip(p=1)", "negative": "solarize(threshold=0,p=1)"}
    policies = {name: augwise.Policy.parse(text) for name, text in domains.items()}
    for learner in (PapersProbe(task), ShippedClassifier(task, embedder)):
        scores = shift(embedder, task, learner, policies, None)
        assert [(domain.accuracy, domain.clean_probe) for domain in scores.values()] == [(1, 1), (1, 0)]


@pytest.mark.parametrize("channels", [1, 3, 7])
def test_every_corruption_grows_with_its_severity(channels):
    views = torch.nn.functional.interpolate(torch.rand(8, channels, 10, 10), 40, mode="bilinear")
    for group in corruptions.GROUPS.values():
        for kind, levels in group.items():
            changed = [corruptions.corrupt(views, kind, level, torch.Generator().manual_seed(0)) for level in levels]
            errors = [(view - views).square().mean() for view in changed]
            assert errors[0] > 0 and errors == sorted(errors), kind.__name__
            assert all(view.shape == views.shape and view.min() >= 0 and view.max() <= 1 for view in changed)


def test_fine_tuning_learns_the_labels_and_leaves_the_encoder_alone(folder):
    encoder = new_encoder()
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    scores = augwise.evaluate(encoder, folder, protocol="finetune", finetune_steps=8, quiet=True).finetune
    assert scores.accuracy == 1 and scores.validation[str(scores.lr)] == max(scores.validation.values())
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)


@pytest.mark.slow
def test_every_protocol_reaches_the_json_the_terminal_and_the_runs_report(folder, trained, tmp_path):
    run = shutil.copytree(trained.out, tmp_path / "run")
    flags = ("--finetune-steps", 2, "--against", trained.out, "--report", tmp_path / "a.html")
    result = cli_json("evaluate", run, folder, "--protocol", "all", *flags)
    assert set(PROTOCOLS) <= result.keys() and isinstance(result["rotation"], float)
    assert list(result["shift"]) == ["gray", "crop", "flip", "jitter", "gray+jitter"]
    assert result["retrieval"]["against"]["precision"] == result["retrieval"]["precision"]
    assert snapshot(run)[run / "encoder.safetensors"] == Path(trained.out, "encoder.safetensors").read_bytes()

    assert "noise(p=1)" in cli("evaluate", run, folder, "--policy", "noise(p=1)").stdout
    augwise.train(folder, run, resume=True, quiet=True)
    assert "noise(p=1)" in (run / "report.html").read_text()
    for page in (tmp_path / "a.html", run / "report.html"):
        for title in (
            "class centre",
            "Rotation",
            "Few labels",
            "gray+jitter",
            "weather",
            "Fine-tuning",
            "This encoder",
        ):
            assert title in page.read_text()


def test_rotation_alone_needs_no_labels(folder, trained):
    encoder = augwise.load(trained.out)
    assert 0 <= augwise.evaluate(encoder, folder / "reds", protocol="rotation", quiet=True).rotation <= 1
    assert "whole numbers" in refusal("evaluate", trained.out, folder, "--shots", "five")


@pytest.mark.parametrize(("ours", "theirs"), [(3, 1), (3, 7), (5, 3), (1, 3)])
def test_transfer_takes_another_size_and_channel_count(ours, theirs, tmp_path):
    labels = np.arange(60) % 2
    images = noise_images(60, 45, 30, theirs, np.uint16) // 32 + (2000 * labels).astype(np.uint16).reshape(-1, 1, 1, 1)
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    result = augwise.evaluate(new_encoder(channels=ours), tmp_path / "a.npz", size=24, quiet=True)
    assert result.linear == 1 and f"have {theirs}" in result.notices[0]
