"""Pack what this release stores, for test_stored.py: python tests/stored/make.py NAME

Run it when a format's version rises. An archive that is here is never made again.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import augwise
from augwise.labels.table import LabelRow, LabelTable
from augwise.sources import open_catalog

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


def write_later_data():
    """Bluer images of another site, 16-bit copies, a table of findings, and fields with one small spot."""
    for name in ("later", "deep", "fields"):
        Path(name).mkdir()
    later, findings, random = ["path,label"], ["path,label"], np.random.default_rng(1)
    for index in range(40):
        pixels = random.integers(0, 128, (2, 2, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        pixels[..., [index % 2, 2]] += 100
        Image.fromarray(pixels).save(f"later/{index}.png")
        if index < 16:
            later.append(f"{index}.png,{'ab'[index % 2]}")
    for index in range(24):
        pixels = np.array(Image.open(f"images/{index}.png"))
        Image.fromarray(pixels[..., 0].astype(np.uint16) * 12).save(f"deep/{index}.png")
        findings.append(f"{index}.png,{'ab'[index % 2]}{'|blue' * bool(pixels[..., 2].mean() > 64)}")
        field = np.full((300, 480, 3), random.integers(110, 135, 3), np.uint8)
        x, y = random.integers(20, 250, 2)
        field[y : y + 32, x : x + 32] = (250, 110, 0) if index % 2 else (250, 0, 110)
        Image.fromarray(field).save(f"fields/{index}.png")
    Path("later.csv").write_text("\n".join(later))
    Path("findings.csv").write_text("\n".join(findings))


def write_classifiers():
    """NAME.classifier.safetensors, and its answers as NAME.answers.csv. answers.json lists their models and data."""
    rule = {"threshold": "b=0.3", "min_accuracy": 0.6}
    fits = {
        "careful": ("finished", "images", LABELLED | rule),
        "findings-fit": ("finished", "images", {"labels": "findings.csv"}),
        "moved": (
            "finished",
            "later",
            {"fit": "careful.classifier.safetensors", "update": True, "labels": "later.csv"},
        ),
        "deep-fit": ("finished", "deep", {"labels": "labels.csv"}),
        "adapted-fit": ("adapted", "images", {"labels": "labels.csv"}),
        "close-up": ("teacher", "fields", {"labels": "labels.csv", "frame": "close-up", "robust": "none"}),
    }
    for name, (model, data, options) in fits.items():
        saved = augwise.predict(model, data, f"{name}.csv", **options, quiet=True).classifier
        augwise.predict(model, data, f"{name}.answers.csv", fit=saved, quiet=True)
    Path("answers.json").write_text(json.dumps({name: fit[:2] for name, fit in fits.items()}))


def write_detector():
    saved = augwise.anomalies("teacher", "later", "scores.csv", good="images", quiet=True).detector
    augwise.anomalies("teacher", "later", "scores.answers.csv", fit=saved, quiet=True)


def write_tuned_run():
    """A finished run of `finetune`, with its own classifier's answers."""
    shutil.copytree("later", "many/later")
    shutil.copytree("images", "many/first")
    rows = [f"later/{index}.png,{'ab'[index % 2] if index else 'b'}" for index in range(22)]
    Path("many.csv").write_text("\n".join(["path,label", *rows]))
    run = augwise.finetune("teacher", "many", "tuned", labels="many.csv", minutes=1e-3, ship="both", quiet=True)
    augwise.predict("tuned", "later", "tuned.answers.csv", fit=run.classifier, quiet=True)


def write_measures():
    """A classifier of a number, and a segmenter. Both measure the green in an image."""
    Path("masks").mkdir()
    rows = ["path,green"]
    for index in range(24):
        green = np.array(Image.open(f"images/{index}.png"))[..., 1]
        rows.append(f"{index}.png,{green.mean():.1f}")
        if index < 8:
            Image.fromarray((green > 100).astype(np.uint8)).save(f"masks/{index}.png")
    Path("green.csv").write_text("\n".join(rows))
    saved = augwise.predict("teacher", "images", "number.csv", labels="green.csv", task="number", quiet=True).classifier
    augwise.predict("teacher", "images", "number.answers.csv", fit=saved, quiet=True)
    saved = augwise.segment("teacher", "images", "areas.csv", masks="masks", quiet=True).segmenter
    augwise.segment("teacher", "images", "areas.answers.csv", fit=saved, quiet=True)


def write_label_tables():
    augwise.suggest("finished", "images", "suggested.csv", count=6, quiet=True)
    table = LabelTable.open(Path("page.csv"), partial(open_catalog, "images"))
    names = ["crack, hairline", "=good", "007"]
    table.write({f"{index}.png": LabelRow((names[index % 3],), "random") for index in range(9)})
    table.save_notes({"classes": [*names, "unused"], "renamed": {"fine": "=good"}, "kept": {"0.png": names[:1]}})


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
    for path in Path().glob("*/*.safetensors"):
        if path.parent != teacher:
            make_compressible(path)
    augwise.evaluate("finished", "images", protocol="all", finetune_steps=2, **LABELLED, quiet=True)
    classifier = augwise.predict("finished", "images", "predictions.csv", **LABELLED, quiet=True).classifier
    augwise.predict("finished", "images", "predictions.csv", fit=classifier, overwrite=True, quiet=True)
    for model in ("finished", "exported", "adapted"):
        augwise.embed(model, "images", f"{model}.npz", quiet=True)
    write_later_data()
    write_classifiers()
    write_detector()
    write_tuned_run()
    write_measures()
    write_label_tables()


def plain(member):
    page = member.name.endswith(".html") and member.name != "finished/report.html"
    unwanted = page or member.name.endswith(".lock") or member.name.startswith("timm-run")
    return None if unwanted else member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_everything()
        with tarfile.open(archive, "x:xz") as file:
            for path in sorted(Path().iterdir()):
                file.add(path, filter=plain)
