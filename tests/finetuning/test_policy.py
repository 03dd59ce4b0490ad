"""The labels must keep whichever change would erase them, and no other."""

import numpy as np
import pytest
import torch
from scipy.stats import somersd
from support import read
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.finetuning.lesson import Labelled, Lesson
from augwise.finetuning.policy import Probe, Separation, choose_policy
from augwise.models.backbones.module import Wrapped, module_spec
from augwise.models.encoder import Encoder
from augwise.progress import Progress

SIDE = 32


class Plain(nn.Module):
    """Features that show a colour, where the light lies, how much of it there is, and fine lines."""

    def forward(self, images):
        gray = images.mean(dim=1, keepdim=True)
        contrast = (gray - gray.mean(dim=(2, 3), keepdim=True)) / gray.std(dim=(2, 3), keepdim=True).clamp(min=1e-3)
        lines = (
            contrast.diff(n=2, dim=2).abs().amax(dim=(2, 3)) + contrast.diff(n=2, dim=3).abs().amax(dim=(2, 3))
        ) / 2
        colour = (images - gray).mean(dim=(2, 3))
        area = (contrast > 0).float().mean(dim=(2, 3))
        parts = [colour, adaptive_avg_pool2d(contrast, 2).flatten(1), area.expand(-1, 3), lines.expand(-1, 3)]
        return torch.cat(parts, dim=1)


def draw(kind, code, random):
    rows, columns = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    radius = (7 + 2 * code if kind == "size" else 8) + random.uniform(-0.3, 0.3)
    offset = (8 * code - 4 if kind == "orientation" else 0) + random.uniform(-1, 1)
    disc = 1 / (1 + np.exp(np.hypot(rows - offset, columns - random.uniform(-1, 1)) - radius))
    colour = np.array([130, 70 + 12 * code * (kind == "tint"), 40]) + random.uniform(-2, 2, 3)
    return (60 + disc[..., None] * colour + random.normal(0, 0.5, (SIDE, SIDE, 3))).astype(np.uint8)


def choices_for(kind):
    random = np.random.default_rng(0)
    codes = np.arange(128) % 2
    images = read([(draw(kind, code, random), int(code)) for code in codes])[0]
    labelled = Labelled.of(images)
    lesson = Lesson(labelled.rows, labelled.truth, np.ones(len(labelled.rows), bool), labelled.rows[:0])
    encoder = Encoder(module_spec(Plain(), 3, SIDE, SIDE), network=Wrapped(Plain()))
    embedder = Embedder.of(encoder, images, Machine.choose("cpu"), Progress(quiet=True))
    return choose_policy(Probe.of(labelled, lesson, 0), embedder, 0)


@pytest.mark.parametrize(
    ("kind", "eased", "harsh"),
    [("tint", "colour", "zoom"), ("size", "zoom", "colour"), ("orientation", "turns", "colour")],
)
def test_only_the_change_that_would_erase_the_class_is_eased(kind, eased, harsh):
    policy, choices = choices_for(kind)
    assert choices[eased].level not in ("harsh", "all") and choices[harsh].level == "harsh"
    assert ("vflip" in str(policy)) == (kind != "orientation")


def test_a_separation_is_somers_d():
    random = np.random.default_rng(0)
    members = random.random(60) < 0.3
    scores = (members + random.normal(0, 1, 60)).round(1)
    assert Separation.of(members, scores).value == pytest.approx(somersd(members, scores).statistic)
