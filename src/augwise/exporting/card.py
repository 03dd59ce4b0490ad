"""What is said of an exported file to whoever receives it: its card in Markdown, and its metadata."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from augwise._version import __version__
from augwise.anomaly.detector import DetectorInfo
from augwise.classifiers.results import ChangeError, ChangeScores, Expected, ExpectedNumbers
from augwise.classifiers.saved import ClassifierInfo
from augwise.data.choices import ReadChoices
from augwise.data.scale import Scale, number_text
from augwise.exporting.onnx_file import FLOATS
from augwise.exporting.preprocessing import PIXELS, PixelInput, Sizes
from augwise.exporting.shipped import ExportResult, Shipped
from augwise.exporting.vectors import INDEX
from augwise.models import hub
from augwise.models.backbones import huggingface, timm
from augwise.models.framing import ONE_SQUARE
from augwise.models.spec import EncoderSpec, is_spec
from augwise.progress import amount
from augwise.report.segmentation import score_sentences
from augwise.segmentation.masks import UNMARKED
from augwise.segmentation.segmenter import SegmenterInfo

SIGNATURE = "Made by augwise "
_MOST_CLASSES = 20  # more would not fit on a page
# Only a model's weights and configs are downloaded, so the default model's card is seldom at hand.
_KNOWN = {f"facebook/dinov2-{size}": "apache-2.0" for size in ("small", "base", "large", "giant")}
_MODEL_CARD = "README.md"


def card(shipped: Shipped, result: ExportResult, instructions: Sequence[str]) -> str:
    info = shipped.info
    assert info is not None and result.test_vectors is not None
    sections = {
        "Input": [f"{number}. {step}" for number, step in enumerate(instructions, 1)],
        **_of_model(info, shipped.outputs),
        "Check your program": [
            f"Run it on the images in {_text(Path(result.test_vectors).name)}, and compare its outputs with those in "
            f"{INDEX} there. If only turned.jpg is off, it ignores the EXIF orientation. If all are, look at the "
            "order of the channels first."
        ],
        "Licence": _licences(shipped),
    }
    lines = [f"# {_text(Path(result.out).name)}", "", *_summary(result)]
    for title, body in sections.items():
        lines += ["", f"## {title}", "", *body]
    return "\n".join([*lines, "", f"{SIGNATURE}{__version__}.", ""])


def _text(name: str) -> str:
    """The user's words, which Markdown must not take for its own."""
    return re.sub(r"([\\`*_\[\]<>|&#~!$])", r"\\\1", " ".join(name.split()))


def _summary(result: ExportResult) -> list[str]:
    lines = [
        f"An ONNX file of {amount(result.bytes)}. An image took {result.milliseconds:.3g} ms in ONNX Runtime on the "
        "CPU of the machine that made it."
    ]
    if result.weights:
        lines.append(f"Its weights are in {_text(Path(result.weights).name)}, which must lie beside it.")
    if result.int8:
        lines.append(
            f"It computes in 8-bit integers, and gave the float file's label for {result.int8.agreement:.1%} of "
            f"{result.int8.images} images that it was not calibrated on. It has {result.int8.size:.0%} of that file's "
            f"size, and ran at {result.int8.speedup:.2f} times its speed."
        )
    return lines


def _of_model(info: ClassifierInfo | DetectorInfo | SegmenterInfo, outputs: Sequence[str]) -> dict[str, list[str]]:
    if isinstance(info, SegmenterInfo):
        return _of_segmenter(info)
    return _of_detector(info) if isinstance(info, DetectorInfo) else _of_classifier(info, outputs)


