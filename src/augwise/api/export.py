from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from augwise.anomaly.detector import ImageDetector
from augwise.classifiers.module import ImageClassifier
from augwise.data.imageset import evenly_spaced
from augwise.data.pixels import with_channels
from augwise.docstrings import documented
from augwise.embeddings.embedder import images_for
from augwise.errors import InputError, unknown
from augwise.exporting import timm_folder
from augwise.exporting.int8 import Calibration
from augwise.exporting.pipeline import OnnxExport, require_room_beside
from augwise.exporting.preprocessing import PixelInput
from augwise.exporting.shipped import ExportResult as ExportResult
from augwise.exporting.shipped import Shipped
from augwise.models import hub
from augwise.models.encoder import Encoder
from augwise.models.registry import Heads, ModelLike, as_encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.segmentation.segmenter import ImageSegmenter
from augwise.sources import Data, open_catalog
from augwise.storage.outputs import Outputs
from augwise.storage.tensors import format_of

_FORMATS = ("timm", "onnx")
_INPUTS = ("pixels", "floats")
# As in model.tflite, but not in the folders model-v1.2 and resnet18.a1_in1k.
_FILE_ENDING = re.compile(r"\.([a-z]+|h5|hdf5|pt2)")
_MOST_TEST_IMAGES = 8
_TEST_IMAGE_SIDE = 2048  # larger ones are shrunk, to keep the folder small


@documented
def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    classifier: str | os.PathLike[str] | None = None,
    input: str | None = None,
    bgr: bool = False,
    dtype: str | None = None,
    int8: Data | None = None,
    test_images: Data | None = None,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ExportResult:
    """Write an encoder, or an encoder with its classifier, in a form that needs no augwise.

    Parameters
    ----------
    out : str or path
        A folder for timm, or a file ending in `.onnx`.
    format : {"timm", "onnx"}, optional
        By default the name of `out` decides.
    classifier : str or path, optional
        The classifier that `predict` saved for this model, the detector of `anomalies` or the segmenter of `segment`.
        A card and a folder of test vectors are then written beside the ONNX file.
    input : {"pixels", "floats"}, optional
        `pixels` is the decoded image of any size, [N,H,W,C], and the default with a classifier. `floats` is an image
        that you have resized and scaled to 0..1, [N,C,size,size], and the default for an encoder alone.
    bgr : bool
        The pixels are in OpenCV's order, blue first.
    dtype : {"uint8", "uint16", "float32"}, optional
        The type of the pixels. By default it is that of the images that were fitted on.
    int8 : DATA, optional
        Quantise to 8-bit integers, calibrated on some of these images. The file is written only if it gives the float
        file's label for 99% of the others.
    test_images : DATA, optional
        A few of these images are added to the test vectors, which otherwise hold only generated ones.

    Returns
    -------
    ExportResult
        The `input` and `outputs`, the `classes`, the size in `bytes`, the `milliseconds` that an image takes on this
        machine, and the paths of the `card` and the `test_vectors`.

    Examples
    --------
    >>> augwise.export("runs/first", "encoder.onnx", overwrite=True).input_shape
    """
    path = Path(out).expanduser()
    progress = Progress(quiet)
    format = format or _format_named_by(path)
    if format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    if input is not None and input not in _INPUTS:
        raise unknown("input", input, _INPUTS)
    takes_pixels = input == "pixels" if input else classifier is not None
    _require_fitting_options(format, classifier is not None, takes_pixels, bgr, dtype, int8, test_images)

    if format == "timm":
        timm_folder.require_free(path, overwrite)
        return _export_timm(as_encoder(model, heads, size, frame, progress=progress), path, progress)

    Outputs(model, classifier, overwrite=overwrite).file(path, "--out", ".onnx")
    require_room_beside(path)
    if classifier is None:
        shipped = Shipped.of_encoder(as_encoder(model, heads, size, frame, progress=progress))
    elif (kind := _kind_of(Path(classifier).expanduser())) in ("detector", "segmenter") and (heads or size or frame):
        raise InputError(f"A {kind} brings its own image size. Leave out --heads, --size and --frame.")
    elif kind == "detector":
        shipped = Shipped.of_detector(ImageDetector.load(model, classifier, progress))
    elif kind == "segmenter":
        if int8 is not None:
            raise InputError("--int8 is checked by the labels that it gives, and a segmenter gives none. Leave it out.")
        shipped = Shipped.of_segmenter(ImageSegmenter.load(model, classifier, progress))
    else:
        fitted = ImageClassifier.load(model, classifier, heads, size, frame, progress)
        shipped = Shipped.of_classifier(fitted, not takes_pixels, progress)

    spec = shipped.spec
    given = PixelInput.of(spec, dtype, bgr)
    if spec.ignore and not takes_pixels:
        raise InputError("This model ignores a region, which is blanked before resizing. Give --input pixels.")
    if not takes_pixels:
        _mention_range(spec, progress)
    calibration = (
        None if int8 is None else Calibration(open_catalog(int8, "none", like=spec.reading), shipped, progress)
    )
    own_images = [] if test_images is None else _test_images(test_images, spec, given, progress)
    return OnnxExport(shipped, given, takes_pixels, progress, calibration, own_images).write(path)


