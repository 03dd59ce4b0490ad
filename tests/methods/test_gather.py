"""Two processes must get the gradient that one gets on the whole batch."""

import torch
import torch.distributed as dist
from torch import multiprocessing

from augwise import losses
from augwise.distributed import all_gather

LOSSES = {
    "nt_xent": lambda z: losses.nt_xent(z, 0.2),
    "arcl": lambda z: losses.arcl(z, 0.2),
    "barlow_twins": losses.barlow_twins,
    "uniformity": lambda z: losses.uniformity(z[:, 0]),
}


def gradients(share):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(12, 2, 6, generator=generator, dtype=torch.float64)
    weight = torch.randn(6, 4, generator=generator, dtype=torch.float64, requires_grad=True)
    return {name: torch.autograd.grad(f(all_gather(inputs[share] @ weight)), weight)[0] for name, f in LOSSES.items()}


def one_of_two(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.save(gradients(slice(6 * rank, 6 * rank + 6)), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_the_mean_gradient_of_two_processes_is_one_processs(tmp_path):
    multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close({name: (first[name] + second[name]) / 2 for name in LOSSES}, gradients(slice(None)))
