import numpy as np
import pytest
import torch
from scenes import CLASSES, arrays, bluer, blurred, check, darker, fit, flagged, noisy, pictures, rolled

from augwise.drift.detection import detect_drift
from augwise.drift.reference import KnownChange, Reference, ReferenceInfo


@pytest.fixture(scope="module")
def old():
    return pictures(400)[0]


@pytest.fixture(scope="module")
def reference(old):
    return fit(old)


def vignetted(images):
    place = torch.linspace(-1, 1, images.shape[2]).square()
    return images * (1.1 - 0.3 * (place + place[:, None]))


@pytest.mark.parametrize("count", [10, 30, 300])
def test_unchanged_folders_are_no_drift(reference, count):
    found = [check(reference, pictures(count, seed=seed)[0]) for seed in range(1, 21)]
    assert sum(drift.detected for drift in found) <= 1
    assert all(drift.checked for drift in found)


@pytest.mark.parametrize("shares", [(1, 0, 0), (0, 1, 9)])
def test_other_class_shares_get_a_note_and_no_alarm(reference, shares):
    drift = check(reference, pictures(300, shares, seed=1)[0])
    assert (drift.detected, drift.causes) == (False, [])
    assert f"predicted as {CLASSES[np.argmax(shares)]} went from" in drift.notes[0]


def test_a_rare_class_that_fills_the_folder_is_no_drift():
    assert not check(fit(pictures(400, (30, 30, 1))[0]), pictures(100, (0, 0, 1), seed=1)[0]).detected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (darker, "The images are a quarter darker."),
        (lambda images: darker(images, 0.5), "half as bright"),
        (bluer, "The images are bluer."),
        (blurred, "less sharp"),
        (noisy, "noisier"),
        (vignetted, "darker towards the edges"),
        (lambda images: 0.25 + images / 2, "lower in contrast"),
        (lambda images: images.mean(dim=1, keepdim=True).expand(-1, 3, -1, -1), "paler"),
        (rolled, "do not clearly differ in light, colour or sharpness"),
    ],
)
def test_a_change_is_found_in_thirty_images_and_named(reference, change, words):
    drift = check(reference, change(pictures(30, seed=1)[0]))
    assert drift.detected
    assert words in drift.causes[0]


def test_a_change_to_a_part_of_the_folder_is_found(reference):
    new = pictures(200, seed=1)[0]
    new[:40] = bluer(bluer(new[:40]))
    drift = check(reference, new)
    assert drift.detected
    assert "of the images are unfamiliar" in " ".join(drift.causes)
    assert "are bluer" in " ".join(drift.causes)


def test_a_rare_tint_does_not_excuse_a_cast(old):
    reference = fit(torch.cat([old, bluer(pictures(12, seed=2)[0])]))
    assert check(reference, bluer(pictures(100, seed=1)[0])).detected


def test_only_a_change_that_was_withstood_raises_no_alarm(old):
    reference = fit(old, {darker: 0.01, bluer: 0.0, rolled: 0.3})
    new = pictures(100, seed=1)[0]
    drift = check(reference, darker(new))
    assert (drift.detected, drift.causes, len(drift.notes)) == (False, [], 1)
    assert "a quarter darker" in drift.notes[0]
    assert "withstood" in drift.notes[0]
    assert check(reference.withstanding_only(["bluer"]), darker(new)).detected
    assert not check(reference, bluer(darker(new, 0.85))).detected
    assert check(reference, darker(new, 0.5)).detected
    assert check(reference, darker(blurred(new))).detected
    assert 'like the tested change "rolled", which cost 30 points' in " ".join(
        check(reference, darker(rolled(new))).causes
    )


def parts(count, seed, difference=0.5):
    """Twenty images of each part, one part after another."""
    embeddings, statistics, probabilities = arrays(pictures(20 * count, seed=seed)[0])
    own = difference * torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return embeddings + own.repeat_interleave(20, dim=0), statistics, probabilities


def alarms_on_new_parts(reference, difference=0.5):
    return sum(detect_drift(reference, *parts(2, seed, difference)).detected for seed in range(1, 21))


