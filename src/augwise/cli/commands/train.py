from typing import TYPE_CHECKING

from augwise.cli.lines import finding_lines, table_lines

if TYPE_CHECKING:
    from augwise.api.train import TrainResult


def summary(result: "TrainResult") -> list[str]:
    from augwise.evaluation.suite import Evaluation
    from augwise.progress import duration
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    speed = f"Trained for {duration(result.train_seconds)}, at {result.images_per_second:,.0f} images a second"
    speed += f", {result.data_wait:.0%} of it waiting for data."
    loss = f"The loss ended at {result.loss:.3g}; chance is {result.chance_loss:.3g}."
    findings = finding_lines(finding for finding in result.findings if finding.topic != "bound")
    tables = table_lines(evaluation_tables(Evaluation(columns=result.columns)))
    return [f"{speed} {loss}", *tables, *verdict(result.columns, result.before), *findings, f"Report: {result.report}"]
