import itertools

import pytest
import torch
from support import QUICK, new_trainer, read
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

import augwise
from augwise.storage.tensors import read_tensors


def test_without_batch_norm_preselecting_changes_neither_loss_nor_gradient(folder):
    def gradients(preselect):
        trainer = new_trainer(read(folder)[0], method="arcl", views=6, preselect=preselect)
        loss = trainer.method.eval().loss(trainer.batch(0))
        return loss, torch.autograd.grad(loss, list(trainer.method.parameters()))

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-4, rtol=1e-3)


def test_moco_arcl_sets_the_worst_query_and_key_against_the_queue(folder):
    trainer = new_trainer(read(folder)[0], method="moco-arcl", views=3, temperature=0.3)
    trainer.step(0)  # so that the two networks differ
    method, batch = trainer.method.eval(), trainer.batch(1)
    terms = []
    for views in batch.views:
        queries, keys = method.network(views), method.key_network(views)
        pairs = itertools.permutations(range(3), 2)
        j, k = min(pairs, key=lambda pair: cosine_similarity(queries[pair[0]], keys[pair[1]], dim=0).item())
        logits = normalize(torch.cat([keys[k : k + 1], method.queue.keys])) @ normalize(queries)[j] / 0.3
        terms.append(cross_entropy(logits, torch.tensor(0)))
    assert method.loss(batch).item() == pytest.approx(torch.stack(terms).mean().item(), rel=1e-4)
    method.after_step()
    assert (method.queue.owners >= 0).sum() == 2 * 16


def test_hard_views_is_the_ordinary_loss_on_each_images_least_similar_pair(folder):
    trainer = new_trainer(read(folder)[0], method="hard-views", temperature=0.3)
    method, batch = trainer.method.eval(), trainer.batch(0)
    z = normalize(method.project(batch.views), dim=-1)
    pairs = [min(itertools.combinations(views, 2), key=lambda pair: (pair[0] @ pair[1]).item()) for views in z]
    rows = torch.stack([view for pair in pairs for view in pair])
    logits = (rows @ rows.T / 0.3).fill_diagonal_(-torch.inf)
    assert method.loss(batch).item() == pytest.approx(cross_entropy(logits, torch.arange(32) ^ 1).item(), rel=1e-4)


@pytest.mark.slow
def test_init_continues_another_methods_backbone_and_head(folder, tmp_path):
    augwise.train(folder, tmp_path / "moco", method="moco", **QUICK)
    augwise.train(folder, tmp_path / "arcl", method="moco-arcl", init=tmp_path / "moco", lr=1e-9, **QUICK)
    before, after = (
        read_tensors(tmp_path / run / "checkpoint.safetensors", "checkpoint")[0] for run in ("moco", "arcl")
    )
    for ours, theirs in (
        ("encoder.backbone.early.0.0.weight", "encoder.backbone.early.0.0.weight"),
        ("projector.0.weight", "projector.0.weight"),
        ("key_network.1.0.weight", "projector.0.weight"),
    ):
        torch.testing.assert_close(after[f"method/{ours}"], before[f"method/{theirs}"])
