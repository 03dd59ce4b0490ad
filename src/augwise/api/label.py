from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.results import Expected
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.sources import Data, open_catalog
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError, require_within
from augwise.exploration.originals import Originals
from augwise.labelling.label_studio import write_tasks
from augwise.labelling.learner import Learner
from augwise.labelling.server import create_app, listen, serve
from augwise.labelling.session import Session
from augwise.labelling.table import LiveTable
from augwise.models.registry import Heads, ModelLike, as_encoder
from augwise.progress import Progress
from augwise.result import Result
from augwise.storage.outputs import Outputs


class LabelResult(Result):
    labels: str
    images: int
    labelled: int
    counts: dict[str, int]
    expected: Expected | None = None
    url: str | None = None
    tasks: str | None = None
    interface: str | None = None


@documented
def label(
    model: ModelLike,
    data: Data,
    labels: str | os.PathLike[str],
    *,
    classes: str | Sequence[str] = (),
    multilabel: bool = False,
    port: int | None = None,
    no_browser: bool = False,
    tasks: str | os.PathLike[str] | None = None,
    count: int = 200,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> LabelResult:
    """Serve a page on this machine for labelling the images, until Ctrl-C. It learns as you go, and chooses the next.

    Parameters
    ----------
    labels : str or path
        The CSV file that every label is saved to at once. It need not exist. Its other columns stay as they are.
    classes : str or list of str
        Classes to start with, in the order of their keys. A string lists them with commas. The page can add more.
    multilabel : bool
        An image may have several classes, or none. A table that already lists findings implies it.
    port : int, optional
        The port to listen on, or 0 for any. By default it is 8642 if that is free.
    no_browser : bool
        Only print the address.
    tasks : str or path, optional
        Serve nothing, and write the next images to this JSON file for Label Studio. The labelling interface is written
        beside it, ending in `.xml`.
    count : int
        How many images `tasks` gets.

    Returns
    -------
    LabelResult
        How many images are `labelled`, the `counts` of the classes, and the accuracy that is `expected` on the rest.

    Examples
    --------
    >>> augwise.label("runs/first", "images/", "labels.csv", tasks="tasks.json", count=20)
    """
    machine, progress = Machine.choose(device), Progress(quiet)
    require_within("port", port or 0, 0, 65535)
    require_within("count", count, 1)
    if tasks is not None:
        outputs = Outputs(model, data, labels, overwrite=overwrite)
        tasks_path = outputs.file(tasks, "--tasks", ".json")
        interface_path = outputs.file(tasks_path.with_suffix(".xml"), "--tasks", ".xml")
    choices = ReadChoices.parse(read).model_dump(exclude_none=True) | ({"task": "multilabel"} if multilabel else {})
    open_data = partial(open_catalog, data, group=group, strict=strict, read=choices)
    table = LiveTable(
        Path(labels).expanduser(), open_data, target, choices.get("task") == "multilabel", tasks is not None
    )
    names = [name for name in classes.split(",") if name.strip()] if isinstance(classes, str) else classes
    if tasks is not None and not names and not any(entry.labels for entry in table.entries.values()):
        raise InputError("Label Studio needs the classes beforehand. Name them with --classes.")
    for notice in table.notices:
        progress.notice(notice)

    # The port is claimed first, so that a busy one is refused before the images are embedded.
    with listen(port) if tasks is None else nullcontext() as listener:
        encoder = as_encoder(model, heads, size, frame, table.catalog, progress)
        images = images_for(encoder.spec, table.catalog, progress)
        embedder = Embedder.of(encoder, images, machine, progress)
        learner = Learner(images, embedder.features, NeighbourMetric.of_images(embedder), seed)
        session, originals = Session(table, learner, names), Originals(table.catalog, images)
        if listener is None:
            write_tasks(session, originals, count, tasks_path, interface_path)
            places = {"tasks": str(tasks_path), "interface": str(interface_path)}
        else:
            with session.learning():
                places = {"url": serve(create_app(session, originals), listener, browse=not no_browser)}
    return LabelResult(
        labels=table.name,
        images=len(images),
        labelled=session.labelled,
        counts=session.counts(),
        expected=session.expected,
        notices=progress.notices,
        **places,
    )
