import filecmp
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from support import cli, cli_json, noise_images, refusal, save_image, snapshot
from torch import nn

import augwise
from augwise.adaptation import pipeline
from augwise.embeddings.embedder import Embedder
from augwise.training.trainer import Trainer

SHORT = {"minutes": 0.002, "quiet": True, "device": "cpu"}
TRAINED = SHORT | {"method": "simclr", "fast": True}
TRAINED_FLAGS = ("--minutes", 0.002, "--method", "simclr", "--fast", "--device", "cpu")
pytestmark = pytest.mark.usefixtures("default_teacher")


@pytest.fixture(scope="module", autouse=True)
def _foreign():
    """Whatever spread a model of random weights has, --fast then trains the model itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("augwise.adaptation.plan._FOREIGN_SPREAD", 1)
        yield


@pytest.fixture(scope="module")
def adapted(folder, teacher, tmp_path_factory):
    return cli_json("adapt", folder, "--out", tmp_path_factory.mktemp("adapted"), "--from", teacher, *TRAINED_FLAGS)


def embeddings(model, data, tmp_path, **options):
    out = augwise.embed(model, data, tmp_path / "e.npz", overwrite=True, quiet=True, **options).out
    return np.load(out)["embeddings"]


def interrupt(*_):
    raise KeyboardInterrupt


def names(parts):
    return [part.name for part in parts]


def test_the_result_sets_frozen_beside_adapted(adapted):
    assert [part["name"] for part in adapted["parts"]] == ["trained", "layers", "appearance"]
    assert sum(part["dim"] for part in adapted["parts"]) == augwise.load(adapted["out"]).dim
    assert {"knn", "linear"} <= adapted["frozen"].keys() and adapted["test_images"] == 12 and adapted["seconds"] > 0
    assert "The frozen model" in Path(adapted["report"]).read_text()


@pytest.mark.parametrize("method", ["simclr", "arcl", "aal", "looc"])
def test_a_method_trains_the_pretrained_weights(method, folder, teacher, tmp_path):
    result = augwise.adapt(folder, tmp_path, labels="none", **TRAINED | {"method": method})
    before, after = augwise.load(teacher), augwise.load(result.out).backbone.teacher
    changes = [(new - old).abs().max().item() for new, old in zip(after.parameters(), before.parameters(), strict=True)]
    assert result.method == method and 0 < np.median(changes) < 0.01


def test_few_images_leave_the_model_frozen(folder, teacher, tmp_path):
    result = augwise.adapt(folder, tmp_path, labels="none", **SHORT)
    assert (result.method, result.steps, result.parts[0].name) == ("none", 0, "frozen") and "too few" in result.reason
    assert augwise.load(result.out).backbone.teacher.fingerprint() == augwise.load(teacher).fingerprint()


@pytest.mark.slow
def test_where_training_is_no_sure_gain_the_frozen_model_stays_beside_a_trained_copy(teacher, tmp_path):
    images = noise_images(24, 16, 16, 1)
    result = augwise.adapt(images, tmp_path / "run", method="simclr", **SHORT)
    encoder, views = augwise.load(result.out), torch.rand(2, 1, 28, 28)
    assert names(result.parts) == ["frozen", "layers", "specialist", "appearance"]
    assert encoder.backbone.teacher.fingerprint() == augwise.load(teacher).fingerprint()
    assert encoder.backbone.specialist.backbone.teacher.fingerprint() != augwise.load(teacher).fingerprint()
    session = onnxruntime.InferenceSession(augwise.export(result.out, tmp_path / "a.onnx").out)
    np.testing.assert_allclose(session.run(None, {"images": views.numpy()})[0], encoder(views).detach(), atol=2e-3)


def test_images_with_an_upright_are_not_turned(tmp_path):
    images = noise_images(64, 28, 28) // 4
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(4), nn.Flatten())
    anyhow = augwise.adapt(images, tmp_path / "anyhow", from_=model, **SHORT).policy.split("+")
    images[:, :14] += 190
    upright = augwise.adapt(images, tmp_path / "upright", from_=model, **SHORT).policy.split("+")
    assert set(anyhow) - set(upright) == {"vflip", "rotate(p=0.75)"} and "flip" in upright


def test_the_embeddings_that_it_cached_are_those_of_the_saved_encoder(folder, tmp_path, monkeypatch):
    run = augwise.adapt(folder, tmp_path / "run", labels="none", **TRAINED).out
    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "_batches", interrupt)
        cached = embeddings(run, folder, tmp_path)
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(cached, embeddings(run, folder, tmp_path), atol=2e-3)


@pytest.mark.slow
def test_the_run_is_a_model_like_any_other(adapted, folder, tmp_path):
    run, views = adapted["out"], torch.rand(3, 3, 28, 28)
    session = onnxruntime.InferenceSession(augwise.export(run, tmp_path / "a.onnx").out)
    np.testing.assert_allclose(
        session.run(None, {"images": views.numpy()})[0], augwise.load(run)(views).detach(), atol=2e-3
    )
    assert augwise.load(run).variant(size=42)(torch.rand(2, 3, 42, 42)).shape == (2, augwise.load(run).dim)
    assert augwise.diagnose(run, folder, sample=8, views=2, quiet=True).invariance
    assert "already holds a run" in refusal("train", folder, "--out", run, "--resume")


@pytest.mark.parametrize(
    ("owner", "stage"),
    [(pipeline, "survey"), (Trainer, "learn"), (pipeline, "project"), (pipeline, "score")],
    ids=["survey", "training", "projection", "scoring"],
)
def test_a_run_stopped_in_any_stage_resumes_to_the_same_encoder(
    owner, stage, adapted, folder, teacher, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(owner, stage, interrupt)
        stopped = cli("adapt", folder, "--out", tmp_path, "--from", teacher, *TRAINED_FLAGS)
    assert stopped.exit_code == 130 and "--resume" in stopped.stderr
    augwise.adapt(folder, tmp_path, resume=True, quiet=True)
    assert filecmp.cmp(tmp_path / "encoder.safetensors", Path(adapted["out"], "encoder.safetensors"), shallow=False)


def test_a_stopped_run_resumes_only_as_it_was(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "project", interrupt)
        with pytest.raises(KeyboardInterrupt):
            augwise.adapt(folder, tmp_path, labels="none", **SHORT)
    before = snapshot(tmp_path)
    assert "--resume" in refusal("adapt", folder, "--out", tmp_path)
    assert "--seed is 0 in the run, not 3" in refusal("adapt", folder, "--out", tmp_path, "--resume", "--seed", 3)
    assert "other images" in refusal("adapt", folder / "reds", "--out", tmp_path, "--resume")
    assert "no encoder yet" in refusal("embed", tmp_path, folder, "--out", tmp_path / "a.npz")
    assert snapshot(tmp_path) == before
    result = augwise.adapt(folder, tmp_path, resume=True, quiet=True)
    assert result.knn is None and result.frozen is None and result.worth.properties


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_of_the_last_release_keeps_its_files_and_goes_on(finished, tmp_path, teacher, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    record = Path("adapted/adaptation.json")
    if not finished:
        model = {"teacher_fingerprint": augwise.load(teacher).fingerprint(), "results": None}
        record.write_text(json.dumps(json.loads(record.read_text()) | model))
        Path("adapted/encoder.safetensors").rename("adapted/checkpoint.safetensors")
        shutil.copytree(teacher, "teacher")
    before = {path: content for path, content in snapshot("adapted").items() if path != record}
    result = augwise.adapt("images", "adapted", labels="none", resume=True, quiet=True)
    assert names(result.parts) == ["frozen", "layers", "specialist" if finished else "appearance"]
    assert before.items() <= snapshot("adapted").items()


def test_a_run_remembers_its_group(tmp_path):
    rows = [f"{index}.png,{'ab'[index % 2]},{index // 4}" for index in range(40)]
    for index in range(40):
        save_image(tmp_path / f"images/{index}.png")
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label,tray", *rows]))
    run = augwise.adapt(tmp_path / "images", tmp_path / "run", labels=table, group="tray", **SHORT).out
    result = augwise.evaluate(run, tmp_path / "images", labels=table, quiet=True)
    assert list(result.columns) == ["label"] and result.columns["label"].effective_images
    assert "--group tray" in " ".join(result.notices)


def test_the_model_sees_the_named_bands_and_a_specialist_all(tmp_path):
    images = noise_images(24, 16, 16, 5, np.uint16) // 16
    encoder = augwise.load(augwise.adapt(images, tmp_path, bands="4,3,2", **SHORT).out)
    views, frozen = torch.rand(2, 5, 28, 28), encoder.parts[0].dim
    other = torch.cat([torch.rand(2, 1, 28, 28), views[:, 1:]], dim=1)
    assert encoder.spec.value_range.high[0] > 3900 and not torch.allclose(encoder(views), encoder(other), atol=1e-3)
    torch.testing.assert_close(encoder(views)[:, :frozen], encoder(other)[:, :frozen])
    with pytest.raises(augwise.InputError, match="3 numbers from 1 to 5"):
        augwise.adapt(images, tmp_path / "other", bands="6,1,2", **SHORT)


@pytest.mark.parametrize("source", ["module", "resnet"])
def test_other_models_are_adapted_to_gray_images(source, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.AdaptiveAvgPool2d(1))
    if source == "resnet":
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model := tmp_path / "m", safe_serialization=True)
    images = noise_images(16, 16, 16, 1)
    result = augwise.adapt(images, tmp_path / "run", from_=model, size=32, method="simclr", **SHORT)
    assert result.method == ("simclr" if source == "resnet" else "none")
    assert augwise.load(result.out)(torch.rand(2, 1, 32, 32)).isfinite().all()


def test_a_student_that_passes_its_check_is_the_encoder_and_one_timm_network(tmp_path):
    tints = np.random.default_rng(0).integers(0, 200, (100, 1, 1, 3), np.uint8)
    result = augwise.adapt(tints + noise_images(100, 20, 20) // 64, tmp_path / "run", student="test_resnet", **SHORT)
    assert result.student.shortfall is None and names(result.parts) == ["student"]
    student, views = augwise.load(result.out), torch.rand(2, 3, 32, 32)
    network = timm.create_model(f"local-dir:{augwise.export(result.out, tmp_path / 'timm').out}", pretrained=True)
    torch.testing.assert_close(network.eval()(student.normalise(views)), student(views))
    assert augwise.load(tmp_path / "run/joined.safetensors").dim == student.dim


def test_a_student_that_only_knows_its_own_images_is_not_the_encoder(tmp_path):
    result = augwise.adapt(noise_images(40, 28, 28), tmp_path, student="test_resnet", **SHORT)
    assert result.student.agreement < 0.5 * result.student.seen_agreement and result.student.shortfall
    assert filecmp.cmp(tmp_path / "encoder.safetensors", tmp_path / "joined.safetensors", shallow=False)
    assert "the large one was kept" in Path(result.report).read_text()
    assert augwise.load(tmp_path / "student.safetensors").spec.backbone == "test_resnet"


@pytest.mark.slow
def test_the_unchecked_student_of_the_first_format_stays_the_encoder(tmp_path):
    images, record = noise_images(40, 28, 28), tmp_path / "adaptation.json"
    augwise.adapt(images, tmp_path, student="test_resnet", **SHORT)
    student = (tmp_path / "student.safetensors").replace(tmp_path / "encoder.safetensors").read_bytes()
    lacking = dict.fromkeys(["plan", "student_recipe", "student_check", "results"])
    record.write_text(json.dumps(json.loads(record.read_text()) | lacking))
    result = augwise.adapt(images, tmp_path, resume=True, quiet=True)
    assert "An earlier release" in result.reason and result.student.shortfall is None
    assert (tmp_path / "encoder.safetensors").read_bytes() == student


def test_offline_it_says_where_to_put_the_model_and_writes_nothing(folder, tmp_path):
    message = refusal("adapt", folder, "--out", tmp_path / "run", "--from", "hf:facebook/dinov2-small")
    assert "--local-dir" in message and not (tmp_path / "run").exists()
