"""Fill the template. Autoescaping keeps users' names as text, and the page holds no script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from augwise._version import __version__
from augwise.storage.files import write_bytes

if TYPE_CHECKING:
    from augwise.advice.results import Advice
    from augwise.diagnosis.results import Diagnosis
    from augwise.evaluation.suite import Evaluation
    from augwise.report import charts
    from augwise.report.figures import Figures

_TEMPLATES = Environment(
    loader=PackageLoader("augwise.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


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
    advice: Advice | None = None
    alarm: bool = False  # the headline is bad news


def write_html(template: str, path: Path, **values: object) -> None:
    html = _TEMPLATES.get_template(template).render(version=__version__, **values)
    write_bytes(path, html.encode(errors="replace"))
