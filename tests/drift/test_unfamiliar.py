import numpy as np
import onnxruntime
import pytest
import torch
from scenes import SIDE, arrays, bluer, darker, embed, fit, flagged, pictures, rolled
from torch.nn.functional import interpolate, normalize

from augwise.drift.clusters import Whitening
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.statistics import pixel_statistics
from augwise.drift.unfamiliar import conformal_limit


@pytest.fixture(scope="module")
def reference():
    return fit(pictures(400)[0])


def junk(channels=3):
    shape = (channels, SIDE, SIDE)
    coarse = interpolate(torch.rand(1, channels, SIDE // 2, SIDE // 2), (SIDE, SIDE), mode="nearest")[0]
    flat = [torch.full(shape, level) for level in (0.0, 0.5, 1.0)]
    return torch.stack([*flat, torch.rand(shape), 0.5 + 0.05 * torch.randn(shape), coarse])


@pytest.mark.parametrize("count", [20, 60, 400])
def test_about_two_percent_of_ordinary_images_are_flagged(count):
    new = pictures(500, seed=99)[0]
    shares = [flagged(fit(pictures(count, seed=seed)[0]), new) for seed in range(5)]
    assert 0 < np.mean(shares) < 0.04


@pytest.mark.parametrize("channels", [1, 3, 7])
@pytest.mark.parametrize("count", [2, 12, 100])
def test_blank_and_noise_images_are_flagged_however_few_were_fitted(channels, count):
    assert flagged(fit(pictures(count, channels=channels)[0]), junk(channels)) == 1


def test_either_the_embedding_or_the_pixels_can_flag_an_image(reference):
    new = pictures(100, seed=1)[0]
    embeddings, statistics, _ = arrays(new)
    assert reference.unfamiliar(embed(rolled(rolled(new))), statistics).float().mean() > 0.9
    assert reference.unfamiliar(embeddings, pixel_statistics(darker(new, 0.5))).float().mean() > 0.9


def test_blank_images_are_ordinary_where_many_were_fitted():
    blank = torch.rand(40, 1, 1, 1).mul(0.1).expand(-1, 3, SIDE, SIDE) + 1e-4 * torch.rand(40, 3, SIDE, SIDE)
    assert flagged(fit(torch.cat([pictures(100)[0], blank[:30]])), blank[30:]) < 0.3


def test_foreign_images_without_labels_are_not_learnt():
    foreign = darker(rolled(rolled(pictures(40, seed=1)[0])), 0.5)
    images = torch.cat([pictures(200)[0], foreign])
    assert flagged(fit(images, labelled=np.arange(60)), foreign) == 1
    assert flagged(fit(images), foreign) < 0.1


def test_a_change_that_is_withstood_flags_few_images():
    old, new = pictures(300)[0], bluer(darker(pictures(100, seed=1)[0], 0.95))
    assert flagged(fit(old, {bluer: 0.0}), new) < 0.1
    assert flagged(fit(old, {bluer: 0.3}), new) > 0.5


def test_the_limit_is_set_without_an_images_changed_copies():
    def mirrored(images):
        return images.flip(2)

    new = pictures(500, seed=99)[0]
    assert (
        np.mean([flagged(fit(pictures(40, seed=seed)[0], {mirrored: 0, rolled: 0}), new) for seed in range(3)]) < 0.04
    )


@pytest.mark.parametrize("count", [8, 30, 200])
def test_the_conformal_limit_is_exceeded_as_often_as_asked(count):
    limits = torch.tensor([conformal_limit(torch.randn(count), 0.05) for _ in range(500)])
    assert 0.02 < torch.special.ndtr(-limits).mean() < 0.065


def test_whitening_gives_the_mahalanobis_distance_with_a_ridge():
    deviations = torch.randn(2000, 6) @ torch.randn(6, 6)
    covariance = deviations.T @ deviations / 2000
    ridged = covariance + covariance.trace() / 6 * torch.eye(6)
    rows = torch.randn(10, 6)
    ratios = Whitening.fit(deviations)(rows).square().sum(1) / ((rows @ ridged.inverse()) * rows).sum(1)
    assert ratios.numpy() == pytest.approx(ratios[0].item(), rel=1e-3)


def test_no_stored_row_is_one_images_own():
    images = pictures(40)[0]
    images = torch.cat([images, images[:1].expand(20, -1, -1, -1)])
    embeddings, statistics, probabilities = arrays(images)
    probabilities = torch.cat([probabilities, torch.zeros(60, 1)], dim=1)
    probabilities[1] = torch.tensor([0, 0, 0, 1.0])  # a class of one image
    reference = Reference.fit(embeddings, statistics, probabilities, list("abcd"))
    distances = reference.unfamiliar.distances
    assert torch.cdist(reference.points(embeddings), reference.component_embeddings).min() > 0.3
    assert (torch.cdist(distances.whitening(normalize(embeddings)), distances.centres) / distances.radii).min() > 0.4


def test_a_stored_reference_is_the_same(reference):
    info = ReferenceInfo.model_validate_json(reference.info.model_dump_json())
    again = Reference(info, reference.state_dict())
    new = torch.cat([pictures(200, seed=1)[0], junk()])
    assert torch.equal(again.unfamiliar(*arrays(new)[:2]), reference.unfamiliar(*arrays(new)[:2]))


@pytest.mark.slow
def test_onnx_flags_the_same_images(reference, tmp_path):
    class Flags(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unfamiliar = reference.unfamiliar

        def forward(self, images, embeddings):
            return self.unfamiliar(embeddings, pixel_statistics(images))

    new = torch.cat([pictures(300, seed=1)[0], junk()])
    batch = {0: torch.export.Dim("batch")}
    example = (new[:2], embed(new[:2]))
    torch.onnx.export(Flags().eval(), example, tmp_path / "flags.onnx", dynamic_shapes=(batch, batch), verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "flags.onnx")
    found = session.run(None, {"images": new.numpy(), "embeddings": embed(new).numpy()})[0]
    assert found.tolist() == Flags()(new, embed(new)).tolist()
    assert found[-6:].all()
