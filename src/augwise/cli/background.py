"""One verb that the labelling page runs in the background. It reads its call, and prints its outcome."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from contextlib import redirect_stdout, suppress

import augwise


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    verb, arguments = json.loads(sys.stdin.readline())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    outcome: dict[str, object]
    try:
        with redirect_stdout(sys.stderr):
            outcome = {"result": getattr(augwise, verb)(**arguments).to_dict()}
    except augwise.AugwiseError as error:
        outcome = {"error": str(error)}
    print(json.dumps(outcome))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
