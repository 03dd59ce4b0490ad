"""Fill the template. Autoescaping keeps users' names as text, and the page holds no script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from augwise._version import __version__
from augwise.diagnosis.results import Diagnosis
from augwise.evaluation.suite import Evaluation
from augwise.report import charts
from augwise.report.diagnosis import describe_sample, diagnosis_tables
from augwise.report.figures import DiagnosisFigures, Figures
from augwise.report.tables import evaluation_tables
from augwise.storage.files import write_bytes


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    headline: Sequence[str]
    figures: Figures
    notices: Sequence[str]
    settings: Mapping[str, str]
    history: charts.History = ()
    # By what they were run on. The one named "" is what the page is about, and comes first.
    evaluations: Mapping[str, Evaluation] = field(default_factory=dict)
    diagnoses: Mapping[str, Diagnosis] = field(default_factory=dict)


class _Section:
    """All that the template shows of one diagnosis."""

    def __init__(self, name: str, diagnosis: Diagnosis, figures: DiagnosisFigures) -> None:
        self.name, self.diagnosis, self.figures = name, diagnosis, figures
        self.sample, self.tables = describe_sample(diagnosis), diagnosis_tables(diagnosis)
        self.curve = None if diagnosis.delta is None else charts.concentration_chart(diagnosis.curve, diagnosis.delta)


def write_page(page: Page, path: Path) -> None:
    curves = {"Loss": charts.loss_chart, "Spread": charts.spread_chart, "Directions in use": charts.rank_chart}
    write_html(
        "report.html",
        path,
        page=page,
        curves={name: chart(page.history) for name, chart in curves.items() if page.history},
        tables={name: list(evaluation_tables(evaluation)) for name, evaluation in page.evaluations.items()},
        diagnoses=[_Section(name, found, page.figures.diagnoses[name]) for name, found in page.diagnoses.items()],
    )


def write_html(template: str, path: Path, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("augwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template(template).render(version=__version__, **values)
    write_bytes(path, html.encode(errors="replace"))
