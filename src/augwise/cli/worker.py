"""One process of a job that `--devices` started. It finds the job in a folder, and leaves its outcome there."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import augwise
from augwise.storage.files import write_bytes


def _follow_the_launcher() -> None:
    """A byte in the pipe stands for Ctrl-C, and its end means that the launcher is gone."""
    while os.read(sys.stdin.fileno(), 1):
        signal.raise_signal(signal.SIGINT)
    os._exit(1)


def main(folder: Path) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    threading.Thread(target=_follow_the_launcher, daemon=True).start()
    try:
        verb, arguments = pickle.loads((folder / "job").read_bytes())
        outcome = getattr(augwise, verb)(**arguments)
    except augwise.AugwiseError as error:
        outcome = error
    except KeyboardInterrupt:
        return 1
    write_bytes(folder / f"outcome-{os.environ['RANK']}", pickle.dumps(outcome))
    return int(isinstance(outcome, augwise.AugwiseError))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
