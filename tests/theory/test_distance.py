import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import DEVICES, noise_images
from torch.nn.functional import normalize

from augwise import InputError, theory
from augwise.theory import distance


def slow_distance(views):
    flat = views.reshape(*views.shape[:2], -1).double().numpy()
    return np.array([[cdist(first, second).min() for second in flat] for first in flat])


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 12), st.integers(1, 40))
def test_any_tiling_gives_the_least_distance_between_views(images, views, rows, columns):
    tensor = torch.rand(images, views, 2, 3, generator=torch.Generator().manual_seed(images))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distance, "_TILE_ROWS", rows)
        patch.setattr(distance, "_TILE_COLUMNS", columns)
        found = theory.augmented_distance(tensor)
    np.testing.assert_allclose(found, slow_distance(tensor), rtol=1e-4)
    assert torch.equal(found, found.T)


@pytest.mark.parametrize("device", DEVICES)
def test_near_duplicates_keep_their_digits(device):
    views = torch.rand(80, 4, 3, 32, 32)
    for copy, scale in enumerate((0, 1e-5, 1e-4, 1e-3, 1e-2, 3e-2), start=70):
        views[copy, 2] = views[copy - 70, 1] + scale * torch.randn(3, 32, 32)
    with torch.autocast(device, torch.bfloat16):
        found = theory.augmented_distance(views.to(device))
    np.testing.assert_allclose(found.cpu(), slow_distance(views), rtol=3e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64])
def test_other_types_neither_wrap_nor_round(dtype):
    views = torch.randint(256, (6, 2, 50)).to(dtype)
    np.testing.assert_allclose(theory.augmented_distance(views), slow_distance(views), rtol=1e-5)


def test_a_richer_policy_never_gives_a_larger_distance():
    images = noise_images(12, 16, 16)
    sets = theory.nested_views(images, ["flip", "crop+flip", "standard"], n_views=3, size=16)
    torch.testing.assert_close(sets[0][:, 0], torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    steps = torch.stack([theory.augmented_distance(views) for views in (sets[0][:, :1], *sets)]).diff(dim=0)
    assert steps.max() < 1e-4 and (steps.mean(dim=(1, 2)) < 0).all()


def test_the_lipschitz_estimate_is_the_largest_stretch():
    views = torch.rand(10, 3, 5)
    views[1] = views[0]
    z = views @ torch.randn(5, 4)
    inputs, outputs = (cdist(*[part.flatten(0, 1).double()] * 2) for part in (views, normalize(z, dim=-1)))
    assert theory.lipschitz(views, z) == pytest.approx((outputs[inputs > 0] / inputs[inputs > 0]).max(), rel=1e-3)


def test_views_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match="not finite"):
        theory.augmented_distance(torch.tensor([[[0.0]], [[torch.nan]]]))
