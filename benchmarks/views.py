"""Views a second on one thread under the standard policy: python benchmarks/views.py PHOTO_FOLDER"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import hardware, interleaved, rate, show
from peers import PEERS
from PIL import Image, ImageOps

from augwise import Policy
from augwise.device import keep_freed_memory

# (images in a batch, their size, the views' size)
CASES = ((256, 32, 32), (32, 256, 224))


def augwise_views(images, size):
    policy, seeds = Policy.parse("standard"), itertools.count()
    return lambda: policy.views(images, 2, size, next(seeds)).flatten(0, 1)


def read_photos(folder, count, image_size):
    paths = sorted(folder.rglob("*.jpg"))[:count]
    return np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (image_size, image_size)) for path in paths])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    folder = parser.parse_args().photos
    torch.set_num_threads(1)
    keep_freed_memory()  # for the peers too
    print(hardware())
    for count, image_size, size in CASES:
        images, contenders = read_photos(folder, count, image_size), {}
        for name, build in {"augwise": augwise_views, **PEERS}.items():
            views = build(images, size)
            assert views().shape == (2 * len(images), 3, size, size)
            contenders[name] = partial(rate, lambda views=views: len(views()), 1.0)
        medians = show(f"Views a second, {image_size} to {size} px", interleaved(contenders, rounds=5))
        ours = medians.pop("augwise")
        print(f"  {ours / max(medians.values()):.1f}x the fastest peer, {ours / medians['lightly']:.1f}x lightly")


if __name__ == "__main__":
    main()
