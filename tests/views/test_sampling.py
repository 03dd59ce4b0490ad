"""Plans follow torchvision's distributions, and depend only on where their numbers are used."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from augwise import Policy
from augwise.views.draw import Draw, uniform_after
from augwise.views.ops import OPS

SAMPLES = 3000
# Everything here is seeded, so a test that passes once always does.
SIGNIFICANCE = 1e-3


def rows(policy, op, shape=(64, 64)):
    return Policy.parse(policy).sample(Draw(0, 0, np.tile(shape, (SAMPLES // 2, 1))), 2).rows(op)


def assert_same_distribution(ours, theirs):
    assert stats.ks_2samp(ours, theirs).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("shape", [(32, 32), (96, 160), (300, 20)])
@pytest.mark.parametrize("scale", [0.08, 0.6])
def test_boxes_follow_random_resized_crop(shape, scale):
    image = torch.empty(1, *shape)
    theirs = [transforms.RandomResizedCrop.get_params(image, (scale, 1), (3 / 4, 4 / 3)) for _ in range(SAMPLES)]
    ours = rows(f"crop(scale={scale})", "crop", shape)
    for key, values in zip(("top", "left", "height", "width"), np.array(theirs).T, strict=True):
        assert_same_distribution(ours[key], values)
    assert (ours["top"] + ours["height"]).max() <= shape[0]
    assert (ours["left"] + ours["width"]).max() <= shape[1]


@pytest.mark.parametrize("strength", [0.5, 2])
def test_jitter_follows_color_jitter(strength):
    jitter = transforms.ColorJitter(0.8 * strength, 0.8 * strength, 0.8 * strength, 0.2 * strength)
    spans = (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
    theirs = np.array([jitter.get_params(*spans)[1:] for _ in range(SAMPLES)])
    ours = rows(f"jitter(strength={strength})", "jitter")
    for kind in range(4):
        assert_same_distribution(ours["factors"][:, kind], theirs[:, kind])
    orders = Counter(map(tuple, ours["order"]))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > SIGNIFICANCE


def test_blur_follows_gaussian_blur():
    theirs = [transforms.GaussianBlur.get_params(0.1, 2.0) for _ in range(SAMPLES)]
    assert_same_distribution(rows("blur", "blur")["sigma"], theirs)


@pytest.mark.parametrize(
    ("op", "p"), [("flip", 0.5), ("vflip", 0.5), ("rotate", 0.5), ("jitter", 0.8), ("gray", 0.2), ("blur", 0.5)]
)
def test_an_op_applies_with_its_probability(op, p):
    assert stats.binomtest(int(rows(op, op)["on"].sum()), SAMPLES, p).pvalue > SIGNIFICANCE


def test_the_three_rotations_are_equally_likely():
    counts = np.bincount(rows("rotate", "rotate")["turns"])
    assert stats.chisquare(counts, SAMPLES * np.array([3, 1, 1, 1]) / 6).pvalue > SIGNIFICANCE


def test_views_ops_steps_and_seeds_draw_independently():
    shapes = np.tile((8, 8), (SAMPLES, 1))
    states = [Draw(seed, step, shapes).states(op, 2) for seed in (0, 1) for step in (0, 1) for op in ("a", "b")]
    series = np.concatenate([uniform_after(each.T, range(2)).reshape(4, -1) for each in states])
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 4.5 / SAMPLES**0.5


def test_a_number_depends_only_on_its_place():
    shapes = np.tile((30, 40), (10, 1))
    whole = Policy.parse("+".join(OPS)).sample(Draw(3, 7, shapes), views=4)
    part = Policy.parse("crop+jitter").sample(Draw(3, 7, shapes[6:], first_position=6), views=2)
    for op, column in part.columns.items():
        np.testing.assert_array_equal(column, whole.columns[op][6:, :2])
