"""Rank 0 of several, alone in its process. vLLM's CUDA communicator is the real one, over stand-ins for its links."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed.device_communicators import custom_all_reduce, pynccl, shm_broadcast
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from cuda_dry_run.ledger import LEDGER


class RankZero(UniProcExecutor):
    """vLLM refuses its own executor for one process if there are several ranks."""


def _nccl(group, device):
    def collective(name):
        def launch(first, *_):
            LEDGER.launch(f"nccl.{name}")
            return torch.empty_like(first)

        return launch

    communicator = mock.create_autospec(REAL_NCCL, instance=True, disabled=False, world_size=group.size())
    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        getattr(communicator, name).side_effect = collective(name)
    return communicator


REAL_NCCL = pynccl.PyNcclCommunicator


def install():
    start, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda world_size, rank, **_: start("fake", None, None, world_size, rank, FakeStore())
    dist.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    dist.broadcast_object_list = lambda objects, **_: objects.__setitem__(slice(None), [[]] * len(objects))
    pynccl.PyNcclCommunicator = _nccl
    shm_broadcast.MessageQueue.create_from_process_group = lambda *_, **__: None
    custom_all_reduce.get_symmetric_memory_topology = lambda _: custom_all_reduce.SymmetricMemoryTopology.INTRA_NODE
    custom_all_reduce._can_p2p = lambda *_: True
    custom_all_reduce._has_local_multicast_support = lambda _: False
    custom_all_reduce.torch_symm_mem = None
