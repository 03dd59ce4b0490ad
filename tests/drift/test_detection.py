import numpy as np
import pytest
import torch
from scenes import CLASSES, arrays, bluer, blurred, check, darker, fit, noisy, pictures, rolled

from augwise.drift.detection import detect_drift
from augwise.drift.reference import Reference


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
    for drift in (check(reference, new[:3]), check(reference, new[[0] * 40]), check(fit(new[:5]), darker(new))):
        assert (drift.detected, drift.checked) == (False, False)
        assert "10" in drift.notes[0]
    assert check(reference, darker(new[:4], 0.3)).detected
