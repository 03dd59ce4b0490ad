"""What the benchmarks share: a trainer, interleaved timing, and results saved as they come."""

import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from augwise.device import Machine
from augwise.progress import Progress
from augwise.runs.init_weights import prepare
from augwise.training.options import Options
from augwise.training.trainer import Trainer


def hardware():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = name[1] if name else platform.processor()
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}); {Machine.choose()}; torch {torch.__version__}"


def build_trainer(catalog, **options):
    """As `augwise.train` sets one up, without the run folder."""
    options, progress = Options(**{"policy": "standard"} | options), Progress(quiet=True)
    machine = Machine.for_training(options)
    return Trainer(*prepare(catalog, options, machine, progress), machine)


def rate(work, seconds):
    """Items a second. `work` returns how many it did."""
    done, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        done += work()
    return done / (time.perf_counter() - started)


def interleaved(contenders, rounds):
    """Each contender's measurements. Taking turns spreads any drift of the machine over all of them."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def show(title, results, digits=0):
    """Prints each median with its range, and returns the medians."""
    print(f"\n{title}")
    medians = {name: statistics.median(values) for name, values in results.items()}
    for name, values in results.items():
        print(f"  {name:<48}{medians[name]:>9,.{digits}f}  ({min(values):,.{digits}f} to {max(values):,.{digits}f})")
    return medians


def remembered(path, compute):
    """The JSON in `path`, computed first if it is not there, so that a stopped benchmark goes on."""
    if not path.exists():
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def own_memory(pid):
    """A process's bytes of memory other than mapped files, on Linux."""
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measured_command(*arguments):
    """Its JSON, its seconds, and the sampled peak of its own memory."""
    command, started = [sys.executable, "-m", "augwise", *map(str, arguments), "--json", "--quiet"], time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process, peak = subprocess.Popen(command, stdout=output), 0
        while process.poll() is None:
            peak = max(peak, own_memory(process.pid))
            time.sleep(0.02)
        output.seek(0)
        return json.load(output), time.perf_counter() - started, peak
