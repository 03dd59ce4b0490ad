import numpy as np
import pytest
from support import noise_images, read

from augwise.errors import InputError
from augwise.experiments.datasets import cut, stack


def images_of(pixels, labels):
    return read(
        {f"{split}_{key}": a for split in ("train", "test") for key, a in (("images", pixels), ("labels", labels))}
    )[0]


def test_a_cut_is_balanced_and_the_same_from_a_copy_in_another_order():
    pixels, labels, most = noise_images(30, 32, 32), np.repeat(["a", "b", "c"], [20, 8, 2]), {"train": 12, "test": 99}
    order = np.random.default_rng(0).permutation(30)
    found, shuffled = (cut(images_of(pixels[rows], labels[rows]), most) for rows in (slice(None), order))
    np.testing.assert_equal(found, shuffled)
    assert np.unique(found["train_labels"], return_counts=True)[1].tolist() == [5, 5, 2]
    by_pixels = {image.tobytes(): label for image, label in zip(pixels, labels, strict=True)}
    assert [by_pixels[image.tobytes()] for image in found["test_images"]] == found["test_labels"].tolist()


@pytest.mark.parametrize(("agreeing", "agreement"), [(True, 1), (False, 0.5)])
def test_the_digit_stands_above_the_vehicle_and_agrees_with_it_only_in_pretraining(agreeing, agreement):
    def flat(levels, side, channels):
        return np.broadcast_to(np.uint8(levels)[:, None, None, None], (len(levels), side, side, channels))

    digits = images_of(flat([0, 255, 128], 28, 1), ["0 - zero", "1 - one", "2 - two"])
    vehicles = images_of(flat([50, 200, 128] * 200, 32, 3), ["automobile", "truck", "cat"] * 200)
    found = stack(digits, vehicles, agreeing, 64)
    for split in ("train", "test"):
        images, trucks = found[f"{split}_images"], found[f"{split}_labels"] == "truck"
        assert images.shape == (400, 64, 64, 3) and set(images[:, :32].ravel()) == {0, 255}
        assert (images[:, 32:] == np.where(trucks, 200, 50)[:, None, None, None]).all()
        assert ((images[:, 0, 0, 0] == 255) == trucks).mean() == pytest.approx(agreement, abs=0.07)
    with pytest.raises(InputError, match="no train images of the class 'automobile'"):
        stack(digits, digits, agreeing, 64)
