from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from augwise.adaptation import pretrained
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.results import Expected, ExpectedNumbers
from augwise.data.catalog import Catalog
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.loading import check_every_file
from augwise.data.originals import Originals
from augwise.data.scale import Scale
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.errors import InputError, listing, require_within
from augwise.labelling.adapting import Adapting, finished_run
from augwise.labelling.background import Background
from augwise.labelling.edits import Notes
from augwise.labelling.label_studio import write_tasks
from augwise.labelling.learner import GrowingEmbeddings, Learner
from augwise.labelling.ledger import Ledger
from augwise.labelling.ordered import opened_for
from augwise.labelling.painting.folder import MaskFolder
from augwise.labelling.painting.serving import open_painter, serve_painting
from augwise.labelling.server import create_app, listen, serve, token_for
from augwise.labelling.session import Session
from augwise.labelling.writing import Writing, command_line
from augwise.labels import predictions
from augwise.labels.companion import Companion
from augwise.labels.numbers import AUTO, Asked
from augwise.labels.table import LabelTable
from augwise.models.registry import Heads, ModelLike, as_encoder, encoder_file, model_name
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.own_data import stored_reading, task_for
from augwise.sources import Data, open_catalog
from augwise.sources.ignored import IgnoreOption, as_typed, with_ignored
from augwise.sources.whole_groups import as_whole_groups
from augwise.storage.files import require_writable
from augwise.storage.outputs import Outputs

_DEFAULT_TABLE = "labels.csv"


class LabelResult(Result):
    labels: str  # the table, or the folder of masks
    model: str
    images: int
    labelled: int
    counts: dict[str, int]
    expected: Expected | ExpectedNumbers | None = None
    expected_on: int | None = None  # the images that `expected` is from: a random sample, until all are embedded
    written: list[str] = []  # noqa: RUF012 (pydantic copies it)
    written_expected: Expected | ExpectedNumbers | None = None
    command: str | None = None
    url: str | None = None
    tasks: str | None = None
    interface: str | None = None


