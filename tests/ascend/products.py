"""The matrix products and the experts' operators, with their documented limits as assertions."""

import torch
import torch.nn.functional as F

from ascend.attention import HALVES, dense
from ascend.formats import is_nz
from ascend.runtime import Device

TORCH_TYPES = {5: torch.float16, 15: torch.bfloat16}  # as the schemas' `int? output_dtype` numbers them
QINT8 = 12
WIDEST = 65535
NIBBLES = torch.arange(0, 32, 4)


def quantize(x):
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def npu_dynamic_quant(input):
    assert input.dtype in HALVES
    return quantize(input)


def npu_quantize(input, scales, zero_points, dtype):
    """In its default mode, which divides."""
    assert (input.dtype in HALVES, scales.dtype, scales.shape, dtype) == (True, torch.float32, (1,), QINT8)
    assert zero_points is None or (zero_points.dtype, zero_points.shape) == (torch.int32, (1,))
    scaled = input.float() / scales + (0 if zero_points is None else zero_points)
    return scaled.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def _to_int4(values):
    """Eight neighbours go into an int32, the first in its lowest bits."""
    assert values.shape[-1] % 8 == 0
    return ((values.long() & 15).unflatten(-1, (-1, 8)) << NIBBLES).sum(-1).int()


def _values(packed):
    """In float32. int4 is packed along the dimension that is innermost in memory."""
    if packed.dtype != torch.int32:
        return packed.float()
    if not packed.is_contiguous():
        assert packed.mT.is_contiguous()
        return _values(packed.mT).mT
    return (((packed[..., None] >> NIBBLES & 15) ^ 8) - 8).flatten(-2).float()


def _from_int64(scale):
    assert (scale.dtype, int((scale >> 32).count_nonzero())) == (torch.int64, 0)
    return scale.int().view(torch.float32)


def npu_convert_weight_to_int4pack(weight):
    dense(weight)
    assert (weight.dtype, weight.dim()) == (torch.int32, 2)
    assert -8 <= weight.min() <= weight.max() <= 7
    return _to_int4(weight)


def npu_kronecker_quant(x, kronecker_p1, kronecker_p2, clip_ratio=1.0):
    tokens, rows, columns = x.shape
    assert x.dtype in HALVES
    assert x.dtype == kronecker_p1.dtype == kronecker_p2.dtype
    assert (kronecker_p1.shape, kronecker_p2.shape) == ((rows, rows), (columns, columns))
    assert 0 < clip_ratio <= 1
    assert tokens <= 32768
    assert max(rows, columns) <= 256
    transformed = kronecker_p1.float() @ x.float() @ kronecker_p2.float()
    scale = transformed.abs().amax((1, 2)) * clip_ratio / 7
    return _to_int4((transformed / scale[:, None, None]).nan_to_num(0).round().clamp(-8, 7)), scale


def npu_quant_matmul(x1, x2, scale, *, output_dtype, pertoken_scale=None, bias=None):
    dtype, is_int4 = TORCH_TYPES[output_dtype], x1.dtype == torch.int32
    dense(x1, scale, bias)
    assert x1.dtype == x2.dtype
    assert x1.dtype in (torch.int8, torch.int32)
    assert not is_int4 or (bias is None and not is_nz(x2))
    innermost = x2.shape[1] if is_nz(x2) or x2.is_contiguous() else x2.shape[0]
    assert max(x1.shape[1], innermost) <= WIDEST
    out = _values(x1) @ _values(x2)
    assert scale.shape == out.shape[1:]
    assert bias is None or bias.shape == scale.shape
    if pertoken_scale is None:
        assert bias is None or bias.dtype == torch.int32
        scale = _from_int64(scale) if (dtype, scale.dtype) == (torch.float16, torch.int64) else scale
        assert scale.dtype == torch.float32
        return ((out if bias is None else out + bias) * scale).to(dtype)
    assert scale.dtype == pertoken_scale.dtype == torch.float32
    assert bias is None or bias.dtype == torch.float32
    out = out * scale * pertoken_scale[:, None]
    return (out if bias is None else out + bias).to(dtype)


