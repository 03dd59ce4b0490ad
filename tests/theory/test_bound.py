import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import pairwise_distances_argmin
from torch.nn.functional import normalize

from augwise import theory

PROBLEMS = 120


def finite_problem(seed):
    """Classes around their own centres, with enumerated views, and a few images that belong elsewhere or wander."""
    random = np.random.default_rng(seed)
    classes, views = random.integers(2, 4), random.integers(2, 4)
    labels = np.repeat(np.arange(classes), random.integers(50, 70, classes))
    centres = np.linalg.qr(random.normal(size=(6, 6)))[0][:classes]
    centres -= random.uniform(0.3, 1) * centres.mean(axis=0)
    spread, wobble = 10 ** random.uniform(-3.5, -1.5, 2)
    x = centres[labels, None] + spread * random.normal(size=(len(labels), 1, 6))
    x = x + wobble * random.normal(size=(len(labels), views, 6))
    for image in random.choice(len(labels), random.integers(0, 4)):
        x[image, : random.choice([1, views])] = centres[(labels[image] + 1) % classes]
    x = torch.from_numpy(x)
    return x, x @ torch.from_numpy(np.eye(6) + 0.1 * random.normal(size=(6, 6))), torch.from_numpy(labels)


def best_bound(x, z, labels):
    distances = theory.augmented_distance(x)
    deltas = np.quantile(distances[labels[:, None] == labels], [0.8, 0.9, 0.94, 1])
    return theory.error_bound(z, labels, theory.concentration_curve(distances, labels, deltas), theory.lipschitz(x, z))


@pytest.mark.slow
def test_the_bound_is_never_broken_and_applies_to_over_half_of_the_problems():
    applied = []
    for seed in range(PROBLEMS):
        x, z, labels = finite_problem(seed)
        bound, unit = best_bound(x, z, labels), normalize(z, dim=-1)
        centres = torch.stack([unit[labels == label].mean(dim=(0, 1)) for label in labels.unique()])
        assert bound.measured_error == pytest.approx(
            np.mean(pairwise_distances_argmin(unit[:, 0], centres) != labels.numpy())
        )
        assert (bound.error_bound is not None) == bound.condition_holds == (bound.blame is None)
        if bound.condition_holds:
            assert bound.measured_error <= bound.error_bound + 1e-12
            applied.append(bound)
    assert len(applied) > PROBLEMS / 2
    assert sum(bound.measured_error > 0 for bound in applied) > PROBLEMS / 5


def test_the_terms_follow_the_formula_and_the_search_misses_no_better_bound():
    x, z, labels = finite_problem(3)
    distances, constant = theory.augmented_distance(x), theory.lipschitz(x, z)
    curve = theory.concentration_curve(distances, labels, np.geomspace(1e-3, 1, 12))
    centres, rarest = theory.class_centres(z, labels), labels.bincount().min().item() / len(labels)
    overlap = max(float(a @ b) for a, b in itertools.combinations(centres, 2))

    def threshold(sigma, delta, epsilon):
        rho = 2 * (1 - sigma) + theory.misaligned_share(z, epsilon) / rarest + sigma * (constant * delta + 2 * epsilon)
        return 1 - rho - math.sqrt(2 * rho) - (1 - min(float(centre @ centre) for centre in centres)) / 2

    found = theory.error_bound(z, labels, curve, constant)
    assert (found.divergence, found.threshold) == pytest.approx(
        (overlap, threshold(found.sigma, found.delta, found.epsilon))
    )
    on_a_grid = [
        1 - point.sigma + theory.misaligned_share(z, epsilon)
        for point, epsilon in itertools.product(curve, np.geomspace(1e-4, 2, 60))
        if overlap < threshold(point.sigma, point.delta, epsilon)
    ]
    assert found.error_bound <= min(on_a_grid) + 1e-12


@pytest.mark.parametrize("blame", ["divergence", "alignment", "smoothness", "concentration"])
def test_a_failure_names_the_term_to_blame(blame):
    labels = torch.arange(20) % 2
    z = torch.eye(3)[labels, None].repeat(1, 2, 1)
    if blame == "divergence":
        z[:] = 1
    if blame == "alignment":
        z[:, 1, 2] = 0.5
    curve = theory.concentration_curve(1 - torch.eye(20), labels, [0.5 if blame == "concentration" else 1])
    bound = theory.error_bound(z, labels, curve, lipschitz=float(blame == "smoothness"))
    assert (bound.condition_holds, bound.error_bound, bound.blame) == (False, None, blame)


def test_the_measures_follow_their_definitions():
    z = torch.randn(7, 3, 5, dtype=torch.float64)
    unit, pairs = normalize(z, dim=-1), list(itertools.permutations(range(3), 2))
    gaps = np.array([[float((image[a] - image[b]).norm()) for a, b in pairs] for image in unit])
    assert theory.alignment(z) == pytest.approx((gaps**2).mean())
    assert theory.worst_alignment(z) == pytest.approx((gaps**2).max(axis=1).mean())
    assert theory.misaligned_share(z, 1.6) == (gaps.max(axis=1) > 1.6).mean()
    info_nce = [
        -torch.stack([unit[i, a] @ unit[i, b], unit[i, a] @ unit[j, a]]).log_softmax(0)[0].item()
        for i, j in itertools.permutations(range(7), 2)
        for a, b in pairs
    ]
    first, second = theory.info_nce_split(z)
    assert (first, first + second) == pytest.approx(((gaps**2).mean() / 2 - 1, np.mean(info_nce)))


def test_effective_rank_counts_equal_directions():
    assert theory.effective_rank(torch.cat([torch.eye(9)[:4], -torch.eye(9)[:4]]) + torch.eye(9)[8]) == pytest.approx(
        4, abs=1e-4
    )
    assert theory.effective_rank(torch.full((7, 3), 0.1)) == 0


@pytest.mark.parametrize("t", [1, 0.05])
def test_proposition_4_1_has_its_closed_form(t):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "proposition_4_1.py"))
    random = np.random.default_rng(0)
    assert example["alignment_loss"](t, random) == pytest.approx(2 * t**2, rel=0.03)
    for c in (0, 0.3 / t, 1 / t, -4 / t):
        assert example["best_risk"](t, c, random) == pytest.approx(math.atan(abs(t * c)) / math.pi, abs=0.005)