def _of_segmenter(info: SegmenterInfo) -> dict[str, list[str]]:
    height, width = info.layout.shape
    legend = info.legend
    ignored = f" The region to ignore has {legend.value_table[UNMARKED]}." if info.reading.ignore else ""
    classes = zip(legend.values, legend.names, strict=True)
    expected = ["It is not known. Check its masks on marked images of your own."]
    if info.expected:
        expected = score_sentences(info.expected, "marked images that were left out")
    return {
        "Outputs": [
            f"- `mask`: {legend.value_table.dtype} [N, height, width]: the value of each pixel's class.{ignored}",
            "- `areas`: float32 [N, classes]: each class's share of the image, in the order below.",
            "- `unfamiliar`: bool [N]: the image is unlike those that were fitted on, so do not trust its mask.",
        ],
        "Classes": ["| value | class |", "|---|---|", *(f"| {value} | {_text(name)} |" for value, name in classes)],
        "What to expect": [f"- {_text(sentence)}" for sentence in expected],
        "What breaks it": [
            "- Another camera, light or magnification may cost much. `augwise segment --fit` checks for drift.",
            f"- It sees an image at {width} x {height} px, and misses what is too small to show there.",
        ],
    }


def _of_classifier(info: ClassifierInfo, outputs: Sequence[str]) -> dict[str, list[str]]:
    if info.link:
        return _of_numbers(info, info.link.scale, outputs)
    return {
        "Outputs": _outputs(outputs, info),
        "Classes": _classes(info),
        "Expected accuracy": _accuracy(info),
        "What breaks it": _weaknesses(info),
    }


def _of_numbers(info: ClassifierInfo, scale: Scale, outputs: Sequence[str]) -> dict[str, list[str]]:
    sections = {"Outputs": _outputs(outputs, info)}
    if scale.grades:
        rows = enumerate(scale.grades.items())
        sections["Grades"] = ["| label | grade | value |", "|---|---|---|"]
        sections["Grades"] += [f"| {index} | {_text(name)} | {number_text(value)} |" for index, (name, value) in rows]
    error = ["It is not known, and the intervals may not hold. Check its answers on labelled images of your own."]
    if isinstance(expected := info.expected, ExpectedNumbers):
        error = [
            f"It is off by {expected.in_words} on average, estimated by cross-validation on {expected.label_count:,} "
            "labelled images. That and the intervals hold for images from the same source as the folder that was "
            "fitted on.",
            *([] if expected.kappa is None else [f"The weighted kappa is {expected.kappa:.2f}."]),
            *expected.warnings,
        ]
    return sections | {"Expected error": [f"- {_text(line)}" for line in error], "What breaks it": _weaknesses(info)}


def _of_detector(info: DetectorInfo) -> dict[str, list[str]]:
    height, width = info.layout.shape
    good = "the least unusual of a folder that nobody had checked" if info.presumed_good else "given as good"
    share = f"About {info.false_alarms:.1%}"
    if expected := info.expected_false_alarms:
        share = f"About {expected.value:.1%} (in nine fits of ten at most {info.false_alarms:.1%})"
    return {
        "Outputs": [
            "- `score`: float32 [N]: how unusual the image is. A typical good image has 1.",
            f"- `label`: int64 [N]: 1 for an anomaly, which is a score above {info.threshold:.4g}, and 0 for good.",
            "- `map`: float32 [N, rows, columns]: the score of each patch. Stretch it over the whole image.",
            "- `unfamiliar`: bool [N]: the image as a whole is unlike the good ones, so check the camera and light. "
            "A fault in one place does not set it, and it never overrules an alarm.",
        ],
        "What to expect": [
            f"- {share} of good images are flagged, if they come from the same source as the "
            f"{info.good_images:,} images that it was fitted on. Those were {good}.",
            "- It was fitted without any faulty image, so this page cannot say how many faults it finds.",
        ],
        "What breaks it": [
            "- Any change of camera, light or product looks like a fault. `augwise anomalies --fit` checks for drift.",
            f"- It sees an image at {width} x {height} px, and misses what is too small to show there.",
        ],
    }


