import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, cli, cli_json, noise_images, read, refusal, save_image, write_classes
from torchvision.transforms.v2.functional import rgb_to_grayscale

import augwise
from augwise.data.imageset import Labels
from augwise.diagnosis.probes import recovery
from augwise.evaluation.sampling import choose_sample
from augwise.theory.measures import movement


def mean_colour(views):
    return views.mean(dim=(2, 3))


def gray_edges(views):
    return rgb_to_grayscale(views).diff(dim=3)


def topics(result):
    return {finding.topic: finding for finding in result.findings}


def test_movement_is_relative_to_the_distance_between_images():
    images = torch.randn(4000, 8)
    assert movement(images, images.roll(1, 0)) == pytest.approx(1, abs=0.02)
    assert movement(images, images + torch.eye(8)[0]) == pytest.approx(1 / 4, abs=0.01)


def test_recovery_is_the_explained_share_of_variance():
    features = torch.randn(3000, 2, 20)
    assert recovery(features, features[..., :1] + torch.randn(3000, 2, 1)) == pytest.approx(0.5, abs=0.04)
    wide = torch.randn(300, 1, 512) / torch.arange(1, 513) ** 0.5 + torch.tensor([[0.0], [0.05]]) * torch.randn(512)
    assert recovery(wide + 0.03 * torch.randn(300, 2, 512), torch.tensor([[0.0], [1.0]]).expand(300, 2, 1)) > 0.8
    assert recovery(features[:30], torch.randn(30, 2, 1)) < 0.1


def test_a_callable_that_is_blind_by_construction_is_found_out(folder):
    blind_to_turns, blind_to_colour = (augwise.diagnose(f, folder, quiet=True) for f in (mean_colour, gray_edges))
    assert blind_to_turns.invariance["rotate"].movement < 1e-3 < 0.3 < blind_to_turns.invariance["gray"].movement
    assert "ignores orientation" in topics(blind_to_turns) and "ignores colour" not in topics(blind_to_turns)
    finding = topics(blind_to_colour)["ignores colour"]
    assert "colour separates your classes" in finding.text and "--method looc --heads color" in finding.remedy
    assert blind_to_turns.bound.measured_error == 0


@pytest.mark.parametrize(
    ("policy", "lost", "kept"),
    [
        ("crop(scale=0.5)+jitter(hue=0.5)+gray", "colour", "orientation"),
        ("crop(scale=0.5)+rotate(p=0.75)", "orientation", "colour"),
    ],
)
@pytest.mark.slow
def test_it_finds_which_factor_of_the_shapes_an_encoder_was_trained_to_ignore(tmp_path, policy, lost, kept):
    trained = augwise.train("shapes", tmp_path, **QUICK | {"policy": policy, "epochs": 4, "batch_size": 64})
    unlabelled = augwise.diagnose(tmp_path, "shapes", labels="none", sample=300, quiet=True)
    for result in (trained, unlabelled):
        assert f"ignores {lost}" in topics(result) and f"ignores {kept}" not in topics(result)
    assert f"the classes of '{lost}'" in topics(trained)[f"ignores {lost}"].text


def test_the_command_gives_the_contracts_keys_and_updates_the_runs_report(folder, trained, tmp_path):
    run = shutil.copytree(trained.out, tmp_path / "run")
    assert "each with 3 views" in (run / "report.html").read_text()
    result = cli_json("diagnose", run, folder, "--sample", 30)
    for key in ("alignment", "worst_alignment", "uniformity", "effective_rank", "divergence", "sigma", "delta"):
        assert isinstance(result[key], float)
    assert result["bound"]["condition_holds"] is False and "error_bound" not in result["bound"]
    assert result["alignment"] < result["worst_alignment"] and result["sigma"] >= result["sigma_unaugmented"]
    assert "gives no bound" in cli("diagnose", run, folder, "--policy", "flip").stdout
    page = (run / "report.html").read_text()
    assert "30 of 48 training images, each with 7 views" in page and "under flip" in page and "with 3 views" not in page


def test_only_the_sample_is_decoded_and_never_a_test_image(folder, monkeypatch):
    images, opened, decode = read(folder)[0], [], augwise.sources.folders.decode_file
    test_files = {folder / images.ids[index] for index in images.indices("test")}
    monkeypatch.setenv("AUGWISE_CACHE_GB", "0")
    monkeypatch.setattr(
        "augwise.sources.folders.decode_file", lambda path, *rest: opened.append(path) or decode(path, *rest)
    )
    augwise.diagnose(mean_colour, folder, size=16, sample=40, quiet=True)
    assert len(set(opened)) == 40 and not test_files & set(opened)


