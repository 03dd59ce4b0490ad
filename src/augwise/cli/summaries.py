"""Each verb's result as lines for a person."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.diagnosis.results import Finding
    from augwise.experiments.reproduce import ReproduceResult
    from augwise.report.tables import Table
    from augwise.workflows.advise import AdviseResult
    from augwise.workflows.cache import CacheResult
    from augwise.workflows.compare import CompareResult
    from augwise.workflows.diagnose import DiagnoseResult
    from augwise.workflows.embed import EmbedResult
    from augwise.workflows.evaluate import EvaluateResult
    from augwise.workflows.export import ExportResult
    from augwise.workflows.inspect import InspectResult
    from augwise.workflows.predict import PredictResult
    from augwise.workflows.preview import PreviewResult
    from augwise.workflows.train import TrainResult

_MOST_LISTED = 20


def inspected(result: InspectResult) -> list[str]:
    from augwise.errors import listing

    sides = result.short_side
    rows = {
        "images": f"{result.images:,}",
        "channels": str(result.channels),
        "short side": "{min} to {max} px, median {median}".format(**sides)
        if sides["min"] < sides["max"]
        else f"{sides['min']} px",
        "splits": ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
        + (" (held out by augwise)" if result.held_out else ""),
        "classes": listing((f"{name} ({count:,})" for name, count in result.class_counts.items()), _MOST_LISTED)
        or "none: the images are unlabelled",
    }
    if len(result.columns) > 1:
        rows["columns"] = ", ".join(result.columns)
    if span := result.value_range:
        rows["range"] = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(span.low, span.high, strict=True))
    lines = [f"{name:<11} {value}" for name, value in rows.items()]
    return lines + [f"{'skipped':<11} {file.path}: {file.reason}" for file in result.skipped]


def previewed(result: PreviewResult) -> list[str]:
    return [f"Wrote {result.out}: views at {result.size} px under {result.policy}"]


def trained(result: TrainResult) -> list[str]:
    from augwise.evaluation.suite import Evaluation
    from augwise.progress import duration
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    speed = f"Trained for {duration(result.train_seconds)}, at {result.images_per_second:,.0f} images a second"
    speed += f", {result.data_wait:.0%} of it waiting for data."
    loss = f"The loss ended at {result.loss:.3g}; chance is {result.chance_loss:.3g}."
    findings = _finding_lines(finding for finding in result.findings if finding.topic != "bound")
    tables = _table_lines(evaluation_tables(Evaluation(columns=result.columns)))
    return [f"{speed} {loss}", *tables, *verdict(result.columns, result.before), *findings, f"Report: {result.report}"]


def evaluated(result: EvaluateResult) -> list[str]:
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    lines = _table_lines(evaluation_tables(result)) + (verdict(result.columns) if result.columns else [])
    return lines + ([f"Report: {result.report}"] if result.report else [])


def diagnosed(result: DiagnoseResult) -> list[str]:
    from augwise.report.diagnosis import describe_sample, diagnosis_tables

    lines = [describe_sample(result), *_table_lines(diagnosis_tables(result).values())]
    lines += _finding_lines(result.findings) + [f"- {gap}" for gap in result.gaps]
    return [*lines, f"Report: {result.report}" if result.report else "For the pictures, add --report FILE.html."]


def compared(result: CompareResult) -> list[str]:
    return [*result.summary, f"Wrote {result.out}: {len(result.runs)} runs side by side"]


def embedded(result: EmbedResult) -> list[str]:
    return [f"Wrote {result.out}: {result.images:,} embeddings of {result.dim} features"]


def advised(result: AdviseResult) -> list[str]:
    from augwise.report.advice import advice_sentences, advice_tables, describe_basis

    lines = [describe_basis(result), *_table_lines(advice_tables(result)), *advice_sentences(result)]
    lines += ["", f"  {result.recommended.command}", ""]
    return [*lines, f"Report: {result.report}" if result.report else "For sample views, add --report FILE.html."]


def predicted(result: PredictResult) -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    return [*_table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]


def exported(result: ExportResult) -> list[str]:
    shape = ",".join(map(str, result.input_shape))
    if result.format == "onnx":
        return [f"Wrote {result.out}: 'images', floats 0..1 [N,{shape}], to 'embeddings' [N,{result.dim}]"]
    return [f"Wrote {result.out}. Load it with: timm.create_model({f'local-dir:{result.out}'!r}, pretrained=True)"]


def reproduced(result: ReproduceResult) -> list[str]:
    from augwise.experiments.tables import LEGEND, evidence, score_tables, tally

    if found := result.results:
        tables = score_tables(found)
        notes = dict.fromkeys(filter(None, [LEGEND, *(table.note for table in tables)]))
        claims = [f"{claim.verdict:<13}  {claim.claim} ({evidence(claim)})" for claim in found.claims]
        lines = [f"{found.source}. {found.recipe}", *_table_lines(tables), *notes, "", *claims, "", tally(found)]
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


def cached(result: CacheResult) -> list[str]:
    from augwise.progress import amount

    lines = [f"{amount(entry.bytes):>9}  {entry.source}, at up to {entry.side} px" for entry in result.entries]
    lines += [f"Freed {amount(result.freed)}."] * bool(result.freed)
    advice = " To delete them: augwise cache --clear" * bool(result.entries)
    return [*lines, f"{amount(result.bytes)} of decoded images in {result.folder}.{advice}"]


def _finding_lines(findings: Iterable[Finding]) -> list[str]:
    return [f"- {finding.text} {finding.remedy or ''}".rstrip() for finding in findings]


def _table_lines(tables: Iterable[Table]) -> list[str]:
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
