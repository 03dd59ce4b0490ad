"""Tasks for a team to label in Label Studio, and the labelling interface that goes with them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from augwise.data.originals import Originals
from augwise.labelling.session import Json, Session
from augwise.labelling.views import next_items
from augwise.labels.findings import NO_FINDING
from augwise.report.pictures import picture_uri
from augwise.storage.files import write_bytes

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp")
# A preview is then some tens of kilobytes, so that hundreds fit in one file of tasks.
_PREVIEW_SIZE = 512
_PREVIEW_QUALITY = 80
# Label Studio takes what follows a plain dollar sign for a field of the task.
_WIDE_DOLLAR = "\N{FULLWIDTH DOLLAR SIGN}"


def write_tasks(session: Session, originals: Originals, count: int, tasks_path: Path, interface_path: Path) -> None:
    """The next `count` images.

    Label Studio reads the images from DATA's folder. If a browser could not show them, each task carries a preview.
    """
    session.learn(queued=count)
    items = next_items(session, count)
    table = session.ledger.table
    folder = Path(table.catalog.name).absolute()
    files = [folder / item["path"] for item in items]
    plain = not originals.deep and all(file.suffix.lower() in _BROWSER_SUFFIXES and file.is_file() for file in files)
    tasks = []
    for item in items:
        data = {"image": "/data/local-files/?d=" + quote(f"{folder.name}/{item['path']}")}
        if not plain:
            picture = originals.picture(originals.index_of[item["path"]], _PREVIEW_SIZE)
            data["preview"] = picture_uri(picture, _PREVIEW_QUALITY)
        tasks.append({"data": data | {key: item[key] for key in ("path", "chosen_by")}, "predictions": _guess(item)})
    write_bytes(
        interface_path, _interface(list(session.ledger.classes), table.multilabel, "$image" if plain else "$preview")
    )
    write_bytes(tasks_path, json.dumps(tasks, indent=1).encode())


def _guess(item: Json) -> list[Json]:
    if not item.get("guess"):
        return []
    choice = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": item["guess"]}}
    scores = [round(probability, 3) for name, probability in item["likely"] if name in item["guess"]]
    return [{"model_version": "augwise", **({"score": min(scores)} if scores else {}), "result": [choice]}]


def _interface(classes: Sequence[str], multilabel: bool, source: str) -> bytes:
    """The classes stand above the image. Below it, they would be off the screen."""
    view = ElementTree.Element("View")
    kind = "multiple" if multilabel else "single"
    choices = ElementTree.SubElement(
        view, "Choices", name="choice", toName="image", choice=kind, required="true", showInline="true"
    )
    for name in [*classes, NO_FINDING] if multilabel else classes:
        choice = ElementTree.SubElement(choices, "Choice", value=name.replace("$", _WIDE_DOLLAR))
        if "$" in name:
            choice.set("alias", name)  # which is what the export holds
    ElementTree.SubElement(view, "Image", name="image", value=source, zoom="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode").encode() + b"\n"
