"""From the options of `label --masks` to a page that is served until Ctrl-C."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flask import Flask

from augwise.data.catalog import Catalog
from augwise.data.loading import check_every_file
from augwise.data.originals import Originals
from augwise.data.parts import grids_of
from augwise.device import Machine
from augwise.errors import InputError
from augwise.labelling.painting.folder import MaskFolder
from augwise.labelling.painting.learner import Painter
from augwise.labelling.painting.routes import painting_routes
from augwise.labelling.server import guarded_app, listen, serve, token_for
from augwise.labels.table import LabelTable
from augwise.models.registry import ModelLike, as_encoder
from augwise.progress import Progress
from augwise.runs.own_data import stored_reading
from augwise.segmentation.features import FeatureExtractor, layout_for
from augwise.segmentation.marks import without_masks_in
from augwise.sources import Data, open_catalog
from augwise.sources.ignored import with_ignored
from augwise.storage.files import require_writable


def open_painter(
    model: ModelLike,
    data: Data,
    masks: str | os.PathLike[str],
    first: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
    seed: int,
    machine: Machine,
    progress: Progress,
) -> Painter:
    """`first` is a table of the images to begin with. `options` are those that `segment` has too."""
    like = stored_reading(model)
    open_data = partial(
        open_catalog, data, strict=options["strict"], read=options["read"], like=like, progress=progress
    )
    catalog = open_data()
    listed = []
    if first is not None:
        if not (table := Path(first).expanduser()).is_file():
            raise InputError(f"--labels {table} is no file. Beside --masks it lists the images to paint first.")
        listed = list(LabelTable.open(table, open_data, read_only=True).entries)
    progress.pass_on(catalog.notices)
    folder = _open_masks(masks, data, catalog)  # before the model, which is slow to load
    catalog = with_ignored(folder.catalog, options["ignore"], progress)
    check_every_file(catalog, progress)
    encoder = as_encoder(model, catalog=catalog, progress=progress)
    choices = encoder.spec.conversion.applied_to(catalog.choices)
    folder.catalog = replace(catalog, choices=choices, ignore=catalog.ignore or encoder.spec.ignore)
    layout = layout_for(encoder, folder.catalog, options["size"])
    return Painter(folder, FeatureExtractor.of(encoder, layout, machine, progress), listed, seed)


def _open_masks(masks: str | os.PathLike[str], data: object, catalog: Catalog) -> MaskFolder:
    """Whatever `segment` would refuse later is refused now."""
    root = Path(masks).expanduser()
    if root.is_file():
        raise InputError(f"--masks {root} is a file. Give a folder for the painted masks, which need not exist.")
    if isinstance(data, str | os.PathLike) and Path(data).expanduser().resolve().is_relative_to(root.resolve()):
        raise InputError(f"--masks {root} holds the images, which a mask could replace. Give a folder of its own.")
    if grids_of(catalog.parts):
        raise InputError(
            f"{catalog.name} is cut into tiles, and the page paints whole images. Give --read tile=none, or draw a "
            "scene's mask in a program such as QGIS."
        )
    require_writable(root, "--masks")
    if (root / "SegmentationClass").is_dir():
        root /= "SegmentationClass"
    return MaskFolder(root, without_masks_in(catalog, data, masks))


def painting_app(painter: Painter, classes: Sequence[str], command: str | None, token: str) -> Flask:
    catalog = painter.folder.catalog
    painter.folder.start_with(classes)
    originals = Originals(catalog.ids, lambda index, size: catalog.decode(index, size).pixels)
    return guarded_app(painting_routes(painter, originals, command), token)


def serve_painting(
    painter: Painter, classes: Sequence[str], command: str | None, port: int | None, browse: bool, progress: Progress
) -> str:
    """Returns the address."""
    with listen(port) as listener:
        app = painting_app(painter, classes, command, token_for(painter.folder.root.resolve(), progress))
        with painter.working():
            return serve(app, listener, browse)
