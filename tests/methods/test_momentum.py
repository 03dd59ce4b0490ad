from collections import deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import new_encoder
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.functional import normalize

from augwise.methods.base import Batch
from augwise.methods.moco import MoCo
from augwise.methods.momentum import KeyQueue, in_splits


@given(st.integers(1, 12), st.lists(st.integers(1, 15), min_size=1, max_size=6))
def test_the_queue_holds_the_latest_keys_whatever_its_length(length, batches):
    queue, latest, count = KeyQueue(length, 3), deque(maxlen=length), 0
    for size in batches:
        keys, ids = torch.randn(size, 3), torch.arange(count, count := count + size)
        queue.push(keys, ids)
        latest.extend(zip(ids.tolist(), normalize(keys), strict=True))
    assert sorted(queue.owners[queue.owners >= 0].tolist()) == [owner for owner, _ in latest]
    for owner, key in latest:
        torch.testing.assert_close(queue.keys[queue.owners == owner][0], key)


def test_shuffling_changes_the_batch_norm_statistics_but_not_the_order():
    views = torch.randn(128, 2, 5)
    assert torch.equal(in_splits(nn.Identity(), views, shuffle=True), views)
    norm = nn.BatchNorm1d(5)
    assert (in_splits(norm, views, shuffle=True) - in_splits(norm, views, shuffle=False)).abs().mean() > 0.02


def test_the_papers_batch_has_eight_splits():
    views = torch.randn(512, 1, 5)
    expected = torch.cat([(part - part.mean(0)) / part.std(0, correction=0) for part in views.chunk(8)])
    torch.testing.assert_close(in_splits(nn.BatchNorm1d(5), views, shuffle=False), expected, atol=1e-4, rtol=0)


@pytest.fixture
def moco():
    return MoCo(new_encoder(), MoCo.Settings(queue_size=16, momentum=0.75, head_width=16, head_dim=8)).train()


def test_an_images_own_old_keys_are_no_negatives(moco):
    views = torch.rand(8, 2, 3, 16, 16)
    moco.queue.owners[:] = 5
    assert moco.loss(Batch(views, None, torch.full((8,), 5))).item() == 0
    assert moco.loss(Batch(views, None, torch.full((8,), 6))).item() > 1


def test_keys_follow_by_momentum_and_only_after_the_step(moco):
    moco.loss(Batch(torch.rand(8, 2, 3, 16, 16), None, torch.arange(8))).backward()
    assert (moco.queue.owners == -1).all()
    assert all(parameter.grad is None for parameter in moco.key_network.parameters())
    before = [parameter.clone() for parameter in moco.key_network.parameters()]
    torch.optim.SGD(moco.network.parameters(), 1.0).step()
    moco.after_step()
    for old, key, query in zip(before, moco.key_network.parameters(), moco.network.parameters(), strict=True):
        torch.testing.assert_close(key, 0.75 * old + 0.25 * query)
    assert set(moco.queue.owners.tolist()) == set(range(8))


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_pass_gives_the_outputs_gradients_and_statistics_of_a_pass_for_each_split(shuffle):
    def outcome(one_pass):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), BatchNormAct2d(4), nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1d(5, affine=False)
        network, passes = nn.Sequential(*layers).double(), []
        network.register_forward_hook(lambda *_: passes.append(1))
        outputs = in_splits(network, torch.randn(192, 2, 3, 4, 4).double(), shuffle, one_pass)
        gradients = torch.autograd.grad(outputs.sin().sum(), list(network.parameters()))
        return len(passes), outputs, gradients, [each for each in network.buffers() if each.is_floating_point()]

    (many, *expected), (one, *found) = outcome(False), outcome(True)
    assert (many, one) == (6, 1)
    torch.testing.assert_close(found, expected)
