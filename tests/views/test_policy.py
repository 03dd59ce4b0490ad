import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import noise_images

from augwise import InputError, Policy
from augwise.views.policy import PRESETS


def test_the_standard_preset_is_the_papers_policy():
    assert Policy.parse("standard") == Policy.parse("crop(scale=0.2)+flip+jitter(strength=0.5,p=0.8)+gray+blur")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_prints_as_text_that_parses_back(preset):
    assert Policy.parse(str(Policy.parse(preset))) == Policy.parse(preset)


@given(st.floats(1e-6, 1), st.floats(0, 2.5), st.floats(0, 1))
def test_no_digit_is_lost_in_print(scale, strength, p):
    policy = Policy.parse(f"crop(scale={scale})+jitter(strength={strength},p={p})")
    assert Policy.parse(str(policy)) == policy


def test_ops_take_their_fixed_order_however_they_are_spelt():
    assert str(Policy.parse(" Blur + rotate( p = 1 ) +crop+flip")) == "crop+flip+rotate(p=1)+blur"


def test_an_op_beside_a_preset_replaces_the_presets():
    assert str(Policy.parse("standard+jitter(strength=1)")) == "crop(scale=0.2)+flip+jitter(strength=1)+gray+blur"


def test_a_toml_file_is_a_policy(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("version = 1\n[crop]\nscale = 0.3\n[flip]\n")
    assert str(Policy.parse(path)) == "crop(scale=0.3)+flip"
    path.write_text("version = 2\n[flip]\n")
    with pytest.raises(InputError, match="Upgrade"):
        Policy.parse(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crop+jiter", "Did you mean 'jitter'"),
        ("standrad", "Did you mean 'standard'"),
        ("crop(scal=0.2)", "Did you mean 'scale'"),
        ("crop(scale=2)", "less than or equal to 1"),
        ("flip(p=nan)", "cannot be 'nan'"),
        ("crop(scale=0.9,max_scale=0.5)", "above its max_scale"),
        ("crop(0.2)", "name=value"),
        ("crop+", "Cannot read the policy"),
        ("crop(scale=0.2", "Cannot read the policy"),
        ("flip+flip", "twice"),
        ("", "empty"),
        ("absent.toml", "Cannot read the policy file"),
    ],
)
def test_a_bad_policy_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        Policy.parse(text)


def test_views_are_seeded_and_differ_from_each_other():
    policy, images = Policy.parse("standard"), noise_images(1).repeat(3, axis=0)
    views = policy.views(images, n_views=4, size=16, seed=1)
    assert (views.shape, views.dtype) == ((3, 4, 3, 16, 16), torch.float32)
    assert len(views.flatten(0, 1).unique(dim=0)) == 12
    assert torch.equal(views, policy.views(torch.from_numpy(images), 4, 16, seed=1))
    assert not torch.equal(views, policy.views(images, 4, 16, seed=2))


@pytest.mark.parametrize("images", [np.zeros((2, 8, 8, 3), np.float32), np.zeros((2, 3, 32, 32), np.uint8)])
def test_views_refuses_other_types_and_layouts(images):
    with pytest.raises(InputError, match=r"\[N,H,W,C\]"):
        Policy.parse("flip").views(images)
