"""Time and memory as a scene grows: python benchmarks/scenes.py EMPTY_FOLDER (Linux)"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from common import hardware, remembered

from augwise.models.encoder import Encoder
from augwise.models.registry import save_encoder
from augwise.models.spec import EncoderSpec

SIDE = 256
# The side, the bands and their type, and how the file is laid out.
SCENES = {
    "5,000 px, RGB, tiled": (5000, 3, np.uint8, {"tile": (SIDE, SIDE)}),
    "20,000 px, RGB, tiled": (20000, 3, np.uint8, {"tile": (SIDE, SIDE)}),
    "20,000 px, RGB, in strips": (20000, 3, np.uint8, {"rowsperstrip": 16}),
    "10,000 px, 8 bands of 16 bits, tiled": (10000, 8, np.uint16, {"tile": (SIDE, SIDE)}),
}


def write_scene(path, side, bands, dtype, layout):
    """Squares of 16 px, light in every other column of tiles. No two tiles are the same."""
    random = np.random.default_rng(0)

    def piece(height, left, width):
        squares = random.integers(1, 100, (height // 16, -(-width // 16), bands), dtype)
        pixels = squares.repeat(16, axis=0).repeat(16, axis=1)[:, :width]
        return pixels + (np.arange(left, left + width) // SIDE % 2 * 100).astype(dtype)[:, None]

    if "tile" in layout:
        pieces = (piece(SIDE, left, SIDE) for _ in range(0, side, SIDE) for left in range(0, side, SIDE))
    else:
        encode = tifffile.TIFF.COMPRESSORS[tifffile.COMPRESSION.ADOBE_DEFLATE]
        pieces = (encode(piece(16, 0, side)) for _ in range(0, side, 16))
    colours = {"photometric": "rgb" if bands == 3 else "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(path, pieces, shape=(side, side, bands), dtype=dtype, compression="zlib", **colours, **layout)


def measured(*arguments):
    """The seconds, and the peak of all resident bytes, with those of mapped files."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "augwise", *map(str, arguments)], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                peak = 1024 * int(line.split()[1])
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - started, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    os.environ["AUGWISE_CACHE"] = str(folder / "cache")
    print(hardware())
    for number, (name, (side, bands, dtype, layout)) in enumerate(SCENES.items()):
        home = folder / str(number)
        scene, model, labels = home / "scene.tif", home / "tiny.safetensors", home / "labels.csv"
        # The network costs next to nothing, but its tiles are stored at DINOv2's size.
        statistics = {"mean": (0.5,) * bands, "std": (0.25,) * bands}
        save_encoder(
            Encoder(EncoderSpec(backbone="tiny", channels=bands, size=32, stored_side=224, **statistics)), model
        )
        if not scene.exists():
            write_scene(scene, side, bands, dtype, layout)
        corners = [(column, row) for column in range(0, 18, 3) for row in range(0, 18, 2)]
        rows = [f"scene.tif/x{x * SIDE}_y{y * SIDE}_{SIDE}px,{'light' if x % 2 else 'dark'}\n" for x, y in corners]
        labels.write_text("path,label\n" + "".join(rows))
        command = ("predict", model, scene, "--labels", labels, "--read", f"tile={SIDE}", "--out", home / "out.csv")
        seconds, peak = remembered(home / "predict.json", lambda command=command: measured(*command, "--quiet"))
        print(f"{name:<40}{seconds:6.1f} s {peak / 1e9:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
