"""Plant resized, recompressed and turned copies in folders of images, and count those that `explore` finds.

    python benchmarks/duplicates.py DATA [DATA ...]

Groups of images that were not planted are printed, to be looked at: public data sets have duplicates of their own.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from augwise.data.loading import load_images
from augwise.data.originals import Originals
from augwise.exploration.survey import best_first, survey_images
from augwise.progress import Progress
from augwise.sources import open_catalog

COPIES = 200
SCALES_AND_QUALITIES = ((1, 50), (0.5, 75), (0.75, 60), (1.5, 85), (0.5, 40))
TURNS = list(Image.Transpose)  # the seven flips and quarter turns


def measure(data, folder):
    ids, progress = open_catalog(data).ids, Progress(quiet=True)
    (folder / "own").symlink_to(data.resolve())
    planted = {}
    for number, path in enumerate(np.random.default_rng(1).choice(ids, COPIES, replace=False)):
        scale, quality = SCALES_AND_QUALITIES[number % len(SCALES_AND_QUALITIES)]
        picture = Image.open(data / path)
        picture = picture.resize((round(picture.width * scale), round(picture.height * scale)))
        if number % 2:
            picture = picture.transpose(TURNS[number % len(TURNS)])
        picture.save(folder / f"{number}.jpg", quality=quality)
        planted[f"{number}.jpg"] = f"own/{path}"
    catalog = open_catalog(folder, "none")
    images = load_images(catalog, 8, progress)
    originals = Originals(images.ids, images.original)
    survey = survey_images(originals, images.native_shapes, progress)
    groups = [{images.ids[index] for index in group} for group in survey.copies]
    missed = [own for copy, own in planted.items() if not any({copy, own} <= group for group in groups)]
    others = [sorted(own) for group in groups if len(own := {planted.get(path, path) for path in group}) > 1]
    print(f"{data.name}: {len(ids):,} images, {COPIES - len(missed)} of {COPIES} copies found. Missed: {missed}")
    number = originals.index_of
    pairs = [np.array([number[copy], number[own]]) for copy, own in planted.items()]
    kept = sum(best_first(originals, pair, images.native_shapes)[0] == pair[1] for pair in pairs)
    print(f"  The original comes first in {kept} of the {COPIES} pairs.")
    print(f"  {len(survey.blank())} blank, {len(survey.blurred())} blurred, {len(others)} other groups: {others}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(name), Path(folder))
