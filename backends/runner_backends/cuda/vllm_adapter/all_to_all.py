"""All-to-all for experts, by the dispatch and combine of vLLM's back ends. Our kernels run the experts between."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from runner_backends.cuda.backend import ALL2ALL_BACKENDS
from runner_strategies import Backend, ExpertSite, Group, Refusal

LOW_LATENCY_TOKENS = 256  # its buffers have room for this many from every rank, for each expert


def _broken_limits(site: ExpertSite, group: Group, settings: Any) -> Iterator[str]:
    hidden, dtype = settings.hidden_dim, settings.in_dtype
    padded = all2all_utils.maybe_roundup_layer_hidden_size(hidden, dtype, settings.moe_parallel_config)
    limits = {
        "equally many consecutive experts on each rank": site.is_linear(group.size),
        "--dtype bfloat16": dtype == torch.bfloat16,
        f"a hidden size such as {padded}, not {hidden}": padded == hidden,
    }
    return (limit for limit, holds in limits.items() if not holds)


def make(backend: Backend, site: ExpertSite, group: Group, config: VllmConfig) -> "VllmAllToAll":
    """For the back end that `--all2all-backend` names."""
    name = config.parallel_config.all2all_backend
    if name not in ALL2ALL_BACKENDS:
        raise Refusal(f"on a GPU, all-to-all needs --all2all-backend {' or '.join(ALL2ALL_BACKENDS)}, not {name}")
    if not config.parallel_config.use_all2all:
        raise Refusal(f"vLLM starts --all2all-backend {name} only with data or prefill-context parallelism")
    assert site.slot_ranks is not None
    own = config.compilation_config.static_forward_context[site.name].moe_config
    most_tokens = config.scheduler_config.max_num_batched_tokens
    settings = replace(
        own,
        moe_parallel_config=replace(own.moe_parallel_config, all2all_backend=name),
        num_experts=len(site.slot_ranks),
        num_local_experts=len(site.slot_ranks) // group.size,
        experts_per_token=site.top_k,
        max_num_tokens=min(most_tokens, LOW_LATENCY_TOKENS),
    )
    if broken := list(_broken_limits(site, group, settings)):
        raise Refusal(f"for {site.name}, --all2all-backend {name} needs {'; and '.join(broken)}")
    steps = all2all_utils.maybe_make_prepare_finalize(settings, FUSED_MOE_UNQUANTIZED_CONFIG)
    return VllmAllToAll(backend, site, steps, in_graphs=name != "deepep_high_throughput")


class VllmAllToAll:
    """A `DeviceAllToAll` around one of vLLM's `FusedMoEPrepareAndFinalize`. Tokens travel unquantised.

    A back end that reads its counts on the host cannot run `in_graphs`.
    """

    def __init__(self, backend: Backend, site: ExpertSite, steps: Any, *, in_graphs: bool) -> None:
        assert site.local_slots is not None
        self._backend, self._site, self._steps, self._in_graphs = backend, site, steps, in_graphs
        self._local_slots = site.local_slots

    def takes(self, tokens: int) -> bool:
        """See `DeviceAllToAll.takes`."""
        fits = tokens <= (self._steps.max_num_tokens_per_rank() or tokens)
        return fits and (self._in_graphs or not torch.cuda.is_current_stream_capturing())

    def __call__(self, x: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        """These back ends send nothing for a slot of -1."""
        steps, num_slots = self._steps, len(self._local_slots) - 1
        slots, weights = slots.to(steps.topk_indices_dtype() or slots.dtype), weights.contiguous()
        rows, _, metadata, their_slots, their_weights = steps.prepare(
            x.contiguous(), weights, slots, num_slots, None, False, FUSED_MOE_UNQUANTIZED_CONFIG, False
        )
        out = torch.empty_like(x)
        if steps.activation_format.is_batched:
            self._apply_by_expert(rows[:, : len(x) * steps.num_dispatchers()], metadata.expert_num_tokens)
            steps.finalize(out, rows, weights, slots, False, TopKWeightAndReduceDelegate())
        else:  # a row that is not in use has slots out of range
            ids = self._backend.map_experts(their_slots.clamp(-1, num_slots), self._local_slots)
            results = self._site.apply(self._backend, rows, their_weights, ids)
            steps.finalize(out, results, their_weights, their_slots, False, TopKWeightAndReduceNoOP())
        return out

    def _apply_by_expert(self, rows: Tensor, counts: Tensor) -> None:
        """Replaces the first `counts` of each expert's rows, [experts, capacity, size], by that expert's output."""
        ids = torch.arange(len(rows), device=rows.device).repeat_interleave(rows.shape[1])[:, None]
        ones = torch.ones_like(ids, dtype=torch.float32)
        results = self._site.apply(self._backend, rows.flatten(0, 1), ones, self._backend.drop_padding(ids, counts))
        rows.copy_(results.view(rows.shape))
