"""How long `augwise label` takes to show its first image on a new folder, and then each next one.

    python benchmarks/first_image.py DATA [--images 5000 100000] [--model MODEL]

DATA is a folder of class folders. Its files are repeated until the new folder has enough. Every run has an
empty cache, but the model must be downloaded already. A label is given each second, while the embedding goes on.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import numpy as np

from augwise.sources import open_catalog

LABELS = 40
SECONDS_PER_LABEL = 1


def fill(folder, data, count):
    """Each file's name ends in its class."""
    folder.mkdir()
    paths = np.random.default_rng(0).permutation(open_catalog(data).ids)
    copies = {}
    for number, path in zip(range(count), itertools.cycle(paths)):
        file = data / path
        new = folder / f"{number}-{file.parent.name}{file.suffix}"
        if path in copies:
            new.hardlink_to(copies[path])  # far quicker to make and to delete than a copy
        else:
            copies[path] = shutil.copyfile(file, new)


def show_next(url, state):
    item = state["queue"][0]
    urlopen(f"{url}image?{urlencode({'path': item['path'], 'size': 1200})}").read()
    return item


def give_label(url, state, item):
    change = item | {"labels": [Path(item["path"]).stem.partition("-")[2]], "was": None}
    body = json.dumps({"changes": [change]}).encode()
    request = Request(f"{url}labels?table={state['table']}", body, {"Content-Type": "application/json"})
    return json.load(urlopen(request))["state"]


def measure(model, home):
    command = [sys.executable, "-m", "augwise", "label", *model, "images", "--port", "0", "--no-browser", "--quiet"]
    environment = os.environ | {"AUGWISE_CACHE": str(home / "cache")}
    started = time.monotonic()
    with subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            state = json.load(urlopen(f"{url}state"))["state"]
            item = show_next(url, state)
            first = time.monotonic() - started
            waits = []
            for _ in range(LABELS):
                time.sleep(SECONDS_PER_LABEL)
                pressed = time.monotonic()
                state = give_label(url, state, item)
                item = show_next(url, state)
                waits.append(time.monotonic() - pressed)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    print(
        f"{state['images']:,} images: the first after {first:.1f} s. Saving a label and fetching the next image took "
        f"{1000 * np.median(waits):.0f} ms, and at most {1000 * max(waits):.0f} ms. "
        f"{state['background']['embedded']:,} images were embedded after {LABELS} labels."
    )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the server would inherit it ignored
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[5000, 100_000])
    parser.add_argument("--model", nargs=1, default=[])
    options = parser.parse_args()
    for count in options.images:
        with tempfile.TemporaryDirectory() as home:
            fill(Path(home, "images"), options.data, count)
            measure(options.model, Path(home))
