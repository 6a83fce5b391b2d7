"""Quantising a product's input to 8 bits."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from runner_backends.cuda.vllm_adapter.conditions import E8M0, FP8
from runner_strategies import InputQuantization

FP8_LARGEST, LEAST_PEAK = 448.0, 1e-10


def quantize_by_token(x: Tensor, dtype: torch.dtype, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Dense [rows, inputs] in int8 or FP8, and its scales: [rows, 1], or the static one."""
    if dtype == FP8:
        return ops.scaled_fp8_quant(x, static_scale, use_per_token_if_dynamic=True)
    return ops.scaled_int8_quant(x, static_scale)[:2]


def quantize_by_group(
    out: Tensor, scales: Tensor, x: Tensor, rounding: InputQuantization, *, transposed: bool = False
) -> None:
    """Fills `out` with dense [rows, inputs] in FP8, and [rows, groups] `scales`, which may be column-major."""
    limits, powers_of_two = (LEAST_PEAK, -FP8_LARGEST, FP8_LARGEST), rounding.scale_dtype == E8M0
    torch.ops._C.per_token_group_fp8_quant(
        x, out, scales, rounding.group, *limits, powers_of_two, transposed, transposed
    )
