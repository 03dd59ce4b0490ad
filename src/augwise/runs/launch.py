"""`--devices N`: run a job's processes on this machine, and end all of them when one fails.

torchrun would do that too, but it turns a plain refusal into a page of tracebacks and the wrong exit status.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from augwise import distributed, errors
from augwise.device import Machine
from augwise.embeddings.extraction import Value, with_helpers
from augwise.processes import VerbProcess, deferred_signals
from augwise.views.custom import CustomOp
from augwise.views.ops import OPS

_SECONDS_TO_FOLLOW = 5.0
# The arguments that may be objects which only the caller's process can make.
_FILES_ONLY = ("data", "model", "from_", "fit", "init", "callback")


def share_embedding(verb: Callable[..., Value], arguments: Mapping[str, Any]) -> Value:
    """Call a verb whose `devices` is not 1. Rank 0 runs it as if it were alone, and the others embed for it."""
    devices = arguments["devices"]
    errors.require_within("devices", devices, 1)
    machine = Machine.for_job(arguments["device"], devices)
    if not distributed.launched():
        # Rank 0 keeps every core, for the steps that it takes alone.
        return launch(verb.__name__, arguments, devices, threads_of_rank0=torch.get_num_threads())
    alone = {**arguments, "devices": 1}
    if machine.accelerated:
        alone["device"] = str(machine.device)
    with machine.joined():
        return with_helpers(lambda: verb(**alone), machine)


def launch(verb: str, arguments: Mapping[str, Any], count: int, threads_of_rank0: int | None = None) -> Any:
    """Call the verb in `count` processes. It gives rank 0's result."""
    in_memory = [name for name in _FILES_ONLY if not isinstance(arguments.get(name), str | os.PathLike | None)]
    if in_memory or any(issubclass(op, CustomOp) for op in OPS.values()):
        raise errors.InputError(
            "The processes of `devices` cannot be given a callback, a module, a registered op or data in memory. "
            "Start your script with torchrun instead."
        )
    threads = [max(1, torch.get_num_threads() // count)] * count
    threads[0] = threads_of_rank0 or threads[0]
    with tempfile.TemporaryDirectory() as meeting:
        places = [_place(Path(meeting), rank, count, threads[rank]) for rank in range(count)]
        processes = [VerbProcess(verb, arguments, place) for place in places]
        try:
            with deferred_signals() as signals:
                _watch(processes, signals)
        finally:
            for process in processes:
                process.end()
    outcomes = [outcome for process in processes if (outcome := process.outcome()) is not None]
    lost = [outcome for outcome in outcomes if isinstance(outcome, errors.LostProcessError)]
    for outcome in outcomes:
        if isinstance(outcome, errors.AugwiseError) and outcome not in lost:
            raise outcome
    if outcomes and outcomes[0] not in lost:
        return outcomes[0]
    if len(lost) == len(processes):
        raise errors.TrainingError(str(lost[0]))  # none is gone, so it is the connection that failed
    statuses = ", ".join(str(each.process.returncode) for each in processes)
    raise errors.TrainingError(f"A process of this job is gone (exit statuses: {statuses}). {distributed.GO_ON}")


def _place(meeting: Path, rank: int, count: int, threads: int) -> dict[str, str]:
    """The environment variables that torchrun would set."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "OMP_NUM_THREADS": threads}
    variables = {name: str(value) for name, value in place.items()}
    variables[distributed.RENDEZVOUS] = (meeting / "meeting").as_uri()
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        variables["GLOO_SOCKET_IFNAME"] = loopback
    return variables


def _watch(processes: list[VerbProcess], signals: list[int]) -> None:
    """Until all have ended, or a little while after one has failed."""
    told = False
    while None in (statuses := [each.process.poll() for each in processes]) and not any(statuses):
        if signals and not told:
            told = True
            for process in processes:
                process.interrupt()
        time.sleep(0.05)
    for process in processes:
        process.end(_SECONDS_TO_FOLLOW)
