"""What a training step costs, by method, as a mean over `tiny`'s view sizes: python benchmarks/steps.py cifar10.npz"""

import argparse
import time
from functools import partial

from common import hardware, interleaved, show

from augwise.data.sources import open_catalog
from augwise.progress import Progress
from augwise.training.machine import Machine
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe, training_policy
from augwise.training.trainer import Trainer
from augwise.workflows.starting_point import starting_point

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


def build_trainer(catalog, options):
    machine, progress = Machine.choose(), Progress(quiet=True)
    policy = training_policy(options, progress)
    images, encoder = starting_point(catalog, options, policy, machine, progress)
    recipe = choose_recipe(options, policy, encoder, len(images), machine, progress)
    return Trainer(encoder, images, recipe.model_copy(update={"steps": len(recipe.view_sizes)}), machine)


def milliseconds(trainer):
    started = time.perf_counter()
    for step in range(trainer.recipe.steps):
        trainer.step(step).item()
    return 1000 * (time.perf_counter() - started) / trainer.recipe.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    catalog = open_catalog(parser.parse_args().data).subset(list(range(2048)))
    print(hardware())
    contenders = {
        name: partial(milliseconds, build_trainer(catalog, Options(**kind))) for name, kind in VARIANTS.items()
    }
    interleaved(contenders, rounds=1)  # compiles and allocates
    show("Milliseconds a step of 256 images", interleaved(contenders, rounds=5))


if __name__ == "__main__":
    main()
