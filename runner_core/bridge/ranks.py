"""Joining vLLM's process groups."""

import os
import socket
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from attrs import asdict
from torch import Tensor
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state as groups
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.network_utils import get_file_store_init_method
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count

import runner_graph
from runner_core.bridge.given_flags import noted
from runner_core.bridge.layout import LOCAL_REPLICAS
from runner_core.bridge.speculation import config_for_groups
from runner_core.bridge.traits import select
from runner_core.selection import Selection
from runner_strategies import Group, Ranks, Refusal


class ReplayableCommunicator(DeviceCommunicatorBase):
    """The collectives that vLLM's own layers call, in the form that our graphs can replay."""

    @property
    def _group(self) -> Group:
        return Group(self.rank_in_group, self.world_size, self.device_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        return runner_graph.all_reduce(input_, self._group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        return runner_graph.all_gather(input_, self._group).movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        return runner_graph.reduce_scatter(input_.unflatten(dim, (self.world_size, -1)).movedim(dim, 0), self._group)


def _take_device(parallel: ParallelConfig, local_rank: int) -> int:
    """Returns the rank among all on this machine, other replicas' included."""
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    index = current_platform.logical_device_id_to_visible_device_id(
        local_rank := parallel.get_local_gpu_index(local_rank)
    )
    current_platform.set_device(torch.device(current_platform.device_type, index))
    return local_rank


def _transport(parallel: ParallelConfig) -> str:
    """A lone rank sends nothing, and each of gloo's groups has a thread that wakes 100 times a second."""
    if current_platform.device_type != "cpu" or parallel.world_size_across_dp > 1:
        return current_platform.dist_backend
    import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    return "fake"


def _leave_gloo(group: groups.GroupCoordinator) -> None:
    """vLLM pairs each group with one on gloo, whatever the transport."""
    dist.destroy_process_group(group.cpu_group)
    group.cpu_group = cast(dist.ProcessGroup, dist.new_group(group.ranks, backend=group.torch_distributed_backend))


def join_groups(config: VllmConfig, rank: int, local_rank: int, address: str) -> Ranks:
    parallel, config = config.parallel_config, config_for_groups(config)
    if current_platform.device_type != "cpu":
        local_rank = _take_device(parallel, local_rank)
    timeout = timedelta(seconds=seconds) if (seconds := parallel.distributed_timeout_seconds) else None
    if lacks_groups(config.model_config.is_moe):
        groups.destroy_model_parallel()  # another engine's, without one for experts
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
        if group.torch_distributed_backend == "fake":
            _leave_gloo(group)
        if group.world_size == 1:  # a handle would keep the group's threads alive after an in-process engine has ended
            return Group()
        if not isinstance(group.device_communicator, ReplayableCommunicator):  # vLLM's own, on CUDA
            group.device_communicator = ReplayableCommunicator(group.cpu_group, group.device, group.device_group)
        group.use_custom_op_call = False
        return Group(group.rank_in_group, group.world_size, group.device_group, group.cpu_group)

    return Ranks(
        tensor=ours(groups.get_tp_group()),
        pipeline=ours(groups.get_pp_group()),
        data=ours(groups.get_dp_group()),
        prefill_context=ours(groups.get_pcp_group()),
        decode_context=ours(groups.get_dcp_group()),
        experts=ours(groups.get_ep_group()) if config.model_config.is_moe else Group(),
    )


def lacks_groups(experts: bool) -> bool:
    """Process groups are global, and vLLM destroys them when any engine in the process ends."""
    return not groups.model_parallel_is_initialized() or (experts and groups._EP is None)


def rejoin_groups(config: VllmConfig) -> None:
    """For a lone rank, the only kind that can share its process with another engine."""
    join_groups(config, 0, 0, get_file_store_init_method())


def _from_all_ranks(own: Any) -> list[Any]:
    world = groups.get_world_group()
    values = [own] * world.world_size
    if world.world_size > 1:
        dist.all_gather_object(values, own, world.cpu_group)
    return values


def share_machine(config: VllmConfig, selection: Selection) -> None:
    """Divides the cores among the ranks on this machine, unless the user has said how many each gets."""
    hosts, parallel = _from_all_ranks(socket.gethostname()), config.parallel_config
    ranks = hosts.count(socket.gethostname())
    if parallel.data_parallel_size == 1:
        ranks *= noted(config, LOCAL_REPLICAS, 1)  # replicas of a dense model share no group
    chosen = "OMP_NUM_THREADS" in os.environ and not (os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) or parallel.use_ray)
    if (ranks > 1 or len(hosts) > 1) and not chosen:
        cores = min(available_cpu_count(), psutil.cpu_count(logical=False) or available_cpu_count())
        torch.set_num_threads(max(cores // ranks, 1))
    selection.backend.share_machine(ranks)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def _settings(selection: Selection) -> dict[str, Any]:
    engine = selection.engine
    settings = {
        **selection.profile.as_data(),
        **{name: getattr(engine, name) for name in ("max_requests", "max_tokens", "max_model_len", "max_drafts")},
        "layout": asdict(engine.layout),
        "the backend": selection.backend_name,
        "the graph mode": selection.graph_mode,
        "the list of plugins": list(selection.plugins),
        **{f"the version of {name}": version(name) for name in ("runner-core", "vllm")},
    }
    return dict(_flattened(settings))


def select_together(config: VllmConfig) -> Selection:
    """Ranks that differ would wait for each other in different collectives. So all start, or all refuse."""
    try:
        selection = select(config)
    except Refusal as refusal:
        _from_all_ranks(str(refusal))
        raise
    everyone = _from_all_ranks(_settings(selection))
    for rank, settings in enumerate(everyone):
        if isinstance(settings, str):
            raise Refusal(f"on rank {rank}, {settings}")
        if key := next((key for key in everyone[0] | settings if everyone[0].get(key) != settings.get(key)), None):
            first, other = (repr(each[key]) if key in each else "not set" for each in (everyone[0], settings))
            raise Refusal(
                f"the ranks disagree: {key} is {first} on rank 0 and {other} on rank {rank}; "
                "give all the same profile, flags and installation"
            )
    return selection
