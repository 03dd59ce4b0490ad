"""The preprocessing inside an ONNX file, against what `predict` does to the same file."""

import csv

import numpy as np
import onnxruntime
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import new_encoder, noise_images, save_image

import augwise
from augwise.data.loading import load_images
from augwise.data.pixels import PixelRange
from augwise.data.reading import OtherDepth, Reading
from augwise.embeddings.embedder import images_for
from augwise.exporting.onnx_file import Session
from augwise.exporting.preprocessing import PixelInput, preprocessing_alone
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.sources import open_catalog

ONE_STEP = 1 / 255  # a value halfway between two steps may be rounded either way


def spec_of(channels=3, reading=None, **fields):
    fields = {"size": 16, "stored_side": 20, "frame": "whole", "interpolation": "bicubic"} | fields
    statistics = {"mean": (0,) * channels, "std": (1,) * channels}
    spec = EncoderSpec(backbone="tiny", channels=channels, **statistics, **fields)
    return spec.model_copy(update={"reading": reading or Reading(guesses_white=False), "settled": True})


def as_predict_sees(image, spec, folder):
    if image.shape[2] == 1:
        tifffile.imwrite(folder / "image.tif", image[..., 0])
    else:
        photometric = "rgb" if image.shape[2] == 3 else "minisblack"
        tifffile.imwrite(folder / "image.tif", image, photometric=photometric, planarconfig="contig")
    images = images_for(spec, open_catalog(folder), Progress(quiet=True))
    return spec.framing.render(images.batch(np.arange(1)), spec.size).numpy()


def as_onnx_sees(image, spec, bgr=False):
    pixels = PixelInput(spec.reading.dtype or image.dtype.name, image.shape[2], bgr)
    sizes = tuple(spec.size * count for count in spec.squares)
    (floats,) = Session(preprocessing_alone(spec, pixels, sizes))(pixels.arranged(image)).values()
    return floats


def noise(shape, highest=255, dtype=np.uint8):
    return np.random.default_rng(0).uniform(0, highest, shape).astype(dtype)


