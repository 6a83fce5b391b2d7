"""Sorting tokens by expert, and vLLM's Triton kernel for experts."""

import torch
import torch.nn.functional as F
from vllm.utils import deep_gemm

from runner_graph import call_on_host
from vllm_kernels.operators import FP8, capability, check_int32, operator
from vllm_kernels.products import quantize, restored

UNWRITTEN = 1 << 30


def _expert_product(x, matrix, scales, block):
    if scales is None:
        return x.float() @ matrix.float().T
    block, powers_of_two = block or (1, x.shape[1]), bool(block) and deep_gemm.is_deep_gemm_e8m0_used()
    rounded, x_scales = torch.empty_like(x, dtype=matrix.dtype), torch.empty(len(x), x.shape[1] // block[1])
    quantize(rounded, x_scales, x, powers_of_two)
    return restored(rounded, x_scales, (1, block[1])) @ restored(matrix, scales, block).T


def _mix(out, x, gate_up, down, weights, ids, count, expert_map, quantization):
    assert ((ids >= 0) & (ids < count)).all(), "an id is not an expert's"
    local, total = ids if expert_map is None else expert_map[ids], torch.zeros(x.shape, dtype=torch.float32)
    for expert in set(local.flatten().tolist()) - {-1}:
        tokens, ranks = (local == expert).nonzero().T
        first, second = (s if s is None else s[expert] for s in (quantization.w1_scale, quantization.w2_scale))
        gate, up = _expert_product(x[tokens], gate_up[expert], first, quantization.block_shape).chunk(2, 1)
        result = _expert_product(F.silu(gate) * up, down[expert], second, quantization.block_shape)
        total.index_add_(0, tokens, result * weights[tokens, ranks, None])
    out.copy_(total)


def fused_experts(x, gate_up, down, weights, ids, *, global_num_experts, expert_map, quant_config):
    assert x.is_contiguous()
    assert weights.is_contiguous()
    assert weights.dtype == torch.float32
    assert global_num_experts < 992, "the kernel that sorts tokens by expert has 1024 threads"
    check_int32(ids, *weights.shape)
    stored = FP8 if quant_config.use_fp8_w8a8 else torch.int8 if quant_config.use_int8_w8a8 else x.dtype
    assert gate_up.dtype == down.dtype == stored
    assert stored != FP8 or capability() >= 89, "FP8 needs Ada or later"
    if stored != x.dtype and quant_config.block_shape is None:
        assert quant_config.per_act_token_quant
        assert quant_config.per_out_ch_quant
    if expert_map is None:
        assert global_num_experts == len(gate_up)
    else:
        check_int32(expert_map, global_num_experts)
    out = torch.empty_like(x)
    call_on_host(_mix, out, x, gate_up, down, weights, ids, global_num_experts, expert_map, quant_config)
    return out


def _align(pairs, owners, padded_count, ids, count, tile, expert_map):
    assert ((ids >= 0) & (ids < count)).all(), "an id is not an expert's"
    local, filled = ids.flatten() if expert_map is None else expert_map[ids.flatten()], 0
    pairs.fill_(ids.numel())
    owners.fill_(UNWRITTEN)
    for expert in sorted(set(local.tolist()) - {-1}):
        chosen = (local == expert).nonzero()[:, 0]
        end = filled + -(-len(chosen) // tile) * tile
        pairs[filled : filled + len(chosen)], owners[filled // tile : end // tile] = chosen, expert
        filled = end
    padded_count.fill_(filled)


@operator("_moe_C")
def moe_align_block_size(ids, count, tile, pairs, owners, padded_count, expert_map, scattered=None):
    assert count < 992, "the kernel has 1024 threads"
    assert ids.is_contiguous()
    if expert_map is not None:
        check_int32(expert_map, count)
    call_on_host(_align, pairs, owners, padded_count, ids, count, tile, expert_map)


def grouped_product(out, x, matrix_of, pairs, owners, padded_count, tile, top_k, weights):
    """Fills the rows of [pairs, outputs] that the tiles name, from the row of `x` for each pair."""
    for index in range(int(padded_count) // tile):
        chosen = pairs[index * tile : (index + 1) * tile].long()
        chosen = chosen[chosen < len(out)]
        product = x[chosen // top_k].float() @ matrix_of(int(owners[index])).T
        out[chosen] = (product if weights is None else product * weights.view(-1, 1)[chosen]).to(out.dtype)


def _triton_product(out, x, x_scales, matrices, scales, block, *assignment):
    if scales is None:
        grouped_product(out, x, lambda expert: matrices[expert].float(), *assignment)
    else:
        x = restored(x, x_scales, (1, block[1]))
        grouped_product(out, x, lambda expert: restored(matrices[expert], scales[expert], block), *assignment)


def triton_product(x, matrices, out, x_scales, scales, weights, pairs, owners, count, weighted, top_k, tiles, **named):
    block = named["block_shape"] or (1, x.shape[1])
    assert x.dtype == matrices.dtype
    assert (named["use_fp8_w8a8"], named["use_int8_w8a8"]) == (x.dtype == FP8, x.dtype == torch.int8)
    assert named["per_channel_quant"] == (scales is not None and named["block_shape"] is None)
    assert (
        str(named["compute_type"]) == {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[out.dtype]
    )
    assert x.dtype != FP8 or capability() >= 89, "FP8 needs Ada or later"
    assert (out.shape[0] * out.shape[1], out.shape[2], x.shape[1]) == (len(x) * top_k, *matrices.shape[1:])
    assert weights.is_contiguous()
    assignment = pairs, owners, count, tiles["BLOCK_SIZE_M"], top_k, weights if weighted else None
    call_on_host(_triton_product, out.view(-1, out.shape[2]), x, x_scales, matrices, scales, block, *assignment)
