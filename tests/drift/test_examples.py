import shutil

import numpy as np
import pytest
from scenes import fit, pictures
from support import new_encoder, save_image, write_classes

import augwise
from augwise.drift.examples import fitted_examples, remember_examples
from augwise.embeddings.embedder import images_for
from augwise.progress import Progress
from augwise.report.drift import side_by_side
from augwise.sources import open_catalog


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    folder = write_classes(tmp_path / "old", count=4)
    spec = new_encoder().spec
    images = images_for(spec, open_catalog(folder), Progress(quiet=True))
    reference = fit(pictures(20)[0])
    remember_examples(reference, folder, images)
    return folder, spec, images, reference


def test_only_images_that_are_as_they_were_are_shown(fitted):
    folder, spec, images, reference = fitted
    (folder / images.ids[0]).unlink()
    save_image(folder / images.ids[1])
    found, indices = fitted_examples(reference, spec)
    assert [found.ids[index] for index in indices] == images.ids[2:]


def test_without_the_folder_or_the_note_only_new_images_are_shown(fitted):
    folder, spec, images, reference = fitted
    assert fitted_examples(fit(pictures(20, seed=1)[0]), spec) is None
    shutil.rmtree(folder)
    shown = side_by_side(fitted_examples(reference, spec), images, np.zeros(len(images), bool))
    assert (len(shown.old), len(shown.new)) == (0, 8)


def test_clearing_the_cache_forgets_the_folder(fitted):
    _, spec, _, reference = fitted
    augwise.cache(clear=True)
    assert fitted_examples(reference, spec) is None


def test_where_a_part_has_changed_that_part_is_shown(fitted):
    _, _, images, _ = fitted
    shown = side_by_side(None, images, np.arange(len(images)) >= 4)
    assert [example.path for example in shown.new] == images.ids[4:]
