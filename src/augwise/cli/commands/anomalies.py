from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.anomalies import AnomaliesResult


def summary(result: "AnomaliesResult") -> list[str]:
    from augwise.report.anomalies import anomaly_sentences

    lines = [*anomaly_sentences(result), f"Wrote {result.out}", f"Detector: {result.detector}"]
    if result.maps:
        lines.append(f"Maps: {result.maps}")
    lines += [f"Map: {path}" for path in result.scene_maps]
    if result.to_label:
        lines.append(f"To label: give augwise label --labels {result.to_label}")
    return [*lines, f"Report: {result.report}"]
