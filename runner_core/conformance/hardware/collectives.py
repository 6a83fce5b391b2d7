"""The collectives, over the device's own library and with one rank on each device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from attrs import evolve, frozen
from torch import Tensor

from runner_core.conformance.faults import Fault
from runner_core.conformance.hardware.device import Device
from runner_core.conformance.rig import served_type
from runner_graph import all_gather, all_reduce, all_to_all, reduce_scatter
from runner_strategies import Backend, Group

HOST_RANKS, WIDTH, TIMEOUT_SECONDS = 2, 4096, 600

# Each collective, and its result for a rank, given all ranks' operands as [ranks, ranks, WIDTH].
COLLECTIVES: dict[str, tuple[Callable[[Tensor, Group], Tensor], Callable[[Tensor, int], Tensor]]] = {
    "all_reduce": (all_reduce, lambda operands, rank: operands.sum(0)),
    "all_gather": (all_gather, lambda operands, rank: operands),
    "reduce_scatter": (reduce_scatter, lambda operands, rank: operands[:, rank].sum(0)),
    "all_to_all": (all_to_all, lambda operands, rank: operands[:, rank]),
}


@frozen
class Rank:
    """What each rank's process gives to its checks."""

    backend: Backend
    group: Group


def _runtime(backend: Backend) -> Any:
    """torch's module for the backend's devices, or None if its tensors are the host's."""
    return None if backend.device.type == "cpu" else torch.get_device_module(backend.device.type)


def count_ranks(backend: Backend) -> int:
    """One for each visible device. The host can be shared."""
    runtime = _runtime(backend)
    return HOST_RANKS if runtime is None else int(runtime.device_count())


def join(device: Device, size: int, rank: int, address: str) -> Rank:
    """Takes this rank's device, and joins the others."""
    backend, library = device.backend(), "gloo"
    if runtime := _runtime(backend):
        runtime.set_device(rank)
        backend = device.backend()  # a backend keeps the device that was current when it was made
        library = (
            backend.platform.collectives if backend.platform else dist.get_default_backend_for_device(backend.device)
        )
    dist.init_process_group(library, address, rank=rank, world_size=size)
    group = Group(rank, size, dist.group.WORLD, None if runtime else dist.group.WORLD)
    return Rank(backend, group if runtime else evolve(group, transport=backend.connect(group, TIMEOUT_SECONDS)))


@torch.inference_mode()
def check_collective(name: str, rank: Rank) -> None:
    """Runs it eagerly, and then replays it from a graph on new values. Small integers make every sum exact."""
    (collective, expected), backend, group = COLLECTIVES[name], rank.backend, rank.group
    rounds = torch.randint(-4, 5, (3, group.size, group.size, WIDTH), generator=torch.Generator().manual_seed(0))
    x = rounds[0, group.rank].to(backend.device, served_type(backend))

    def judge(result: Tensor, operands: Tensor, how: str) -> None:
        if not torch.equal(result.cpu().float(), expected(operands, group.rank).float()):
            raise Fault(f"the result is wrong {how}")

    judge(out := collective(x.clone(), group), rounds[0], "when it runs eagerly")
    backend.check_graphs()
    pool = backend.graph_pool()
    with pool.record() as graph:
        out.copy_(collective(x.clone(), group))
    for operands in rounds[1:]:
        x.copy_(operands[group.rank])
        graph.replay()
        judge(out, operands, "when a graph replays it")
