"""Pack what this release stores, for test_stored.py: python tests/stored/make.py NAME

Run it when a format's version rises. An archive that is here is never made again.
"""

import contextlib
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import augwise

SMALL = {"epochs": 2, "batch_size": 8, "size": 16, "device": "cpu", "precision": "float32", "quiet": True}
LABELLED = {"labels": "labels.csv", "group": "patient"}
PERIOD, TESTS = 131, Path(__file__).resolve().parents[1]


def write_data():
    Path("images").mkdir()
    rows, random = ["path,label,patient"], np.random.default_rng(0)
    for index in range(24):
        pixels = random.integers(0, 128, (2, 2, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        pixels[..., index % 2] += 100
        Image.fromarray(pixels).save(f"images/{index}.png")
        rows.append(f"{index}.png,{'ab'[index % 2]},p{index // 4}")
    Path("labels.csv").write_text("\n".join(rows))
    Path("policy.toml").write_text("version = 1\n[crop]\nscale = 0.5\n[jitter]\nstrength = 0.25\n")
    Path("config.toml").write_text('version = 1\nmethod = "moco"\nqueue-size = 16\npolicy = "policy.toml"\n')


def make_compressible(path):
    """Each large tensor repeats its first values. The names, the shapes and the metadata stay as they were written."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: t.flatten()[torch.arange(t.numel()) % PERIOD].view(t.shape) for name, t in load_file(path).items()}
    # A decorrelation must stay invertible.
    tensors |= {name: t / 100 + torch.eye(*t.shape) for name, t in tensors.items() if name.endswith(".matrix")}
    save_file(tensors, path, metadata)


def stop_early(row):
    if row["step"] == 3:
        raise KeyboardInterrupt


def write_everything():
    write_data()
    augwise.train("images", "finished", method="looc++", heads="color", queue_size=16, **LABELLED, **SMALL)
    with contextlib.suppress(KeyboardInterrupt):
        augwise.train("images", "stopped", config="config.toml", callback=stop_early, checkpoint_seconds=0, **SMALL)
    augwise.train("images", "timm-run", policy="standard", backbone="test_resnet", stem="standard", **SMALL)
    augwise.export("timm-run", "exported")
    sys.path.insert(0, str(TESTS))
    teacher = import_module("support").save_dinov2(Path("teacher"), depth=2)
    augwise.adapt("images", "adapted", from_=teacher, minutes=0.01, quiet=True)
    Path("adapted/checkpoint.safetensors").unlink()
    for path in Path().glob("*/*.safetensors"):
        make_compressible(path)
    augwise.evaluate("finished", "images", protocol="all", finetune_steps=2, **LABELLED, quiet=True)
    classifier = augwise.predict("finished", "images", "predictions.csv", **LABELLED, quiet=True).classifier
    augwise.predict("finished", "images", "predictions.csv", fit=classifier, overwrite=True, quiet=True)
    for model in ("finished", "exported", "adapted"):
        augwise.embed(model, "images", f"{model}.npz", quiet=True)


def plain(member):
    unwanted = member.name.endswith((".lock", "predictions.html", "adapted/report.html")) or member.name.startswith(
        ("timm-run", "teacher")
    )
    return None if unwanted else member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_everything()
        with tarfile.open(archive, "x:xz") as file:
            for path in sorted(Path().iterdir()):
                file.add(path, filter=plain)
