"""Objects, scores and the correction for strokes, each against a closed form or scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

from augwise.segmentation.counting import Counting, are_clumped
from augwise.segmentation.features import Features
from augwise.segmentation.head import along_edges, mask_of
from augwise.segmentation.learning import Example, fit_head
from augwise.segmentation.objects import objects_of
from augwise.segmentation.scores import Comparison, scores_of

ROWS, COLUMNS = np.mgrid[:200, :200]


def discs(*circles):
    return np.any([np.hypot(ROWS - y, COLUMNS - x) < radius for y, x, radius in circles], axis=0).astype(np.uint8)


def test_a_slanted_ellipse_has_its_axes_and_a_speck_is_not_counted():
    along, across = (ROWS - 90 + COLUMNS - 110) / 2**0.5, (ROWS - 90 - COLUMNS + 110) / 2**0.5
    mask = (np.hypot(along / 60, across / 20) < 1).astype(np.uint8)
    mask[190:192, 5:8] = 1
    ellipse, speck = objects_of(mask, [1])
    assert (ellipse.area, ellipse.length, ellipse.breadth) == pytest.approx((np.pi * 1200, 120, 40), rel=0.02)
    assert (ellipse.x, ellipse.y) == pytest.approx((110, 90))
    assert speck[:8] == (1, 6, 6.0, 190.5, 5, 190, 3, 2)
    assert objects_of(mask, [1], smallest=7) == [ellipse]


def test_touching_things_are_parted_only_where_all_are_alike():
    places = [(y, x) for y in range(15, 200, 28) for x in range(15, 170, 40)]
    cells = discs(*((y, x, 7) for y, x in places), *((y, x + 11, 7) for y, x in places[:6]))
    lesions = discs(*((y, x, 3 + n % 9) for n, (y, x) in enumerate(places)), (15, 20, 4), (15, 68, 9))
    assert are_clumped([cells], 4) and not are_clumped([1 - cells], 4) and not are_clumped([lesions], 4)
    parted = objects_of(cells, [1], separate=[1])
    assert (len(objects_of(cells, [1])), len(parted)) == (28, 34) and sum(each.area for each in parted) == cells.sum()


def test_scores_are_those_of_scikit_learn():
    given, predicted = np.random.default_rng(0).choice(3, (2, 5, 20, 20), p=[0.6, 0.3, 0.1]).astype(np.uint8)
    counting = Counting(smallest=0, separate=[])
    scores = scores_of([Comparison.of(*pair, 3, counting) for pair in zip(given, predicted, strict=True)], "abc")
    assert scores.whole_masks and scores.low < scores.mean_iou < scores.high
    assert scores.mean_iou == pytest.approx(jaccard_score(given.ravel(), predicted.ravel(), average="macro"))
    errors = (given == 2).mean(axis=(1, 2)) - (predicted == 2).mean(axis=(1, 2))
    assert scores.classes["c"].area_error == pytest.approx(np.abs(errors).mean())


def test_smoothing_moves_an_edge_to_that_of_the_image():
    view = torch.zeros(1, 1, 8, 40)
    view[..., 20:] = 1
    too_far = ((torch.arange(40) - 21.5) / 4).sigmoid().expand(1, 1, 8, 40)
    probabilities = torch.cat([1 - too_far, too_far], dim=1)
    assert mask_of(probabilities, (8, 40))[0].argmax() == 22
    assert mask_of(along_edges(probabilities, view), (8, 40))[0].argmax() == 20


def test_equal_strokes_do_not_make_a_rare_class_as_common():
    """The classes overlap so far that even odds would give the rare one, which has a tenth, a third."""
    random = np.random.default_rng(0)
    truth = (random.random((96, 96)) < 0.1).astype(np.uint8)
    tokens = torch.from_numpy(random.normal(0, 1, (1, 1, 96, 96)) + 1.6 * truth).float()
    strokes = np.full(truth.shape, 255, np.uint8)
    for value in (0, 1):
        strokes.flat[random.permutation(np.flatnonzero(truth == value))[:300]] = value
    # Copies of the one feature average out the noise that training adds.
    features = Features(torch.zeros(1, 1, 96, 96), tokens.expand(1, 64, 96, 96), torch.zeros(1, 1))
    probabilities = fit_head([Example.of(features, strokes)], 3)(features)
    assert 0.04 < probabilities[0, 1].mean() < 0.22 and probabilities[0, 2].max() < 1e-6
