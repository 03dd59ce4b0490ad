"""What a training step costs, by method, as a mean over `tiny`'s view sizes: python benchmarks/steps.py cifar10.npz"""

import argparse
import time
from functools import partial

from common import build_trainer, hardware, interleaved, show

from augwise.sources import open_catalog

VARIANTS = {
    "MoCo, one query": {"method": "looc", "heads": "none"},
    "LooC, two heads": {"method": "looc"},
    "LooC++, two heads": {"method": "looc++"},
    "SimCLR": {},
    "AAL m=4": {"method": "aal"},
    "ArCL m=4": {"method": "arcl"},
    **{
        f"ArCL m={views}{', preselected' * preselect}": {"method": "arcl", "views": views, "preselect": preselect}
        for views in (6, 8)
        for preselect in (False, True)
    },
}


def milliseconds(trainer):
    sizes = len(trainer.recipe.view_sizes)
    started = time.perf_counter()
    for part in range(sizes):
        trainer.step((2 * part + 1) * trainer.recipe.steps // (2 * sizes)).item()
    return 1000 * (time.perf_counter() - started) / sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    catalog = open_catalog(parser.parse_args().data).subset(list(range(2048)))
    print(hardware())
    contenders = {name: partial(milliseconds, build_trainer(catalog, **kind)) for name, kind in VARIANTS.items()}
    interleaved(contenders, rounds=1)  # compiles and allocates
    show("Milliseconds a step of 256 images", interleaved(contenders, rounds=5))


if __name__ == "__main__":
    main()
