import numpy as np
import pytest
import torch
from support import QUICK, cli_json, new_trainer, read, refusal
from torch.nn.functional import cross_entropy, normalize

import augwise

EVERY_OP = "crop+flip+vflip+rotate+texture+jitter+gray+solarize+blur+noise"


@pytest.fixture(scope="module")
def images(folder):
    return read(folder)[0]


def ops_shared_with_the_query(plan, view):
    return {op for op, column in plan.columns.items() if (column[:, view] == column[:, 0]).all()}


def test_key_i_shares_exactly_op_i_with_the_query(images):
    trainer = new_trainer(images, method="looc", heads="color,rotate,texture,crop", policy=EVERY_OP, batch_size=48)
    plan = trainer.batch(0).plan
    shared = [ops_shared_with_the_query(plan, view) for view in range(1, 6)]
    assert shared == [set(), {"jitter", "gray"}, {"rotate"}, {"texture"}, {"crop"}]


@pytest.mark.parametrize("method", ["moco", "simclr"])
def test_the_ablation_gives_query_and_key_one_rotation(images, method):
    plan = new_trainer(images, method=method, share="rotate", batch_size=48).batch(0).plan
    assert ops_shared_with_the_query(plan, 1) == {"rotate"}
    assert set(plan.rows("rotate")["turns"]) == {0, 1, 2, 3}


def test_a_head_adds_its_op_and_keeps_the_users_own_settings(images):
    recipe = new_trainer(images, method="looc", heads="Colour, texture", policy="crop+jitter(strength=1)").recipe
    assert recipe.policy == "crop+texture+jitter(strength=1)+gray"


def test_looc_without_heads_is_moco_with_one_query(images):
    method = (trainer := new_trainer(images, method="looc", heads="none")).method.eval()
    batch = trainer.batch(0)
    queries, keys = method.network(batch.views[:, 0]), method.key_network(batch.views[:, 1])
    queries, keys = normalize(queries[:, 0]), normalize(keys[:, 0])
    logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ method.queue.keys[:, 0].T], dim=1)
    assert batch.views.shape[1] == 2
    torch.testing.assert_close(method.loss(batch), cross_entropy(logits / 0.2, torch.zeros(16, dtype=torch.long)))


def test_queue_i_receives_head_i_of_key_i(images):
    method = (trainer := new_trainer(images, method="looc")).method.eval()
    batch = trainer.batch(0)
    expected = [normalize(method.key_network(batch.views[:, 1 + i])[:, i]) for i in range(3)]
    method.loss(batch)
    method.after_step()
    torch.testing.assert_close(method.queue.keys[:16], torch.stack(expected, dim=1))


def test_each_space_of_looc_plus_trains_only_its_own_last_stage(images):
    method = (trainer := new_trainer(images, method="looc++")).method
    method.network(trainer.batch(0).views[:, 0])[:, 2].square().sum().backward()
    encoder = method.encoder
    parts = [encoder.backbone.base.early, encoder.backbone.base.last, *encoder.backbone.heads.values()]
    assert [bool(next(part.parameters()).grad.any()) for part in parts] == [True, False, False, True]


@pytest.mark.parametrize(("backbone", "width"), [("tiny", 512), ("test_resnet", 96)])
@pytest.mark.slow
def test_heads_chooses_the_concatenated_spaces(folder, tmp_path, backbone, width):
    run, views = tmp_path / "run", torch.rand(2, 3, 16, 16)
    augwise.train(folder, run, method="looc++", backbone=backbone, **QUICK)
    whole = augwise.load(run)(views).unflatten(1, (3, width))
    torch.testing.assert_close(augwise.load(run, heads="rotate")(views), whole[:, [0, 2]].flatten(1))
    torch.testing.assert_close(augwise.load(run, heads=[])(views), whole[:, 0])
    cli_json("embed", run, folder, "--heads", "color", "--out", tmp_path / "e.npz")
    assert np.load(tmp_path / "e.npz")["embeddings"].shape == (60, 2 * width)
    assert cli_json("evaluate", run, folder, "--heads", "none")["knn"] > 0.5
    assert "Choose from: color, rotate" in refusal("evaluate", run, folder, "--heads", "texture")
    assert augwise.train(folder, run, resume=True, heads="color,rotate", quiet=True).steps == 6


@pytest.mark.slow
def test_looc_plus_starts_every_last_stage_from_a_plain_runs(folder, tmp_path):
    # Without flips, since a plain run under them averages with the mirror image, and LooC never does.
    augwise.train(folder, tmp_path / "plain", **QUICK | {"policy": "crop"})
    augwise.train(folder, tmp_path / "looc", method="looc++", init=tmp_path / "plain", lr=1e-9, **QUICK)
    views = torch.rand(2, 3, 16, 16)
    expected = augwise.load(tmp_path / "plain")(views).repeat(1, 3)
    torch.testing.assert_close(augwise.load(tmp_path / "looc")(views), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "looc++", "--backbone", "test_vit"], "has none that augwise can split off"),
        (["--method", "looc", "--heads", "rotation"], "Did you mean 'rotate'"),
        (["--method", "looc", "--share", "rotate"], "nothing to learn"),
        (["--heads", "color"], "use --method looc"),
    ],
)
def test_heads_that_cannot_work_are_refused(folder, tmp_path, flags, message):
    assert message in refusal("train", folder, "--out", tmp_path / "run", *flags)
