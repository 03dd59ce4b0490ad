import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from augwise.views.renderers.numba import simd

RENDER_EACH_OP = """
import zlib
import numpy as np
from augwise.data.pixels import Pixels
from augwise.views.draw import Draw
from augwise.views.renderers.numba import render_numba
from augwise.views.ops import OPS
from augwise.views.policy import Policy

pixels = Pixels.from_array(np.random.default_rng(0).integers(0, 256, (64, 40, 48, 3), np.uint8))
for name in OPS:
    plan = Policy.parse(f"{name}(p=1)").sample(Draw(0, 0, pixels.shapes), 2)
    print(name, [zlib.crc32(render_numba(pixels, plan, size)) for size in (16, 27, 64)])
"""


@pytest.mark.slow
def test_kernels_give_the_same_bits_when_just_compiled_and_when_loaded_from_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        environment["NUMBA_CPU_NAME"] = "znver4"  # code tuned for this processor is known to be sensitive
    compiled, loaded = (
        subprocess.check_output([sys.executable, "-c", RENDER_EACH_OP], env=environment, text=True) for _ in range(2)
    )
    assert list(tmp_path.rglob("*.nbc")) and "jitter" in compiled
    assert compiled == loaded


def multiply_and_add(values):
    return values[0] * values[1] + values[2]


def test_the_compiler_may_not_fuse_a_product_with_a_sum(monkeypatch, tmp_path):
    """Only on some processors does that freedom change the bits above. Fused, this would give 2**-24."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert simd.kernel(multiply_and_add)(np.array([1 + 2**-12, 1 + 2**-12, -1 - 2**-11], np.float32)) == 0


def test_kernels_run_where_no_folder_can_be_written_to(monkeypatch):
    def read_only(*_, **__):
        raise PermissionError("Read-only file system")

    monkeypatch.setattr(os, "makedirs", read_only)
    assert simd.kernel(multiply_and_add)(np.array([2.0, 3.0, 4.0])) == 10
