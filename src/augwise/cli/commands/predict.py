from typing import TYPE_CHECKING

from augwise.cli.lines import table_lines

if TYPE_CHECKING:
    from augwise.api.predict import PredictResult


def summary(result: "PredictResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences, prediction_tables

    files = [f"Wrote {result.out}: {result.images:,} predictions", f"Classifier: {result.classifier}"]
    files += [f"Map: {path}" for path in result.scene_maps]
    return [*table_lines(prediction_tables(result)), *prediction_sentences(result), *files, f"Report: {result.report}"]
