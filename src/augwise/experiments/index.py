"""Every experiment by name. A new one is a function of the scale, and a line here."""

from __future__ import annotations

from collections.abc import Callable

from augwise.experiments import adapting, arcl, arcl_controls, concentration, looc
from augwise.experiments.design import Experiment
from augwise.experiments.scales import Scale

EXPERIMENTS: dict[str, tuple[Callable[[Scale], Experiment], str]] = {
    "richness": (concentration.richness, "Does each further op help? Four methods on CIFAR-10 and CIFAR-100"),
    "strength": (concentration.strength, "Does stronger jitter help? Four methods on CIFAR-10 and CIFAR-100"),
    "concentration": (concentration.concentration, "Does concentration predict the error? Ten pairs of ops"),
    "arcl-shift": (arcl.shift, "Does ArCL hold up on shifted domains? Against SimCLR and AAL"),
    "arcl-length": (
        arcl_controls.length,
        "Does ArCL's gain come with longer training? With what the theory says must move",
    ),
    "arcl-controls": (
        arcl_controls.controls,
        "Does ArCL gain on a plain network, from a finished run, or with another loss?",
    ),
    "arcl-transfer": (arcl.transfer, "Does ArCL transfer better than MoCo? Linear and fine-tuned"),
    "mnist-cifar": (arcl.mnist_cifar, "Does ArCL resist a misleading feature? Against AAL, with 3 to 6 views"),
    "looc-rotation": (looc.rotation, "Does LooC keep the orientation that rotated views erase?"),
    "looc-transfer": (looc.transfer, "Does LooC transfer better than MoCo? Linear, few-shot and retrieval"),
    "looc-heads": (looc.heads, "What does each head of LooC++ add? With corruptions"),
    "adapt-methods": (adapting.methods, "Which method adapts a pretrained model best? SimCLR, ArCL, AAL and LooC"),
}