def _outputs(names: Sequence[str], info: ClassifierInfo) -> list[str]:
    several = info.task == "multilabel"
    unit = f", in {_text(info.link.scale.unit)}" if info.link and info.link.scale.unit else ""
    kind = "grade" if info.link else "class"
    meanings = {
        "value": f"float32 [N]: the {info.task}{unit}",
        "low": "float32 [N]: the lower end of its 90% interval",
        "high": "float32 [N]: the upper end",
        "probabilities": "float32 [N, classes]" + (", each finding by itself" if several else ", which sum to 1"),
        "label": "bool [N, classes]: the findings" if several else f"int64 [N]: the index of the {kind}",
        "unfamiliar": "bool [N]: the image is unlike those that were fitted on, so do not trust its answer",
        "unsure": "bool [N]: leave this image to a person",
        "embeddings": "float32 [N, features]: the encoder's output",
    }
    lines = [f"- `{name}`: {meanings[name]}." for name in names]
    for name, threshold in info.thresholds.items():
        lines.append(
            f"- An image is {_text(name)} if its probability of that is at least {threshold:g}, and `label` obeys that."
        )
    return lines


def _classes(info: ClassifierInfo) -> list[str]:
    lines = ["| index | class | labelled images | expected recall |", "|---|---|---|---|"]
    expected = info.expected if isinstance(info.expected, Expected) else None
    labels = expected.labels if expected else {}
    for index, name in enumerate(info.classes[:_MOST_CLASSES]):
        recall = "unknown"
        if expected and expected.knows_recall(name):
            recall = f"{expected.recall[name]:.0%}"
            if name in expected.recall_intervals:
                recall += " ({:.0%} to {:.0%})".format(*expected.recall_intervals[name])
        lines.append(f"| {index} | {_text(name)} | {labels.get(name, '')} | {recall} |")
    if len(info.classes) > _MOST_CLASSES:
        lines += ["", f"These are {_MOST_CLASSES} of {len(info.classes)}. The file's metadata has all, as `classes`."]
    return lines


def _accuracy(info: ClassifierInfo) -> list[str]:
    expected = info.expected
    if not isinstance(expected, Expected):
        return ["It is not known. Check its answers on labelled images of your own."]
    validation = info.cross_validation
    labels = f"{validation.images:,} labelled images" if validation else "the labelled images"
    if validation and expected.random_labels < validation.images:
        labels += ", and corrected for those of them that were not drawn at random"
    lines = [
        f"{expected.accuracy:.0%} (95% interval {expected.low:.0%} to {expected.high:.0%}), estimated by "
        f"cross-validation on {labels}. It holds for images from the same source as the folder that was fitted on."
    ]
    if info.sites:
        accuracies = [each.accuracy for each in info.sites.accuracy.values()]
        lines.append(f"On a site that was left out, it was {min(accuracies):.0%} to {max(accuracies):.0%}.")
    if info.automatic:
        lines.append(
            f"The answers with a probability of {info.automatic.confidence:.3g} or more, {info.automatic.share:.0%} "
            f"of all, should be {info.automatic.accuracy:.0%} right."
        )
    return [f"- {line}" for line in (*lines, *map(_text, expected.warnings))]


def _weaknesses(info: ClassifierInfo) -> list[str]:
    changes: Mapping[str, ChangeScores | ChangeError] = info.changes or info.change_errors or {}
    costly = sorted(
        (name for name in changes if changes[name].verdict == "costly"), key=lambda name: -changes[name].balanced_cost
    )
    lines = [f"- {_text(name.capitalize())}: {_cost(changes[name])}." for name in costly]
    if unclear := [name for name, scores in changes.items() if scores.verdict == "unclear"]:
        lines.append(f"- It is not known to withstand these changes: {_text('; '.join(unclear))}.")
    if not changes:
        lines.append("- As it is now, it has not been tested on changes of light, colour or focus.")
    return [
        *lines,
        "- A real new site, stain or season may cost far more. `augwise predict --fit` checks a folder for drift.",
        "- An image of any other thing still gets an answer. `unfamiliar` flags many such images, but not all.",
    ]


def _cost(scores: ChangeScores | ChangeError) -> str:
    if isinstance(scores, ChangeError):
        return f"it was off by {number_text(scores.error, 3)} on average"
    text = f"it was {scores.accuracy:.0%} right"
    if scores.worst_class and scores.worst_cost:
        text += f", and found {100 * scores.worst_cost.value:.0f} in 100 fewer of {_text(scores.worst_class)}"
    return text


