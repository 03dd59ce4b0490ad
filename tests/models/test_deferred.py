"""A model whose embeddings are cached is not built again."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import noise_images, save_dinov2, save_image

import augwise
from augwise.models.deferred import DeferredEncoder
from augwise.models.registry import as_encoder, deferred_encoder


def test_a_deferred_encoder_is_the_same_encoder(teacher):
    eager = as_encoder(teacher, size=42)
    deferred_encoder(teacher, size=42)
    deferred = deferred_encoder(teacher, size=42).double()
    assert isinstance(deferred, DeferredEncoder)
    assert (deferred.spec, deferred.dim, deferred.fingerprint()) == (eager.spec, eager.dim, eager.fingerprint())
    assert not list(deferred.children())

    images = torch.rand(2, 3, 42, 42)
    torch.testing.assert_close(deferred(images), eager.double()(images))
    assert deferred_encoder(teacher, size=42).state_dict().keys() == eager.state_dict().keys()
    assert len(list(deferred_encoder(teacher, size=42).parameters())) == len(list(eager.parameters()))


def test_other_weights_in_the_same_place_are_noticed(tmp_path):
    def embedded(model):
        return np.load(augwise.embed(model, noise_images(3), tmp_path / "e.npz", overwrite=True, quiet=True).out)

    for name in ("model", "other"):
        (tmp_path / name).mkdir()
        save_dinov2(tmp_path / name)
    weights = load_file(tmp_path / "other/model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, tmp_path / "other/model.safetensors")
    before = embedded(tmp_path / "model")["embeddings"]
    shutil.copy2(tmp_path / "other/model.safetensors", tmp_path / "model")
    after = embedded(tmp_path / "model")["embeddings"]
    np.testing.assert_array_equal(after, embedded(tmp_path / "other")["embeddings"])
    assert not np.allclose(before, after)


@pytest.mark.slow
def test_a_cached_predict_does_not_import_timm(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    for index, pixels in enumerate(noise_images(12)):
        save_image(tmp_path / f"images/{index % 2}/{index}.png", pixels // (1 + index % 2))
    arguments = [str(tmp_path / name) for name in ("model", "images", "p.csv")]
    augwise.predict(*arguments, size=32, quiet=True)
    program = (
        "import augwise, sys; augwise.predict(*sys.argv[1:], size=32, overwrite=True, quiet=True);"
        "print(sorted({'timm', 'torchvision', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).strip() == "[]"