def test_the_sample_reaches_rare_classes_and_thins_countless_ones():
    rare = Labels(("a", "b"), np.repeat([-1, 0, 1], [5000, 5000, 4]))
    assert np.bincount(rare.codes[choose_sample(np.arange(10004), rare, 100)]).tolist() == [96, 4]
    countless = Labels(tuple(map(str, range(500))), np.arange(10000) % 500)
    assert set(np.bincount(countless.codes[choose_sample(np.arange(10000), countless, 100)])) == {0, 10}


def some_not_finite(views):
    return mean_colour(views) / (views[:, :1, 0, 0] < 0.8)


@pytest.mark.parametrize(
    ("model", "present", "absent", "sentence"),
    [
        (lambda views: torch.ones(len(views), 4), "sigma", "alignment", "same embedding"),
        (lambda views: np.full((len(views), 4), np.nan), "sigma", "bound", "not finite"),
        (lambda views: torch.randn(len(views), 4), "divergence", "bound", "Equal views"),
        (some_not_finite, "bound", None, "Left out, because their embeddings are not finite"),
    ],
)
def test_bad_features_get_what_can_be_computed_and_a_sentence(folder, tmp_path, model, present, absent, sentence):
    result = augwise.diagnose(model, folder, policy="flip", report=tmp_path / "a.html", quiet=True).to_dict()
    json.dumps(result, allow_nan=False)
    assert present in result and absent not in result and sentence in (tmp_path / "a.html").read_text()


def test_few_classes_get_what_can_be_computed_and_a_sentence(tmp_path):
    def diagnosed(data):
        result = augwise.diagnose(mean_colour, data, report=tmp_path / "a.html", quiet=True)
        return result.sigma is not None, result.bound is not None, " ".join(result.gaps)

    data = write_classes(tmp_path / "data", ("only",), 8)
    assert diagnosed(data / "only")[:2] == (False, False) and "Without labels" in diagnosed(data / "only")[2]
    assert diagnosed(data)[:2] == (True, False) and "two classes" in diagnosed(data)[2]
    save_image(write_classes(data, ("second",), 8, seed=1) / "lonely" / "a.png")
    assert diagnosed(data)[:2] == (True, True) and "left out: lonely" in diagnosed(data)[2]
    assert "needs 6 images" in diagnosed(noise_images(2))[2]


def test_a_module_is_left_as_it_was_and_a_wrong_output_is_explained(folder):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 5, 5), torch.nn.BatchNorm2d(4))
    assert augwise.diagnose(module, folder, quiet=True).features == 4 * 4 * 4
    assert module.training and module[1].num_batches_tracked == 0
    with pytest.raises(augwise.InputError, match="returned a dict"):
        augwise.diagnose(lambda views: {"features": views}, folder, quiet=True)


def test_compare_ranks_runs_only_on_the_same_data(folder, trained, tmp_path):
    larger = augwise.train(folder, tmp_path / "larger", **QUICK | {"size": 8, "method": "moco"})
    result = cli_json("compare", trained.out, larger.out, "--out", tmp_path / "a.html")
    assert result["same_data"] and [run["knn"] for run in result["runs"].values()] == [trained.knn, larger.knn]
    assert result["summary"][0] in (tmp_path / "a.html").read_text()
    other = augwise.train(folder / "reds", tmp_path / "other", **QUICK)
    result = augwise.compare([trained.out, other.out], tmp_path / "a.html", quiet=True)
    assert result.summary == [] and "do not compare" in Path(result.out).read_text()
    assert "two or more" in refusal("compare", trained.out)
    assert "is no model" in refusal("compare", trained.out, folder)
    assert "would be lost" in refusal("compare", trained.out, other.out, "--out", other.report)


def test_classes_that_the_sample_leaves_out_are_counted(tmp_path):
    np.savez(tmp_path / "a.npz", images=noise_images(120, 8, 8), labels=np.arange(120) % 6)
    assert "3 of the 6 classes" in " ".join(
        augwise.diagnose(mean_colour, tmp_path / "a.npz", sample=30, quiet=True).gaps
    )
