"""Exports are read by a process that cannot import augwise."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from support import QUICK, cli_json, new_encoder, noise_images, refusal, save_image, snapshot

import augwise

READER = """
import json, sys
sys.modules["augwise"] = None
import numpy as np, onnxruntime, tifffile, timm, torch, torchvision
from PIL import Image
from safetensors.torch import load_file

torch.set_grad_enabled(False)
found = {}
for name in ("resnet", "vit"):
    model = timm.create_model(f"local-dir:{name}", pretrained=True).eval()
    prepared = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open("photo/a.png"))[None]
    found[name] = model(prepared)
    if name == "resnet":
        plain = torchvision.models.resnet18().eval()
        plain.fc = torch.nn.Identity()
        plain.load_state_dict(load_file("resnet/model.safetensors"), strict=True)
        found["torchvision"] = plain(prepared)

session = onnxruntime.InferenceSession("bands.onnx")
span = json.loads(session.get_modelmeta().custom_metadata_map["augwise"])["value_range"]
raw = np.stack([tifffile.imread(f"scenes/a/{index}.tif") for index in range(5)])
unit = ((raw - span["low"]) / np.subtract(span["high"], span["low"])).clip(0, 1).transpose(0, 3, 1, 2).astype("f")
found["onnx"], found["onnx one"] = (session.run(None, {"images": part})[0] for part in (unit, unit[:1]))
model = timm.create_model("local-dir:bands", pretrained=True).eval()
mean, std = (torch.tensor(model.pretrained_cfg[key]).view(-1, 1, 1) for key in ("mean", "std"))
found["timm bands"] = model((torch.from_numpy(unit) - mean) / std)
np.savez("found.npz", **found)
"""


@pytest.mark.slow
def test_exports_give_augwises_embeddings_from_rgb_and_from_thirteen_deep_bands(tmp_path):
    def embedded(model, data):
        return np.load(augwise.embed(model, tmp_path / data, tmp_path / "e.npz", quiet=True).out)["embeddings"]

    for index, scene in enumerate(noise_images(24, 16, 16, 13, np.uint16) // 16):
        (path := tmp_path / "scenes" / "ab"[index // 12] / f"{index}.tif").parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, scene + 900 * (index // 12), photometric="minisblack", planarconfig="contig")
    policy = augwise.advise(
        tmp_path / "scenes", policy=["crop+gain+dropout", "standard"], quiet=True
    ).recommended.policy
    run = augwise.train(
        tmp_path / "scenes", tmp_path / "run", **QUICK | {"policy": policy, "method": "looc++", "heads": "gain"}
    )
    assert cli_json("export", run.out, "--format", "onnx", "--out", tmp_path / "bands.onnx")["input_shape"] == [
        13,
        16,
        16,
    ]
    assert str(tmp_path).encode() not in (content := (tmp_path / "bands.onnx").read_bytes()) and b".py" not in content
    save_image(tmp_path / "photo/a.png", noise_images(1, 32, 32)[0])
    encoders = {
        "resnet": new_encoder("resnet18", size=32),
        "vit": new_encoder("test_vit", size=32),
        "bands": new_encoder("test_resnet", 13, value_range=augwise.load(run.out).spec.value_range),
    }
    for name, encoder in encoders.items():
        for tensor in encoder.state_dict().values():  # so that a weight which is not loaded shows
            tensor += (0.01 * torch.rand(tensor.shape)).to(tensor.dtype) * (tensor.ndim == 1)
        augwise.export(encoder, tmp_path / name, quiet=True)
    subprocess.run([sys.executable, "-c", READER], cwd=tmp_path, check=True)
    rows = [0, 1, 4, 5, 6]  # as the names sort
    expected = {name: embedded(encoders[name], "photo") for name in ("resnet", "vit")}
    expected["torchvision"] = embedded(tmp_path / "resnet", "photo")
    expected["onnx"], expected["timm bands"] = (
        embedded(model, "scenes")[rows] for model in (run.out, encoders["bands"])
    )
    expected["onnx one"] = expected["onnx"][:1]
    for name, found in np.load(tmp_path / "found.npz").items():
        np.testing.assert_allclose(found, expected[name], atol=2e-3, rtol=1e-3, err_msg=name)
    assert json.loads((tmp_path / "resnet/config.json").read_text())["augwise"]["version"] == 4


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({}, "timm --backbone"),
        ({"backbone": "resnet10t", "small_stem": True}, "--stem standard"),
        ({"backbone": "test_resnet", "heads": ("color",)}, "--heads none"),
    ],
)
def test_what_timm_cannot_build_is_refused_with_what_to_do(tmp_path, fields, remedy):
    with pytest.raises(augwise.InputError, match=f"--format onnx.*{remedy}"):
        augwise.export(new_encoder(**fields), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.onnx", "resnet18.a1_in1k"])
def test_an_encoder_from_a_folder_is_shipped_without_that_folders_name(name, teacher, tmp_path):
    shutil.copytree(teacher, tmp_path / "st-marys")
    augwise.export(tmp_path / "st-marys", tmp_path / "shipped" / name, quiet=True)
    shipped = b"".join(snapshot(tmp_path / "shipped").values())
    for secret in ("st-marys", str(tmp_path), "site-packages", str(Path(augwise.__file__).parent)):
        assert shipped and secret.encode() not in shipped


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    program = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', None); import augwise.exporting;"
        "assert 'onnxruntime' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_only_an_export_is_replaced_and_only_when_asked(trained, tmp_path):
    augwise.export(new_encoder("test_resnet"), tmp_path / "ours")
    before = snapshot(trained.out)
    assert "--overwrite" in refusal("export", tmp_path / "ours", "--out", tmp_path / "ours")
    assert "left alone" in refusal("export", tmp_path / "ours", "--out", trained.out, "--overwrite")
    assert snapshot(trained.out) == before


def test_weights_too_large_for_one_file_go_into_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr("augwise.exporting.onnx_file._MOST_BYTES_INSIDE", 100_000)
    encoder, views = new_encoder("plain"), torch.rand(2, 3, 16, 16)
    result = augwise.export(encoder, tmp_path / "made" / "a.onnx", quiet=True)
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    sizes = {file.name: file.stat().st_size for file in moved.iterdir()}
    assert sizes.keys() == {"a.onnx", "a.onnx.data"} and sizes["a.onnx"] < 100_000
    assert result.bytes == sum(sizes.values()) and result.weights.endswith("a.onnx.data")
    (found,) = onnxruntime.InferenceSession(moved / "a.onnx").run(None, {"images": views.numpy()})
    np.testing.assert_allclose(found, encoder(views).detach(), atol=1e-5)
