"""Makes a GPU's memory what a plan assumes, by causing the one-off allocations of NCCL and cuBLAS before training."""

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.nn import functional

from zcore.cost.devices import Device
from zcore.units import MIB, round_up
from zrt.distributed.collectives import NcclCollectives
from zrt.distributed.group import Group

# NCCL chooses an algorithm by a message's size, and each algorithm takes its buffers when it is first used.
_MESSAGE_BYTES = (1, 32 * MIB)
_LT_WORKSPACES = (MIB, MIB)


def measure_overhead_bytes(group: Group, device: torch.device) -> int:
    """Return what the device holds outside this process's allocator: the context, communicators and other processes.

    Every rank must call this. NCCL cannot make PyTorch flush its cache, so it has to connect before the cache fills.
    """
    with torch.cuda.device(device):
        if group.size > 1 and not group.fake:
            for size_bytes in _MESSAGE_BYTES:
                _use_each_collective(group, torch.zeros(round_up(size_bytes, 4 * group.size) // 4, device=device))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return outside_allocator_bytes(device)


def outside_allocator_bytes(device: torch.device) -> int:
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return total_bytes - free_bytes - torch.cuda.memory_reserved(device)


def _use_each_collective(group: Group, buffer: torch.Tensor) -> None:
    for axis in (group.shards, group.expert_shards, group.node):
        if axis.process_group is not None:
            collectives = NcclCollectives(group, axis)
            collectives.gather([buffer], 0)()
            collectives.reduce(buffer, None, 0)()
    if group.replicas.size > 1:
        NcclCollectives(group, group.replicas).gather([buffer], 0)()
        dist.broadcast(buffer, group=group.replicas.process_group, group_src=0)
    # The world's communicator is among these, since a loop usually averages its loss over it.
    for axis in group.communicators:
        dist.all_reduce(buffer, group=axis.process_group)


def as_this_pytorch_runs_it(gpu: Device) -> Device:
    """Return the GPU's description, with what the installed PyTorch does differently from the latest.

    Before 2.12, a product with a bias takes a second workspace for each thread (pytorch/pytorch#175879).
    """
    workspace_bytes = gpu.workspace_bytes
    if torch.__version__ < "2.12" and workspace_bytes[-2:] != _LT_WORKSPACES:  # A calibrated file has them already.
        workspace_bytes += _LT_WORKSPACES
    return replace(gpu, workspace_bytes=workspace_bytes, ties_by_address=torch.__version__ < "2.13")


def take_cublas_workspaces(device: torch.device) -> None:
    """Run a matrix product with a bias on the current stream, in this thread and in autograd's.

    PyTorch allocates a workspace at the first product of each thread and stream, and never frees it. In the middle of
    the first backward it would be cut from a large cached block, such as that of the logits, and that block could then
    neither be reused whole nor returned to the device.
    """
    weight = torch.zeros(2, 2, device=device, requires_grad=True)
    product = functional.linear(weight, weight, weight[0])
    product.register_hook(lambda gradient: functional.linear(gradient, weight, weight[0]))
    torch.autograd.grad(product.sum(), weight)