def _format_named_by(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if _FILE_ENDING.fullmatch(path.suffix.lower()) and not path.is_dir():
        raise InputError(
            f"augwise cannot write a {path.suffix} file. Give an --out that ends in .onnx, which most runtimes read or "
            "convert. If you meant a folder for timm, add --format timm."
        )
    return "timm"


def _require_fitting_options(
    format: str,
    has_classifier: bool,
    takes_pixels: bool,
    bgr: bool,
    dtype: str | None,
    int8: Data | None,
    test_images: Data | None,
) -> None:
    if format == "timm" and has_classifier:
        raise InputError("timm cannot hold a classifier. Give an --out that ends in .onnx, or use augwise.load.")
    if format == "timm" and takes_pixels:
        raise InputError("Only an ONNX file can take pixels. Give an --out that ends in .onnx, or leave out --input.")
    if not takes_pixels and (bgr or dtype):
        option = "--bgr" if bgr else "--dtype"
        raise InputError(f"{option} describes the input 'pixels'. Give --input pixels, or leave out {option}.")
    if not has_classifier and int8 is not None:
        raise InputError("--int8 is checked by the labels that it gives, so it needs a --classifier.")
    if not has_classifier and test_images is not None:
        raise InputError("Only the export of a classifier has test vectors. Give --classifier, or no --test-images.")


def _kind_of(path: Path) -> str | None:
    """For a verb's table, `format_of` names the file that was saved beside it."""
    return format_of(path) if path.is_file() else None


def _export_timm(encoder: Encoder, folder: Path, progress: Progress) -> ExportResult:
    encoder = encoder.variant().cpu()  # a copy, so that the caller's own module keeps its mode and its device
    spec = encoder.spec
    timm_folder.write_timm(encoder, folder)
    if spec.ignore:
        progress.notice(
            "region-left-out",
            f"The model was fitted with a region to ignore, {spec.ignore}, and timm will not blank it. "
            "An ONNX file with --input pixels does.",
        )
    _mention_range(spec, progress)
    return ExportResult(
        out=str(folder),
        format="timm",
        input_shape=(spec.channels, spec.size, spec.size),
        dim=encoder.dim,
        value_range=spec.value_range,
        bytes=(folder / hub.WEIGHTS).stat().st_size,
        notices=progress.notices,
    )


def _mention_range(spec: EncoderSpec, progress: Progress) -> None:
    if spec.value_range is not None:
        progress.notice(
            "value-range",
            "The model takes values from 0 to 1. Map each channel's raw values through the value_range that is "
            "stored with it, under 'augwise', and clip them.",
        )


def _test_images(data: Data, spec: EncoderSpec, given: PixelInput, progress: Progress) -> list[np.ndarray]:
    """Their pixels alone, without their names or any other metadata."""
    catalog = open_catalog(data, "none", like=spec.reading)
    chosen = evenly_spaced(np.arange(len(catalog.ids)), _MOST_TEST_IMAGES)
    images = images_for(spec, catalog.subset(chosen.tolist()), progress)
    pixels = [images.original(index, _TEST_IMAGE_SIDE) for index in range(len(images))]
    for image in pixels:
        if image.dtype != given.dtype:
            raise InputError(
                f"{catalog.name} has images of {image.dtype}, and the file will take {given.dtype}. "
                "Give other --test-images, or another --dtype."
            )
    return [with_channels(image, given.channels) for image in pixels]
