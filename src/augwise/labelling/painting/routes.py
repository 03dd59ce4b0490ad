"""What the page for painting may ask of its server."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from flask import Blueprint, abort, request
from PIL import ImageColor
from pydantic import ValidationError, validate_call

from augwise.data.originals import Originals
from augwise.errors import AugwiseError, InputError
from augwise.labelling.painting.edits import EDITS, as_png
from augwise.labelling.painting.learner import Painter
from augwise.labelling.server import asked_image, page_routes
from augwise.segmentation.masks import UNMARKED

Json = dict[str, Any]
_MOST_LISTED = 200
# A class that is black in its files would not show on a dark image.
_DARKEST = 48
_FOR_BLACK = "#7048e8"


def painting_routes(painter: Painter, originals: Originals, command: str | None) -> Blueprint:
    """`command` is the call of `segment` that follows."""
    routes = page_routes("paint.html", originals)
    folder = painter.folder
    key = hashlib.sha256(os.fsencode(folder.root.resolve())).hexdigest()[:16]
    started = time.time()

    @contextmanager
    def current() -> Iterator[None]:
        with folder.lock:
            try:
                folder.refresh()
            except InputError as error:  # no fault of the request, which the page keeps and sends again
                raise AugwiseError(str(error)) from None
            yield

    def colours() -> list[str]:
        return [_FOR_BLACK if max(ImageColor.getrgb(each)) < _DARKEST else each for each in folder.legend.colours]

    def state() -> Json:
        return {
            "table": key,
            "file": str(folder.root),
            "name": folder.catalog.name,
            "images": len(originals),
            "classes": [
                {"name": name, "colour": own} for name, own in zip(folder.legend.names, colours(), strict=True)
            ],
            "marked": folder.latest_first()[:_MOST_LISTED],
            "marked_count": len(folder.files),
            "revision": folder.revision,
            "waiting": painter.waiting,
            "failures": list(painter.failures.values()),
            "command": command,
            "started": started,
        }

    def asked_path() -> str:
        asked_image(originals)
        return request.args["path"]

    @routes.get("/state")
    def current_state() -> Json:
        with current():
            return {"state": state()}

    @routes.get("/marks")
    def marks() -> Json:
        """`obstacle` says why the image cannot be painted on."""
        path = asked_path()
        found: Json = {"width": 1, "height": 1}
        with current():
            try:
                found["height"], found["width"] = folder.shape_of(path)
                mask = folder.mask(path)
                found |= {"png": as_png(mask, colours()), "share": float(np.mean(mask != UNMARKED))}
                folder.require_paintable(path)
            except InputError as error:
                found["obstacle"] = str(error)
            return found | {"revision": folder.revision}

    @routes.get("/prediction")
    def prediction() -> Json:
        try:
            found = painter.predict(asked_path())
        except InputError:  # `marks` says why
            return {}
        with folder.lock:
            if found is None or found[1] != folder.legend.names:
                return {}
            mask, classes = found
            counts = np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)]
            return {"png": as_png(mask, colours()), "classes": classes, "shares": (counts / counts.sum()).tolist()}

    @routes.get("/next")
    def next_image() -> Json:
        path, doubted = painter.choose(request.args.getlist("shown")) or (None, False)
        return {"path": path, "doubted": doubted}

    @routes.get("/find")
    def find() -> Json:
        """The shortest path that holds the text."""
        text = request.args.get("text", "").casefold()
        return {"path": min((path for path in folder.catalog.ids if text in path.casefold()), key=len, default=None)}

    @routes.post(f"/<any({', '.join(EDITS)}, classes):action>")
    def change(action: str) -> Json:
        if request.args.get("table") != key:
            abort(409, "This address now serves another folder, so your change was not saved.")
        body = request.get_json()
        if not isinstance(body, dict):
            abort(400, "Send a JSON object.")
        with current():
            try:
                if action == "classes":
                    return {"undo": validate_call(folder.add_class)(**body), "state": state()}
                return EDITS[action].model_validate(body).apply(folder) | {"state": state()}
            except (InputError, ValidationError) as error:
                abort(409, str(error))

    return routes
