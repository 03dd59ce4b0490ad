"""The one page that travels with an exported file, in Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from augwise._version import __version__
from augwise.anomaly.detector import DetectorInfo
from augwise.classifiers.saved import ClassifierInfo
from augwise.exporting.licences import is_student, pretrained_models
from augwise.exporting.results import ExportResult
from augwise.exporting.shipped import Shipped
from augwise.exporting.vectors import INDEX
from augwise.progress import amount

SIGNATURE = "Made by augwise "
_UNFAMILIAR = "bool [N]: the image is unlike those that were fitted on, so do not trust its label"
_MOST_CLASSES = 20  # more would not fit on a page
_MOST_CHANGES = 5
_NOTABLE_COST = 0.05  # of accuracy: less than that is within the error of its measurement


def card(shipped: Shipped, result: ExportResult, instructions: Sequence[str]) -> str:
    info = shipped.info
    assert info is not None and result.test_vectors is not None
    sections = {
        "Input": [f"{number}. {step}" for number, step in enumerate(instructions, 1)],
        **(_of_detector(info) if isinstance(info, DetectorInfo) else _of_classifier(info, shipped.outputs)),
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
            f"{result.int8.images} images that it was not calibrated on."
        )
    return lines


def _of_classifier(info: ClassifierInfo, outputs: Sequence[str]) -> dict[str, list[str]]:
    return {
        "Outputs": _outputs(outputs, info),
        "Classes": _classes(info),
        "Expected accuracy": _accuracy(info),
        "What breaks it": _weaknesses(info),
    }


def _of_detector(info: DetectorInfo) -> dict[str, list[str]]:
    height, width = info.layout.shape
    good = "the least unusual of a folder that nobody had checked" if info.presumed_good else "given as good"
    return {
        "Outputs": [
            "- `score`: float32 [N]: how unusual the image is. A typical good image has 1.",
            f"- `label`: int64 [N]: 1 for an anomaly, which is a score above {info.threshold:.4g}, and 0 for good.",
            "- `map`: float32 [N, rows, columns]: the score of each patch. Stretch it over the whole image.",
            f"- `unfamiliar`: {_UNFAMILIAR}.",
        ],
        "What to expect": [
            f"- About {info.false_alarms:.1%} of good images are flagged, if they come from the same source as the "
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
    meanings = {
        "probabilities": "float32 [N, classes]" + (", each finding by itself" if several else ", which sum to 1"),
        "label": "bool [N, classes]: the findings" if several else "int64 [N]: the index of the class",
        "unfamiliar": _UNFAMILIAR,
        "unsure": "bool [N]: leave this image to a person",
        "embeddings": "float32 [N, features]: the encoder's output",
    }
    lines = [f"- `{name}`: {meanings[name]}." for name in names]
    for name, threshold in info.thresholds.items():
        applied = "`label` obeys that" if "label" in names else "your program must apply that"
        lines.append(f"- An image is {_text(name)} if its probability of that is at least {threshold:g}; {applied}.")
    return lines


def _classes(info: ClassifierInfo) -> list[str]:
    lines = ["| index | class | labelled images | expected recall |", "|---|---|---|---|"]
    labels = info.expected.labels if info.expected else {}
    recalls = info.expected.recall if info.expected else {}
    for index, name in enumerate(info.classes[:_MOST_CLASSES]):
        recall = f"{recalls[name]:.0%}" if name in recalls else ""
        lines.append(f"| {index} | {_text(name)} | {labels.get(name, '')} | {recall} |")
    if len(info.classes) > _MOST_CLASSES:
        lines += ["", f"These are {_MOST_CLASSES} of {len(info.classes)}. The file's metadata has all, as `classes`."]
    return lines


def _accuracy(info: ClassifierInfo) -> list[str]:
    expected = info.expected
    if expected is None:
        return ["It was not estimated."]
    validation = info.cross_validation
    labels = f"{validation.images:,} labelled images" if validation else "the labelled images"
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
    lines = []
    if info.robustness and info.expected:
        worst = sorted(info.robustness.items(), key=lambda change: change[1])[:_MOST_CHANGES]
        harmful = [(name, accuracy) for name, accuracy in worst if accuracy < info.expected.accuracy - _NOTABLE_COST]
        lines = [f"- {_text(name.capitalize())}: expect {accuracy:.0%}." for name, accuracy in harmful]
        if not harmful:
            lines = [f"- None of the {len(info.robustness)} changes that were tried cost over {_NOTABLE_COST:.0%}."]
    return [
        *lines,
        "- A real new site, stain or season may cost far more. `augwise predict --fit` checks a folder for drift.",
        "- An image of none of its classes still gets a label. `unfamiliar` flags many such images, but not all.",
    ]


def _licences(shipped: Shipped) -> list[str]:
    lines = []
    for model in pretrained_models(shipped.encoder.spec):
        licence = f"the licence {_text(model.licence)}" if model.licence else "a licence that augwise does not know"
        source = f"<{model.page}>" if model.page else "its publisher's page"
        lines.append(f"- It holds weights of {_text(model.name)}, under {licence}. Read the terms at {source}.")
    if is_student(shipped.encoder.spec):
        lines.append("- It learnt to copy the pretrained model that `adapt` started from, whose terms may apply too.")
    return lines or ["augwise knows of no pretrained model in it."]
