"""Linear layers, in 16 bits or with integer weights."""

from typing import cast

import torch
from torch import Tensor

from runner_backends.npu.schemes import WIDEST, Scheme
from runner_backends.npu.weights import NpuWeight, operand
from runner_strategies import AnyWeight, Weight

MOST_TRANSFORMED = 32768  # tokens in one call


def _float_product(rows: Tensor, weight: NpuWeight, dtype: torch.dtype) -> Tensor:
    """The operators for unquantised inputs. If the weight asks for rounding, torch rounds and restores the rows."""
    rows = rows if weight.rounding is None else weight.rounding.rounded(rows)
    if weight.scheme == Scheme.PLAIN:
        return torch.mm(rows.to(weight.values.dtype), weight.values)
    group = weight.span if weight.span < weight.inputs else 0
    out = torch.ops.npu.npu_weight_quant_batchmatmul(
        rows.to(dtype).contiguous(), weight.values, weight.scales, weight.offsets, antiquant_group_size=group
    )
    return cast(Tensor, out)


def _in_int4(rows: Tensor, weight: NpuWeight) -> tuple[Tensor, Tensor]:
    """FlatQuant's transform and rounding: [T, inputs / 8] in int32, and each token's scale."""
    assert weight.left is not None
    assert weight.rounding is not None
    parts = [
        torch.ops.npu.npu_kronecker_quant(part, weight.left, weight.right, weight.rounding.clip)
        for part in rows.unflatten(1, (len(weight.left), -1)).split(MOST_TRANSFORMED)
    ]
    values, scales = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return values.flatten(1), scales


def _integer_product(rows: Tensor, weight: NpuWeight, bias: Tensor | None) -> Tensor:
    """Quantises the rows, and multiplies integers. The result has the type of `rows`."""
    assert weight.rounding is not None
    assert weight.scales is not None
    if weight.scheme == Scheme.W8A8_STATIC:
        # The operator's other mode multiplies by a reciprocal in 16 bits, which would round differently.
        values = torch.ops.npu.npu_quantize(rows, weight.rounding.scale, weight.rounding.zero_point, torch.qint8)
        row_scales, bias = None, weight.correction
    elif weight.scheme == Scheme.W4A4:
        values, row_scales = _in_int4(rows, weight)
    else:
        values, row_scales = torch.ops.npu.npu_dynamic_quant(rows)
    out = torch.ops.npu.npu_quant_matmul(
        values, weight.values, weight.scales.flatten(), pertoken_scale=row_scales, bias=bias, output_dtype=rows.dtype
    )
    return cast(Tensor, out)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`Backend.linear`."""
    weight, rows = operand(weight, x.dtype), x.reshape(-1, x.shape[-1])
    rows = rows if weight.transform is None else weight.transform.applied(rows)
    if weight.scheme in (Scheme.PLAIN, Scheme.WEIGHT_ONLY):
        out = _float_product(rows, weight, x.dtype)
    else:
        fused_bias, bias = (bias, None) if weight.scheme == Scheme.W8A8 else (None, bias)
        out = _integer_product(rows.to(x.dtype).contiguous(), weight, fused_bias)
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
