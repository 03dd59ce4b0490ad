import pytest
import torch
from support import QUICK, noise_images

import augwise
from augwise import InputError, Policy
from augwise.data.pixels import Pixels
from augwise.views.draw import Draw
from augwise.views.ops import OPS
from augwise.views.renderers.torch import render_torch


def dim(views, random, depth):
    return views * (1 - depth * random[:, 0].view(-1, 1, 1, 1))


@pytest.fixture(autouse=True)
def _registered():
    augwise.register_op("dim", dim, after="jitter", p=1, depth=0.5)
    yield
    OPS.pop("dim", None)


def test_an_op_takes_its_place_in_both_renderers():
    policy, images = Policy.parse("solarize(p=1,threshold=0)+dim(depth=0.9)+crop"), noise_images(3)
    assert str(policy) == "crop+dim(depth=0.9)+solarize(threshold=0,p=1)"
    pixels = Pixels.from_array(images)
    plan = policy.sample(Draw(0, 0, pixels.shapes), 2)
    factors = torch.tensor(1 - 0.9 * plan.columns["dim"]["random"][..., 0, None, None, None])
    expected = 1 - factors * Policy.parse("crop").views(images)
    torch.testing.assert_close(policy.views(images), expected)
    torch.testing.assert_close(render_torch(pixels, plan, 32, torch.device("cpu")), expected, atol=1e-4, rtol=0)


def test_looc_and_the_diagnosis_know_it_and_the_run_opens_without_it(folder, tmp_path):
    run = augwise.train(folder, tmp_path / "run", **QUICK | {"policy": "crop", "method": "looc", "heads": "dim"})
    assert run.policy == "crop+dim" and "<td>dim" in (tmp_path / "run" / "report.html").read_text()
    del OPS["dim"]
    assert augwise.evaluate(run.out, folder, protocol="knn", quiet=True).report == run.report


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("crop", {}, "its own"),
        ("a b", {}, "small letters"),
        ("a", {"after": "jiter"}, "'jitter'"),
        ("a", {"row": 1}, "row"),
    ],
)
def test_a_bad_registration_is_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        augwise.register_op(name, dim, **options)


def test_an_op_that_changes_the_shape_is_named():
    augwise.register_op("dim", lambda views, random: views[:, :1], p=1)
    with pytest.raises(InputError, match="'dim' must return"):
        Policy.parse("dim").views(noise_images(1))


def test_an_op_gets_whole_numbers_and_its_failure_costs_no_diagnosis():
    augwise.register_op("roll", lambda views, random, by: views.roll(by, 3)[:, [0, 1, 2]], p=1, by=1)
    images = noise_images(8)
    assert torch.equal(Policy.parse("roll(by=2)").views(images), Policy.parse("none").views(images).roll(2, 4))
    found = augwise.diagnose(lambda views: views.flatten(1), images[..., :2], quiet=True)
    assert "roll" not in found.invariance and "'roll' failed" in " ".join(found.notices)
    augwise.register_op("roll", lambda views, random: views[:, [0, 1, 2]], channels=3)
    assert "'roll'" not in " ".join(augwise.diagnose(lambda v: v.flatten(1), images[..., :2], quiet=True).notices)
