import os
import subprocess
import sys

RENDER_EACH_OP = """
import zlib
import numpy as np
from augwise.data.pixels import Pixels
from augwise.views.draw import Draw
from augwise.views.renderers.numba import render_fused
from augwise.views.ops import OPS
from augwise.views.policy import Policy

pixels = Pixels.from_array(np.random.default_rng(0).integers(0, 256, (64, 40, 48, 3), np.uint8))
for name in OPS:
    plan = Policy.parse(f"{name}(p=1)").sample(Draw(0, 0, pixels.shapes), 2)
    print(name, [zlib.crc32(render_fused(pixels, plan, size)) for size in (16, 27, 64)])
"""


def test_kernels_give_the_same_bits_when_just_compiled_and_when_loaded_from_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, loaded = (
        subprocess.check_output([sys.executable, "-c", RENDER_EACH_OP], env=environment, text=True) for _ in range(2)
    )
    assert list(tmp_path.rglob("*.nbc")) and "jitter" in compiled
    assert compiled == loaded