@settings(max_examples=20)
@given(
    height=st.integers(4, 400),
    width=st.integers(4, 400),
    frame=st.sampled_from(["whole", "center"]),
    crop_mode=st.sampled_from(["center", "squash"]),
    crop_fraction=st.sampled_from([1.0, 0.875, 0.7]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    stored_side=st.sampled_from([16, 23, 10_000]),
)
def test_any_shape_is_framed_as_predict_frames_it(tmp_path_factory, height, width, **fields):
    spec = spec_of(value_range=PixelRange((0,) * 3, (1,) * 3), **fields)
    image = noise((height, width, 3), 1, np.float32)
    expected = as_predict_sees(image, spec, tmp_path_factory.mktemp("image"))
    np.testing.assert_allclose(as_onnx_sees(image, spec), expected, atol=2e-4)


def with_gaps(image, fill):
    image[10:40, 5:30] = fill
    image[50::3, ::2, 0] = fill
    return image


def mixed(dtype):
    return Reading(dtype=dtype, eight_bits=True)


RANGE = PixelRange((100.0, 200.0, 0.0), (3000.0, 3500.0, 4000.0))
SIXTEEN_BITS = {"value_range": PixelRange((0.0,) * 3, (60000.0,) * 3)}
DARKER = Reading(other_depth=OtherDepth(above=1000, up_to=4095, gain=16))
SHAPE = (70, 95, 3)
CASES = {
    "8 bits": (noise(SHAPE), {}),
    "8 bits, bilinear": (noise(SHAPE), {"interpolation": "bilinear"}),
    "8 bits, smaller than the input": (noise((5, 9, 3)), {}),
    "gray for a colour model": (noise((70, 95, 1)), {}),
    "colour for a gray model": (noise(SHAPE), {"channels": 1}),
    "8 bits for a deep model": (noise(SHAPE), {"value_range": RANGE}),
    "16 bits": (noise(SHAPE, 4095, np.uint16), {"value_range": RANGE}),
    "seven bands for a colour model": (noise((70, 95, 7), 4095, np.uint16), {"value_range": RANGE}),
    "12 bits for a model of 16": (noise(SHAPE, 4095, np.uint16), SIXTEEN_BITS | {"reading": DARKER}),
    "16 bits for a model of 16": (noise(SHAPE, 60000, np.uint16), SIXTEEN_BITS | {"reading": DARKER}),
    "12 bits for a model of 8": (noise(SHAPE, 4095, np.uint16), {}),
    "12 bits for an older classifier of 8": (noise(SHAPE, 4095, np.uint16), {"reading": Reading()}),
    "8 bits among 16": (noise((20, 25, 3)), {"value_range": RANGE, "reading": mixed("uint16")}),
    "8 bits among floats": (noise((20, 25, 3)), {"value_range": RANGE, "reading": mixed("float32")}),
    "16 bits among 8": (noise(SHAPE, 4095, np.uint16), {"value_range": RANGE, "reading": mixed("uint16")}),
    "dark 16 bits among 8": (noise(SHAPE, 200, np.uint16), {"value_range": RANGE, "reading": mixed("uint16")}),
    "floats among 8 bits": (noise(SHAPE, 200, np.float32), {"value_range": RANGE, "reading": mixed("float32")}),
    "infinity": (with_gaps(noise(SHAPE, 4000, np.float32), np.inf), {"value_range": RANGE}),
    "infinity, not shrunk": (with_gaps(noise((18, 40, 3), 4000, np.float32), np.inf), {"value_range": RANGE}),
    "infinity, with no fill": (
        with_gaps(noise((18, 40, 3), 4000, np.float32), np.inf),
        {"value_range": RANGE, "reading": Reading(choices="nodata=none")},
    ),
    "the highest float": (with_gaps(noise(SHAPE, 4000, np.float32), 3.4e38), {"value_range": RANGE}),
    "a strip": (noise((30, 170, 3)), {"squares": (1, 5)}),
    "a tall strip": (noise((170, 30, 1)), {"squares": (5, 1)}),
    "a strip that lies across its squares": (noise((170, 30, 1)), {"squares": (1, 5)}),
    "a square among strips": (noise((30, 30, 3)), {"squares": (5, 1)}),
    "floats for a model of 8": (noise(SHAPE, 1, np.float32), {}),
    "NaN": (with_gaps(noise(SHAPE, 4000, np.float32), np.nan), {"value_range": RANGE}),
    "the usual fill": (with_gaps(noise(SHAPE, 4000, np.float32), -9999), {"value_range": RANGE}),
    "a named fill": (
        with_gaps(noise(SHAPE, 4000, np.uint16), 65535),
        {"value_range": RANGE, "reading": Reading(choices="nodata=65535")},
    ),
    "a named fill in 8 bits": (with_gaps(noise(SHAPE), 255), {"reading": Reading(choices="nodata=255")}),
}


@pytest.mark.parametrize("name", CASES)
def test_any_depth_and_channels_are_read_as_predict_reads_them(name, tmp_path):
    image, fields = CASES[name]
    spec = spec_of(**fields)
    tolerance = 1.5 * ONE_STEP if image.dtype == np.uint8 else 1e-3
    errors = np.abs(as_onnx_sees(image, spec) - as_predict_sees(image, spec, tmp_path))
    assert errors.max() < tolerance and errors.mean() < 0.05 * ONE_STEP


def test_bgr_is_turned_into_rgb():
    image = noise(SHAPE, 4095, np.uint16)
    spec = spec_of(value_range=RANGE)
    np.testing.assert_allclose(as_onnx_sees(image, spec, bgr=True), as_onnx_sees(image, spec), atol=1e-6)


def exported_and_predicted(model, folder):
    """The probabilities of a classifier that is fitted on the folder, from its ONNX file and from `predict`."""
    out = folder.parent
    fitted = augwise.predict(model, folder, out / "fit.csv", robust="none", quiet=True)
    augwise.predict(model, folder, out / "new.csv", fit=fitted.classifier, quiet=True)
    exported = augwise.export(model, out / "c.onnx", classifier=fitted.classifier, quiet=True)
    session = onnxruntime.InferenceSession(exported.out)
    dtype = session.get_inputs()[0].type.removeprefix("tensor(").removesuffix(")")
    with (out / "new.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    images = [np.atleast_3d(Image.open(folder / row["path"]))[None].astype(dtype) for row in rows]
    found = [session.run(["probabilities"], {"pixels": image})[0][0, 0] for image in images]
    return found, [float(row["p_0"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("files", ["large JPEGs", "8 and 16 bits"])
def test_an_export_of_a_trained_model_agrees_with_predict(files, tmp_path):
    for index, pixels in enumerate(noise_images(16, 256, 256)):
        path = tmp_path / f"images/{index % 2}/{index}"
        pixels = pixels // (1 + index % 2)
        if files == "large JPEGs":
            save_image(path.with_suffix(".jpg"), pixels)
        else:
            save_image(path.with_suffix(".png"), pixels[..., 0] if index < 8 else pixels[..., 0] * np.uint16(200))
    images = load_images(open_catalog(tmp_path / "images"), 16, Progress(quiet=True))  # as for training
    encoder = Encoder(new_encoder().spec.fitted_on(images) if files == "large JPEGs" else new_encoder().spec)
    np.testing.assert_allclose(*exported_and_predicted(encoder, tmp_path / "images"), atol=0.002)


@pytest.mark.parametrize(("dtype", "fill"), [(np.uint8, 255), (np.uint16, 65535), (np.int16, -32768)])
def test_the_no_data_value_that_the_fitted_files_declared_is_masked(dtype, fill, tmp_path):
    image = with_gaps(noise(SHAPE, 250, dtype), fill)
    tifffile.imwrite(tmp_path / "image.tif", image, photometric="rgb", extratags=[(42113, "s", 0, str(fill))])
    images = images_for(spec_of().model_copy(update={"settled": False}), open_catalog(tmp_path), Progress(quiet=True))
    spec = spec_of().of_classifier(images.value_range, images.reading)
    expected = spec.framing.render(images.batch(np.arange(1)), spec.size).numpy()
    assert expected.min() < 0.01
    np.testing.assert_allclose(as_onnx_sees(image, spec), expected, atol=1.5 * ONE_STEP)
