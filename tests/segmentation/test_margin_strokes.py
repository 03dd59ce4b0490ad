"""People stroke the background where it is easiest to hit."""

import numpy as np
import torch
from segmentation.spots import spotted

from augwise.segmentation.features import Features
from augwise.segmentation.head import mask_of
from augwise.segmentation.learning import Example, fit_head
from augwise.segmentation.masks import UNMARKED


def test_a_background_that_is_stroked_along_the_margin_does_not_shrink_to_it():
    image, truth = spotted(0, height=112)
    view = torch.tensor(image).permute(2, 0, 1)[None] / 255
    # As a transformer's do, these patches tell where they lie.
    rows = torch.linspace(-1, 1, len(truth))[:, None].expand(truth.shape)
    tokens = torch.cos(torch.arange(1, 9)[:, None, None] * rows)[None]
    features = Features(view, tokens, tokens.mean(dim=(2, 3)))
    strokes = np.full(truth.shape, UNMARKED, np.uint8)
    strokes[2:6] = strokes[-6:-2] = 0
    strokes[54:58, 20:30] = 1

    mask = mask_of(fit_head([Example.of(features, strokes)], 2)(features), truth.shape)
    assert (mask == (truth > 0)).mean() > 0.75
