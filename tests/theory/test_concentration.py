import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from augwise import theory
from augwise.theory.parts import EXACT_UP_TO, largest_clique


def random_graph(nodes, density, seed):
    upper = np.triu(np.random.default_rng(seed).random((nodes, nodes)) < density, 1)
    return upper | upper.T


def clique_number(adjacent):
    return nx.max_weight_clique(nx.from_numpy_array(adjacent & ~np.eye(len(adjacent), dtype=bool)), weight=None)[1]


def is_clique(adjacent, nodes):
    return (adjacent | np.eye(len(adjacent), dtype=bool))[np.ix_(nodes, nodes)].all() and len(set(nodes)) == len(nodes)


@given(st.integers(1, EXACT_UP_TO), st.floats(0, 1), st.integers(0, 100))
def test_small_cliques_are_exact(nodes, density, seed):
    adjacent = random_graph(nodes, density, seed)
    clique, exact = largest_clique(adjacent)
    assert exact and is_clique(adjacent, clique) and len(clique) == clique_number(adjacent)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_graph_gets_a_close_lower_bound_and_says_so(seed):
    adjacent = random_graph(130, 0.6, seed)
    clique, exact = largest_clique(adjacent)
    assert not exact and is_clique(adjacent, clique) and len(clique) >= clique_number(adjacent) - 1


def test_a_planted_clique_is_found_among_a_thousand_nodes():
    adjacent, planted = random_graph(1000, 0.5, 0), np.arange(0, 1000, 12)
    adjacent[np.ix_(planted, planted)] = True
    np.testing.assert_array_equal(largest_clique(adjacent)[0], planted)


def test_the_main_part_is_a_clique_and_not_a_ball():
    star = torch.full((5, 5), 9.0).fill_diagonal_(0)
    star[0, 1:] = star[1:, 0] = 1
    assert theory.concentration(star, torch.zeros(5), 1.0) == 2 / 5


def test_on_a_line_the_main_part_is_the_fullest_interval():
    points, labels = torch.randn(400, dtype=torch.float64) * (1 + torch.arange(400) % 2), 3 + torch.arange(400) % 2
    distances, deltas = (points[:, None] - points).abs(), [2.0, 0.0, 0.5, 50.0]
    curve = theory.concentration_curve(distances, labels, deltas)
    assert [point.delta for point in curve] == sorted(deltas)
    for point in curve:
        for label, part in point.classes.items():
            gaps = points[labels == label][:, None] - points[labels == label]
            assert len(part.members) == ((gaps >= 0) & (gaps <= point.delta)).sum(dim=0).max()
            assert (labels[part.members] == label).all() and np.ptp(points.numpy()[part.members]) <= point.delta
        assert point.sigma == min(len(part.members) for part in point.classes.values()) / 200
