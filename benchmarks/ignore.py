"""What a margin costs a detector of KolektorSDD's cracks, and what `--ignore` gives back.

    python benchmarks/ignore.py DATA MASKS [--good 32] [--model MODEL]

DATA and MASKS are as for anomalies.py. The margin is simulated: a dark band of 30 to 60 px covers the left of each
image, and in one new image of four some bright lint lies on it. The good images are those of anomalies.py.
"""

import argparse
import tempfile
import zlib
from pathlib import Path

import numpy as np
from anomalies import by_augwise, report
from PIL import Image, ImageDraw

import augwise

WIDEST = 60


def with_margin(picture, name, is_new):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    draw = ImageDraw.Draw(picture)
    width = int(random.integers(WIDEST // 2, WIDEST))
    draw.rectangle((0, 0, width, picture.height), fill=int(random.integers(10, 60)))
    if is_new and random.random() < 0.25:
        top = random.uniform(0, picture.height - 100)
        points = random.uniform((3, top), (width - 3, top + 100), (4, 2))
        draw.line(points.ravel().tolist(), fill=230, width=3)
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--good", type=int, default=32)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    options = parser.parse_args()
    encoder = augwise.load(options.model)
    files = sorted(options.data.glob("train/good/*"))
    good = [files[index] for index in np.linspace(0, len(files) - 1, options.good).astype(int)]
    scored = sorted(options.data.glob("test/*/*"))

    for name, ignore in {"margin": None, "margin ignored": f"0,0,{WIDEST},9999"}.items():
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            tests = [root / "new" / file.parent.name / f"{file.stem}.png" for file in scored]
            copies = [root / "good" / f"{file.stem}.png" for file in good]
            for file, copy in zip([*good, *scored], [*copies, *tests], strict=True):
                copy.parent.mkdir(parents=True, exist_ok=True)
                with_margin(Image.open(file).convert("L"), file.stem, file not in good).save(copy, compress_level=1)
            answers, seconds = by_augwise(
                encoder, root / "new", tests, root / "a.csv", good=root / "good", ignore=ignore
            )
            report(name, tests, options.masks, answers, seconds)
            alarms = [x for _, x, _, flagged in answers if flagged]
            print(f"  {sum(x < WIDEST for x in alarms)} of {len(alarms)} alarms point at the left {WIDEST} px")


if __name__ == "__main__":
    main()
