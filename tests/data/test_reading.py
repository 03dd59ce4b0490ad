"""With a saved model, an image gets the same pixels alone as in any folder."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import new_encoder, noise_images, read, save_image

import augwise
from augwise.data.loading import load_images
from augwise.data.reading import Reading
from augwise.embeddings.embedder import images_for, settled_spec
from augwise.errors import InputError
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.views.render import render_clean

PUBLISHED = new_encoder().spec


def scene(seed, white=65535, dtype=np.uint16, channels=1):
    """The same picture for the same seed, at any depth."""
    return (np.random.default_rng(seed).uniform(0.3, 0.9, (8, 8, channels)) * white).astype(dtype)


def write(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def under(spec, folder, **options):
    progress = Progress(quiet=True)
    return images_for(spec, open_catalog(folder, **options), progress), " ".join(progress.notices)


def saved(folder, classifier=True, **options):
    """The spec of a model that was fitted on the folder, after a trip through its file."""
    images, _ = under(PUBLISHED, folder, **options)
    spec = PUBLISHED.of_classifier(images.value_range, images.reading) if classifier else PUBLISHED.fitted_on(images)
    return EncoderSpec.model_validate_json(spec.model_dump_json())


def seen(images, name):
    return render_clean(images.batch(np.array([images.ids.index(name)])), 8)[0]


KINDS = {
    "8 bits": scene(0, 255, np.uint8),
    "12 bits": scene(1, 4095),
    "16 bits": scene(2),
    "full range": noise_images(1, 8, 8, 1, np.uint16)[0],
    "floats": scene(3, 1, np.float32),
    "colour": scene(4, channels=3),
    "bands": scene(5, channels=5),
    "more bands": scene(6, channels=5),
}


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    shallow = write(root / "8", {seed: scene(seed, 255, np.uint8, 3) for seed in range(3)})
    deep = write(root / "16", {seed: scene(seed, channels=3) for seed in range(3)})
    return [saved(folder, classifier) for folder in (shallow, deep) for classifier in (True, False)]


@pytest.mark.slow
@settings(max_examples=20)
@given(st.sampled_from([0, 2, 3]), st.sampled_from(list(KINDS)[:6]), st.sets(st.sampled_from(list(KINDS)), min_size=1))
def test_neighbours_change_neither_an_images_pixels_nor_its_cache_key(specs, tmp_path_factory, which, name, others):
    root = tmp_path_factory.mktemp("new")
    alone, _ = under(specs[which], write(root / "alone", {name: KINDS[name], "twin": KINDS[name]}))
    among, _ = under(
        specs[which], write(root / "among", {each: KINDS[each] for each in {name, *others}} | {"z": KINDS[name]})
    )
    torch.testing.assert_close(seen(alone, f"{name}.npy"), seen(among, f"{name}.npy"), atol=2e-5, rtol=0)
    assert alone.keys[alone.ids.index(f"{name}.npy")] == among.keys[among.ids.index(f"{name}.npy")]


def test_the_fitted_range_is_used_although_gray_is_repeated_for_the_encoder(tmp_path):
    spec = saved(write(tmp_path / "fit", {seed: scene(seed) for seed in range(4)}))
    bright = scene(9, 20_000) + 35_000
    images, _ = under(spec, write(tmp_path / "new", {"a": bright, "b": bright + 1}))
    low, high = spec.value_range.low[0], spec.value_range.high[0]
    np.testing.assert_allclose(seen(images, "a.npy")[0], (bright[..., 0] - low) / (high - low), atol=1e-5)


def test_the_same_picture_in_twelve_bits_looks_the_same_to_a_model_of_sixteen(tmp_path):
    spec = saved(write(tmp_path / "fit", {seed: scene(seed) for seed in range(4)}))
    images, notices = under(spec, write(tmp_path / "new", {"12": scene(7, 4095), "16": scene(7)}))
    torch.testing.assert_close(seen(images, "12.npy"), seen(images, "16.npy"), atol=0.005, rtol=0)
    assert "1 in" in notices


def test_a_classifier_of_eight_bits_has_one_white_for_deeper_images_and_an_older_one_keeps_its_guess(specs, tmp_path):
    folder = write(tmp_path, {peak: np.full((8, 8, 3), peak, np.uint16) for peak in (4095, 4096)})

    def whites(spec, **options):
        images, _ = under(spec, folder, **options)
        return [peak / float(seen(images, f"{peak}.npy").max()) for peak in (4095, 4096)]

    older = PUBLISHED.of_classifier(None, Reading(channels=(3,), dtype="uint8"))
    assert whites(specs[0]) == pytest.approx([65535, 65535], rel=1e-3)
    assert whites(specs[0], read="range=0:8000") == pytest.approx([8000, 8000], rel=1e-3)
    assert whites(older) == pytest.approx([4095, 65535], rel=1e-3)
    assert "--read range=4095:4096" in under(specs[0], folder)[1]
    with pytest.raises(InputError, match="conflicts with the model"):
        under(specs[2], folder, read="range=0:8000")
    for text in ("4095", "9:1", "0:1/0:1", "0:inf", "a:b"):
        with pytest.raises(InputError, match="Write LOW:HIGH"):
            under(specs[0], folder, read=f"range={text}")


def test_embed_gives_a_deep_file_one_embedding_in_any_folder(tmp_path):
    def embedded(name, own, other, **options):
        folder = write(tmp_path / name, {"a": own, "b": other})
        return np.load(augwise.embed(new_encoder(), folder, tmp_path / f"{name}.npz", quiet=True, **options).out)

    dark, bright = (embedded(str(white), scene(0, 4095), scene(1, white)) for white in (1000, 65535))
    np.testing.assert_allclose(dark["embeddings"][0], bright["embeddings"][0], atol=1e-5)

    # Floats in some unit have no usual white, so their range is stored, and can be given again.
    heights = scene(0, 900, np.float32)
    first = embedded("first", heights, heights - 500)
    second = embedded("second", heights, heights + 5000, read=f"range={first['range']}")
    np.testing.assert_allclose(first["embeddings"][0], second["embeddings"][0], atol=1e-5)


def test_a_dark_image_stays_dark_if_the_model_knows_dark_ones(tmp_path):
    spec = saved(write(tmp_path / "fit", {"bright": scene(0), "dark": scene(1, 3000)}))
    images, _ = under(spec, write(tmp_path / "new", {"a": scene(2, 3000), "b": scene(3, 3000)}))
    assert seen(images, "a.npy").max() < 0.05


@pytest.fixture
def stacks(tmp_path):
    (tmp_path / "stacks").mkdir()
    stack = noise_images(3, 8, 8, 1)[..., 0]
    tifffile.imwrite(tmp_path / "stacks/a.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    return tmp_path / "stacks", stack


@pytest.mark.parametrize("classifier", [True, False])
def test_reading_choices_are_stored_and_a_conflict_is_refused(stacks, classifier):
    folder, stack = stacks
    spec = saved(folder, classifier, read="pages=max")
    for flag in (None, "pages=max", "holdout=fixed"):
        images, _ = under(spec, folder, read=flag)
        np.testing.assert_array_equal(images.batch(np.array([0])).image(0)[..., 0], stack.max(axis=0))
        np.testing.assert_array_equal(images.original(0, 8)[..., 0], stack.max(axis=0))
    with pytest.raises(InputError, match=r"pages=first conflicts .* with --read pages=max"):
        under(spec, folder, read="pages=first")


def test_a_flag_is_refused_only_if_its_default_shaped_the_fitted_files(stacks, tmp_path):
    folder, stack = stacks
    with pytest.raises(InputError, match="without --read pages"):
        under(saved(folder), folder, read="pages=max")
    save_image(tmp_path / "single/a.png", stack[0])
    images, _ = under(saved(tmp_path / "single"), folder, read="pages=max")
    np.testing.assert_array_equal(images.original(0, 8)[..., 0], stack.max(axis=0))


def test_a_classifier_takes_gray_for_colour_and_no_other_channels(specs, tmp_path):
    folder = write(tmp_path / "new", {name: KINDS[name] for name in ("8 bits", "bands", "more bands")})
    (folder / "broken.png").write_text("text")
    images, _ = under(specs[0], folder)
    assert images.ids == ["8 bits.npy"]
    reasons = {file.path: file.reason for file in images.skipped}
    assert reasons["bands.npy"].startswith("5 channels") and reasons["broken.png"] == "not an image"
    (folder / "8 bits.npy").unlink()
    with pytest.raises(InputError, match="right channels"):
        under(specs[0], folder)
    assert "averaged" in under(specs[1], folder)[1]


def test_a_classifier_of_gray_images_takes_gray_that_was_saved_as_colour(tmp_path):
    gray = noise_images(1, 8, 8, 1)[0]
    save_image(tmp_path / "fit/a.png", gray[..., 0])
    save_image(tmp_path / "new/gray.png", gray.repeat(3, axis=2))
    save_image(tmp_path / "new/colour.png")
    assert under(saved(tmp_path / "fit"), tmp_path / "new")[0].ids == ["gray.png"]


def test_the_parts_of_a_folder_get_the_pixels_of_the_whole(tmp_path):
    catalog = open_catalog(write(tmp_path, {seed: scene(seed, 1000 * (seed + 1)) for seed in range(60)}))
    quiet = Progress(quiet=True)
    part = images_for(settled_spec(PUBLISHED, catalog), catalog.subset([3, 4]), quiet)
    np.testing.assert_array_equal(part.keys, images_for(PUBLISHED, catalog, quiet).keys[3:5])


def test_reading_is_no_part_of_a_fingerprint(specs):
    assert new_encoder(reading=specs[0].reading).fingerprint() == new_encoder().fingerprint()


def test_copies_are_one_group_and_a_test_copy_is_not_scored(tmp_path):
    for name in ("test/a/0", "test/b/1", "train/a/2", "train/a/3", "train/b/4"):
        save_image(tmp_path / f"data/{name}.png")
    assert read(tmp_path / "data")[0].group_ids is None
    shutil.copy(tmp_path / "data/train/a/2.png", tmp_path / "data/test/a/0.png")
    images, _ = read(tmp_path / "data")
    assert [images.ids[index] for index in images.scored_indices] == ["test/b/1.png"]
    assert len(set(images.group_ids)) == 4

    shutil.copy(tmp_path / "data/train/a/3.png", tmp_path / "data/train/b/4.png")
    rows = ["train/a/2.png,a,p", "train/a/3.png,a,p", "train/b/4.png,b,q", "test/b/1.png,b,r"]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    images, _ = read(tmp_path / "data", labels=tmp_path / "labels.csv", group="patient")
    group_of = dict(zip(images.ids, images.group_ids, strict=True))
    assert group_of.pop("test/b/1.png") not in group_of.values() and len(set(group_of.values())) == 1


def test_a_large_jpeg_is_decoded_whole_but_for_an_older_file(tmp_path):
    path = save_image(tmp_path / "a.jpg", noise_images(1, 256, 256)[0])
    with Image.open(path) as picture:
        whole = np.asarray(picture.resize((16, 16), Image.Resampling.BILINEAR))
    images, _ = under(PUBLISHED, tmp_path)
    trained = PUBLISHED.fitted_on(load_images(open_catalog(tmp_path), 16, Progress(quiet=True)))
    older = [trained.of_classifier(None, trained.reading), PUBLISHED.of_classifier(None, None)]
    specs = [PUBLISHED, trained, trained.of_classifier(None, images.reading), *older]
    found = [under(spec, tmp_path)[0].batch(np.array([0])).image(0) for spec in specs]
    assert [np.array_equal(pixels, whole) for pixels in found] == [True, True, True, False, False]
