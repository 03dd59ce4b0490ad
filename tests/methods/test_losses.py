"""Each loss and its gradient, against a loop written from the formula."""

import itertools
import math

import pytest
import torch
from lightly import loss as lightly
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

from augwise import InputError, losses


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def cos(a, b):
    return cosine_similarity(a, b, dim=0)


def mean(terms):
    return torch.stack(list(terms)).mean()


def assert_same_loss(found, expected, *inputs, tolerance=1e-9):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    for tensor in inputs:
        gradients = [torch.autograd.grad(loss, tensor, retain_graph=True)[0] for loss in (found, expected)]
        assert gradients[1].abs().max() > 0
        torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("views", [2, 4])
def test_nt_xent_takes_no_view_of_the_same_image_as_a_negative(views):
    z = random(5, views, 7)

    def term(i, anchor, partner):
        positive = (cos(z[i, anchor], z[i, partner]) / 0.3).exp()
        negatives = sum((cos(z[i, anchor], z[j, v]) / 0.3).exp() for j in range(5) if j != i for v in range(views))
        return -(positive / (positive + negatives)).log()

    expected = mean(term(i, *pair) for i in range(5) for pair in itertools.permutations(range(views), 2))
    assert_same_loss(losses.nt_xent(z, 0.3), expected, z)


def test_nt_xent_matches_lightly():
    z = random(16, 2, 9)
    assert_same_loss(losses.nt_xent(z, 0.5), lightly.NTXentLoss(0.5)(z[:, 0], z[:, 1]), z)


def test_info_nce_leaves_out_ignored_entries():
    queries, keys, queue = random(4, 6), random(4, 6), random(9, 6)
    ignore = torch.rand(4, 9) < 0.3
    ignore[0] = True

    def term(i):
        positive = (cos(queries[i], keys[i]) / 0.2).exp()
        negatives = sum((cos(queries[i], queue[j]) / 0.2).exp() for j in range(9) if not ignore[i, j])
        return -(positive / (positive + negatives)).log()

    assert_same_loss(losses.info_nce(queries, keys, queue, 0.2, ignore), mean(map(term, range(4))), queries)


def test_negative_cosine_matches_lightly_and_stops_the_gradient():
    predictions, targets = random(6, 5), random(6, 5)
    loss = losses.negative_cosine(predictions, targets)
    assert_same_loss(loss, lightly.NegativeCosineSimilarity()(predictions, targets), predictions)
    assert torch.autograd.grad(loss, targets, allow_unused=True) == (None,)


def test_barlow_twins_matches_pearsons_correlation():
    z = random(12, 2, 4)

    def term(a, b):
        correlation = torch.corrcoef(torch.stack([z[:, 0, a], z[:, 1, b]]))[0, 1]
        return (1 - correlation) ** 2 if a == b else 0.05 * correlation**2

    expected = sum(itertools.starmap(term, itertools.product(range(4), repeat=2)))
    assert_same_loss(losses.barlow_twins(z, 0.05), expected, z, tolerance=1e-4)


def test_alignment_and_uniformity_match_their_definitions():
    z = random(5, 3, 4)
    pairs = itertools.product(range(5), itertools.combinations(range(3), 2))
    assert_same_loss(losses.alignment(z), mean(2 - 2 * cos(z[i, a], z[i, b]) for i, (a, b) in pairs), z)
    kernels = ((-2 * (2 - 2 * cos(z[i, 0], z[j, 0]))).exp() for i, j in itertools.combinations(range(5), 2))
    assert_same_loss(losses.uniformity(z[:, 0]), mean(kernels).log(), z)


def test_nt_xent_of_collapsed_projections_is_the_log_of_the_candidates():
    assert losses.nt_xent(torch.ones(8, 2, 3), 0.1).item() == pytest.approx(math.log(15))


SHARP_LOSSES = {
    "nt_xent": lambda z: losses.nt_xent(z, 0.01),
    "arcl": lambda z: losses.arcl(z, 0.01),
    "aal": lambda z: losses.aal(z, 0.01),
    "looc": lambda z: losses.looc(z, torch.stack([z.flip(0), z], dim=2), z.detach().transpose(0, 1), 0.01),
    "info_nce": lambda z: losses.info_nce(z[:, 0], z[:, 1], z[:, 0].detach().flip(0), 0.01),
    "negative_cosine": lambda z: losses.negative_cosine(z[:, 0], z[:, 1]),
    "barlow_twins": losses.barlow_twins,
    "alignment": losses.alignment,
    "uniformity": lambda z: losses.uniformity(z[:, 0]),
}


