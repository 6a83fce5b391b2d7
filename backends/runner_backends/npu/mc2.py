"""All-to-all for experts, by the MC2 operators, which fuse communication with sorting and summing."""

import os
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runner_backends.npu import experts
from runner_backends.npu.weights import operand
from runner_strategies import Backend, ExpertSite, Group, Refusal

A2, A3 = range(220, 226), range(250, 256)  # SoC versions
A2_RANKS = (*range(2, 9), 16, 32, 64, 128, 256)
MIB, DEFAULT_BUFFER_MIB = 1 << 20, 200


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _broken_limits(site: ExpertSite, ranks: int, soc: int) -> Iterator[str]:
    assert site.slot_ranks is not None
    hidden, slots = site.gate_up.inputs, len(site.slot_ranks)
    limits = {
        "an Atlas A2 or A3": soc in A2 or soc in A3,
        "equally many consecutive experts on each rank": site.is_linear(ranks),
        f"at most 1,024 experts, not {slots}": slots <= 1024,
        f"at most 16 experts for a token, not {site.top_k}": site.top_k <= 16,
    }
    if soc in A2:
        limits[f"2 to 8, 16, 32, 64, 128 or 256 ranks, not {ranks}"] = ranks in A2_RANKS
        limits[f"a hidden size up to 7,168 in steps of 32, not {hidden}"] = hidden <= 7168 and hidden % 32 == 0
    elif soc in A3:
        limits[f"at most 768 ranks, not {ranks}"] = ranks <= 768
        limits[f"a hidden size from 1,024 to 8,192, not {hidden}"] = 1024 <= hidden <= 8192
    return (limit for limit, holds in limits.items() if not holds)


def most_tokens(site: ExpertSite, ranks: int, soc: int) -> int:
    """What the operators take from each rank, and HCCL's buffer holds. It raises `Refusal` if that is nothing."""
    if broken := list(_broken_limits(site, ranks, soc)):
        raise Refusal(f"for {site.name}, Ascend's all-to-all needs {'; and '.join(broken)}. Use all_gather")
    buffer = int(os.environ.get("HCCL_BUFFSIZE") or DEFAULT_BUFFER_MIB) * MIB
    row, local = 2 * site.gate_up.inputs, experts.local_count(site.gate_up)
    if soc in A2:
        tokens = min((buffer // 2 - 2 * MIB) // (ranks * min(local, site.top_k) * row), 256)
    else:
        for_each = local * ranks * _aligned(_aligned(row, 32) + 64, 512) + (site.top_k + 1) * _aligned(row, 512)
        tokens = min(buffer // 2 // for_each, 512)
    if tokens < 1:
        raise Refusal(f"HCCL_BUFFSIZE of {buffer // MIB} MiB cannot hold one token of {site.name} for all-to-all")
    return tokens


def own_communicator(group: Group, device: torch.device) -> str:
    """The name of a new group of the same ranks. The operators must not share theirs with any other collective."""
    assert group.device is not None
    ranks = dist.get_process_group_ranks(group.device)
    # Other pipeline stages do not take part.
    own: Any = dist.new_group(ranks, backend=dist.get_backend(group.device), use_local_synchronization=True)
    return str(own._get_backend(device).get_hccl_comm_name(group.rank))


class MC2:
    """A `DeviceAllToAll`. Where the first product reads int8, tokens travel in int8."""

    def __init__(self, backend: Backend, site: ExpertSite, group: Group, name: str, soc: int, most_tokens: int) -> None:
        assert site.slot_ranks is not None
        self._backend, self._site, self._most_tokens = backend, site, most_tokens
        self._peers = name, group.size, group.rank, len(site.slot_ranks)
        self._algorithm = "fullmesh" if soc in A2 else ""  # an A2's other algorithms take no mask
        self._any_slots = torch.arange(site.top_k, dtype=torch.int32, device=backend.device)
        self._is_first = torch.arange(most_tokens, dtype=torch.int32, device=backend.device) == 0

    def takes(self, tokens: int) -> bool:
        """See `DeviceAllToAll.takes`."""
        return tokens <= self._most_tokens

    def __call__(self, x: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        """Masked padding still needs valid ids. An idle rank sends one token, since none may be empty."""
        site, mlp = self._site, self._site.mlp or experts.SWIGLU
        is_chosen = slots >= 0
        ids = torch.where(is_chosen, slots.int(), self._any_slots)
        settings = {"x_active_mask": is_chosen[:, 0] | self._is_first[: len(x)], "comm_alg": self._algorithm}
        stack = operand(site.gate_up, x.dtype) if experts.local_count(site.gate_up) > 1 else None
        in_int8 = stack is not None and stack.scheme in experts.BY_TOKEN
        rows, scales, records, counts, received, *_ = torch.ops.npu.npu_moe_distribute_dispatch_v2(
            x, ids, *self._peers, quant_mode=2 * in_int8, **settings
        )
        if stack is None:
            outputs = experts.one_expert(self._backend, rows, site.gate_up, site.down, mlp)
        else:
            outputs = experts.sorted_experts(rows, scales if in_int8 else None, counts, stack, site.down, mlp)
        combine = torch.ops.npu.npu_moe_distribute_combine_v2
        return cast(Tensor, combine(outputs, ids, records, received, weights, *self._peers, **settings))
