"""Fill the template. Autoescaping keeps users' names as text, and the page holds no script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from augwise._version import __version__
from augwise.evaluation.scores import ColumnScores
from augwise.report import charts, verdict
from augwise.report.figures import Figures
from augwise.storage.files import write_bytes


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    columns: Mapping[str, ColumnScores]
    figures: Figures
    notices: Sequence[str]
    settings: Mapping[str, str]
    history: charts.History = ()
    # Later evaluations of the same encoder, by the name of their data.
    evaluations: Mapping[str, Mapping[str, ColumnScores]] = field(default_factory=dict)


def write_page(page: Page, path: Path) -> None:
    environment = Environment(
        loader=PackageLoader("augwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["verdict"] = verdict
    environment.filters["percent"] = lambda share: f"{share:.1%}"
    curves = {"Loss": charts.loss_chart, "Spread": charts.spread_chart, "Directions in use": charts.rank_chart}
    html = environment.get_template("report.html").render(
        page=page,
        curves={name: chart(page.history) for name, chart in curves.items() if page.history},
        version=__version__,
    )
    write_bytes(path, html.encode(errors="replace"))
