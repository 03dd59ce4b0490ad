import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from support import cli_json, noise_images, refusal, snapshot
from torch import nn

import augwise
from augwise.adaptation.worth import worth
from augwise.data.loading import load_images
from augwise.data.sources import open_catalog
from augwise.embeddings.embedder import Embedder
from augwise.progress import Progress
from augwise.runs.adaptation import AdaptRun

SHORT = {"minutes": 0.01, "quiet": True, "device": "cpu"}
pytestmark = pytest.mark.usefixtures("default_teacher")


@pytest.fixture(scope="module")
def adapted(folder, teacher, tmp_path_factory):
    return cli_json("adapt", folder, "--out", tmp_path_factory.mktemp("adapted"), "--from", teacher, "--minutes", 0.02)


def embeddings(model, data, tmp_path, **options):
    return np.load(augwise.embed(model, data, tmp_path / "e.npz", quiet=True, **options).out)["embeddings"]


def test_the_result_sets_frozen_beside_adapted(adapted):
    assert [part["name"] for part in adapted["parts"]] == ["frozen", "layers", "specialist"]
    assert sum(part["dim"] for part in adapted["parts"]) == augwise.load(adapted["out"]).dim
    assert adapted["linear"] > 0.9 and {"knn", "linear"} <= adapted["frozen"].keys() and adapted["seconds"] > 0
    assert "The frozen model" in Path(adapted["report"]).read_text()


def test_the_embeddings_that_it_cached_are_those_of_the_saved_encoder(adapted, folder, teacher, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Embedder, "clean")
        cached, frozen = (embeddings(model, folder, tmp_path) for model in (adapted["out"], teacher))
    monkeypatch.setenv("AUGWISE_CACHE_GB", "0")
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(cached, embeddings(adapted["out"], folder, tmp_path), atol=2e-3)
    np.testing.assert_allclose(frozen, embeddings(teacher, folder, tmp_path), atol=1e-4)


def test_the_run_is_a_model_like_any_other(adapted, folder, tmp_path):
    run, views = adapted["out"], torch.rand(3, 3, 28, 28)
    session = onnxruntime.InferenceSession(augwise.export(run, tmp_path / "a.onnx").out)
    np.testing.assert_allclose(
        session.run(None, {"images": views.numpy()})[0], augwise.load(run)(views).detach(), atol=2e-3
    )
    assert augwise.evaluate(run, folder, size=42, quiet=True).linear > 0.9
    assert augwise.diagnose(run, folder, sample=8, views=2, quiet=True).invariance
    assert "already holds a run" in refusal("train", folder, "--out", run, "--resume")


def test_a_stopped_run_resumes_to_the_same_encoder_and_only_as_it_was(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(AdaptRun, "join", lambda *_: exec("raise KeyboardInterrupt"))
        with pytest.raises(KeyboardInterrupt):
            augwise.adapt(folder, tmp_path, labels="none", **SHORT)
    before = snapshot(tmp_path)
    assert "--resume" in refusal("adapt", folder, "--out", tmp_path)
    assert "--seed is not set in the run" in refusal("adapt", folder, "--out", tmp_path, "--resume", "--seed", 3)
    assert "other images" in refusal("adapt", folder / "reds", "--out", tmp_path, "--resume")
    assert "no encoder yet" in refusal("embed", tmp_path, folder, "--out", tmp_path / "a.npz")
    assert snapshot(tmp_path) == before
    result = augwise.adapt(folder, tmp_path, labels="none", resume=True, quiet=True)
    first = (tmp_path / "encoder.safetensors").read_bytes()
    assert result.knn is None and result.frozen is None and result.worth.properties
    (tmp_path / "checkpoint.safetensors").unlink()
    augwise.adapt(folder, tmp_path, labels="none", resume=True, quiet=True)
    assert hash((tmp_path / "encoder.safetensors").read_bytes()) == hash(first)


def test_without_labels_the_verdict_follows_how_far_the_teacher_crowds_the_images():
    images = load_images(open_catalog(noise_images(200, 8, 8)), 8, Progress(quiet=True))
    features = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    spread_out, crowded = (worth(each, features, images, np.arange(200)) for each in (features, features + 3))
    assert (spread_out.verdict, crowded.verdict) == ("small", "likely")
    assert crowded.spread == pytest.approx(1 / (1 + 3**2), abs=0.01)
    assert worth(features[:50], features[:50], images, np.arange(50)).verdict == "unknown"


def test_the_teacher_sees_the_named_bands_and_the_specialist_all(tmp_path):
    images = noise_images(24, 16, 16, 5, np.uint16) // 16
    encoder = augwise.load(augwise.adapt(images, tmp_path, bands="4,3,2", **SHORT).out)
    views, frozen = torch.rand(2, 5, 28, 28), encoder.parts[0].dim
    other = torch.cat([torch.rand(2, 1, 28, 28), views[:, 1:]], dim=1)
    assert encoder.spec.value_range.high[0] > 3900 and not torch.allclose(encoder(views), encoder(other), atol=1e-3)
    torch.testing.assert_close(encoder(views)[:, :frozen], encoder(other)[:, :frozen])
    with pytest.raises(augwise.InputError, match="3 numbers from 1 to 5"):
        augwise.adapt(images, tmp_path / "other", bands="6,1,2", **SHORT)


@pytest.mark.parametrize("source", ["module", "resnet"])
def test_other_teachers_are_adapted_to_gray_images(source, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.AdaptiveAvgPool2d(1))
    if source == "resnet":
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model := tmp_path / "m", safe_serialization=True)
    result = augwise.adapt(noise_images(16, 16, 16, 1), tmp_path / "run", from_=model, size=32, **SHORT)
    assert augwise.load(result.out)(torch.rand(2, 1, 32, 32)).isfinite().all()


def test_a_student_is_one_timm_network_that_keeps_the_classes(folder, tmp_path):
    result = augwise.adapt(folder, tmp_path / "run", student="test_resnet", **SHORT | {"minutes": 0.04})
    assert result.linear > 0.9 and result.student.joined.linear > 0.9 and result.student.agreement > 0.2
    student, views = augwise.load(result.out), torch.rand(2, 3, 32, 32)
    network = timm.create_model(f"local-dir:{augwise.export(result.out, tmp_path / 'timm').out}", pretrained=True)
    torch.testing.assert_close(network.eval()(student.normalise(views)), student(views))
    assert augwise.load(tmp_path / "run/joined.safetensors").dim == student.dim
    assert json.loads((tmp_path / "run/adaptation.json").read_text())["version"] == 2


def test_offline_it_says_where_to_put_the_model_and_writes_nothing(folder, tmp_path):
    message = refusal("adapt", folder, "--out", tmp_path / "run", "--from", "hf:facebook/dinov2-small")
    assert "--local-dir" in message and not (tmp_path / "run").exists()
