"""Features whose classes are known."""

import numpy as np
import torch

from augwise.data.imageset import NO_LABEL, Labels


def blobs(count, shares, signal, dim=40, seed=0):
    random = np.random.RandomState(seed)
    codes = random.choice(len(shares), count, p=np.divide(shares, sum(shares)))
    centres = signal * random.randn(len(shares), dim)
    return torch.from_numpy(centres[codes] + random.randn(count, dim)).float(), codes


def first(codes, count):
    """Only so many images keep their label."""
    names = tuple(map(str, range(codes.max() + 1)))
    return Labels(names, np.where(np.arange(len(codes)) < count, codes, NO_LABEL))
