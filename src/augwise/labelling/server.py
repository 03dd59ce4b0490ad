"""Serve a session to this machine's browser, and to no other page in it."""

from __future__ import annotations

import io
import logging
import socket
import threading
import time
import webbrowser
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from flask import Flask, Response, abort, request
from pydantic import ValidationError, validate_call
from waitress import create_server
from werkzeug.exceptions import HTTPException

from augwise.errors import AugwiseError, InputError
from augwise.exploration.originals import Originals
from augwise.labelling.session import Json, Session
from augwise.progress import Progress

# A port that stays the same lets an open page carry on after a restart.
_LOOPBACK, _USUAL_PORT = "127.0.0.1", 8642
_LARGEST_IMAGE, _MOST_LOSSLESS_PIXELS, _MOST_REQUEST_BYTES = 2048, 512**2, 64 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(session: Session, originals: Originals) -> Flask:
    app = Flask(__name__, static_folder="page")
    # Another site can point its own name at this machine, but cannot make the browser send one of these.
    app.config.update(TRUSTED_HOSTS=[_LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=_MOST_REQUEST_BYTES)
    methods: dict[str, Callable[..., Any]] = {
        "labels": session.label,
        "skips": session.skip,
        "classes": session.edit_classes,
        "arrange": session.arrange,
        "rename": session.rename,
    }
    actions = {name: validate_call(method) for name, method in methods.items()}

    started = time.time()  # in every image's address, so that no earlier server's image comes from the cache

    def state() -> Json:
        return session.state() | {"bands": originals.bands, "started": started}

    @app.before_request
    def refuse_other_origins() -> None:
        own = request.host_url.rstrip("/")
        followed_link = request.path == "/" and request.headers.get("Sec-Fetch-Mode") == "navigate"
        foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not followed_link
        if foreign or (request.origin or own) != own:
            abort(403, "Only augwise's own page may ask this.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/state")
    def current_state() -> Json:
        return {"state": state()}

    @app.get("/list/<any(batch, doubted, labelled):view>")
    def listing(view: str) -> Json:
        return session.listing(view, request.args.get("class"))

    @app.post("/<any(labels, skips, classes, arrange, rename):action>")
    def change(action: str) -> Json:
        if request.args.get("table") != session.key:
            abort(409, "This address now serves another table, so your change was not saved.")
        if not isinstance(body := request.get_json(), dict):
            abort(400, "Send a JSON object.")
        try:
            undo = actions[action](**body)
        except (InputError, ValidationError) as error:
            abort(409, str(error))
        return {"undo": undo, "state": state()}

    @app.get("/image")
    def image() -> Response:
        """A path is only looked up among the images, never opened, and what is sent is always encoded anew."""
        bands, size = request.args.getlist("band", int), request.args.get("size", _LARGEST_IMAGE, int)
        if (index := originals.index_of.get(request.args.get("path", ""))) is None:
            abort(404, "There is no such image.")
        if len(bands) not in (0, 1, 3) or not set(bands) <= set(range(originals.bands)):
            abort(400, f"Choose one band or three, from 0 to {originals.bands - 1}.")
        picture = originals.picture(index, min(max(size, 8), _LARGEST_IMAGE), bands, request.args.get("stretch") == "1")
        kind = "png" if picture.width * picture.height <= _MOST_LOSSLESS_PIXELS else "jpeg"
        picture.save(content := io.BytesIO(), kind, quality=95, subsampling=0, compress_level=1)
        return Response(content.getvalue(), mimetype=f"image/{kind}", headers={"Cache-Control": "private, max-age=600"})

    @app.errorhandler(HTTPException)
    def refusal(error: HTTPException) -> tuple[Json, int]:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(AugwiseError)
    def failure(error: AugwiseError) -> tuple[Json, int]:
        """Such as a full disk, or a table that a spreadsheet holds open. The page keeps its change and tries again."""
        return {"error": str(error)}, 503

    return app


def listen(port: int | None) -> socket.socket:
    """On loopback alone. Without a `port`, on the usual one or else any that is free."""
    try:
        return socket.create_server((_LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


def serve(app: Flask, listener: socket.socket, browse: bool) -> str:
    """Until Ctrl-C. Returns the address."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a grid of images always queues
    server = create_server(app, sockets=[listener], threads=6, max_request_body_size=_MOST_REQUEST_BYTES)
    url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
    with suppress(KeyboardInterrupt), closing(server):
        Progress().say(f"Label at {url} and stop with Ctrl-C.", "bold")  # even when quiet: nothing else gives the port
        if browse:  # a browser in the terminal would not return until it is closed
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        logging.getLogger("augwise.address").info(url)
        server.run()
    return url
