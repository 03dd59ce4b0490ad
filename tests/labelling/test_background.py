"""Embedding in parts, and changing over to a better model."""

import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import new_encoder, noise_images, write_classes

import augwise
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.labelling.adapting import Adapting
from augwise.labelling.background import Background
from augwise.labelling.edits import Change, Relabel
from augwise.labelling.job import Job
from augwise.labelling.learner import GrowingEmbeddings
from augwise.labelling.views import state_of
from augwise.progress import Progress
from augwise.sources import open_catalog


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def label_truly(session, paths):
    changes = [Change(path=path, labels=[path.split("/")[0]], was=None, chosen_by="random") for path in paths]
    session.edit(Relabel(changes=changes))


def test_parts_give_the_embeddings_of_the_whole_folder(tmp_path):
    (data := tmp_path / "images").mkdir()
    for number in range(12):  # each part alone would measure another range
        pixels = np.random.default_rng(number).integers(0, 500 * (number + 1), (16, 16), np.uint16)
        tifffile.imwrite(data / f"{number:02}.tif", pixels)
    (data / "broken.tif").write_bytes(b"no image")
    encoder = new_encoder(channels=1)
    embeddings = GrowingEmbeddings(encoder, open_catalog(data), Machine.choose("cpu"))
    for part in ([11, 3], [12], [0, 1, 2], range(4, 11)):
        embeddings.add(np.array(part), Progress(quiet=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUGWISE_CACHE", str(tmp_path / "another cache"))
        images = images_for(encoder.spec, open_catalog(data), Progress(quiet=True))
        whole = Embedder.of(encoder, images, Machine.choose("cpu"), Progress(quiet=True)).features.numpy()
    embedded = embeddings.embedded
    assert embedded.features[embedded.rows[:12]].numpy() == pytest.approx(whole, abs=1e-4)
    assert list(embeddings.unreadable) == ["broken.tif"]


def test_labelling_starts_before_any_embedding_and_the_accuracy_names_its_sample(open_session, embeddings_of):
    session = open_session(embedded=False)
    for _ in range(12):
        item = state_of(session)["queue"][0]
        assert item["chosen_by"] == "random"
        label_truly(session, [item["path"]])
        session.learn()
    embeddings = embeddings_of(session.ledger.table.catalog)
    for part, covered in ((slice(30), 30), (slice(30, None), 60)):
        embeddings.add(session.learner.order[part], Progress(quiet=True))
        session.use(embeddings.embedded)
        session.learn()
        state = state_of(session)
        assert (state["covered"], state["coverable"], sum(state["expected"]["labels"].values())) == (covered, 60, 12)


def test_every_image_is_embedded_in_the_background_and_bad_files_leave_the_queue(open_session, embeddings_of, tmp_path):
    data = write_classes(tmp_path / "images", count=40)
    (data / "reds/broken.png").write_bytes(b"no image")
    session, progress = open_session(data, embedded=False), Progress(quiet=True)
    session.edit(Relabel(changes=[], ask=["reds/broken.png"]))
    background = Background(session, "colour", lambda _: embeddings_of(session.ledger.table.catalog), progress)
    with background.working():
        wait_until(lambda: background.state()["embedded"] == 120)
    state = state_of(session)
    assert state["images"] == 120 and "reds/broken.png" not in [item["path"] for item in state["queue"]]
    assert "Skipped 1 of the files: reds/broken.png" in progress.notices[-1]


def test_labelled_copies_share_a_fold(open_session, embeddings_of, tmp_path):
    data = write_classes(tmp_path / "images", count=8)
    Image.open(data / "reds/0.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data / "reds/flipped.png")
    session = open_session(data, embedded=False)
    label_truly(session, session.learner.ids)
    catalog = session.ledger.table.catalog
    background = Background(session, "colour", lambda _: embeddings_of(catalog), Progress(quiet=True))
    while background._step():
        session.learn()
    embedded = session.guesses.embedded
    first, second = embedded.groups[embedded.rows[[catalog.ids.index(f"reds/{n}.png") for n in (0, "flipped")]]]
    assert first == second and len(set(embedded.groups)) == 24


def test_a_strip_is_embedded_in_squares_as_predict_will():
    catalog = open_catalog(noise_images(4, 16, 128))
    encoder = new_encoder()
    embeddings = GrowingEmbeddings(encoder, catalog, Machine.choose("cpu"))
    embeddings.add(np.arange(4), Progress(quiet=True))
    assert embeddings.embedded.features.shape[1] > encoder.dim


@pytest.mark.parametrize("better", ["pretrained", "adapted"])
def test_the_model_changes_only_if_cross_validation_prefers_the_other(open_session, embeddings_of, better):
    def brightness_of_corners(images):  # which says nothing of the class
        return images.mean(dim=1)[:, :3, 0]

    def open_model(name):
        catalog = session.ledger.table.catalog
        return embeddings_of(catalog) if name == better else embeddings_of(catalog, brightness_of_corners)

    session = open_session(embedded=False)
    label_truly(session, session.learner.ids[::2])
    adapting = Adapting("pretrained", Path(), {}, finished="adapted")
    background = Background(session, "pretrained", open_model, Progress(quiet=True), adapting=adapting)
    with background.working(), session.learning():
        wait_until(lambda: "Cross-validated on 30" in background.state()["model"])
    assert background.model == better and session.guesses.expected.accuracy > 0.9
    assert f"The {better} model is in use" in background.state()["model"]
    assert open_session(embedded=False).ledger.notes.uses_adapted == (better == "adapted")


def test_a_model_that_cannot_embed_is_refused_before_the_page_is_served(open_session, embeddings_of, monkeypatch):
    monkeypatch.setattr("augwise.labelling.background._SECONDS_BEFORE_SERVING", None)
    session = open_session(embedded=False)
    embeddings = embeddings_of(session.ledger.table.catalog, lambda images: images.mean(dim=(2, 3)) * torch.nan)
    background = Background(session, "broken", lambda _: embeddings, Progress(quiet=True))
    with pytest.raises(augwise.AugwiseError, match="not finite"), background.working():
        pytest.fail("The page would have been served.")


@pytest.mark.slow
def test_a_job_reports_its_error_and_adapting_resumes_after_a_stop(teacher, folder, tmp_path):
    failing = Job("inspect", {"data": tmp_path / "absent"})
    wait_until(lambda: not failing.running)
    with pytest.raises(augwise.AugwiseError, match="absent does not exist"):
        failing.result()

    arguments = {"data": folder, "out": tmp_path / "run", "from_": teacher, "resume": True}
    arguments |= {"method": "simclr", "size": 336}  # some seconds of work, so that the stop finds it unfinished
    first = Job("adapt", arguments)
    wait_until(lambda: (tmp_path / "run/adaptation.json").exists() or not first.running)
    first.stop()
    assert not (tmp_path / "run/encoder.safetensors").exists()
    second = Job("adapt", arguments)
    wait_until(lambda: not second.running)
    assert augwise.load(second.result()["out"]).dim > 0
