"""A verb that runs behind the page, at low priority, so that the page stays responsive."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from augwise.errors import AugwiseError
from augwise.processes import VerbProcess

# Windows has classes, and the others have niceness. At the very lowest, any busy program would starve it.
_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)
_SECONDS_TO_STOP = 10  # enough to finish a step and write a checkpoint


class Job(VerbProcess):
    def __init__(self, verb: str, arguments: Mapping[str, Any]) -> None:
        super().__init__(verb, arguments, logged=True)
        with suppress(psutil.Error):
            psutil.Process(self.process.pid).nice(_PRIORITY)

    def result(self) -> dict[str, Any]:
        """Of a job that has ended. Raises its error."""
        outcome = self.outcome()
        if outcome is None:
            raise AugwiseError(f"{self.verb} ended with status {self.process.returncode}: {self.said}")
        if isinstance(outcome, AugwiseError):
            raise outcome
        return outcome.to_dict()

    def stop(self) -> None:
        self.interrupt()
        self.end(_SECONDS_TO_STOP)
