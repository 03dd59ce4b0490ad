"""Small pictures of three classes, a stand-in for an encoder, and changes to the pictures, for the tests of drift."""

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate

from augwise.drift.detection import detect_drift
from augwise.drift.reference import KnownChange, Reference
from augwise.drift.statistics import pixel_statistics

CLASSES = ["left", "right", "middle"]
SIDE = 32


def pictures(count, shares=(1, 1, 1), channels=3, seed=0):
    """Textured pictures and their classes, which are the place of a bright patch."""
    random = torch.Generator().manual_seed(seed)
    classes = torch.multinomial(torch.tensor(shares, dtype=torch.float32), count, replacement=True, generator=random)
    images = 0.5 + 0.02 * torch.randn(count, 1, 1, 1, generator=random)
    for cells, planes, strength in ((4, channels, 0.03), (8, 1, 0.06), (SIDE, 1, 0.01)):
        field = torch.randn(count, planes, cells, cells, generator=random)
        images = images + strength * interpolate(field, (SIDE, SIDE), mode="bilinear")
    for image, place in zip(images, classes, strict=True):
        left = (2, 22, 12)[place]
        image[:, 4:12, left : left + 8] += 0.2
    return images.clamp(0, 1), classes


def embed(images):
    """Like a pretrained model, it ignores light and colour."""
    gray = images.mean(dim=1, keepdim=True)
    standard = (gray - gray.mean((2, 3), keepdim=True)) / (gray.std((2, 3), keepdim=True) + 1e-3)
    return adaptive_avg_pool2d(standard, 8).flatten(1) + 1


def classify(embeddings):
    patches = embeddings.view(-1, 8, 8)[:, 1:3]
    return (4 * torch.stack([patches[:, :, left : left + 2].mean((1, 2)) for left in (0, 6, 3)], 1)).softmax(1)


def arrays(images):
    embeddings = embed(images)
    return embeddings, pixel_statistics(images), classify(embeddings)


def fit(images, costs=None, **options):
    """`costs` is by change, a function of the images."""
    rows = np.arange(min(60, len(images)))
    changes = [
        KnownChange(change.__name__, rows, *arrays(change(images[rows]))[:2], cost, cost <= 0.04)
        for change, cost in (costs or {}).items()
    ]
    return Reference.fit(*arrays(images), CLASSES, changes=changes, **options)


def check(reference, images, **options):
    return detect_drift(reference, *arrays(images), **options)


def flagged(reference, images):
    return reference.unfamiliar(*arrays(images)[:2]).float().mean().item()


def darker(images, factor=0.75):
    return images * factor


def bluer(images):
    return images * torch.tensor([0.88, 0.97, 1.1]).view(3, 1, 1)


def blurred(images):
    return avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def noisy(images):
    return (images + 0.04 * torch.randn(images.shape, generator=torch.Generator().manual_seed(1))).clamp(0, 1)


def rolled(images):
    return images.roll(4, 2)
