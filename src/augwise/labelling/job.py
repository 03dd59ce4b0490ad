"""Run one of augwise's verbs in another process, at low priority, so that the page stays responsive."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from augwise.errors import AugwiseError

# Windows has classes, and the others have niceness. At the very lowest, any busy program would starve it.
_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)
_SECONDS_TO_STOP = 10  # enough to finish a step and write a checkpoint


class Job:
    """The other end is `augwise.cli.background`. It stops when its input closes, so it never outlives this process."""

    def __init__(self, verb: str, arguments: Mapping[str, Any]) -> None:
        self.verb = verb
        self.said = ""  # its latest line of progress
        self._output = ""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "augwise.cli.background"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            process_group=0,  # Ctrl-C in the terminal is for the page's process, which then stops this one
        )
        with suppress(psutil.Error):
            psutil.Process(self._process.pid).nice(_PRIORITY)
        assert self._process.stdin
        print(json.dumps([verb, arguments], default=os.fspath), file=self._process.stdin, flush=True)
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_progress, self._read_output)
        ]
        for reader in self._readers:
            reader.start()

    def _read_progress(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.said = line.strip() or self.said

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            self._output = output.read()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def result(self) -> dict[str, Any]:
        """Of a job that has ended. Raises its error."""
        self.stop()
        try:
            outcome = json.loads(self._output.splitlines()[-1])
        except (IndexError, ValueError):
            raise AugwiseError(f"{self.verb} ended with status {self._process.returncode}: {self.said}") from None
        if "error" in outcome:
            raise AugwiseError(outcome["error"])
        return outcome["result"]

    def stop(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for reader in self._readers:
            reader.join(_SECONDS_TO_STOP)
