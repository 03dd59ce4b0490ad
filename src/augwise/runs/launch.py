"""`--devices N`: run a job's processes on this machine, and end all of them when one fails.

torchrun would do that too, but it turns a plain refusal into a page of tracebacks and the wrong exit status.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from augwise import errors
from augwise.device import Machine
from augwise.distributed import RENDEZVOUS
from augwise.runs.job import Request
from augwise.training.loop import deferred_signals
from augwise.views.custom import CustomOp
from augwise.views.ops import OPS

_SECONDS_TO_FOLLOW = 5.0


def launch(request: Request) -> dict[str, Any]:
    """Rank 0's result."""
    data, options = request.data, request.options
    Machine.for_training(options)  # refuses before any process starts
    own_code = request.callback or request.module is not None or any(issubclass(op, CustomOp) for op in OPS.values())
    if own_code or not isinstance(data, str | os.PathLike):
        raise errors.InputError(
            "The processes of `devices` cannot be given a callback, a module, a registered op or data in memory. "
            "Leave out `devices`, and start your script with torchrun."
        )
    arguments = options.model_dump(mode="json", exclude_unset=True)
    arguments |= {"data": os.fspath(data), "out": os.fspath(request.folder.path)}
    arguments |= {"resume": request.resume, "overwrite": request.overwrite, "quiet": request.quiet}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_text(json.dumps(arguments))
        processes = [_start(folder, rank, options.devices) for rank in range(options.devices)]
        try:
            with deferred_signals() as signals:
                _watch(processes, signals)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
        outcomes = [json.loads(file.read_text()) for file in sorted(folder.glob("outcome-*"))]
    for outcome in outcomes:
        if outcome.get("error") not in (None, "LostProcessError"):
            raise getattr(errors, outcome["error"])(outcome["message"])
    if outcomes and "result" in outcomes[0]:
        return outcomes[0]["result"]
    lost = [outcome["message"] for outcome in outcomes if "message" in outcome]
    if len(lost) == len(processes):
        raise errors.TrainingError(lost[0])  # none is gone, so it is the connection that failed
    statuses = ", ".join(str(process.returncode) for process in processes)
    raise errors.TrainingError(f"A process of this job is gone (exit statuses: {statuses}). Continue with --resume.")


def _start(folder: Path, rank: int, count: int) -> subprocess.Popen[bytes]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, RENDEZVOUS: (folder / "meeting").as_uri()}
    place["OMP_NUM_THREADS"] = max(1, torch.get_num_threads() // count)
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        place["GLOO_SOCKET_IFNAME"] = loopback
    # In a session of its own, a process learns of Ctrl-C once, through the pipe. It ends when the pipe closes.
    return subprocess.Popen(
        [sys.executable, "-m", "augwise.cli.worker", str(folder)],
        env=os.environ | {name: str(value) for name, value in place.items()},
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
