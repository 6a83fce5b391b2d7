"""Joining vLLM's process groups."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from importlib import import_module
from typing import cast

import torch
import torch.distributed as dist
from attrs import evolve
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state as groups
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.network_utils import get_file_store_init_method

from runner_core.bridge.config.speculation import config_for_groups
from runner_core.bridge.ranks.communicator import ReplayableCommunicator
from runner_strategies import Backend, Group, Ranks

# vLLM's group for each field of `Ranks` but the pipeline, whose stages only send to each other.
WITH_COLLECTIVES = {
    "tensor": groups.get_tp_group,
    "data": groups.get_dp_group,
    "prefill_context": groups.get_pcp_group,
    "decode_context": groups.get_dcp_group,
    "experts": groups.get_ep_group,
}


def _take_device(parallel: ParallelConfig, local_rank: int) -> int:
    """Selects this rank's device. Returns its local rank, counting the ranks of other replicas on this machine."""
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    local_rank = parallel.get_local_gpu_index(local_rank)
    index = current_platform.logical_device_id_to_visible_device_id(local_rank)
    current_platform.set_device(torch.device(current_platform.device_type, index))
    return local_rank


def _fake_backend() -> str:
    import_module("torch.testing._internal.distributed.fake_pg")  # Importing it registers the backend.
    return "fake"


def _transport(parallel: ParallelConfig) -> str:
    """The torch.distributed backend. A single CPU rank sends nothing, so it uses `fake`, which has no threads.

    Each gloo group has a thread that wakes 100 times a second.
    """
    if current_platform.device_type != "cpu" or parallel.world_size_across_dp > 1:
        return current_platform.dist_backend
    return _fake_backend()


def _as_fake(handle: dist.ProcessGroup, ranks: list[int]) -> dist.ProcessGroup:
    dist.destroy_process_group(handle)
    return cast(dist.ProcessGroup, dist.new_group(ranks, backend=_fake_backend(), use_local_synchronization=True))


def _leave_gloo(lone: groups.GroupCoordinator) -> None:
    """For a group of one rank. vLLM makes two on gloo for each axis, whether or not that is in use."""
    lone.cpu_group, lone.device_group = (_as_fake(handle, lone.ranks) for handle in (lone.cpu_group, lone.device_group))


def join_groups(config: VllmConfig, rank: int, local_rank: int, address: str) -> Ranks:
    """Starts vLLM's process groups, and returns them in the form that plugins use."""
    parallel, config = config.parallel_config, config_for_groups(config)
    if current_platform.device_type != "cpu":
        local_rank = _take_device(parallel, local_rank)
    timeout = timedelta(seconds=seconds) if (seconds := parallel.distributed_timeout_seconds) else None
    if lacks_groups(config.model_config.is_moe):
        groups.destroy_model_parallel()  # An earlier engine may have left groups without the expert group.
    with set_current_vllm_config(config):
        groups.init_distributed_environment(
            parallel.world_size, rank, address, local_rank, _transport(parallel), timeout
        )
        groups.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )

    def ours(group: groups.GroupCoordinator) -> Group:
        if group.world_size == 1:
            if current_platform.device_type == "cpu":
                _leave_gloo(group)
            return Group()  # A handle would keep the group's threads alive after the engine has ended.
        group.use_custom_op_call = False  # The operator exists for torch.compile.
        # On CUDA, vLLM's own communicator chooses among NCCL and its faster all-reduces.
        communicator = group.device_communicator if current_platform.is_cuda() else None
        return Group(group.rank_in_group, group.world_size, group.device_group, group.cpu_group, communicator)

    return Ranks(
        tensor=ours(groups.get_tp_group()),
        pipeline=ours(groups.get_pp_group()),
        data=ours(groups.get_dp_group()),
        prefill_context=ours(groups.get_pcp_group()),
        decode_context=ours(groups.get_dcp_group()),
        experts=ours(groups.get_ep_group()) if config.model_config.is_moe else Group(),
    )


def connect_ranks(ranks: Ranks, backend: Backend, parallel: ParallelConfig) -> Ranks:
    """The groups with the backend's own collectives, if it has any. vLLM's layers then use those too."""
    timeout, connected = parallel.distributed_timeout_seconds or dist.default_pg_timeout.total_seconds(), {}
    for axis, coordinator in WITH_COLLECTIVES.items():
        if (group := getattr(ranks, axis)).size > 1 and (transport := backend.connect(group, timeout)):
            connected[axis] = evolve(group, transport=transport)
            if isinstance(communicator := coordinator().device_communicator, ReplayableCommunicator):
                communicator.transport = transport
    return evolve(ranks, **connected)


def registering_graph_buffers() -> AbstractContextManager[None]:
    """For the block in which graphs are captured. vLLM's custom all-reduce then reads their buffers without a copy."""
    custom_all_reduce = getattr(groups.get_tp_group().device_communicator, "ca_comm", None)
    return nullcontext() if custom_all_reduce is None else custom_all_reduce.capture()


def _has_expert_group() -> bool:
    try:
        return groups.get_ep_group() is not None
    except AssertionError:
        return False


def lacks_groups(experts: bool) -> bool:
    """Whether a group is missing. The groups are global, and vLLM destroys them when any engine in the process ends."""
    return not groups.model_parallel_is_initialized() or (experts and not _has_expert_group())


def rejoin_groups(config: VllmConfig) -> None:
    """Starts the groups again. Only an engine with one rank can share its process, so this is always rank 0."""
    join_groups(config, 0, 0, get_file_store_init_method())


def world() -> Group:
    """All ranks of this engine, for what they tell each other on the host."""
    group = groups.get_world_group()
    return Group(group.rank_in_group, group.world_size, host=group.cpu_group)
