import math

import numpy as np
import pytest
import torch
from scenes import bluer, darker, pictures
from scipy import stats

from augwise.drift.statistics import Statistic, channel_columns, is_blank, pixel_statistics


def test_statistics_follow_their_definitions():
    images, _ = pictures(4)
    found = pixel_statistics(images).numpy()
    gray = images.numpy().mean(axis=1)
    brightness = gray.mean(axis=(1, 2)) + 0.01
    along, down = (np.abs(np.diff(gray, axis=axis)).mean(axis=(1, 2)) + 0.001 for axis in (2, 1))
    skewness = stats.skew(gray.reshape(4, -1), axis=1)
    assert found[:, Statistic.BRIGHTNESS] == pytest.approx(np.log(brightness), abs=1e-5)
    assert found[:, Statistic.CONTRAST] == pytest.approx(np.log((gray.std(axis=(1, 2)) + 0.001) / brightness), abs=1e-5)
    assert found[:, Statistic.DIRECTION] == pytest.approx(np.log(along / down), abs=1e-5)
    assert found[:, Statistic.SKEW] == pytest.approx(np.arcsinh(skewness) / 4, abs=0.02)


def test_less_light_moves_only_the_brightness():
    images, _ = pictures(20)
    moved = (pixel_statistics(darker(images)) - pixel_statistics(images)).mean(dim=0)
    assert moved[Statistic.BRIGHTNESS] == pytest.approx(math.log(0.75), abs=0.01)
    assert moved[1:].abs().max() < 0.06  # the floors under the faintest detail


def test_a_cast_moves_the_channels_and_not_the_saturation():
    images, _ = pictures(20)
    moved = (pixel_statistics(bluer(images)) - pixel_statistics(images)).mean(dim=0)
    gains = np.array([0.88, 0.97, 1.1])
    assert moved[channel_columns(moved)[0]].numpy() == pytest.approx(np.log(gains / gains.mean()), abs=0.01)
    assert abs(moved[Statistic.SATURATION]) < 0.02


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 40), (13, 32, 32)])
def test_statistics_are_finite_for_any_shape_and_for_blank_images(shape):
    images = torch.stack([torch.zeros(shape), torch.ones(shape), torch.rand(shape), torch.zeros(shape)])
    images[3, :, 2, 2] = 1
    found = pixel_statistics(images)
    assert found.shape == (4, len(Statistic) + 2 * shape[0])
    assert found.isfinite().all()
    assert is_blank(found).tolist() == [True, True, False, False]