def _antiquantized(weight, scale, offset, group):
    """[..., inputs, outputs] in the type of the [..., groups, outputs] scales. The offset is added."""
    values = _values(weight)
    assert weight.dtype in (torch.int8, torch.int32)
    assert not is_nz(weight), "a weight-only product reads NZ only in a compiled graph"
    assert scale.shape[-2:] == (-(-values.shape[-2] // group), values.shape[-1])
    assert offset is None or (offset.dtype, offset.shape) == (scale.dtype, scale.shape)
    assert max(values.shape[-2:]) <= WIDEST
    dense(scale, offset)
    groups = torch.arange(values.shape[-2]) // group
    return ((values if offset is None else values + offset[..., groups, :]) * scale[..., groups, :]).to(scale.dtype)


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset=None, quant_scale=None, quant_offset=None, bias=None,
    antiquant_group_size=0,
):  # fmt: skip
    assert quant_scale is quant_offset is bias is None
    assert x.dtype in HALVES
    assert (x.dim(), antiquant_scale.dtype) == (2, x.dtype)
    assert antiquant_group_size in range(0, x.shape[1], 32)
    restored = _antiquantized(weight, antiquant_scale, antiquant_offset, antiquant_group_size or x.shape[1])
    return (x.float() @ restored.float()).to(x.dtype)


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


def _grouped_w4a8(x, weight, counts, scale, row_scales, bias):
    """As CANN documents it. torch_npu's page leaves this form out, though its tests have it."""
    (experts, inputs, outputs), groups = (values := _values(weight)).shape, scale.shape[1]
    dense(weight, scale, bias)
    assert (bias.dtype, bias.shape, scale.shape) == (torch.float32, (experts, outputs), (experts, groups, outputs))
    assert groups == 1 or inputs == 256 * groups
    assert inputs <= 18432
    assert not is_nz(weight) or inputs % 16 == outputs % 64 == 0, "int4 in NZ needs whole tiles"
    restored = values * _from_int64(scale).repeat_interleave(inputs // groups, 1)
    out = _grouped(x.float() - 8, restored, counts, None, None)
    out[: counts.sum()] += bias.repeat_interleave(counts, 0)
    x.fill_(77)  # the operator splits its input in place
    return out * row_scales[:, None]


def _grouped_weight_only(x, weight, counts, scale, offset):
    assert x.dtype == scale.dtype
    assert offset is not None, "the offset is needed even if it is zero"
    if scale.dim() == 2:
        scale, offset = scale[:, None], offset[:, None]
    else:
        assert weight.dtype == torch.int32, "int8 has only a scale for each channel"
        assert x.shape[1] % scale.shape[1] == 0
    return _grouped(x, _antiquantized(weight, scale, offset, x.shape[1] // scale.shape[1]), counts, None, None)


def npu_grouped_matmul(
    x, weight, *, group_list, split_item, group_type, group_list_type, output_dtype, scale=(None,),
    per_token_scale=(None,), bias=(None,), antiquant_scale=(None,), antiquant_offset=(None,),
):  # fmt: skip
    assert (split_item, group_type, group_list_type) == (2, 0, 1)
    (x,), (weight,), (scale,), (row_scales,), dtype = x, weight, scale, per_token_scale, TORCH_TYPES[output_dtype]
    assert is_nz(weight) or weight.is_contiguous() or weight.mT.is_contiguous()
    if (x.dtype, weight.dtype) == (torch.int8, torch.int32):
        Device.current.calls["grouped W4A8"] += 1
        return [_grouped_w4a8(x, weight, group_list, scale, row_scales, *bias).to(dtype)]
    assert bias[0] is None
    if antiquant_scale[0] is not None:
        assert scale is row_scales is None
        Device.current.calls["grouped weight-only"] += 1
        return [_grouped_weight_only(x, weight, group_list, *antiquant_scale, *antiquant_offset).to(dtype)]
    assert scale is None or scale.dtype == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    Device.current.calls["grouped plain" if scale is None else "grouped W8A8"] += 1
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