def instructions_for_pixels(spec: EncoderSpec, given: PixelInput) -> list[str]:
    return [
        f"The input '{PIXELS}' is the decoded image: {given.dtype} [N, height, width, {given.channels}], "
        f"{_channels(given.channels, given.bgr)}, of any height and width.",
        *_decoding(spec, given),
        "Do not resize, crop, scale or normalise it. The file does all that.",
        *([f"It ignores a region, {spec.ignore}, so do not cover that either."] if spec.ignore else []),
    ]


def instructions_for_floats(spec: EncoderSpec, given: PixelInput, sizes: Sizes) -> list[str]:
    height, width = sizes
    framing = spec.framing
    if spec.frame == "whole":
        part = "the whole image, without cropping it or keeping its shape,"
    else:
        part = f"the middle {framing.fraction:g} of " + ("each side" if framing.squash else "the central square")
    if spec.value_range is None:
        scaling = "Divide the values by 255."
    else:
        scaling = (
            f"Map each channel from {list(spec.value_range.low)} to {list(spec.value_range.high)} onto 0 to 1, "
            "and clip it."
        )
    steps = [
        f"The input '{FLOATS}' is float32 from 0 to 1, [N, {spec.channels}, {height}, {width}], "
        f"{_channels(spec.channels, False)}.",
        *_decoding(spec, given),
        f"If the short side is over {spec.stored_side} px, first shrink the image to that, by bilinear interpolation.",
        f"Resize {part} to {height} rows and {width} columns by {framing.interpolation} interpolation.",
        "Antialias when you resize, as Pillow does. OpenCV's INTER_LINEAR and INTER_CUBIC do not, and change answers.",
        scaling,
    ]
    if spec.reading and spec.reading.eight_bits:
        steps.append("Divide an 8-bit image's values by 255 instead.")
    if given.channels != spec.channels:
        how = "Repeat channels" if given.channels < spec.channels else "Average runs of neighbouring channels"
        steps.append(f"{how}, to make {spec.channels} of the image's {given.channels}.")
    if spec.squares != ONE_SQUARE:
        steps.append("If the image's long side runs the other way, swap its rows and columns before you resize it.")
    return [*steps, "Do not subtract a mean or divide by a deviation. The file does that."]


def settings_for_pixels(spec: EncoderSpec, given: PixelInput) -> dict[str, Any]:
    """Nothing that the file applies itself is listed, since a reader would apply it again."""
    return {
        "input": "pixels",
        "dtype": given.dtype,
        "channels": given.channels,
        "channel_order": channel_order(given.channels, given.bgr),
        "read": _read_choices(spec),
    }


def settings_for_floats(spec: EncoderSpec, sizes: Sizes) -> dict[str, Any]:
    own = {"channels", "stored_side", "frame", "interpolation", "value_range", "heads"}
    return spec.model_dump(mode="json", include=own) | {
        "input": "floats",
        "size": sizes[0] if sizes[0] == sizes[1] else sizes,
        "backbone": spec.public_name,
        "crop_fraction": spec.framing.fraction,
        "crop_mode": "squash" if spec.framing.squash else "center",
        "channel_order": channel_order(spec.channels, False),
        "read": _read_choices(spec),
    }


def channel_order(channels: int, bgr: bool) -> str:
    if channels == 3:
        return "BGR" if bgr else "RGB"
    return "gray" if channels == 1 else "as in the file"


def _read_choices(spec: EncoderSpec) -> str:
    """Without `jpeg`, which says how augwise saves time, and is nothing that another program should copy."""
    choices = ReadChoices.parse(spec.reading.choices if spec.reading else None)
    return str(choices.model_copy(update={"jpeg": None}))


def _channels(channels: int, bgr: bool) -> str:
    if channels != 3:
        return "gray" if channels == 1 else "with the channels in the file's order"
    return "in BGR order, as OpenCV reads it" if bgr else "in RGB order (OpenCV reads BGR, so convert it)"


