"""Call a verb in another process: for each rank of `--devices`, and behind the labelling page.

The two ends talk through the files of a private folder. A pipe would need a thread that waits on it, and on Windows
NumPy cannot be imported while one does.
"""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from augwise.errors import AugwiseError
from augwise.storage.files import write_bytes

_CALL, _STOP, _OUTCOME, _LOG = "call", "stop", "outcome", "log"
_SECONDS_BETWEEN_LOOKS = 0.05


class VerbProcess:
    """It never outlives this process. With `logged`, its progress is kept for `said`, and is not shown."""

    def __init__(
        self, verb: str, arguments: Mapping[str, Any], variables: Mapping[str, str] | None = None, logged: bool = False
    ) -> None:
        self.verb = verb
        self._temporary = tempfile.TemporaryDirectory(prefix="augwise-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        (self._folder / _CALL).write_bytes(pickle.dumps((verb, dict(arguments))))
        with (self._folder / _LOG).open("wb") as log:
            # In a session of its own, it learns of Ctrl-C once, through `interrupt`.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "augwise.cli.worker", str(self._folder), str(os.getpid())],
                env={**os.environ, **({"PYTHONIOENCODING": "utf-8"} if logged else {}), **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log if logged else None,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def said(self) -> str:
        """Its latest line of progress."""
        return (self._folder / _LOG).read_text("utf-8", "replace").strip().rpartition("\n")[2].strip()

    def interrupt(self) -> None:
        """As Ctrl-C would. Windows cannot send that to another process."""
        (self._folder / _STOP).touch()

    def end(self, seconds: float = 0) -> None:
        """Kill it, unless it ends by itself in that time."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()

    def outcome(self) -> Any:
        """The verb's result or its AugwiseError. None if it has neither."""
        file = self._folder / _OUTCOME
        return pickle.loads(file.read_bytes()) if file.exists() else None


def answer_call(folder: Path, caller: int, find_verb: Callable[[str], Callable[..., Any]]) -> int:
    """The other end of a `VerbProcess`. It returns the exit status."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    threading.Thread(target=_follow, args=(folder, caller), daemon=True).start()
    try:
        verb, arguments = pickle.loads((folder / _CALL).read_bytes())
        outcome = find_verb(verb)(**arguments)
    except AugwiseError as error:
        outcome = error
    except KeyboardInterrupt:
        return 1
    write_bytes(folder / _OUTCOME, pickle.dumps(outcome))
    return int(isinstance(outcome, AugwiseError))


def _follow(folder: Path, caller: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(caller)
        while process.status() != psutil.STATUS_ZOMBIE:
            with suppress(FileNotFoundError):
                (folder / _STOP).unlink()
                signal.raise_signal(signal.SIGINT)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back the first Ctrl-C or SIGTERM until the block has ended. A second one acts at once."""
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the caller's own handler returned, but the run is not finished
