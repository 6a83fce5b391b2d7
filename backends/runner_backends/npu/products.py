"""Linear layers, in 16 bits or with int8 weights."""

from typing import cast

import torch
from torch import Tensor

from runner_backends.npu.weights import WIDEST, is_w8a8, operand
from runner_strategies import AnyWeight, Weight


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`Backend.linear`. Under W8A8, each token of `x` is quantised too."""
    weight, rows = operand(weight, x.dtype), x.reshape(-1, x.shape[-1])
    if weight.scales is None:
        out = torch.mm(rows.to(weight.values.dtype), weight.values)
    elif is_w8a8(weight):
        rows, row_scales = torch.ops.npu.npu_dynamic_quant(rows.contiguous())
        out = torch.ops.npu.npu_quant_matmul(
            rows, weight.values, weight.scales[0], pertoken_scale=row_scales, bias=bias, output_dtype=x.dtype
        )
        bias = None
    else:
        scales = weight.scales.to(x.dtype).contiguous()
        out = torch.ops.npu.npu_weight_quant_batchmatmul(
            rows.contiguous(), weight.values, scales, antiquant_group_size=weight.span
        )
    out = out.to(dtype)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], out.shape[1])


def takes_per_head(x: Tensor, weight: AnyWeight) -> bool:
    """Whether `per_head` takes these operands. An `x` with the heads outermost is left to the plain batched product."""
    if not (isinstance(weight, Weight) and weight.is_simple and weight.values.dtype == x.dtype):
        return False
    sizes_fit = weight.inputs % 16 == weight.outputs % 16 == 0 and x.shape[1] * weight.inputs <= WIDEST
    return sizes_fit and x.stride(0) > x.stride(1)


def per_head(x: Tensor, weight: Weight) -> Tensor:
    """[T, heads, inputs] -> [T, heads, outputs]. The operator transposes as it reads and writes."""
    is_transposed = weight.values.mT.is_contiguous()
    matrices, order = (weight.values.mT, [0, 1, 2]) if is_transposed else (weight.values, [0, 2, 1])
    out = torch.ops.npu.npu_transpose_batchmatmul(x, matrices, perm_x1=[1, 0, 2], perm_x2=order, perm_y=[1, 0, 2])
    return cast(Tensor, out)