def _decoding(spec: EncoderSpec, given: PixelInput) -> list[str]:
    choices = _read_choices(spec)
    steps = ["Turn it upright as its EXIF orientation says. Phones store most photographs on their side."]
    if given.channels == 3 and given.dtype == "uint8" and "icc=ignore" not in choices:
        steps.append("If it has an ICC colour profile, as the Display P3 photographs of phones do, convert it to sRGB.")
    if given.channels in (1, 3):
        steps.append("Lay a transparent image over white.")
    if given.dtype == "float32":
        steps.append("Keep the values in the file's units, after any scale and offset that it declares, as DICOM does.")
        steps.append("Give NaN where there is no data.")
    if spec.reading and spec.reading.eight_bits and given.dtype != "uint8":
        steps.append(f"Cast an 8-bit image to {given.dtype} without scaling its values.")
    if spec.reading and spec.reading.nodata is not None:
        steps.append(f"The value {spec.reading.nodata:g} means no data, as it did in the fitted files.")
    if choices:
        steps.append(f"The fitted images were read with --read {choices}. Read yours in the same way.")
    return steps


def _licences(shipped: Shipped) -> list[str]:
    lines = []
    for model in pretrained_models(shipped.spec):
        licence = f"the licence {_text(model.licence)}" if model.licence else "a licence that augwise does not know"
        source = f"<{model.page}>" if model.page else "its publisher's page"
        lines.append(f"- It holds weights of {_text(model.name)}, under {licence}. Read the terms at {source}.")
    if any(map(_is_student, _networks(shipped.spec))):
        lines.append("- It learnt from a larger model, its teacher, whose terms may apply too.")
    return lines or ["augwise knows of no pretrained model in it."]


class Pretrained(NamedTuple):
    name: str
    licence: str | None
    page: str | None = None


def pretrained_models(spec: EncoderSpec) -> list[Pretrained]:
    return list(dict.fromkeys(model for network in _networks(spec) for model in _origin(network)))


def _networks(spec: EncoderSpec) -> list[EncoderSpec]:
    """Those that a joined encoder is made of."""
    inner = [EncoderSpec.model_validate(each) for each in spec.architecture.values() if is_spec(each)]
    return [network for each in inner for network in _networks(each)] or [spec]


def _origin(spec: EncoderSpec) -> list[Pretrained]:
    if not spec.fixed_statistics and not _is_student(spec):  # it was trained from random weights
        return []
    for prefix in (huggingface.PREFIX, timm.HUB, timm.FOLDER):
        if spec.backbone.startswith(prefix):
            return [_published(spec, prefix)]
    return _of_timm(spec.backbone)


def _is_student(spec: EncoderSpec) -> bool:
    """It started from timm's weights, and `adapt` or `finetune` taught it by a model that its file does not name."""
    return bool(spec.architecture.get("outputs") or spec.architecture.get("student"))


def _published(spec: EncoderSpec, prefix: str) -> Pretrained:
    place = spec.backbone.removeprefix(prefix)
    if timm.FOLDER in spec.public_name:
        return Pretrained(f"a local {spec.public_name.rpartition(':')[2]} model", _licence_in(Path(place, _MODEL_CARD)))
    name = spec.public_name.partition(":")[2]
    repository = name.partition("@")[0]
    licence = _licence_in(hub.cached(name, _MODEL_CARD)) or _KNOWN.get(repository)
    return Pretrained(name, licence, f"https://huggingface.co/{repository}")


def _licence_in(card: Path | None) -> str | None:
    if card is None or not card.is_file():
        return None
    found = re.search(r"^license: *(\S+)", card.read_text("utf-8", errors="replace"), re.MULTILINE)
    return found and found[1]


def _of_timm(name: str) -> list[Pretrained]:
    from timm.models import get_pretrained_cfg, is_model

    published = get_pretrained_cfg(name) if is_model(name) else None
    if published is None:
        return []
    page = f"https://huggingface.co/{published.hf_hub_id}" if published.hf_hub_id else None
    return [Pretrained(name, published.license, page)]
