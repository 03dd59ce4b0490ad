import os
import subprocess
import sys
from pathlib import Path

# Before torch and NumPy load. Two workers share the cores, and a thread that spins while it waits starves the other.
# Runs that are compared bit for bit must also have the same threads in every process.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
# The tests make their own models, whatever this machine has downloaded. Only `real_model` reaches the hub.
os.environ.setdefault("AUGWISE_TEST_HUB_CACHE", os.environ.get("HF_HUB_CACHE", "~/.cache/huggingface/hub"))
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = os.devnull
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from support import QUICK, save_dinov2, write_classes

import augwise

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules a worker has imported so far, which no seed would fix.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUGWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return str(save_dinov2(tmp_path_factory.mktemp("teacher")))


@pytest.fixture(scope="session")
def real_model():
    """The folder of the real DINOv2, for slow tests. Another process downloads it, since this one is offline."""
    online = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": os.environ["AUGWISE_TEST_HUB_CACHE"]}
    program = (
        "from huggingface_hub import snapshot_download;"
        "print(snapshot_download('facebook/dinov2-small', allow_patterns=['*.json', '*.safetensors']))"
    )
    return subprocess.check_output([sys.executable, "-c", program], env=online, text=True).strip()


@pytest.fixture
def default_teacher(teacher, monkeypatch):
    """A small model takes DINOv2's place. Without this fixture the default teacher is out of reach."""
    monkeypatch.setattr("augwise.adaptation.pretrained.DEFAULT_MODEL", teacher)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if "AUGWISE_TEST_DATA" not in os.environ:
        pytest.skip("AUGWISE_TEST_DATA does not name a folder of real data")
    return Path(os.environ["AUGWISE_TEST_DATA"])


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Three classes of twenty small images. Shared: do not change it."""
    return write_classes(tmp_path_factory.mktemp("classes"))


@pytest.fixture(scope="session")
def trained(folder, tmp_path_factory):
    """The result of a short run on `folder`. Shared: copy the run before changing it."""
    return augwise.train(folder, tmp_path_factory.mktemp("runs") / "trained", **QUICK)
