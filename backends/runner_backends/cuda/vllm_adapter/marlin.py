"""Products of narrow weights and 16-bit inputs, by Marlin."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops as ops

from runner_backends.cuda.vllm_adapter.assignment import Assignment
from runner_backends.cuda.vllm_adapter.conditions import is_aligned
from runner_backends.cuda.vllm_adapter.marlin_weights import MarlinWeight
from runner_backends.cuda.vllm_adapter.products import finished
from runner_strategies import AnyWeight, Backend

EXPERT_TILES = 8, 16, 32, 48, 64  # the numbers of rows that the kernel for experts can multiply at once


def add_kernels(backend: Backend) -> None:
    """A weight is packed for Marlin only on a GPU that can run it."""
    backend.add_kernel(Backend.linear, _linear, when=_is_packed)


def _is_packed(weight: AnyWeight) -> bool:
    return isinstance(weight, MarlinWeight)


def _operand(x: Tensor, weight: MarlinWeight, matrix: int | Tensor = 0) -> Tensor:
    """[rows, inputs] as the kernel reads it. `matrix` may be [rows, 1, 1], for rows that meet different matrices."""
    if weight.input_transform is not None:
        x = weight.input_transform.applied(x)
    if weight.input_quantization is not None:
        x = weight.input_quantization.rounded(x, cast(int, matrix))
    x = x.to(weight.dtype)
    if padding := weight.padded_inputs // weight.input_copies - weight.inputs:
        x = F.pad(x, (0, padding))
    if weight.input_copies > 1:
        x = x.repeat(1, weight.input_copies)
    return x if x.is_contiguous() and is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _linear(
    backend: Backend, x: Tensor, weight: MarlinWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if not x.numel():
        return backend.empty(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
    rows = _operand(x.reshape(-1, x.shape[-1]), weight)
    out = ops.marlin_gemm(
        a=rows,
        c=None,
        b_q_weight=weight.values[0],
        b_bias=None,
        b_scales=weight.scales[0],
        global_scale=weight.global_scales,
        b_zeros=None if weight.zero_points is None else weight.zero_points[0],
        workspace=weight.locks,
        b_q_type=weight.value_type,
        size_m=len(rows),
        size_n=weight.padded_outputs,
        size_k=weight.padded_inputs,
        use_fp32_reduce=True,
    )[:, : weight.outputs].contiguous()
    return finished(out if weight.output_scales is None else out.mul_(weight.output_scales), x, bias, dtype)


def expert_product(x: Tensor, weight: MarlinWeight, assignment: Assignment, is_last: bool) -> Tensor:
    """[tokens or pairs, inputs] -> [pairs, outputs]. The last product is weighted by the router."""
    rounding, ids, dtype = weight.input_quantization, assignment.ids, x.dtype
    if rounding is not None and (rounding.scale is not None or rounding.global_scale is not None):
        x = x.repeat_interleave(len(ids) // len(x), 0)  # each expert rounds a token in its own way
    rows = _operand(x, weight, ids.view(-1, 1, 1))
    # A tile that is a little taller than the mean holds all the rows of most experts.
    tile = next((tile for tile in EXPERT_TILES if len(ids) < 0.9 * tile * len(weight.values)), EXPERT_TILES[-1])
    pairs, owners, padded_count = assignment.sorted_into(tile)
    out = ops.moe_wna16_marlin_gemm(
        input=rows,
        output=assignment.result(weight.padded_outputs, weight.dtype, is_last),
        b_qweight=weight.values,
        b_bias=None,
        b_scales=weight.scales,
        global_scale=weight.global_scales,
        b_qzeros=weight.zero_points,
        workspace=weight.locks,
        sorted_token_ids=pairs,
        expert_ids=owners,
        num_tokens_past_padded=padded_count,
        topk_weights=assignment.weights,
        moe_block_size=tile,
        top_k=len(ids) // len(rows),
        mul_topk_weights=is_last,
        b_q_type=weight.value_type,
        size_m=len(rows),
        size_n=weight.padded_outputs,
        size_k=weight.padded_inputs,
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
    )[:, : weight.outputs].to(dtype)
    return out if weight.output_scales is None else out.mul_(weight.output_scales[ids])
