"""Serve a session to whoever has its address on this machine, and to no other page in their browser."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, redirect, request, send_from_directory
from PIL import Image
from pydantic import ValidationError, validate_call
from waitress import create_server
from werkzeug.exceptions import HTTPException

from augwise.data.originals import Originals
from augwise.errors import AugwiseError, InputError
from augwise.labelling.background import Background
from augwise.labelling.edits import EDITS
from augwise.labelling.session import Json, Session
from augwise.labelling.views import cards_of, guesses_about, state_of
from augwise.labels.table import TableGoneError
from augwise.progress import Progress
from augwise.report.maps import map_picture
from augwise.storage.scratch import cache_home, private_folder

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8642  # a port that stays the same lets an open page carry on after a restart
_TOKEN_BYTES = 16
_OWNER_ONLY = 0o600
_THREADS = 6  # as many requests as a browser makes at once
_SMALLEST_IMAGE = 8
_LARGEST_IMAGE = 2048
_MOST_LOSSLESS_PIXELS = 512**2  # a larger PNG takes too long to write
_MOST_REQUEST_BYTES = 64 << 20  # the undo of a merge lists every row of the class
_CARDS_AT_FIRST = 120
# Stated here, since the system's own table may be wrong: some Windows programs map .js to text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_WRONG_ADDRESS = "This is not the page's whole address. Open the one that augwise label printed in its terminal."


def create_app(session: Session, originals: Originals, background: Background, token: str) -> Flask:
    return guarded_app(_routes(session, originals, background), token)


def guarded_app(routes: Blueprint, token: str) -> Flask:
    """Everything lies below /TOKEN/."""
    app = Flask(__name__, static_folder=None)
    # Another site can point its own name at this machine, but cannot make the browser send one of these.
    app.config.update(TRUSTED_HOSTS=[_LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=_MOST_REQUEST_BYTES)
    # Other users can read a browser's command line, so it is started with an address that works only once.
    app.config.update(TOKEN=token, ONE_TIME_TOKEN=secrets.token_hex())
    app.register_blueprint(routes, url_prefix=f"/{token}")

    @app.before_request
    def refuse_strangers() -> Any:
        own = request.host_url.rstrip("/")
        followed_link = request.endpoint == "label.page" and request.headers.get("Sec-Fetch-Mode") == "navigate"
        foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not followed_link
        if foreign or (request.origin or own) != own:
            abort(403, "Only augwise's own page may ask this.")
        given = request.path.split("/")[1].encode(errors="replace")
        if secrets.compare_digest(given, app.config["ONE_TIME_TOKEN"].encode()):
            app.config["ONE_TIME_TOKEN"] = secrets.token_hex()
            return redirect(f"/{token}/")
        if not secrets.compare_digest(given, token.encode()):
            abort(403, _WRONG_ADDRESS)
        return None

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(HTTPException)
    def refusal(error: HTTPException) -> Any:
        status = error.code or 500
        if request.headers.get("Sec-Fetch-Mode") == "navigate":
            return Response(error.description, status, mimetype="text/plain")
        return {"error": error.description}, status

    @app.errorhandler(AugwiseError)
    def failure(error: AugwiseError) -> tuple[Json, int]:
        """Such as a full disk, or a table that a spreadsheet holds open. The page keeps its change and tries again."""
        return {"error": str(error), "gone": isinstance(error, TableGoneError)}, 503

    return app


def page_routes(html: str, originals: Originals) -> Blueprint:
    """What every page needs: its own files, and the images."""
    routes = Blueprint("label", __name__)

    @routes.get("/")
    def page() -> Response:
        return page_file(html)

    @routes.get("/page/<name>")
    def page_file(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(Path(name).suffix) or abort(404)
        return send_from_directory(Path(__file__).with_name("page"), name, mimetype=media_type)

    @routes.get("/image")
    def image() -> Response:
        """A path is only looked up among the images, never opened, and what is sent is always encoded anew."""
        index = asked_image(originals)
        bands = request.args.getlist("band", int)
        if len(bands) not in (0, 1, 3) or not set(bands) <= set(range(originals.bands)):
            abort(400, f"Choose one band or three, from 0 to {originals.bands - 1}.")
        size = min(max(request.args.get("size", _LARGEST_IMAGE, int), _SMALLEST_IMAGE), _LARGEST_IMAGE)
        picture = originals.picture(index, size, bands, stretch=request.args.get("stretch") == "1")
        return _encoded(picture, {"Cache-Control": "private, max-age=600"})

    return routes


def asked_image(originals: Originals) -> int:
    index = originals.index_of.get(request.args.get("path", ""))
    return abort(404, "There is no such image.") if index is None else index


def _routes(session: Session, originals: Originals, background: Background) -> Blueprint:
    def restore() -> None:
        with session.current():
            session.ledger.restore()

    routes = page_routes("index.html", originals)
    others: dict[str, Callable[..., Any]] = {"skips": session.skip, "restore": restore, "write": background.write}
    others["finetune"] = background.finetune
    started = time.time()  # in every image's address, so that no earlier server's image comes from the cache

    def state() -> Json:
        return state_of(session) | {"background": background.state(), "bands": originals.bands, "started": started}

    @routes.get("/state")
    def current_state() -> Json:
        return {"state": state()}

    @routes.get("/list/<any(batch, doubted, labelled):view>")
    def listing(view: str) -> Json:
        return cards_of(session, view, request.args.get("class"), request.args.get("most", _CARDS_AT_FIRST, int))

    @routes.post(f"/<any({', '.join([*EDITS, *others])}):action>")
    def change(action: str) -> Json:
        if request.args.get("table") != session.ledger.key:
            abort(409, "This address now serves another table, so your change was not saved.")
        body = request.get_json()
        if not isinstance(body, dict):
            abort(400, "Send a JSON object.")
        try:
            if action in others:
                return {"undo": validate_call(others[action])(**body), "state": state()}
            done = session.edit(EDITS[action].model_validate(body))
        except (InputError, ValidationError) as error:
            abort(409, str(error))
        return {"undo": done.undo and done.undo.request(), "warning": done.warning, "state": state()}

    @routes.get("/map")
    def class_map() -> Response:
        index = asked_image(originals)
        with session.current():
            guesses = guesses_about(session, request.args["path"]) or abort(404, "This image has no guess, nor a map.")
        images, maps = guesses.mapped(index)
        return _encoded(map_picture(images, 0, maps.heat(0)))

    return routes


def _encoded(picture: Image.Image, headers: dict[str, str] | None = None) -> Response:
    kind = "png" if picture.width * picture.height <= _MOST_LOSSLESS_PIXELS else "jpeg"
    content = io.BytesIO()
    picture.save(content, kind, quality=95, subsampling=0, compress_level=1)
    return Response(content.getvalue(), mimetype=f"image/{kind}", headers=headers)


def token_for(table: Path, progress: Progress) -> str:
    """The secret in the page's address, without which other users of this machine could read the images.

    It is the same at every start, so that an open page carries on. It is not kept beside the table, which gets shared.
    """
    new = secrets.token_hex(_TOKEN_BYTES)
    try:
        file = private_folder("tokens") / hashlib.sha256(os.fsencode(table)).hexdigest()[:16]
        file.touch(_OWNER_ONLY)
        stored = file.read_bytes()
        if len(stored) == len(new) and stored.isalnum():
            return stored.decode()
        file.write_bytes(new.encode())
    except OSError:
        progress.notice(
            "token-not-kept",
            f"Nothing can be kept in {cache_home()}, so the page gets another address at each start. "
            "Set AUGWISE_CACHE to a folder that you can write to.",
        )
    return new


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
    server = create_server(app, sockets=[listener], threads=_THREADS, max_request_body_size=_MOST_REQUEST_BYTES)
    origin = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
    url = f"{origin}/{app.config['TOKEN']}/"
    with suppress(KeyboardInterrupt), closing(server):
        Progress().say(f"Label at {url} and stop with Ctrl-C.", "bold")  # even when quiet: nothing else gives the port
        if browse:  # a browser in the terminal would not return until it is closed
            one_time_url = f"{origin}/{app.config['ONE_TIME_TOKEN']}/"
            threading.Thread(target=webbrowser.open, args=[one_time_url], daemon=True).start()
        logging.getLogger("augwise.address").info(url)
        server.run()
    return url
