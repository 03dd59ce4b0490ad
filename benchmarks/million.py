"""The main path on a million files, and on a tenth of them: python benchmarks/million.py EMPTY_FOLDER

The files are JPEGs of the built-in shapes at 32 px, no two alike, and 300 have a label. The model is `tiny` at 14 px,
so the time is that of everything but the network. `label` is timed until its first image, and then reads the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from common import hardware, measured_command, own_memory, remembered
from first_image import show_next
from PIL import Image

import augwise
from augwise.sources.named import catalog_shapes

LABELS = 300
FILES_PER_FOLDER = 1000


def write_images(home, count):
    catalog = catalog_shapes()
    shapes = [catalog.decode(index, 32).pixels.astype(np.int16) for index in range(len(catalog.ids))]
    random = np.random.default_rng(0)
    rows = ["path,label"]
    for number in range(count):
        index = random.integers(len(shapes))
        pixels = np.roll(shapes[index], random.integers(-2, 3, 2), (0, 1)) + random.integers(-12, 13, (32, 32, 3))
        path = f"{number // FILES_PER_FOLDER}/{number}.jpg"
        (home / "images" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(home / "images" / path)
        if number < LABELS:
            rows.append(f"{path},{catalog.columns['shape'][index]}")
    (home / "labels.csv").write_text("\n".join(rows) + "\n")
    return count


def measured_label(*arguments):
    command = [sys.executable, "-m", "augwise", "label", *map(str, arguments), "--port", "0", "--no-browser", "--quiet"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            state = json.load(urlopen(f"{url}state"))["state"]
            show_next(url, state)
            seconds = time.perf_counter() - started
            peak = 0
            while True:
                peak = max(peak, own_memory(server.pid))
                if state["background"]["embedded"] >= state["images"]:
                    return seconds, peak
                time.sleep(0.5)
                state = json.load(urlopen(f"{url}state"))["state"]
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()


def measure(model, home):
    given = (model, home / "images", "--labels", home / "labels.csv")
    out = ("--out", home / "out.csv", "--overwrite")
    measures = {
        "predict, with an empty cache": lambda: measured_command("predict", *given, *out)[1:],
        "suggest": lambda: measured_command("suggest", *given, *out)[1:],
        "label": lambda: measured_label(*given),
    }
    for name, measured in measures.items():
        seconds, peak = remembered(home / f"{name}.json", measured)
        print(f"{int(home.name):>9,} {name:<30}{seconds:6.1f} s {peak / 1e9:5.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--write-only", action="store_true", help="make the images, and time nothing")
    given = parser.parse_args()
    os.environ["AUGWISE_CACHE"] = str(given.folder / "cache")
    print(hardware())
    model = given.folder / "model"
    if not model.exists():
        augwise.train("shapes", model, policy="standard", size=14, epochs=3, quiet=True)
    for count in given.images:
        home = given.folder / str(count)
        remembered(home / "written.json", lambda home=home, count=count: write_images(home, count))
        if not given.write_only:
            measure(model, home)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the server would inherit it ignored
    main()
