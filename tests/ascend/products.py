"""The matrix products and the experts' operators, with their documented limits as assertions."""

import torch
import torch.nn.functional as F

from ascend.attention import HALVES, dense
from ascend.formats import is_nz

TORCH_TYPES = {5: torch.float16, 15: torch.bfloat16}  # as the schemas' `int? output_dtype` numbers them
WIDEST = 65535


def quantize(x):
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def npu_dynamic_quant(input):
    assert input.dtype in HALVES
    return quantize(input)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype, bias=None):
    assert (x1.dtype, x2.dtype, scale.dim(), pertoken_scale.dtype) == (torch.int8, torch.int8, 1, torch.float32)
    assert scale.dtype == torch.float32
    assert bias is None or (bias.dtype, bias.shape) == (torch.float32, scale.shape)
    innermost = x2.shape[1] if is_nz(x2) or x2.is_contiguous() else x2.shape[0]
    assert max(x1.shape[1], innermost) <= WIDEST
    out = x1.float() @ x2.float() * scale * pertoken_scale[:, None]
    return (out if bias is None else out + bias).to(TORCH_TYPES[output_dtype])


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset=None, quant_scale=None, quant_offset=None, bias=None,
    antiquant_group_size=0,
):  # fmt: skip
    (inputs, outputs), group = weight.shape, antiquant_group_size
    assert antiquant_offset is quant_scale is quant_offset is bias is None
    assert not is_nz(weight), "it reads NZ only in a compiled graph"
    assert x.dtype in HALVES
    assert (x.dim(), weight.dtype, antiquant_scale.dtype) == (2, torch.int8, x.dtype)
    assert group in range(32, inputs, 32)
    assert antiquant_scale.shape == (-(-inputs // group), outputs)
    assert max(inputs, outputs) <= WIDEST
    return (x.float() @ (weight * antiquant_scale.repeat_interleave(group, 0)[:inputs]).float()).to(x.dtype)


def npu_transpose_batchmatmul(input, weight, *, perm_x1, perm_x2, perm_y):
    assert (perm_x1, perm_y) == ([1, 0, 2], [1, 0, 2])
    assert perm_x2 in ([0, 1, 2], [0, 2, 1])
    assert input.dtype == weight.dtype
    assert not is_nz(weight)
    heads, inputs, outputs = (weight := weight.permute(perm_x2)).shape
    assert inputs % 16 == outputs % 16 == 0
    assert heads * inputs <= WIDEST
    return torch.einsum("thk,hkn->thn", input.float(), weight.float()).to(input.dtype).contiguous()


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0
):
    size = x.shape[1] // group_count
    assert size * group_count == x.shape[1]
    assert size > 2
    assert -(-size // 32) * 32 * group_count <= 2048
    assert k <= size * k_group
    assert bias is None or bias.dtype == x.dtype
    scores = x.sigmoid() if norm_type == 1 else x.softmax(1)
    grouped = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    best_groups = grouped.topk(1 + group_select_mode).values.sum(-1).topk(k_group).indices
    kept = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best_groups, True)
    ids = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(k).indices
    chosen = scores.gather(1, ids)
    if norm_type == 1:
        chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
    return chosen * routed_scaling_factor, ids.int(), scores


def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range,
    quant_mode=-1,
):  # fmt: skip
    assert (expert_idx.dtype, active_num, expert_tokens_num_type) == (torch.int32, expert_idx.numel(), 1)
    assert 0 <= expert_idx.min() <= expert_idx.max() < expert_num <= 10240
    assert quant_mode in (-1, 1)
    assert x.dtype in HALVES
    (first, end), flat = active_expert_range, expert_idx.flatten()
    order = flat.argsort(stable=True)
    order = order[(flat[order] >= first) & (flat[order] < end)]
    rows, places = x.new_full((active_num, x.shape[1]), torch.nan), torch.full_like(flat, -1)
    rows[: len(order)], places[order] = x[order // expert_idx.shape[1]], torch.arange(len(order)).int()
    rows, scales = quantize(rows) if quant_mode == 1 else (rows, torch.full((active_num,), torch.nan))
    return rows, places, flat.bincount(minlength=end)[first:end], scales


def _grouped(x, weight, counts, scale, row_scales):
    """In float32. Rows beyond the counts are not written."""
    assert (x.dtype, counts.dtype, weight.dim(), len(weight)) == (weight.dtype, torch.int64, 3, len(counts))
    assert len(counts) <= 1024
    assert (scale is None) == (x.dtype != torch.int8)
    if scale is not None:
        dense(scale, row_scales)
        assert (scale.shape, row_scales.shape, row_scales.dtype) == (weight.shape[::2], x.shape[:1], torch.float32)
    out, start = torch.full((len(x), weight.shape[2]), torch.nan), 0
    for expert, count in enumerate(counts.tolist()):
        rows, start = slice(start, start + count), start + count
        out[rows] = x[rows].float() @ weight[expert].float()
        if scale is not None:
            out[rows] *= scale[expert] * row_scales[rows, None]
    return out


def npu_grouped_matmul(
    x, weight, *, group_list, split_item, group_type, group_list_type, output_dtype, scale=(None,),
    per_token_scale=(None,),
):  # fmt: skip
    assert (split_item, group_type, group_list_type) == (2, 0, 1)
    (x,), (weight,), (scale,), (row_scales,), dtype = x, weight, scale, per_token_scale, TORCH_TYPES[output_dtype]
    assert is_nz(weight) or weight.is_contiguous() or weight.mT.is_contiguous()
    assert scale is None or scale.dtype == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    return [_grouped(x, weight, group_list, scale, row_scales).to(dtype)]


def npu_grouped_matmul_swiglu_quant_v2(x, weight, weight_scale, x_scale, group_list, *, group_list_type):
    (weight,), (scale,) = weight, weight_scale
    assert (x.dtype, group_list_type) == (torch.int8, 1)
    assert is_nz(weight), "it reads int8 only in NZ"
    assert weight.shape[1] in range(16, WIDEST + 1, 16)
    assert weight.shape[2] in range(32, 10240 + 1, 32)
    gate, up = _grouped(x, weight, group_list, scale, x_scale).chunk(2, 1)
    return quantize(F.silu(gate) * up)


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    assert (sorted_indices.dtype, probs.dtype) == (torch.int32, permuted_tokens.dtype)
    assert sorted_indices.min() >= 0
    rows = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1).to(permuted_tokens.dtype)
