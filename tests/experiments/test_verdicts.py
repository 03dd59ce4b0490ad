import numpy as np
import pytest
from scipy import stats

from augwise.experiments.design import Cell, Correlation, Order, Run
from augwise.experiments.results import Measured, judge, near_the_noise, noise


def cells(**seeds):
    return {name: Cell(Run(name, {"values": values}), ()) for name, values in seeds.items()}


def measured(cell):
    return Measured(cell.run.options["values"], 0.25 / 10_000)


def order(*tiers, falling=False):
    return Order("", [cells(**{f"t{i}": values}) for i, values in enumerate(tiers)], falling)


def test_the_noise_is_students_interval_and_no_less_than_the_test_sets():
    first, second = [0.61, 0.64, 0.60], [0.55, 0.58, 0.59]
    low, high = stats.ttest_ind(first, second).confidence_interval()
    assert noise(Measured(first, 1e-6), Measured(second, 1e-6)) == pytest.approx((high - low) / 2, rel=2e-3)
    binomial = stats.norm.ppf(0.975) * np.sqrt(2 * 0.25 / 100)
    assert noise(Measured([0.5], 0.25 / 100), Measured([0.5], 0.25 / 100)) == pytest.approx(binomial, rel=1e-3)
    assert noise(Measured([0.5], 0, 0.02), Measured([0.5], 0, 0.02)) == pytest.approx(1.96 * 0.02 * 2**0.5)
    assert noise(Measured([0.9], None), Measured([0.1], None)) == np.inf


@pytest.mark.parametrize(
    ("claim", "verdict", "ties"),
    [
        (order([0.6], [0.5]), "holds", 0),
        (order([0.5], [0.6]), "does not hold", 0),
        (order([0.5], [0.6], falling=True), "holds", 0),
        (order([0.51], [0.5]), "within noise", 0),
        (order([0.6, 0.5, 0.7], [0.5, 0.55, 0.6]), "within noise", 0),
        (order([0.6], [0.605], [0.5]), "holds", 1),
        (order([0.6], [0.7], [0.5]), "does not hold", 0),
        (order([0.50], [0.51], [0.52], [0.53]), "does not hold", 0),
        (Order("", [cells(a=[0.6], b=[0.505]), cells(c=[0.5])]), "within noise", 0),
    ],
)
def test_an_order_holds_if_its_ends_differ_and_nothing_is_reversed(claim, verdict, ties):
    found = judge(claim, measured)
    assert (found.verdict, len(found.ties)) == (verdict, ties)


def test_equal_methods_are_seldom_told_apart_although_seeds_are_added_where_they_are_close():
    random, run_on_rank0 = np.random.default_rng(0), 0
    for _ in range(2000):
        seeds = random.normal(0.5, 0.005, (2, 3)).tolist()
        first = order(*(values[:1] for values in seeds))
        run_on_rank0 += (
            judge(order(*seeds) if near_the_noise(first, measured) else first, measured).verdict != "within noise"
        )
    assert run_on_rank0 / 2000 < 0.055


def test_only_close_neighbours_get_more_seeds():
    assert [cell.run.data for cell in near_the_noise(order([0.7], [0.515], [0.5]), measured)] == ["t1", "t2"]


@pytest.mark.parametrize(("slope", "verdict"), [(2, "holds"), (0, "within noise"), (-2, "does not hold")])
def test_a_correlation_is_spearmans(slope, verdict):
    x, scatter = np.random.default_rng(1).random((2, 10)).round(1)
    first, second = (list(cells(**{str(i): [v] for i, v in enumerate(z)}).values()) for z in (x, slope * x + scatter))
    found = judge(Correlation("", first, second), measured)
    assert found.verdict == verdict and f"{stats.spearmanr(x, slope * x + scatter).statistic:+.2f}" in found.evidence
