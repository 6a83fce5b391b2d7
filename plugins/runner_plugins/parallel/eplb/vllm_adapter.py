"""vLLM's settings for load balancing, and its placement policy."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.eplb.policy.abstract import EplbStats
from vllm.distributed.eplb.policy.default import DefaultEplbPolicy
from vllm.distributed.parallel_state import get_node_count

from runner_plugins.parallel.eplb import EPLB, Balancing
from runner_strategies import Ints


def _policy(load: Ints, slot_experts: Ints, groups: int, ranks: int) -> Ints:
    """It keeps a group of experts on one machine, if the machines have equally many ranks."""
    machines = get_node_count() if ranks % get_node_count() == 0 else 1
    stats = EplbStats(torch.from_numpy(load[None]), len(slot_experts), groups, machines, ranks)
    planned: Ints = DefaultEplbPolicy().rebalance_experts(stats, torch.from_numpy(slot_experts[None]))[0].numpy()
    return planned


def register(plugin: EPLB, config: VllmConfig, **_: Any) -> None:
    settings, spec = config.parallel_config.eplb_config, config.speculative_config
    plugin.balancing = Balancing(
        policy=_policy,
        interval=settings.step_interval,
        window=settings.window_size,
        redundant=settings.num_redundant_experts or 0,
        draft_redundant=spec.resolved_draft_num_redundant_experts if spec and spec.draft_enable_eplb else None,
        moves=getattr(settings, "rebalance", True),  # new in vLLM 0.36
        one_layer_at_a_time=settings.use_async,
    )
