"""The Triton kernels, without a GPU: interpreted on the CPU, and compiled ahead of time for real ones."""

import inspect
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support import noise_images
from torch.utils._python_dispatch import TorchDispatchMode

from augwise import Policy
from augwise.data.pixels import PixelRange, Pixels
from augwise.device import CPU
from augwise.views.draw import Draw
from augwise.views.renderers.numba import render_numba
from augwise.views.renderers.torch import render_torch
from augwise.views.renderers.torch.transfer import keep_on_device

triton = pytest.importorskip("triton")
POINTERS = {"addresses": "*i64", "lengths": "*i64", "transposed": "*u1", "orders": "*i8"}
NUMBERS = dict.fromkeys(("count", "size", "area"), "i32")


def images_and_plan(policy, channels=3, dtype=np.uint8, views=3):
    shapes = ((40, 40), (57, 31), (9, 7))
    raw = Pixels.from_images([noise_images(1, *shape, channels, dtype, seed=shape)[0] for shape in shapes])
    top = float(np.iinfo(dtype).max)
    span = PixelRange(tuple(0.02 * c * top for c in range(channels)), (0.9 * top,) * channels)
    pixels = Pixels(raw.buffer, raw.offsets, raw.shapes, channels, span)
    return pixels, Policy.parse(policy).sample(Draw(0, 0, pixels.shapes), views)


def compare_with_the_cpus_renderer():
    for channels, dtype, size in ((3, np.uint8, 19), (1, np.uint16, 33), (5, np.uint16, 12)):
        pixels, plan = images_and_plan("crop+flip+vflip+rotate+jitter(strength=2)+blur", channels, dtype)
        with mock.patch("augwise.views.renderers.torch.runs_triton", return_value=True):
            found = render_torch(pixels, plan, size, CPU)
        torch.testing.assert_close(found, torch.from_numpy(render_numba(pixels, plan, size)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_interpreted_kernels_give_the_cpus_views():
    # Triton chooses the interpreter when it is imported.
    script = f"import runpy; runpy.run_path({__file__!r})['compare_with_the_cpus_renderer']()"
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("generation", "channels", "pixel"), [(80, 3, "*u8"), (90, 13, "*i16")])
def test_the_kernels_compile_for_a_gpu(generation, channels, pixel, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from augwise.views.renderers.torch import fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    passes = [(fused.jitter_kernel, {"MEASURE": measure}) for measure in (True, False)]
    for kernel, constants in [(fused.resample_kernel, {}), *passes]:
        constants |= fused.tiling(channels)
        types = POINTERS | NUMBERS | {"buffer": pixel} | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "*fp32") for name in inspect.signature(kernel.fn).parameters}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", generation, 32)).asm["cubin"]


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in function.__name__
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("size", [32, 224])
def test_the_standard_policy_takes_forty_launches_at_most(size, monkeypatch):
    (pixels, plan), kernel = images_and_plan("standard", views=8), mock.MagicMock()
    monkeypatch.setattr("augwise.views.renderers.torch.runs_triton", lambda device: True)
    for name in ("resample_kernel", "jitter_kernel"):
        monkeypatch.setattr(f"augwise.views.renderers.torch.fused.{name}", kernel)
    resident = keep_on_device(pixels, CPU)
    with Calls() as calls:
        render_torch(pixels, plan, size, CPU, resident)
    assert kernel.__getitem__.call_count == 3 and 3 + calls.count <= 40
