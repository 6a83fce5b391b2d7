"""The MC2 operators, with their documented limits. Tokens travel by gloo."""

import os

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from ascend import products
from ascend.attention import HALVES
from ascend.runtime import Device

GROUPS = {}  # by name


def name_groups():
    """HCCL's backend has a name for each communicator."""

    def get_hccl_comm_name(backend, rank):
        [group] = [each for each in _world.pg_map if each._get_backend(torch.device("cpu")) is backend]
        assert group.rank() == rank
        assert group is list(_world.pg_map)[-1], "the operators need a group of their own"
        GROUPS[group.group_name] = group
        return group.group_name

    dist.ProcessGroupGloo.get_hccl_comm_name = get_hccl_comm_name


def _from_all(own, name):
    everyone = [own] * GROUPS[name].size()
    dist.all_gather_object(everyone, own, GROUPS[name])
    return everyone


def _check(tokens, hidden, ids, mask, ranks, experts, comm_alg):
    local, top_k, buffer = experts // ranks, ids.shape[1], int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20
    assert (ids.dtype, mask.dtype, mask.shape, experts % ranks) == (torch.int32, torch.bool, (tokens,), 0)
    assert 0 <= ids.min() <= ids.max() < experts <= 1024
    assert all(len(set(row)) == top_k <= 16 for row in ids.tolist())
    assert mask.tolist() == sorted(mask.tolist(), reverse=True)
    assert mask[0], "no rank may be empty"
    if Device.current.soc_version < 250:
        assert (comm_alg, hidden % 32, hidden <= 7168, tokens <= 256) == ("fullmesh", 0, True, True)
        assert buffer >= 2 * (tokens * ranks * min(local, top_k) * hidden * 2 + (2 << 20))
    else:
        assert (comm_alg, 1024 <= hidden <= 8192, tokens <= 512) == ("", True, True)
        row, sent = (-(-size // 512) * 512 for size in (2 * hidden, -(-2 * hidden // 32) * 32 + 64))
        assert buffer >= 2 * tokens * (experts * sent + (top_k + 1) * row)


def npu_moe_distribute_dispatch_v2(
    x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, *, x_active_mask, quant_mode=0, comm_alg=""
):
    assert (x.dtype in HALVES, quant_mode in (0, 2), ep_rank_id) == (True, True, GROUPS[group_ep].rank())
    _check(*x.shape, expert_ids, x_active_mask, ep_world_size, moe_expert_num, comm_alg)
    local, top_k = moe_expert_num // ep_world_size, expert_ids.shape[1]
    everyone = _from_all((x.clone(), expert_ids.masked_fill(~x_active_mask[:, None], -1)), group_ep)
    tokens, ids = (torch.stack(parts) for parts in zip(*everyone, strict=True))  # all must have equally many
    chosen = [(ids == ep_rank_id * local + expert).nonzero() for expert in range(local)]
    origins, capacity = torch.cat(chosen), len(x) * ep_world_size * min(local, top_k)
    rows, scales = x.new_full((capacity, x.shape[1]), torch.nan), torch.empty(capacity)
    rows[: len(origins)] = tokens[origins[:, 0], origins[:, 1]]
    if quant_mode:
        rows, scales = products.quantize(rows)
    records = torch.full((capacity * 128,), -1, dtype=torch.int32)
    records[: origins.numel()] = origins.flatten()
    received, nothing = torch.full((moe_expert_num,), len(origins), dtype=torch.int32), torch.empty(0)
    counts = torch.tensor([len(each) for each in chosen])
    return rows, scales, records, counts, received, nothing.int(), nothing


def npu_moe_distribute_combine_v2(
    expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, group_ep, ep_world_size, ep_rank_id,
    moe_expert_num, *, x_active_mask, comm_alg="",
):  # fmt: skip
    assert (expand_x.dtype in HALVES, expert_scales.dtype) == (True, torch.float32)
    _check(len(expert_ids), expand_x.shape[1], expert_ids, x_active_mask, ep_world_size, moe_expert_num, comm_alg)
    count, out = int(ep_send_counts[0]), torch.zeros(len(expert_ids), expand_x.shape[1])
    own = expand_x[:count].clone(), assist_info_for_combine[: 3 * count].view(-1, 3).long()
    for rows, origins in _from_all(own, group_ep):
        _, tokens, choices = origins[is_own := origins[:, 0] == ep_rank_id].T
        out.index_add_(0, tokens, rows[is_own].float() * expert_scales[tokens, choices, None])
    return out.masked_fill(~x_active_mask[:, None], torch.nan).to(expand_x.dtype)
