"""`--devices N`: run a job's processes on this machine, and end all of them when one fails.

torchrun would do that too, but it turns a plain refusal into a page of tracebacks and the wrong exit status.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from augwise import distributed, errors
from augwise.device import Machine
from augwise.embeddings.sharing import Value, with_helpers
from augwise.training.loop import deferred_signals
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
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((verb, arguments)))
        processes = [_start(folder, rank, count, threads[rank]) for rank in range(count)]
        try:
            with deferred_signals() as signals:
                _watch(processes, signals)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
        outcomes = [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("outcome-*"))]
    lost = [outcome for outcome in outcomes if isinstance(outcome, errors.LostProcessError)]
    for outcome in outcomes:
        if isinstance(outcome, errors.AugwiseError) and outcome not in lost:
            raise outcome
    if outcomes and outcomes[0] not in lost:
        return outcomes[0]
    if len(lost) == len(processes):
        raise errors.TrainingError(str(lost[0]))  # none is gone, so it is the connection that failed
    statuses = ", ".join(str(process.returncode) for process in processes)
    raise errors.TrainingError(f"A process of this job is gone (exit statuses: {statuses}). {distributed.GO_ON}")


def _start(folder: Path, rank: int, count: int, threads: int) -> subprocess.Popen[bytes]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "OMP_NUM_THREADS": threads}
    variables = {name: str(value) for name, value in place.items()}
    variables[distributed.RENDEZVOUS] = (folder / "meeting").as_uri()
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        variables["GLOO_SOCKET_IFNAME"] = loopback
    # In a session of its own, a process learns of Ctrl-C once, through the pipe. It ends when the pipe closes.
    return subprocess.Popen(
        [sys.executable, "-m", "augwise.cli.worker", str(folder)],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
    )


def _ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    """By a byte in its pipe, since Windows cannot send SIGINT to another process."""
    assert process.stdin is not None
    with suppress(OSError):  # it has ended already
        os.write(process.stdin.fileno(), b"\n")


def _watch(processes: list[subprocess.Popen[bytes]], signals: list[int]) -> None:
    """Until all have ended, or a little while after one has failed."""
    told = False
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        if signals and not told:
            told = True
            for process in processes:
                _ask_to_stop(process)
        time.sleep(0.05)
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(_SECONDS_TO_FOLLOW)