@pytest.mark.parametrize("loss", SHARP_LOSSES.values(), ids=SHARP_LOSSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_keep_full_precision_under_autocast_and_never_overflow(loss, dtype):
    z = (torch.randn(32, 2, 16) + 3).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        found = loss(z)
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(loss(z.double()).item(), rel=1e-4)
    assert torch.autograd.grad(found, z)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(8, 4), (8, 1, 4), (1, 2, 4)])
def test_a_wrong_shape_is_explained(shape):
    with pytest.raises(InputError, match=r"\[image, view, feature\]"):
        losses.nt_xent(torch.ones(shape), 0.5)


def slow_arcl(z, temperature, choose):
    images, views, _ = z.shape

    def term(i):
        positive = choose(torch.stack([cos(z[i, j], z[i, k]) for j, k in itertools.permutations(range(views), 2)]))
        firsts = sum((cos(z[i, 0], z[j, 0]) / temperature).exp() for j in range(images) if j != i)
        seconds = sum((cos(z[i, 0], z[j, 1]) / temperature).exp() for j in range(images))
        return (firsts + seconds).log() - positive / temperature

    return mean(map(term, range(images)))


@pytest.mark.parametrize("views", [2, 3, 6])
def test_arcl_and_aal_follow_algorithm_1(views):
    z = random(5, views, 7)
    assert_same_loss(losses.arcl(z, 0.3), slow_arcl(z, 0.3, torch.min), z)
    assert_same_loss(losses.aal(z, 0.3), slow_arcl(z, 0.3, torch.mean), z)


def test_arcl_is_one_anchor_nt_xent_plus_the_gap_to_the_worst_pair():
    z = random(6, 4, 5)
    unit = normalize(z, dim=-1)
    logits = unit[:, 0] @ torch.cat([unit[:, 1], unit[:, 0]]).T / 0.2
    itself = torch.cat([torch.zeros(6, 6), torch.eye(6)], dim=1).bool()
    one_anchor = cross_entropy(logits.masked_fill(itself, -math.inf), torch.arange(6))
    similarities = unit @ unit.transpose(1, 2)
    gap = similarities[:, 0, 1] - similarities.amin(dim=(1, 2))
    assert_same_loss(losses.arcl(z, 0.2), one_anchor + gap.mean() / 0.2, z)
    pair = z[:, :2]
    assert_same_loss((losses.arcl(pair, 0.2) + losses.arcl(pair.flip(1), 0.2)) / 2, losses.nt_xent(pair, 0.2), z)


def test_at_most_four_of_arcls_views_carry_gradient():
    z = random(9, 8, 5)
    carrying = torch.autograd.grad(losses.arcl(z, 0.2), z)[0].abs().amax(dim=2) > 0
    assert carrying[:, :2].all() and carrying.sum(dim=1).max() == 4


@pytest.mark.parametrize("spaces", [1, 2, 4])
def test_looc_follows_its_formula(spaces):
    queries, keys, queues = random(3, spaces, 6), random(3, spaces, spaces, 6), random(spaces, 5, 6)
    ignore = torch.rand(3, 5) < 0.3

    def term(n, i):
        own = [(cos(queries[n, i], key) / 0.2).exp() for key in keys[n, i]]
        queued = sum((cos(queries[n, i], queues[i, q]) / 0.2).exp() for q in range(5) if not ignore[n, q])
        return -(own[i] / ((sum(own) if i else own[0]) + queued)).log()

    expected = mean(term(n, i) for n in range(3) for i in range(spaces))
    assert_same_loss(losses.looc(queries, keys, queues, 0.2, ignore), expected, queries, keys)


def test_looc_names_the_shapes_it_wants():
    with pytest.raises(InputError, match="one key per space"):
        losses.looc(torch.ones(4, 2, 8), torch.ones(4, 2, 3, 8), torch.ones(2, 5, 8), 0.2)


@pytest.mark.parametrize("deviation", [0.3, 1.0])
def test_vicreg_matches_lightly(deviation):
    z = random(16, 2, 9)
    expected = lightly.VICRegLoss(lambda_param=20, mu_param=10)(deviation * z[:, 0], deviation * z[:, 1])
    assert_same_loss(losses.vicreg(deviation * z, invariance_weight=20, variance_weight=10), expected, z)


@pytest.mark.parametrize("views", [2, 6])
def test_dino_matches_lightly_and_spares_the_teacher(views):
    student, teacher = random(5, views, 12), random(5, 2, 12)
    expected = lightly.DINOLoss(12, teacher_temp=0.25, student_temp=0.5)(teacher.unbind(1), student.unbind(1))
    assert_same_loss(found := losses.dino(student, teacher, 0.5, 0.25), expected, student)
    assert torch.autograd.grad(found, teacher, allow_unused=True) == (None,)
    with pytest.raises(InputError, match="first of those views"):
        losses.dino(student[:, :1], teacher)
