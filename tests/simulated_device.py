"""An accelerator for machines that have none. Its tensors hold real values, and mixing them with the host's raises.

torch cannot forget a device once it has one, so only a process that is started for the purpose may import this.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME, aten = "sim", torch.ops.aten
# "uploads" and "read-backs" are copies from and to the host. "kernels" are the other calls, but for mere views.
counts = Counter()


class Module(_DummyBackendModule):
    """What `torch.cuda` is to a GPU. Random numbers come from the host's generator."""

    def get_amp_supported_dtype(self):
        """torch asks even when autocast is off, which is all that works here."""
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self):
        pass

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)


_setup_privateuseone_for_python_backend(NAME, Module())
DEVICE = torch.device(NAME, 0)
# As on CUDA, these take tensors of the host too.
MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, *args, **kwargs or {})


def run(function, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    from_host = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
    if from_host and function.overloadpacket not in MAY_MIX:
        raise RuntimeError(f"{function} got tensors on both {NAME} and the CPU")
    to_host = kwargs.get("device") == torch.device("cpu") or (
        function is aten.copy_.default and not isinstance(args[0], OnDevice)
    )
    if to_host or {torch.Tag.data_dependent_output} & set(function.tags) or function is aten.nonzero.default:
        counts["read-backs"] += 1
    elif from_host or (function is aten.copy_.default and not isinstance(args[1], OnDevice)):
        counts["uploads"] += 1
    elif not function.is_view and "empty" not in function.__name__:
        counts["kernels"] += 1

    def on_host(value):
        return value.held if isinstance(value, OnDevice) else "cpu" if isinstance(value, torch.device) else value

    result = function(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    if to_host or result is None:
        return result
    return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result))


# Functions that take no tensor of the device, and so never reach the class.
library = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.start,
    aten.arange.default,
    aten.eye.default,
    aten.triu_indices.default,
    aten.randperm.default,
):
    library.impl(factory, lambda *args, _factory=factory, **kwargs: run(_factory, *args, **kwargs), "PrivateUse1")
library.impl(
    "_copy_from", lambda source, target, non_blocking=False: run(aten.copy_.default, target, source), "PrivateUse1"
)
