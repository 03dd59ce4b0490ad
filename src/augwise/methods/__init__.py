"""One file per method. A new method is one more file, and one more line in METHODS."""

from __future__ import annotations

from augwise.methods.aal import AAL
from augwise.methods.align_uniform import AlignUniform
from augwise.methods.arcl import ArCL
from augwise.methods.barlow import BarlowTwins
from augwise.methods.base import Method
from augwise.methods.byol import BYOL
from augwise.methods.dino import DINO
from augwise.methods.hard_views import HardViews
from augwise.methods.looc import LooC
from augwise.methods.looc_plus import LooCPlus
from augwise.methods.moco import MoCo
from augwise.methods.moco_arcl import MoCoArCL
from augwise.methods.simclr import SimCLR
from augwise.methods.simsiam import SimSiam
from augwise.methods.vicreg import VICReg

METHODS: dict[str, type[Method]] = {
    "simclr": SimCLR,
    "moco": MoCo,
    "simsiam": SimSiam,
    "barlow": BarlowTwins,
    "byol": BYOL,
    "vicreg": VICReg,
    "dino": DINO,
    "align-uniform": AlignUniform,
    "arcl": ArCL,
    "moco-arcl": MoCoArCL,
    "aal": AAL,
    "hard-views": HardViews,
    "looc": LooC,
    "looc++": LooCPlus,
}
