"""Small data sets, and the command line called in this process or in another."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from augwise.cli import app
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.experiments.design import SCALES, Scale
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.models.statistics import untrained_encoder
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe, method_settings, training_policy
from augwise.training.trainer import Trainer

QUICK = {"policy": "standard", "epochs": 2, "batch_size": 16, "size": 16, "device": "cpu", "quiet": True}
QUICK_FLAGS = ("--policy", "standard", "--epochs", 2, "--batch-size", 16, "--size", 16, "--device", "cpu")

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
]


def noise_images(count, height=24, width=24, channels=3, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max + 1, (count, height, width, channels), dtype)


def save_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = noise_images(1, seed=list(str(path).encode(errors="replace")))[0] if pixels is None else pixels
    Image.fromarray(pixels).save(path, **options)
    return path


def write_classes(root, names=("reds", "greens", "blues"), count=20, seed=0):
    """Each class is noise that leans towards one colour."""
    for code, name in enumerate(names):
        for index, image in enumerate(noise_images(count, 20, 24, seed=[seed, code]) // 2):
            image[..., code % 3] += 100
            save_image(root / name / f"{index}.png", image)
    return root


def read(data, side=64, **options):
    """The ImageSet, and the notices that reading it gave."""
    progress = Progress(quiet=True)
    return load_images(open_catalog(data, **options), side, progress), " ".join(progress.notices)


def new_encoder(backbone="tiny", channels=3, size=16, **fields):
    statistics = {"mean": (0.5,) * channels, "std": (0.25,) * channels}
    return Encoder(
        EncoderSpec(backbone=backbone, channels=channels, size=size, stored_side=size, **statistics, **fields)
    )


def save_dinov2(folder, depth=4):
    """A small DINOv2 with random weights, as transformers saves it."""
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": depth, "num_attention_heads": 2, "image_size": 42}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.1)).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(folder)
    return folder


def new_trainer(images, **options):
    options = Options(
        **{"policy": "standard", "epochs": 2, "batch_size": 16, "device": "cpu", "precision": "float32"} | options
    )
    heads, progress = method_settings(options).encoder_heads(), Progress(quiet=True)
    encoder = untrained_encoder(new_encoder(options.backbone or "tiny", heads=heads).spec, images)
    machine, count = Machine.for_training(options), len(images.training_indices)
    recipe = choose_recipe(options, training_policy(options, progress), encoder, count, machine, progress)
    return Trainer(encoder, images, recipe, machine)


def without_batch_norm(trainer):
    """Then an image's features do not depend on which others share its pass."""
    for parent in list(trainer.method.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                setattr(parent, name, torch.nn.Identity())
    # A key network equal to the query's would tie each pair of views with its mirror, for rounding to decide.
    random = torch.Generator().manual_seed(0)
    for weight in trainer.method.key_network.parameters() if hasattr(trainer.method, "key_network") else ():
        weight.mul_(1 + 0.2 * torch.randn(weight.shape, generator=random))
    return trainer


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The message of a command that must be refused."""
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert "Traceback" not in result.stderr
    return " ".join(result.stderr.split())


def start(*arguments, **options):
    command = [sys.executable, "-m", "augwise", *map(str, arguments)]
    # A background job inherits an ignored SIGINT, and would pass that on.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def write_copies(root):
    """Stand-ins, of noise that leans towards its class's colour, for the sets of `reproduce` at the cpu scale."""
    root.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(("cifar10", "cifar100", "eurosat", "flowers", "mnist")):
        classes = ["0", "1"] if name == "mnist" else ["automobile", "truck", "cat", "dog", "frog", "ship"]
        arrays = {"classes": classes}
        for split, count in (("train", 48), ("test", 24)):
            labels = np.arange(count) % len(classes)
            colours = 100 * ((labels[:, None] + 1) >> np.arange(3) & 1).astype(np.uint8)
            images = noise_images(count, 32, 32, seed=[seed, count]) // 2 + colours[:, None, None]
            arrays |= {f"{split}_images": images[..., :1] if name == "mnist" else images, f"{split}_labels": labels}
        np.savez(root / f"{name}.npz", **arrays)
    return root


def shrink_experiments(monkeypatch):
    """A run is then a few steps, and no set is downloaded."""
    small = {"backbone": "tiny", "batch_size": 24, "size": 8}
    monkeypatch.setitem(SCALES, "cpu", Scale("cpu", small, small, 0.007, {"train": 24, "test": 12}))
    monkeypatch.setitem(SCALES, "long", Scale("long", small, small, 0.007, {"train": 24, "test": 12}, epochs=1))
    monkeypatch.setattr("augwise.experiments.looc.LONG_FINE_TUNING", (1, 0.05))
    monkeypatch.setattr("augwise.experiments.datasets.NAMED", {})