SHUFFLED = np.random.default_rng(0).permutation(400)


def test_new_parts_are_no_drift_where_the_fitted_ones_differed_as_much():
    fitted = [each[SHUFFLED] for each in parts(20, 0)]
    assert alarms_on_new_parts(Reference.fit(*fitted, CLASSES, groups=SHUFFLED // 20)) <= 1
    assert alarms_on_new_parts(Reference.fit(*fitted, CLASSES)) > 10


def test_without_groups_the_order_of_the_files_shows_how_much_parts_differ():
    fitted = parts(20, 0, difference=0.3)
    in_order = Reference.fit(*fitted, CLASSES)
    shuffled = Reference.fit(*(each[SHUFFLED] for each in fitted), CLASSES)
    assert alarms_on_new_parts(in_order, 0.3) <= 3
    assert alarms_on_new_parts(shuffled, 0.3) > 10
    assert check(in_order, darker(pictures(30, seed=1)[0])).detected


def test_it_works_without_classes(old):
    reference = Reference.fit(*arrays(old)[:2])
    new = pictures(50, seed=1)[0]
    assert not detect_drift(reference, *arrays(new)[:2]).detected
    assert detect_drift(reference, *arrays(darker(new))[:2]).causes[0] == "The images are a quarter darker."


def test_findings_that_now_come_together_are_no_drift():
    def folder(count, share, seed):
        random = torch.Generator().manual_seed(seed)
        present = (torch.rand(count, 3, generator=random) < share).float()
        embeddings = 3 + torch.randn(count, 64, generator=random)
        embeddings[:, :3] += 4 * present
        return embeddings, arrays(pictures(count, seed=seed)[0])[1], 0.02 + 0.96 * present

    reference = Reference.fit(*folder(400, 0.15, 0), CLASSES)
    assert not any(detect_drift(reference, *folder(200, share, 1)).detected for share in (0, 0.15, 0.9))
    embeddings, statistics, probabilities = folder(30, 0.15, 1)
    embeddings[:, 10:20] += 1.5
    assert detect_drift(reference, embeddings, statistics, probabilities).detected


@pytest.mark.parametrize("channels", [1, 7])
def test_gray_images_and_many_bands(channels):
    reference = fit(pictures(200, channels=channels)[0])
    new = pictures(40, channels=channels, seed=1)[0]
    assert not check(reference, new).detected
    new[:, -1] *= 0.75
    words = "a quarter darker in band 7" if channels == 7 else "The images are a quarter darker."
    assert words in check(reference, new).causes[0]


def test_few_fitted_images_still_tell():
    references = [fit(pictures(20, seed=seed)[0]) for seed in range(10)]
    new = pictures(100, seed=99)[0]
    assert sum(check(reference, new).detected for reference in references) <= 1
    assert all(check(reference, darker(new)).detected for reference in references)


def test_too_few_images_are_not_checked_unless_they_are_plainly_foreign(reference):
    new = pictures(40, seed=1)[0]
    for drift in (check(reference, new[:3]), check(fit(new[:5]), darker(new))):
        assert (drift.detected, drift.checked) == (False, False)
        assert "10" in drift.notes[0]
    assert check(reference, darker(new[:4], 0.3)).detected
    assert check(fit(new[:5]), torch.rand(1, 3, 32, 32)).codes == ["unfamiliar"]


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("others", [0, 160])
def test_a_frozen_camera_is_named(reference, noise, others):
    new = pictures(1 + others, seed=1)[0]
    frames = new[[0] * 40] + noise * torch.randn(40, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    drift = check(reference, torch.cat([new[1:], frames]))
    assert drift.detected and drift.codes == ["frozen"]
    assert drift.causes[0].startswith("20%" if others else "100%")


def test_black_frames_are_drift_unless_as_many_were_fitted(old, reference):
    black = torch.zeros(100, 3, 32, 32)
    assert check(reference, black[:40]).codes == ["frozen"]
    with_gaps = fit(torch.cat([old, black]))
    assert not check(with_gaps, torch.cat([pictures(80, seed=1)[0], black[:20]])).detected
    assert check(with_gaps, black[:40]).codes == ["frozen"]


def test_a_file_that_was_saved_twice_is_no_frozen_camera(reference):
    new = pictures(30, seed=1)[0]
    assert not check(reference, torch.cat([new, new[:5]])).detected


def test_a_part_that_changed_more_than_was_tested_is_drift(old):
    reference = fit(old, {darker: 0.0, bluer: 0.0})
    new = pictures(90, seed=1)[0]
    for change, strong in ((bluer, False), (lambda images: bluer(bluer(bluer(images))), True)):
        assert check(reference, torch.cat([change(new[:30]), new[30:]])).detected == strong


def test_a_cheap_change_that_one_class_did_not_withstand_is_drift(old):
    rows = np.arange(60)
    change = KnownChange("bluer", rows, *arrays(bluer(old[rows]))[:2], cost=0.01, withstood=False)
    assert check(Reference.fit(*arrays(old), CLASSES, changes=[change]), bluer(pictures(60, seed=1)[0])).detected


def test_an_added_class_is_familiar_and_other_changes_are_still_drift(reference):
    def newcomers(count, seed):
        return bluer(rolled(rolled(pictures(count, (1, 0, 0), seed=seed)[0])))

    later = newcomers(60, 2)
    assert flagged(reference, later) > 0.9
    extended = reference.with_classes(*arrays(newcomers(20, 1))[:2], np.ones((20, 1), bool))
    extended = Reference(ReferenceInfo.model_validate(extended.info.model_dump()), extended.state_dict())
    assert flagged(extended, later) < 0.1
    embeddings, statistics, _ = arrays(later)
    drift = detect_drift(extended, embeddings, statistics, torch.eye(4)[[3] * 60])
    assert not drift.detected and not drift.notes
    usual = pictures(60, seed=3)[0]
    assert not check(extended, torch.cat([usual, later])).detected
    assert check(extended, darker(usual)).detected and check(extended, darker(later)).detected


def test_left_out_groups_show_their_intraclass_correlation():
    random = torch.Generator().manual_seed(0)
    groups = np.arange(1000) // 20
    embeddings = 3 + torch.randn(1000, 256, generator=random) + 0.5 * torch.randn(50, 256, generator=random)[groups]
    statistics = 0.1 * torch.randn(1000, 21, generator=random)
    statistics[:, 0] += 0.1 * torch.randn(50, generator=random)[groups]
    by_embeddings, first, *others = Reference.fit(embeddings, statistics, groups=groups).info.groups.correlations
    assert by_embeddings == pytest.approx(0.25 / 1.25, abs=0.05)
    assert first == pytest.approx(0.5, abs=0.15) and max(others) < 0.05


def test_a_reference_of_release_0_2_is_migrated(old):
    reference = fit(old, {bluer: 0.0})
    stored = {"images": 400, "classes": CLASSES, "changes": [{"name": "bluer", "cost": 0.0}], "group_size": 1.0}
    stored |= {"group_correlation": 0.0, "run_correlations": {"8": 0.0, "32": 0.001}}
    added = ("gauges", "gauge_limits", "component_over_limits")
    tensors = {name: tensor for name, tensor in reference.state_dict().items() if name not in added}
    migrated = Reference(ReferenceInfo.model_validate(stored), tensors)
    new = pictures(90, seed=1)[0]
    assert not check(migrated, new).detected and "withstood" in check(migrated, bluer(new)).notes[0]
    assert check(migrated, torch.cat([bluer(bluer(bluer(new[:30]))), new[30:]])).detected
    assert check(migrated, new[[0] * 40]).codes == ["frozen"]


def test_a_steady_camera_is_not_frozen_until_a_frame_repeats():
    def shots(count, seed):
        noise = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        return pictures(1)[0] + 0.001 * noise

    reference = fit(shots(100, 0))
    assert not check(reference, shots(100, 1)).detected
    assert check(reference, shots(1, 1)[[0] * 20]).codes == ["frozen"]
