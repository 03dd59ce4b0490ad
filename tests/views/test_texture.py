import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from support import QUICK, noise_images, read, refusal, save_image

import augwise
from augwise import Policy
from augwise.data.pixels import Pixels
from augwise.progress import Progress
from augwise.sources.stylised import with_stylised_copies
from augwise.views.draw import Draw
from augwise.views.formulas import texture_kernels
from augwise.views.render import CPU, render
from augwise.views.renderers.torch import render_torch

renderers = pytest.mark.parametrize("renderer", [render, render_torch])


@renderers
@pytest.mark.parametrize(("size", "dilation"), [(20, 1), (120, 2)])
def test_texture_is_scipys_correlation_with_the_planned_kernel(renderer, size, dilation):
    images = noise_images(2, size, size)
    pixels = Pixels.from_array(images)
    plan = Policy.parse("texture(p=1)").sample(Draw(0, 0, pixels.shapes), 1)
    kernels = np.zeros((2, 3, 3, 2 * dilation + 1, 2 * dilation + 1))
    kernels[..., ::dilation, ::dilation] = texture_kernels(plan.rows("texture"), 3)
    for image, kernel, view in zip(images / 255, kernels, renderer(pixels, plan, size, CPU)[:, 0], strict=True):
        planes = [sum(ndimage.correlate(image[..., c], taps[c], mode="mirror") for c in range(3)) for taps in kernel]
        np.testing.assert_allclose(view, np.clip(planes, 0, 1), atol=1e-4)


def test_texture_changes_detail_and_keeps_flat_colours():
    images = np.full((1, 32, 32, 3), (200, 90, 30), np.uint8)
    images[:, :, 16:] = noise_images(1, 32, 16) // 4 + 100
    change = (Policy.parse("texture(p=1)").views(images, 8) - Policy.parse("none").views(images, 8)).abs()
    assert change[..., :15].max() < 1e-5 and change[..., 17:].mean() > 0.03


@pytest.fixture
def negatives(folder, tmp_path):
    for path in folder.rglob("*.png"):
        with Image.open(path) as picture:
            save_image(tmp_path / "styled" / path.relative_to(folder).with_suffix(".bmp"), 255 - np.asarray(picture))
    return tmp_path / "styled"


@renderers
def test_a_source_shows_the_same_box_of_the_users_copy(renderer, folder, negatives):
    images = with_stylised_copies(read(folder)[0], str(negatives), Progress(quiet=True))
    pixels = images.batch(np.array([41, 3, 20]))
    plans = [
        Policy.parse(p).sample(Draw(0, 0, pixels.shapes), 6) for p in ("crop", f"crop+texture(source={negatives})")
    ]
    plain, styled = (renderer(pixels, plan, 16, CPU) for plan in plans)
    on = torch.from_numpy(plans[1].columns["texture"]["on"].copy())
    assert on.any() and not on.all()
    torch.testing.assert_close(styled, torch.where(on[..., None, None, None], 1 - plain, plain), atol=1e-4, rtol=0)


def test_a_run_needs_every_copy_and_the_same_ones_to_resume(folder, negatives, tmp_path):
    policy, run = f"crop+texture(source={negatives})", tmp_path / "run"
    save_image(negatives / "reds" / "0.bmp", noise_images(1, 50, 70)[0])
    assert augwise.train(folder, run, method="looc", heads="texture", **QUICK | {"policy": policy}).policy == policy
    assert augwise.train(folder, run, resume=True, quiet=True).steps == 6
    save_image(negatives / "reds" / "0.bmp")
    assert "other images" in refusal("train", folder, "--out", run, "--resume")
    shutil.rmtree(negatives / "blues")
    assert "no stylised copy of blues/" in refusal("train", folder, "--out", tmp_path / "new", "--policy", policy)
    with pytest.raises(augwise.InputError, match="read from files"):
        Policy.parse(policy).views(noise_images(8))