@documented
def label(
    model: ModelLike | Data | None = None,
    data: Data | None = None,
    labels: str | os.PathLike[str] | None = None,
    *,
    masks: str | os.PathLike[str] | None = None,
    classes: str | Sequence[str] = (),
    task: str = "auto",
    multilabel: bool = False,
    whole_groups: bool = False,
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
    ignore: IgnoreOption = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> LabelResult:
    """Serve a page on this machine for labelling the images, until Ctrl-C. It learns as you go, and chooses the next.

    Parameters
    ----------
    model : str, path or nn.Module, optional
        Leave it out, as in `label("images/")`, to use a finished run of these images in `runs/adapted`, or else to
        start from the default model and adapt it in the background.
    labels : str or path, optional
        The CSV file that every label is saved to at once, by default `labels.csv`. It need not exist.
    masks : str or path, optional
        Paint masks for `segment` into this folder, in place of giving labels. It need not exist, and may hold masks.
        Without `model`, the default one is used as it is. The images that `labels` lists come first.
    classes : str or list of str
        Classes to start with, in the order of their keys. A string lists them with commas. The page can add more.
        Grades go from the lowest up.
    multilabel : bool
        An image may have several classes, or none. A table that already lists findings implies it.
    whole_groups : bool
        Show each patient, clip or volume as a sheet of its images, and ask for one label of it.
    fit : str or path, optional
        A saved classifier to start from. It guesses from the first image on, and your labels update it.
    out : str or path, optional
        The folder for the adapted model, the predictions and the ONNX file. By default it is that of `labels`.
    minutes : float, optional
        About how long to adapt for if there is no `model`, and to fine-tune for. The defaults are those verbs'.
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
        How many images are `labelled`, the `counts` of the classes, and the accuracy that is `expected` on the rest, of
        the page's quick draft. `written` names the files from the page's button, and `written_expected` is of the
        classifier among them. `model` is that classifier's, or else the one that was in use at the end. `command` is
        the call of `predict` that the button stands for, or with `masks` that of `segment`.

    Examples
    --------
    >>> augwise.label("runs/first", "images/", "labels.csv", tasks="tasks.json", count=20)
    """
    given_model, data = _model_and_data(model, data)
    machine = Machine.choose(device)
    progress = Progress(quiet)
    require_within("port", port or 0, 0, 65535)
    require_within("count", count, 1)
    names = [name for name in classes.split(",") if name.strip()] if isinstance(classes, str) else classes
    if masks is not None:
        for_labels: dict[str, object] = {"multilabel": multilabel, "fit": fit, "out": out, "minutes": minutes}
        for_labels |= {"tasks": tasks, "heads": heads, "frame": frame, "target": target, "group": group}
        for_labels |= {"task": task != AUTO}
        if given := [f"--{name}" for name, value in for_labels.items() if value]:
            raise InputError(f"Painting masks has no use for {listing(given)}. Leave that out, or --masks.")
        shared = {"size": size, "strict": strict, "read": str(ReadChoices.parse(read)), "ignore": as_typed(ignore)}
        model = pretrained.DEFAULT_MODEL if given_model is None else given_model
        painter = open_painter(model, data, masks, labels, shared, seed, machine, progress)
        command = None
        if _is_path(model) and _is_path(data):
            command = command_line(["segment", str(model), str(data)], {"masks": masks, **shared, "out": "areas.csv"})
        url = serve_painting(painter, names, command, port, not no_browser, progress)
        return _painted(painter.folder, progress, model=model_name(model), command=command, url=url)
    if minutes is not None and (fit is not None or minutes <= 0):
        raise InputError("--minutes is for adapting and fine-tuning. Give a number above 0, and no --fit.")
    if whole_groups and fit is not None:
        raise InputError("A saved classifier cannot guide the labelling of whole groups. Leave out --fit.")
    table_path = Path(labels or _DEFAULT_TABLE).expanduser()
    folder = Path(out).expanduser() if out else table_path.parent
    if tasks is not None:
        outputs = Outputs(given_model, data, table_path, fit, overwrite=overwrite)
        tasks_path = outputs.file(tasks, "--tasks", ".json")
        interface_path = outputs.file(tasks_path.with_suffix(".xml"), "--tasks", ".xml")
    elif out:
        require_writable(folder, "--out")

    choices = ReadChoices.parse(read).model_dump(exclude_none=True)
    encoding = {"size": size, "frame": frame}
    notes = Notes.model_validate(Companion.of(table_path).notes)
    own_run = str(folder / notes.run) if notes.adapted and encoder_file(folder / notes.run) else None
    shipped = None
    if fit is not None:
        if given_model is None:  # nothing is adapted, since a classifier fits only the model that it was made with
            given_model = pretrained.DEFAULT_MODEL
        shipped = ImageClassifier.load(given_model, fit, heads, size, frame, progress)
    elif given_model is None and own_run is None and isinstance(data, str | os.PathLike):
        given_model = finished_run(folder, data, encoding | {"read": choices})
        if given_model is not None:
            progress.notice("uses-finished-run", f"{given_model} was adapted to these images, and is used as it is.")
    default_model = own_run if own_run and notes.uses_adapted else pretrained.DEFAULT_MODEL
    first_model = default_model if given_model is None else given_model
    first_name = model_name(first_model)

    asked = task_for(notes.task if task == AUTO and notes.task and fit is None else task, fit)
    if asked and asked.is_ordered and multilabel:
        raise InputError(f"An image has one {asked.kind}. Leave out --multilabel.")
    if multilabel or (shipped and shipped.multilabel) or (asked and asked.kind == "findings"):
        choices["task"] = "multilabel"
    reading: dict[str, Any] = {"group": group, "strict": strict, "read": choices}
    like = stored_reading(given_model, fit)

    def open_data(*options: Any, **named_options: Any) -> Catalog:
        named_options = reading | named_options | ({"group": group} if whole_groups else {})
        catalog = open_catalog(data, *options, **named_options, like=like, progress=progress)
        catalog = with_ignored(catalog, ignore, Progress(quiet=True), like if shipped else None)
        return as_whole_groups(catalog) if whole_groups else catalog

    def open_table(read_as: Asked | None) -> LabelTable:
        several = choices.get("task") == "multilabel"
        return LabelTable.open(table_path, partial(open_data, task=read_as), target, several, tasks is not None)

    if asked and asked.kind == AUTO and not (names or notes.roster.root) and table_path.exists():
        first = open_table(asked)
        asked = Asked("number") if first.catalog.scale and first.entries else asked
    table, asked, names = opened_for(asked, open_table, names)
    catalog = replace(table.catalog, scale=Scale()) if asked else table.catalog  # so that the model measures
    if catalog.parts and catalog.choices.tile:
        choices["tile"] = catalog.choices.tile  # adapting does not see the table, which may have settled it
    if shipped and table.multilabel and not shipped.multilabel:
        raise InputError(f"{fit} gives each image one class, and cannot learn findings. Leave out --fit.")
    saved_classes = list(asked.saved.grades or ()) if asked and asked.saved else shipped.classes if shipped else ()
    ledger = Ledger(table, names, saved_classes)
    ledger.notes.task = asked.kind if asked else None
    if tasks is not None and ledger.notes.task == "number":
        raise InputError(
            "Numbers cannot be asked for in Label Studio. Use the page, or fill in augwise suggest's table."
        )
    _note_images(ledger, data, table_is_named=labels is not None)
    if tasks is not None and not ledger.classes:
        raise InputError("Label Studio needs the classes beforehand. Name them with --classes.")
    progress.pass_on([*catalog.notices, *table.notices])
    session = Session(ledger, Learner(catalog, seed), asked)

    def open_model(name: str) -> GrowingEmbeddings:
        if shipped:
            return GrowingEmbeddings(shipped, catalog, machine)
        encoder = as_encoder(name if given_model is None else given_model, heads, size, frame, catalog, progress)
        return GrowingEmbeddings(encoder, catalog, machine, frame)

    if tasks is not None:
        embeddings = open_model(first_name)
        embeddings.add(session.learner.order, progress)
        session.use(embeddings.embedded, embeddings.unreadable)
        write_tasks(session, _originals(embeddings.catalog), count, tasks_path, interface_path)
        return _result(session, progress, model=first_name, tasks=str(tasks_path), interface=str(interface_path))

    writing = adapting = None
    options: dict[str, Any]
    if isinstance(data, str | os.PathLike) and _is_path(first_model):  # another process can open them
        column = None if table.column == predictions.GIVEN else table.column
        options = {"labels": table_path, "target": column, "fit": fit, "update": fit is not None, "device": device}
        options |= reading | {"read": str(ReadChoices.parse(choices)) or None, "ignore": as_typed(ignore)}
        writing = Writing(os.fspath(data), options, encoding | {"heads": heads}, folder, overwrite, minutes)
        if task != AUTO or (asked and not shipped):
            writing.task = lambda: str(session.task or task)
        writing.check(first_name)
    if given_model is None and _is_path(data):
        options = {"data": data, "minutes": minutes, "seed": seed, "device": device}
        options |= encoding | _without_labels(data, reading)
        adapting = Adapting(pretrained.DEFAULT_MODEL, folder, options, own_run)
    elif given_model is None:
        progress.notice(
            "not-adapted",
            "Images in memory are not adapted to in the background. Call augwise.adapt, and give its run.",
        )

    # The port is claimed first, so that a busy one is refused before the model is loaded.
    with listen(port) as listener:
        background = Background(session, first_name, open_model, progress, writing, adapting)
        check_every_file(background.catalog, progress)
        app = create_app(session, _originals(background.catalog), background, token_for(table.path, progress))
        with ledger.serving(progress), background.working(), session.learning():
            url = serve(app, listener, browse=not no_browser)
    outcome: dict[str, Any] = {"model": background.model, "command": writing and writing.command(background.model)}
    if writing and (written := writing.latest):
        outcome = {"model": written.model, "written": written.files, "written_expected": written.expected}
    return _result(session, progress, url=url, **outcome)


def _model_and_data(model: Any, data: Data | None) -> tuple[ModelLike | None, Data]:
    """One argument alone is the data."""
    if data is not None:
        return model, data
    if model is None or (_is_path(model) and (encoder_file(model) or str(model).startswith(("hf:", "timm:")))):
        raise InputError("Give the images to label: augwise label DATA, or augwise label MODEL DATA.")
    return None, model


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _note_images(ledger: Ledger, data: Data, table_is_named: bool) -> None:
    """Two folders may both hold a 001.jpg, and the table that nobody named must not mix their labels."""
    if not isinstance(data, str | os.PathLike):
        return
    path = Path(data).expanduser().resolve()
    home = ledger.table.path.parent
    own = path.relative_to(home).as_posix() if path.is_relative_to(home) else path.as_posix()
    if not table_is_named and ledger.notes.data not in (None, own):
        raise InputError(
            f"{ledger.table.name} holds the labels of {ledger.notes.data}. Name another table with --labels, "
            "or name this one if the images have only moved."
        )
    ledger.notes.data = own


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


def _painted(folder: MaskFolder, progress: Progress, **outcome: Any) -> LabelResult:
    return LabelResult(
        labels=str(folder.root),
        images=len(folder.catalog.ids),
        labelled=len(folder.files),
        counts={},
        notices=progress.notices,
        **outcome,
    )


def _result(session: Session, progress: Progress, **outcome: Any) -> LabelResult:
    guesses = session.guesses
    return LabelResult(
        labels=session.ledger.table.name,
        images=session.images,
        labelled=len(session.labelled()),
        counts=session.counts(),
        expected=guesses.expected if guesses else None,
        expected_on=len(guesses.embedded) if guesses and guesses.expected else None,
        notices=progress.notices,
        **outcome,
    )
