from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from augwise.adaptation import pretrained
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.results import Expected
from augwise.data.catalog import Catalog
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.loading import check_every_file
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.errors import InputError, require_within
from augwise.exploration.originals import Originals
from augwise.labelling.access import token_for
from augwise.labelling.background import Adapting, Background, Verbs
from augwise.labelling.embedding import GrowingEmbeddings
from augwise.labelling.label_studio import write_tasks
from augwise.labelling.learner import Learner
from augwise.labelling.server import create_app, listen, serve
from augwise.labelling.session import Session
from augwise.labels import predictions
from augwise.labels.table import LabelTable
from augwise.models.registry import Heads, ModelLike, as_encoder, encoder_file, model_name
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.own_data import stored_reading
from augwise.sources import Data, open_catalog
from augwise.storage.files import require_writable
from augwise.storage.outputs import Outputs

_DEFAULT_TABLE = "labels.csv"
_RUN = "runs/adapted"


class LabelResult(Result):
    labels: str
    model: str
    images: int
    labelled: int
    counts: dict[str, int]
    expected: Expected | None = None
    expected_on: int | None = None  # the images that `expected` is from: a random sample, until all are embedded
    written: list[str]
    url: str | None = None
    tasks: str | None = None
    interface: str | None = None


@documented
def label(
    model: ModelLike | Data | None = None,
    data: Data | None = None,
    labels: str | os.PathLike[str] | None = None,
    *,
    classes: str | Sequence[str] = (),
    multilabel: bool = False,
    fit: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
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
    model : str, path or nn.Module, optional
        Leave it out, as in `label("images/")`, to start from the default model and adapt it in the background.
    labels : str or path, optional
        The CSV file that every label is saved to at once, by default `labels.csv`. It need not exist.
    classes : str or list of str
        Classes to start with, in the order of their keys. A string lists them with commas. The page can add more.
    multilabel : bool
        An image may have several classes, or none. A table that already lists findings implies it.
    fit : str or path, optional
        A saved classifier to start from. It guesses from the first image on, and your labels update it.
    out : str or path, optional
        The folder for the adapted model, the predictions and the ONNX file. By default it is that of `labels`.
    minutes : float, optional
        About how long to adapt for, if there is no `model`. The default is that of `adapt`.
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
        `model` is the one that was in use at the end, and `written` names the files from the page's button.

    Examples
    --------
    >>> augwise.label("runs/first", "images/", "labels.csv", tasks="tasks.json", count=20)
    """
    given_model, data = _model_and_data(model, data)
    machine = Machine.choose(device)
    progress = Progress(quiet)
    require_within("port", port or 0, 0, 65535)
    require_within("count", count, 1)
    if minutes is not None and (given_model is not None or fit is not None or minutes <= 0):
        raise InputError("--minutes is for adapting the default model. Give a number above 0, and no MODEL or --fit.")
    table_path = Path(labels or _DEFAULT_TABLE).expanduser()
    folder = Path(out).expanduser() if out else table_path.parent
    if tasks is not None:
        outputs = Outputs(given_model, data, table_path, fit, overwrite=overwrite)
        tasks_path = outputs.file(tasks, "--tasks", ".json")
        interface_path = outputs.file(tasks_path.with_suffix(".xml"), "--tasks", ".xml")
    elif out:
        require_writable(folder, "--out")

    shipped = None
    if fit is not None:
        if given_model is None:  # nothing is adapted, since a classifier fits only the model that it was made with
            given_model = pretrained.DEFAULT_MODEL
        shipped = ImageClassifier.load(given_model, fit, heads, size, frame, progress)
    choices = ReadChoices.parse(read).model_dump(exclude_none=True)
    if multilabel or (shipped and shipped.multilabel):
        choices["task"] = "multilabel"
    reading: dict[str, Any] = {"group": group, "strict": strict, "read": choices}
    open_data = partial(open_catalog, data, **reading, like=stored_reading(given_model, fit), progress=progress)
    table = LabelTable.open(table_path, open_data, target, choices.get("task") == "multilabel", tasks is not None)
    catalog = table.catalog
    if catalog.tiles and catalog.choices.tile:
        choices["tile"] = catalog.choices.tile  # adapting does not see the table, which may have settled it
    names = [name for name in classes.split(",") if name.strip()] if isinstance(classes, str) else classes
    session = Session(table, Learner(catalog, seed), names, shipped.classes if shipped else ())
    if shipped and table.multilabel and not shipped.multilabel:
        raise InputError(f"{fit} gives each image one class, and cannot learn findings. Leave out --fit.")
    _note_images(session, data, table_is_named=labels is not None)
    if tasks is not None and not session.classes:
        raise InputError("Label Studio needs the classes beforehand. Name them with --classes.")
    for notice in (*catalog.notices, *table.notices):
        progress.notice(notice)

    run = folder / _RUN
    session.notes.adapted &= encoder_file(run) is not None
    if given_model is not None:
        first_model = given_model
    elif session.notes.adapted and session.notes.uses_adapted:
        first_model = str(run)
    else:
        first_model = pretrained.DEFAULT_MODEL

    def open_model(name: str) -> GrowingEmbeddings:
        if shipped:
            return GrowingEmbeddings(shipped, catalog, machine)
        encoder = as_encoder(name if given_model is None else given_model, heads, size, frame, catalog, progress)
        return GrowingEmbeddings(encoder, catalog, machine)

    if tasks is not None:
        embeddings = open_model(model_name(first_model))
        embeddings.add(session.learner.order, progress)
        session.use(embeddings.embedded, embeddings.unreadable)
        write_tasks(session, _originals(embeddings.catalog), count, tasks_path, interface_path)
        files = {"tasks": str(tasks_path), "interface": str(interface_path)}
        return _result(session, model_name(first_model), progress, [], **files)

    verbs = adapting = None
    encoding = {"size": size, "frame": frame}
    if _is_path(data) and _is_path(first_model):  # another process can open them
        column = None if table.column == predictions.GIVEN else table.column
        predicting = {"data": data, "labels": table_path, "target": column, "device": device, **reading}
        if fit is not None:
            predicting |= {"fit": fit, "update": True}
        verbs = Verbs(predicting | encoding | {"heads": heads}, encoding | {"heads": heads}, folder, overwrite)
    if given_model is None and _is_path(data):
        options = {"data": data, "from_": pretrained.DEFAULT_MODEL, "minutes": minutes, "seed": seed, "device": device}
        adapting = Adapting(pretrained.DEFAULT_MODEL, str(run), options | encoding | _without_labels(data, reading))
    elif given_model is None:
        progress.notice("Images in memory are not adapted to in the background. Call augwise.adapt, and give its run.")

    # The port is claimed first, so that a busy one is refused before the model is loaded.
    with listen(port) as listener:
        background = Background(session, model_name(first_model), open_model, progress, verbs, adapting)
        check_every_file(background.catalog, progress)
        app = create_app(session, _originals(background.catalog), background, token_for(table.path, progress))
        with background.working(), session.learning():
            url = serve(app, listener, browse=not no_browser)
    if session.restore():
        progress.notice(f"{table.name} was gone, so all of its rows are saved there again.")
    return _result(session, background.model, progress, background.written, url=url)


def _model_and_data(model: Any, data: Data | None) -> tuple[ModelLike | None, Data]:
    """One argument alone is the data."""
    if data is not None:
        return model, data
    if model is None or (_is_path(model) and (encoder_file(model) or str(model).startswith(("hf:", "timm:")))):
        raise InputError("Give the images to label: augwise label DATA, or augwise label MODEL DATA.")
    return None, model


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _note_images(session: Session, data: Data, table_is_named: bool) -> None:
    """Two folders may both hold a 001.jpg, and the table that nobody named must not mix their labels."""
    if not isinstance(data, str | os.PathLike):
        return
    path = Path(data).expanduser().resolve()
    home = session.table.path.parent
    own = path.relative_to(home).as_posix() if path.is_relative_to(home) else path.as_posix()
    if not table_is_named and session.notes.data not in (None, own):
        raise InputError(
            f"{session.table.name} holds the labels of {session.notes.data}. Name another table with --labels, "
            "or name this one if the images have only moved."
        )
    session.notes.data = own


def _without_labels(data: Data, reading: Mapping[str, Any]) -> dict[str, Any]:
    """How `adapt` reads the images. The table changes under it, and labels that it saw would sway the comparison."""
    choices = {key: value for key, value in reading["read"].items() if key != "task"}
    options = {**reading, "labels": "none", "read": choices}
    if options["group"] is not None:
        try:
            open_catalog(data, **options)
        except InputError:  # the group is a column of the table
            options["group"] = None
    return options


def _originals(catalog: Catalog) -> Originals:
    return Originals(catalog.ids, lambda index, size: catalog.decode(index, size).pixels)


def _result(session: Session, model: str, progress: Progress, written: list[str], **places: Any) -> LabelResult:
    return LabelResult(
        labels=session.table.name,
        model=model,
        images=session.images,
        labelled=len(session.labelled()),
        counts=session.counts(),
        expected=session.expected,
        expected_on=len(session.guesses.embedded) if session.guesses and session.expected else None,
        written=written,
        notices=progress.notices,
        **places,
    )
