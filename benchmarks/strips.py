"""Small flaws on strips of 3584 x 256 px: python benchmarks/strips.py DATA [MODEL] [--size 96]

A strip is three of Kolektor's good faces in a row, and its flaw a planted scratch or spot. The classifier learns from
20 good and 20 flawed strips. Each test strip is made of test faces, and is scored with its flaw and without it.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import augwise

HEIGHT, WIDTH = 256, 3584
LABELLED, TESTED = 40, 30


def good_strip(faces, random):
    top = random.integers(60, 180)
    lying = [np.rot90(np.asarray(Image.open(face).convert("L"))) for face in random.choice(faces, 3)]
    return np.hstack([face[top : top + HEIGHT, :1200] for face in lying])[:, :WIDTH]


def with_flaw(strip, random):
    """The strip with a dark scratch of 40 to 80 px or a spot of 14 to 28 px, and the flaw's x."""
    mask = Image.new("L", (WIDTH, HEIGHT))
    centre = random.integers(40, (WIDTH - 40, HEIGHT - 40))
    if random.random() < 0.5:
        angle = random.uniform(0, np.pi)
        half = random.uniform(20, 40) * np.array([np.cos(angle), np.sin(angle)])
        ImageDraw.Draw(mask).line([*(centre - half), *(centre + half)], 255, 4)
    else:
        radius = random.uniform(7, 14)
        ImageDraw.Draw(mask).ellipse([*(centre - radius), *(centre + radius)], 255)
    darkening = 0.65 * np.asarray(mask.filter(ImageFilter.GaussianBlur(1))) / 255
    return (strip * (1 - darkening)).astype(np.uint8), centre[0]


def write_strips(data, root):
    """Returns the x of each test strip's flaw, by its path."""
    random = np.random.default_rng(2)
    places = {}
    for split, count in (("train", LABELLED), ("test", TESTED)):
        faces = sorted((data / "kolektor" / split / "good").iterdir())
        for index in range(count):
            good = good_strip(faces, random)
            flawed, x = with_flaw(good, random)
            places[f"defect/{index}.png"] = x
            both = [("good", good), ("defect", flawed)]
            for name, pixels in both if split == "test" else [both[index % 2]]:
                (root / split / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png", compress_level=1)
    return places


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?", default="timm:resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=96)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        places = write_strips(arguments.data, root)
        for frame in ("whole", None):
            options = {"size": arguments.size, "frame": frame, "maps": root / f"maps-{frame}", "quiet": True}
            out = root / f"{frame}.csv"
            result = augwise.predict(arguments.model, root / "test", out, fit=root / "train", **options)
            with out.open(newline="", encoding="utf-8-sig") as file:
                alarms = [row for row in csv.DictReader(file) if row["label"] == "defect"]
            found = [row for row in alarms if row["path"].startswith("defect")]
            placed = sum(abs(int(row["x"]) - places[row["path"]]) < HEIGHT / 2 for row in found)
            print(
                f"{result.close_up or 'one square'}: {len(found)} of {TESTED} flaws found, {placed} of them placed "
                f"within {HEIGHT // 2} px, and {len(alarms) - len(found)} alarms with the flaw removed",
                flush=True,
            )


if __name__ == "__main__":
    main()
