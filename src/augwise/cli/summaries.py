"""Each verb's result as lines for a terminal. A summary imports what it needs, so that no verb loads another's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from augwise.errors import listing
from augwise.progress import amount, duration

if TYPE_CHECKING:
    from augwise.api.adapt import AdaptResult
    from augwise.api.advise import AdviseResult
    from augwise.api.anomalies import AnomaliesResult
    from augwise.api.cache import CacheResult
    from augwise.api.compare import CompareResult
    from augwise.api.demo import DemoResult
    from augwise.api.diagnose import DiagnoseResult
    from augwise.api.embed import EmbedResult
    from augwise.api.evaluate import EvaluateResult
    from augwise.api.explore import ExploreResult
    from augwise.api.export import ExportResult
    from augwise.api.finetune import FinetuneResult
    from augwise.api.inspect import InspectResult
    from augwise.api.label import LabelResult
    from augwise.api.predict import PredictResult
    from augwise.api.preview import PreviewResult
    from augwise.api.segment import SegmentResult
    from augwise.api.suggest import SuggestResult
    from augwise.api.train import TrainResult
    from augwise.classifiers.results import Expected, ExpectedNumbers
    from augwise.diagnosis.results import Observation
    from augwise.experiments.reproduce import ReproduceResult
    from augwise.report.tables import Table

_MOST_LISTED = 20


def inspect(result: InspectResult) -> list[str]:
    sides = result.short_side
    short_side = f"{sides['min']} px"
    if sides["min"] < sides["max"]:
        short_side = f"{sides['min']} to {sides['max']} px, median {sides['median']}"
    splits = ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
    if result.held_out:
        splits += " (held out by augwise)"
    classes = listing((f"{name} ({count:,})" for name, count in result.class_counts.items()), _MOST_LISTED)
    if numbers := result.numbers:
        ends = f"{numbers['min']:g} to {numbers['max']:g} {result.unit}".rstrip()
        classes = f"{ends}, median {numbers['median']:g}"
    kind = {"multilabel": "findings", "number": "numbers", "grade": "grades"}.get(result.task, "classes")
    rows = {
        "layout": result.layout,
        "images": f"{result.images:,}",
        "channels": str(result.channels),
        "short side": short_side,
        "splits": splits,
        kind: classes or "none: the images are unlabelled",
    }
    if classes and result.unlabelled:
        rows["unlabelled"] = f"{result.unlabelled:,}"
    if result.group:
        rows["groups"] = f"{result.groups:,}, by {result.group}"
    if len(result.columns) > 1:
        rows["columns"] = ", ".join(result.columns)
    if span := result.value_range:
        rows["range"] = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(span.low, span.high, strict=True))
    lines = [f"{name:<11} {value}" for name, value in rows.items()]
    return lines + [f"{'skipped':<11} {file.path}: {file.reason}" for file in result.skipped]


def adapt(result: AdaptResult) -> list[str]:
    from augwise.report.adaptation import adaptation_sentences, adaptation_tables

    lines = [*table_lines(adaptation_tables(result)), *adaptation_sentences(result)]
    return [*lines, f"Wrote {result.out} in {duration(result.seconds)}.", f"Report: {result.report}"]


def explore(result: ExploreResult) -> list[str]:
    kinds = {
        "identical": result.exact_duplicates,
        "across splits": result.duplicates_across_splits,
        "with different labels": result.duplicates_across_labels,
    }
    among = ", ".join(f"{len(groups):,} {kind}" for kind, groups in kinds.items() if groups)
    rows = {
        "Images": f"{result.images:,}",
        "Clusters": str(len(result.clusters)),
        "Duplicate groups": f"{len(result.duplicates):,}" + f" ({among})" * bool(among),
        "Most unusual": listing(result.outliers, 3) or "none",
        "Blank": listing(result.blank, 3) or "none",
        "Blurred": listing(result.blurred, 3) or "none",
    }
    return [*(f"  {name:<17} {text}" for name, text in rows.items()), f"Wrote {result.out}"]


def suggest(result: SuggestResult) -> list[str]:
    ways = ", ".join(f"{count:,} {way}" for way, count in result.chosen_by.items())
    things = "groups" if result.whole_groups else "images"
    return [
        f"Wrote {result.out}, with {len(result.suggested):,} of the {result.images:,} {things} to label ({ways}).",
        "Fill in their labels, by hand or with augwise label. Then give the file as --labels to predict or suggest.",
    ]


def label(result: LabelResult) -> list[str]:
    if result.tasks:
        return [f"Wrote {result.tasks}, to import into Label Studio", f"Labelling interface: {result.interface}"]
    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    labelled = f"{result.labels} labels {result.labelled:,} of the {result.images:,} images"
    lines = [f"{labelled}: {counts}" if counts else labelled]
    if result.written:
        lines.append(f"Wrote {', '.join(result.written)}")
        lines.append(f"The ONNX file needs nothing else. For predict, that classifier's model is {result.model}.")
        if expected := result.written_expected:
            lines.append(f"With it, expect {_share(expected)}.")
    elif expected := result.expected:
        lines.append(f"With the page's quick draft of a classifier, expect {_share(expected)}.")
        if result.expected_on and result.expected_on < result.images:
            lines.append(f"That is judged from {result.expected_on:,} of the images.")
    if result.command and result.labelled and not result.written:
        lines.append(f"Next: {result.command}")
    return lines


def _share(expected: Expected | ExpectedNumbers) -> str:
    from augwise.classifiers.results import ExpectedNumbers

    if isinstance(expected, ExpectedNumbers):
        return f"the rest to be off by {expected.in_words} on average"
    return f"{expected.accuracy:.0%} ({expected.low:.0%} to {expected.high:.0%}) of the rest to be right"


def predict(result: PredictResult) -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    files += [f"Groups: {result.groups}"] if result.groups else []
    files += [f"Map: {path}" for path in result.scene_maps]
    return [*table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]


def finetune(result: FinetuneResult) -> list[str]:
    from augwise.report.finetuning import finetuning_sentences, finetuning_tables

    files = [f"Wrote {result.out} in {duration(result.seconds)}.", f"Classifier: {result.classifier}"]
    return [*table_lines(finetuning_tables(result)), *finetuning_sentences(result), *files, f"Report: {result.report}"]


def anomalies(result: AnomaliesResult) -> list[str]:
    from augwise.report.anomalies import anomaly_sentences

    lines = [*anomaly_sentences(result), f"Wrote {result.out} and {result.objects}", f"Detector: {result.detector}"]
    if result.maps:
        lines.append(f"Maps: {result.maps}")
    lines += [f"Map: {path}" for path in result.scene_maps]
    if result.to_label:
        lines.append(f"To label: give augwise label --labels {result.to_label}")
    return [*lines, f"Report: {result.report}"]


def segment(result: SegmentResult) -> list[str]:
    from augwise.report.segmentation import segmentation_sentences

    lines = [*segmentation_sentences(result), f"Wrote {result.out} and {result.objects}"]
    lines.append(f"Segmenter: {result.segmenter}")
    if result.maps:
        lines.append(f"Masks: {result.maps}")
    lines += [f"Mask: {path}" for path in result.scene_maps]
    return [*lines, f"Report: {result.report}"]


def export(result: ExportResult) -> list[str]:
    if result.format == "timm":
        return [f"Wrote {result.out}. Load it with: timm.create_model({f'local-dir:{result.out}'!r}, pretrained=True)"]
    lines = [f"Wrote {result.out}: {amount(result.bytes)}, and {result.milliseconds:.3g} ms an image on this machine."]
    if result.weights:
        lines.append(f"Its weights are in {result.weights}. Keep the two files together.")
    if result.input == "pixels":
        lines.append(
            f"Input: 'pixels', the decoded image, upright and of any size: {result.dtype} [N,H,W,{result.channels}], "
            f"{result.channel_order}."
        )
    else:
        lines.append(f"Input: 'images', floats 0..1 [N,{','.join(map(str, result.input_shape))}].")
    lines.append(f"Outputs: {', '.join(result.outputs or ())}.")
    if result.int8:
        int8 = result.int8
        lines += [
            f"With {int8.layers:.0%} of its layers in int8, it has {int8.size:.0%} of the float file's size, and runs "
            f"at {int8.speedup:.2f} times its speed.",
            f"It gives the float file's label for {int8.agreement:.1%} of {int8.images} images that were left out.",
        ]
    if result.int8 and not result.int8.gained:
        lines.append("Nothing was gained, so export again without --int8.")
    elif result.card:
        lines.append(f"Ship it with its card, {result.card}, and check your program on {result.test_vectors}.")
    return lines


def embed(result: EmbedResult) -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]


def advise(result: AdviseResult) -> list[str]:
    from augwise.report.advice import advice_sentences, advice_tables, describe_basis

    lines = [describe_basis(result), *table_lines(advice_tables(result)), *advice_sentences(result)]
    lines += ["", f"  {result.recommended.command}", ""]
    return [*lines, f"Report: {result.report}" if result.report else "For sample views, add --report FILE.html."]


def preview(result: PreviewResult) -> list[str]:
    return [f"Wrote {result.out}: views at {result.size} px under {result.policy}"]


def train(result: TrainResult) -> list[str]:
    from augwise.evaluation.suite import Evaluation
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    speed = f"Trained for {duration(result.train_seconds)}, at {result.images_per_second:,.0f} images a second"
    speed += f", {result.data_wait:.0%} of it waiting for data."
    loss = f"The loss ended at {result.loss:.3g}; chance is {result.chance_loss:.3g}."
    findings = finding_lines(finding for finding in result.findings if finding.topic != "bound")
    tables = table_lines(evaluation_tables(Evaluation(columns=result.columns)))
    return [f"{speed} {loss}", *tables, *verdict(result.columns, result.before), *findings, f"Report: {result.report}"]


def evaluate(result: EvaluateResult) -> list[str]:
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    lines = table_lines(evaluation_tables(result)) + (verdict(result.columns) if result.columns else [])
    return lines + ([f"Report: {result.report}"] if result.report else [])


def diagnose(result: DiagnoseResult) -> list[str]:
    from augwise.report.diagnosis import describe_sample, diagnosis_tables

    lines = [describe_sample(result), *table_lines(diagnosis_tables(result).values())]
    lines += finding_lines(result.findings) + [f"- {gap}" for gap in result.gaps]
    return [*lines, f"Report: {result.report}" if result.report else "For the pictures, add --report FILE.html."]


def compare(result: CompareResult) -> list[str]:
    return [*result.summary, f"Wrote {result.out}: the models side by side"]


def reproduce(result: ReproduceResult) -> list[str]:
    from augwise.experiments.page import LEGEND, evidence, score_tables, tally

    if found := result.results:
        tables = score_tables(found)
        notes = dict.fromkeys(filter(None, [LEGEND, *(table.note for table in tables)]))
        claims = [f"{claim.verdict:<13}  {claim.claim} ({evidence(claim)})" for claim in found.claims]
        lines = [f"{found.source}. {found.recipe}", *table_lines(tables), *notes, "", *claims, "", tally(found)]
        return [*lines, f"Report: {result.report}"]
    if result.data and result.runs:
        lines = ["Data:"]
        for name, need in result.data.items():
            where = "to be downloaded" if need.source == name else need.source or "missing: give it in --data"
            lines.append(f"  {name:<12} {where}" + ("" if need.required else " (may be left out)"))
        lines.append(f"{len(result.runs)} runs, and more seeds of those near the noise:")
        commands = [run.command or f"# supervised training, into {run.folder}" for run in result.runs]
        return lines + [f"  {text}" + "  # done" * run.done for text, run in zip(commands, result.runs, strict=True)]
    return [f"{name:<14} {about}" for name, about in (result.experiments or {}).items()]


def cache(result: CacheResult) -> list[str]:
    lines = [
        f"{amount(entry.bytes):>9}  {entry.source}, {f'at up to {entry.side} px' if entry.side else 'unpacked'}"
        for entry in result.entries
    ]
    lines += [
        f"{amount(each.bytes):>9}  {each.images:,} embeddings by {each.model} at {each.size} px"
        for each in result.embeddings
    ]
    if result.freed:
        lines.append(f"Freed {amount(result.freed)}.")
    advice = " To delete them: augwise cache --clear" if result.bytes else ""
    return [*lines, f"{amount(result.bytes)} of decoded images and embeddings in {result.folder}.{advice}"]


def demo(result: DemoResult) -> list[str]:
    from augwise.report.prediction import prediction_sentences

    return [
        f"On the shapes: {prediction_sentences(result.prediction)[0]}",
        f"On next week's: {prediction_sentences(result.later)[0]}",
        "",
        f"The classifier:    {result.export.out}",
        f"Its report:        {result.prediction.report}",
        f"Next week's:       {result.later.report}",
        f"The training run:  {result.report}",
    ]


def finding_lines(findings: Iterable[Observation]) -> list[str]:
    return [f"- {finding.text} {finding.remedy or ''}".rstrip() for finding in findings]


def table_lines(tables: Iterable[Table]) -> list[str]:
    lines = []
    for table in tables:
        rows = [table.header]
        for name, cells in table.rows.items():
            rows.append([name, *(f"{cell.text} ({cell.detail})" if cell.detail else cell.text for cell in cells)])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines.append("")
        for name, *texts in rows:
            lines.append("  ".join(["", name.ljust(first), *map(str.rjust, texts, others)]).rstrip())
    return [*lines, ""]
