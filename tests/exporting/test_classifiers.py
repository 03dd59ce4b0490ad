"""An exported classifier gives predict's answers for decoded files, and explains and proves itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
import torch
from exporting.shipping import Exported, decoded, predicted, probabilities_in, vectors_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support import cli, new_encoder, noise_images, read, refusal, save_image, snapshot
from torch.nn.functional import normalize

import augwise
from augwise.classifiers.saved import Classifier
from augwise.embeddings.embedder import images_for
from augwise.exporting.card import pretrained_models
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.progress import Progress
from augwise.sources import open_catalog
from augwise.storage.tensors import write_tensors


def test_decoded_files_get_predicts_probabilities_labels_and_flags(exported, teacher, fitted, folder):
    model = Exported(exported.out)
    (pixels,) = model.session.get_inputs()
    assert (pixels.name, pixels.type, pixels.shape) == ("pixels", "tensor(uint8)", ["batch", "height", "width", 3])
    readers = {node.op_type for node in onnx.load(exported.out).graph.node if "pixels" in node.input}
    assert readers == {"Cast", "Shape"}, "TensorRT takes uint8 only into a Cast"
    classes = json.loads(model.metadata["classes"])
    overruled = 0
    for path, row in predicted(teacher, folder, fitted).items():
        found = model(decoded(folder / path))
        np.testing.assert_allclose(found["probabilities"], probabilities_in(row), atol=1e-3)
        assert classes[found["label"]] == row["label"]
        overruled += found["label"] != found["probabilities"].argmax()
    assert overruled, "the threshold decides no label, so it is not tested"
    assert model(np.zeros((30, 30, 3), np.uint8))["unfamiliar"]


@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(8, 200), st.integers(8, 200)),
    orientation=st.integers(1, 8),
    suffix=st.sampled_from(["png", "jpg"]),
    neighbours=st.integers(0, 2),
)
def test_an_image_gets_one_answer_from_predict_the_module_and_onnx_whatever_lies_beside_it(
    teacher, fitted, exported, tmp_path_factory, shape, orientation, suffix, neighbours
):
    root = tmp_path_factory.mktemp("new")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    coarse = Image.fromarray(noise_images(1, 6, 6, seed=shape)[0])
    file = save_image(root / "images" / f"image.{suffix}", np.array(coarse.resize(shape)), exif=exif)
    for index in range(neighbours):
        tifffile.imwrite(root / "images" / f"{index}.tif", noise_images(1, dtype=np.uint16, seed=index)[0])
    expected = probabilities_in(predicted(teacher, root / "images", fitted)[file.name])

    pixels = decoded(file)
    batch = [pixels, *noise_images(neighbours, *pixels.shape)]
    np.testing.assert_allclose(Exported(exported.out)(*batch)["probabilities"], expected, atol=0.01)
    module = augwise.load(teacher, classifier=fitted.classifier)
    images = images_for(module.spec, open_catalog(root / "images"), Progress(quiet=True))
    views = module.spec.framing.render(images.batch(np.arange(len(images))), module.spec.size)
    np.testing.assert_allclose(module(views)[images.ids.index(file.name)].detach(), expected, atol=1e-4)


def test_the_vectors_pass_when_read_rightly_and_catch_each_slip(exported):
    model, index, folder = Exported(exported.out), vectors_of(exported), Path(exported.test_vectors)

    def failures(decode):
        failed = []
        for vector in index["vectors"]:
            found = model(decode(folder / vector["file"]))
            if any(np.abs(found[name] - vector[name]).max() > most for name, most in index["tolerances"].items()):
                failed.append(vector["file"])
        return failed

    assert failures(decoded) == []
    assert failures(lambda file: np.array(Image.open(file))) == ["turned.jpg"]
    assert failures(lambda file: decoded(file)[..., ::-1]) == ["small.png", "photograph.jpg", "turned.jpg"]
    assert index["vectors"][2]["catches"] == ["channel order", "EXIF orientation"]
    raw = index["vectors"][0]["tensor"]
    tensor = np.fromfile(folder / raw["file"], raw["dtype"]).reshape(raw["shape"])
    np.testing.assert_array_equal(tensor[0], decoded(folder / "small.png"))


def test_the_card_and_the_metadata_say_what_to_do_and_list_nothing_to_apply_twice(exported, fitted):
    metadata, card = Exported(exported.out).metadata, Path(exported.card).read_text()
    for text in (metadata["instructions"], card):
        assert all(words in text for words in ("RGB order", "EXIF orientation", "ICC colour profile", "Do not resize"))
    assert not {"mean", "std", "crop_fraction", "size"} & json.loads(metadata["augwise"]).keys()
    thresholds = Classifier.load(fitted.classifier).info.thresholds
    assert json.loads(metadata["thresholds"]) == thresholds
    assert f"{fitted.expected.accuracy:.0%} (95% interval" in card and f"at least {thresholds['greens']:g}" in card
    for name, scores in fitted.changes.items():
        assert (name.lower() in card.lower().replace("\\", "")) != scores.withstood
    assert r"| \<b\>reds\* |" in card and "<b>" not in card
    assert exported.bytes == Path(exported.out).stat().st_size and exported.milliseconds > 0


def assert_holds_no_embedding(path, embeddings, mean):
    own = torch.cat([normalize(embeddings), normalize(embeddings - mean)])
    for initializer in onnx.load(path).graph.initializer:
        tensor = torch.tensor(onnx.numpy_helper.to_array(initializer)).float()
        for rows in (tensor.movedim(axis, -1) for axis, length in enumerate(tensor.shape) if length == own.shape[1]):
            gaps = torch.cdist(normalize(rows.reshape(-1, own.shape[1])), own)
            assert gaps.min() > 2e-3, initializer.name


def test_nothing_that_is_shipped_holds_an_images_embedding_or_a_path(exported, fitted, teacher, folder, tmp_path):
    embeddings = torch.from_numpy(np.load(augwise.embed(teacher, folder, tmp_path / "e.npz").out)["embeddings"])
    assert_holds_no_embedding(exported.out, embeddings, Classifier.load(fitted.classifier).mean)
    for content in snapshot(Path(exported.out).parent).values():
        assert str(tmp_path.parent).encode() not in content and b"0.png" not in content


@pytest.mark.slow
def test_the_examples_of_an_older_classifier_are_not_shipped(fitted, teacher, folder, tmp_path):
    embeddings = torch.from_numpy(np.load(augwise.embed(teacher, folder, tmp_path / "e.npz").out)["embeddings"])
    new = Classifier.load(fitted.classifier)
    tensors = {"weight": new.weight, "bias": new.bias, "mean": new.mean, "examples": normalize(embeddings - new.mean)}
    stored = new.info.model_dump(mode="json") | {"reading": None, "least_similarity": 0.5}
    write_tensors(tmp_path / "old.safetensors", "classifier", tensors, stored)
    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=tmp_path / "old.safetensors", quiet=True)
    assert_holds_no_embedding(result.out, embeddings, new.mean)
    model = Exported(result.out)
    assert np.mean([model(decoded(file))["unfamiliar"] for file in folder.glob("*/*.png")]) < 0.1
    assert "older format" in result.notices[0]


@pytest.mark.slow
def test_an_export_into_data_names_no_patient_and_adds_no_image(teacher, folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "ward-seven")
    model = shutil.copytree(teacher, tmp_path / "st-marys")
    files = sorted(file.relative_to(data) for file in data.glob("*/*.png"))
    rows = [f"{file},{file.parent},Smith-{place % 4}" for place, file in enumerate(files)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,PatientID", *rows]))
    fitted = augwise.predict(model, data, tmp_path / "p.csv", fit=tmp_path / "labels.csv", robust="none", quiet=True)
    assert fitted.sites

    before = snapshot(data)
    augwise.export(model, data / "a.onnx", classifier=fitted.classifier, test_images=data, quiet=True)
    shipped = b"".join(content for name, content in snapshot(data).items() if name not in before)
    for secret in ("Smith", "ward-seven", "st-marys", "reds/", str(tmp_path), "site-packages"):
        assert shipped and secret.encode() not in shipped
    assert len(open_catalog(data).ids) == len(files)


@pytest.mark.slow
def test_floats_get_the_label_under_the_threshold(teacher, fitted, folder, tmp_path):
    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=fitted.classifier, input="floats", quiet=True)
    model = Exported(result.out)
    module = augwise.load(teacher, classifier=fitted.classifier)
    images = images_for(module.spec, open_catalog(folder), Progress(quiet=True))
    views = module.spec.framing.render(images.batch(np.arange(len(images))), module.spec.size).contiguous()
    probabilities, embeddings, unfamiliar, label = model.session.run(None, {"images": views.numpy()})
    assert label.tolist() == module.predict(views).tolist() != probabilities.argmax(axis=1).tolist()
    np.testing.assert_allclose(probabilities, module(views).detach(), atol=1e-4)
    assert embeddings.shape == (len(images), 16) and unfamiliar.tolist() == module.unfamiliar(views).tolist()

    settings = json.loads(model.metadata["augwise"])
    assert (settings["frame"], settings["size"], settings["crop_fraction"]) == ("whole", 28, 1.0)
    assert "mean" not in settings and "Do not subtract a mean" in model.metadata["instructions"]
    # The instructions, followed with Pillow, pass the test vectors.
    index = vectors_of(result)
    picture = Image.open(Path(result.test_vectors) / "photograph.jpg").resize((43, 32), Image.Resampling.BILINEAR)
    prepared = np.array(picture.resize((28, 28), Image.Resampling.BICUBIC), np.float32).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(model(prepared)["probabilities"], index["vectors"][1]["probabilities"], atol=0.01)


@pytest.mark.slow
def test_bgr_with_the_users_own_test_images_from_the_shell(teacher, fitted, exported, folder, tmp_path):
    flags = ("--classifier", fitted.classifier, "--bgr", "--test-images", folder, "--out", tmp_path / "a.onnx")
    shutil.copytree(exported.test_vectors, tmp_path / "a.vectors")
    added = save_image(tmp_path / "a.vectors/added.png")
    result = cli("export", teacher, *flags)
    assert added.exists()
    assert result.exit_code == 0 and "[N,H,W,3], BGR" in result.stdout and "ms an image" in result.stdout
    image = decoded(tmp_path / "a.vectors/own-1.png")
    np.testing.assert_array_equal(image, decoded(folder / "blues/0.png"))
    found = Exported(tmp_path / "a.onnx")(image[..., ::-1])
    np.testing.assert_allclose(found["embeddings"], Exported(exported.out)(image)["embeddings"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "channels"), [("uint16", 1), ("float32", 5)])
def test_deep_images_go_in_as_they_are(dtype, channels, teacher, tmp_path):
    random, images = np.random.default_rng(0), {}
    for index in range(24):
        images[f"{'ab'[index % 2]}/{index}.npy"] = (
            random.uniform(900, 2000, (50, 70, channels)) + 600 * (index % 2)
        ).astype(dtype)
    for name, image in images.items():
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "images" / name, image)
    fitted = augwise.predict(teacher, tmp_path / "images", tmp_path / "p.csv", quiet=True)
    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=fitted.classifier, quiet=True)
    assert (result.dtype, result.channels) == (dtype, channels)
    model = Exported(result.out)
    for path, row in predicted(teacher, tmp_path / "images", fitted).items():
        np.testing.assert_allclose(model(images[path])["probabilities"], probabilities_in(row), atol=2e-3)
    for vector in vectors_of(result)["vectors"]:
        image = np.atleast_3d(tifffile.imread(Path(result.test_vectors) / vector["file"]))
        np.testing.assert_allclose(model(image)["embeddings"], vector["embeddings"], atol=1e-4)


@pytest.mark.slow
def test_several_findings_are_booleans_and_unsure_images_are_marked(teacher, folder, tmp_path):
    files = sorted(file.relative_to(folder) for file in folder.glob("*/*.png"))
    rows = [f"{file},{int(file.parent.name != 'reds')},{int(file.parent.name != 'blues')}" for file in files]
    (tmp_path / "labels.csv").write_text("\n".join(["path,cool,bright", *rows]))
    fitted = augwise.predict(teacher, folder, tmp_path / "p.csv", fit=tmp_path / "labels.csv", min_accuracy=0.9)
    result = augwise.export(teacher, tmp_path / "a.onnx", classifier=fitted.classifier, quiet=True)
    model = Exported(result.out)
    for path, row in predicted(teacher, folder, fitted).items():
        found = model(decoded(folder / path))
        assert found["label"].tolist() == (probabilities_in(row) > 0.5).tolist()
        assert found["unsure"] == (row["unsure"] == "yes")
    floats = augwise.export(teacher, tmp_path / "b.onnx", classifier=fitted.classifier, input="floats", quiet=True)
    assert Exported(floats.out).names == ["probabilities", "embeddings", "unfamiliar", "label", "unsure"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--classifier", "TABLE"), "p.classifier.safetensors"),
        (("--classifier", "FILE", "--input", "floats", "--bgr"), "Give --input pixels"),
        (("--classifier", "FILE", "--input", "pixel"), "Did you mean 'pixels'"),
        (("--classifier", "FILE", "--dtype", "int8"), "Did you mean 'uint8'"),
        (("--int8", "images"), "needs a --classifier"),
    ],
)
def test_a_wrong_option_is_named(flags, message, teacher, fitted, tmp_path):
    flags = [{"TABLE": fitted.out, "FILE": fitted.classifier}.get(flag, flag) for flag in flags]
    assert message in refusal("export", teacher, "--out", tmp_path / "a.onnx", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.tflite", "a.pt", "a.H5", "a.engine"])
def test_an_unknown_ending_is_named(name, teacher, fitted, tmp_path):
    for flags in ((), ("--classifier", fitted.classifier)):
        assert f"cannot write a {name[1:]} file" in refusal("export", teacher, "--out", tmp_path / name, *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.card.md", "a.vectors/notes.txt", "a.vectors/vectors.json"])
def test_the_users_own_files_beside_an_export_are_never_replaced(name, teacher, fitted, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    flags = ("--classifier", fitted.classifier, "--out", tmp_path / "a.onnx", "--overwrite")
    assert "augwise did not write it" in refusal("export", teacher, *flags)
    assert (tmp_path / name).read_text() == "mine"


def test_the_licence_comes_from_the_models_own_card_or_from_timm(teacher, tmp_path):
    shutil.copytree(teacher, tmp_path / "mine")
    (tmp_path / "mine/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    student = new_encoder("resnet18.a1_in1k", size=32, fixed_statistics=True)
    network = Joined(augwise.load(tmp_path / "mine"), [0, 1, 2], student, {})
    found = pretrained_models(joined_encoder(network, read(noise_images(2))[0]).spec)
    assert [model[:2] for model in found] == [
        ("a local dinov2 model", "cc-by-nc-4.0"),
        ("resnet18.a1_in1k", "apache-2.0"),
    ]
    assert pretrained_models(new_encoder().spec) == []
    distilled = student.spec.model_copy(update={"fixed_statistics": False, "architecture": {"outputs": 16}})
    assert pretrained_models(distilled) == found[1:]


@pytest.mark.slow
def test_the_real_dinov2_agrees_with_predict_on_large_photographs_with_fine_detail(real_model, real_data, tmp_path):
    for place in sorted((real_data / "flowers/train").iterdir()):
        for file in sorted(place.iterdir())[:6]:
            save_image(tmp_path / "fit" / place.name / file.name, np.array(Image.open(file)))
    for index, file in enumerate(sorted(real_data.glob("flowers/test/*/*"))[::92]):
        width, height = [(4032, 3024), (3001, 2003)][index % 2]
        small = Image.open(file).convert("RGB")
        detail = np.tile(np.array(small, np.int16) - 128, (height // small.height + 1, width // small.width + 1, 1))
        large = np.array(small.resize((width, height))) + detail[:height, :width] // 3
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = index % 8 + 1
        save_image(tmp_path / "new" / f"{index}.jpg", large.clip(0, 255).astype(np.uint8), quality=90, exif=exif)

    fitted = augwise.predict(real_model, tmp_path / "fit", tmp_path / "fit.csv", robust="none", quiet=True)
    result = augwise.export(real_model, tmp_path / "a.onnx", classifier=fitted.classifier, quiet=True)
    model = Exported(result.out)
    rows = predicted(real_model, tmp_path / "new", fitted)
    gaps = [model(decoded(tmp_path / "new" / path))["probabilities"] - probabilities_in(rows[path]) for path in rows]
    print(f"The largest difference in a probability: {np.abs(gaps).max():.4f}")
    assert len(gaps) == 8 and np.abs(gaps).max() < 0.01
    assert "facebook/dinov2-small, under the licence apache-2.0" in Path(result.card).read_text()
