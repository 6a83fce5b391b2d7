"""Linear layers by DeepGEMM, CUTLASS and vLLM's Triton kernel. Their 8-bit products take 8-bit inputs."""

from collections.abc import Iterable, Iterator

import torch
from attrs import fields, frozen
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from runner_backends.cuda.vllm_adapter.conditions import (
    FP8,
    HALF_TYPES,
    capability,
    has_zero_point,
    is_by_channel,
    is_unquantized,
    is_w8a8,
)
from runner_backends.cuda.vllm_adapter.inputs import quantize_by_group, quantize_by_token
from runner_strategies import AnyWeight, Backend, Weight

ROWS_SUMMED_AT_ONCE = 1024  # torch first widens what it sums
DEEPSEEK_BLOCK = (128, 128)
LAST_TRITON_CONFIG = 4096  # rows; vLLM's tuned configurations end there


@frozen(eq=False, kw_only=True)
class SummedWeight(Weight):
    """An int8 weight whose inputs have a zero point. CUTLASS subtracts that times each output's sum of values."""

    sums: Tensor
    """[outputs] in int32. A static zero point is already multiplied in."""
    input_zero_point: Tensor | None
    """[1] in int32, if it is static."""

    @classmethod
    def of(cls, weight: Weight) -> "SummedWeight":
        """The same tensors, with the sums."""
        assert weight.input_quantization is not None
        sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in weight.values[0].split(ROWS_SUMMED_AT_ONCE)])
        if (zero_point := weight.input_quantization.zero_point) is not None:
            zero_point = zero_point.reshape(1).round().int()
            sums *= zero_point
        same = {field.name: getattr(weight, field.name) for field in fields(Weight) if field.init}
        return cls(**same, sums=sums, input_zero_point=zero_point)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that take its memory."""
        return [*super().tensors, self.sums]


def padded_rows(rows: int) -> int:
    """The rows that a block FP8 product computes. The kernels' tiles are about as tall, so the extra ones cost little.

    DeepGEMM and Triton choose and compile a kernel for the number of rows. This leaves few enough to warm up.
    """
    step = 16 if rows <= 64 else 64 if rows <= 512 else 128
    return -(-rows // step) * step


def _all_padded_rows(most: int) -> Iterator[int]:
    rows = 0
    while rows < most:
        yield (rows := padded_rows(rows + 1))


def finished(product: Tensor, x: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """What `linear` returns for the product of the rows of `x`."""
    product = product.to(dtype or x.dtype)
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


def _takes_wide_result(x: Tensor, weight: AnyWeight, dtype: torch.dtype | None) -> bool:
    is_plain = isinstance(weight, Weight) and is_unquantized(weight)
    return dtype == torch.float32 and is_plain and x.numel() > 0 and weight.values.dtype == x.dtype in HALF_TYPES


def _wide_linear(
    backend: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """For logits and routers, cuBLAS writes its float32 sums without rounding them."""
    return finished(torch.mm(x.reshape(-1, x.shape[-1]), weight.values[0].T, out_dtype=torch.float32), x, bias, dtype)


def _by_channel(x: Tensor, weight: Weight) -> Tensor:
    rounding = weight.input_quantization
    assert rounding is not None
    assert weight.scales is not None
    values, scales = weight.values[0].T, weight.scales[0].contiguous()
    static_scale = None if rounding.scale is None else rounding.scale.reshape(1)
    if isinstance(weight, SummedWeight):
        rows, row_scales, zero_points = ops.scaled_int8_quant(x, static_scale, weight.input_zero_point, symmetric=False)
        by_token = zero_points if static_scale is None else None
        return ops.cutlass_scaled_mm_azp(rows, values, row_scales, scales, x.dtype, weight.sums, by_token)
    rows, row_scales = quantize_by_token(x, rounding.dtype, static_scale)
    return ops.cutlass_scaled_mm(rows, values, row_scales, scales, x.dtype)


class Products:
    """The 8-bit kernels for this GPU, in an engine whose steps have at most `max_tokens`."""

    def __init__(self, max_tokens: int) -> None:
        self._capability = capability()
        self._most_rows = padded_rows(max_tokens)
        # On Blackwell DeepGEMM takes only scales that are powers of two, which would change the weights.
        self._has_deep_gemm = self._capability == 90 and deep_gemm.is_deep_gemm_supported()
        self._has_cutlass_blocks = self._capability >= 90 and ops.cutlass_scaled_mm_supports_block_fp8(self._capability)

    def add_kernels(self, backend: Backend) -> None:
        """Other unquantised products are left to the backend's cuBLAS kernel, as in vLLM."""
        backend.add_kernel(Backend.linear, _wide_linear, when=_takes_wide_result)
        backend.add_kernel(Backend.linear, self._linear, when=self._takes)

    def warm_up(self, backend: Backend, weights: Iterable[AnyWeight], dtype: torch.dtype) -> None:
        """Multiplies each shape of weight by every number of rows that may compile a kernel."""
        like_x = torch.empty(1, dtype=dtype, device="meta")
        taken = (weight for weight in weights if isinstance(weight, Weight) and self._takes(like_x, weight))
        by_block = (weight for weight in taken if len(weight.values) == 1 and not is_by_channel(weight))
        for weight in {(weight.values.shape, weight.block): weight for weight in by_block}.values():
            if self._suits_deep_gemm(weight, dtype):
                most = self._most_rows
            elif not self._suits_cutlass(weight):
                most = LAST_TRITON_CONFIG
            else:
                continue
            x = torch.zeros(most, weight.inputs, dtype=dtype, device=backend.device)
            for rows in _all_padded_rows(most):
                self._by_block(backend, x[:rows], weight)

    def suits(self, weight: Weight) -> bool:
        """Whether a kernel multiplies this weight, and rounds the input as the weight says."""
        has_type = weight.values.dtype == FP8 or self._capability < 100  # vLLM has no int8 product for Blackwell
        has_sizes = weight.outputs % 16 == 0 and weight.inputs % 16 == 0
        return is_w8a8(weight, self._capability) and has_type and has_sizes and weight.values.is_contiguous()

    def _takes(self, x: Tensor, weight: AnyWeight) -> bool:
        if not isinstance(weight, Weight) or weight.input_quantization is None:
            return False
        has_sums = isinstance(weight, SummedWeight) or not has_zero_point(weight.input_quantization)
        return has_sums and x.numel() > 0 and x.dtype in HALF_TYPES and self.suits(weight)

    def _linear(
        self, backend: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if is_by_channel(weight):
            return finished(_by_channel(rows, weight), x, bias, dtype)
        return finished(self._by_block(backend, rows, weight), x, bias, dtype)

    def _suits_cutlass(self, weight: Weight) -> bool:
        whole_blocks = weight.outputs % DEEPSEEK_BLOCK[0] == 0 or self._capability < 120
        return self._has_cutlass_blocks and weight.block == DEEPSEEK_BLOCK and whole_blocks

    def _suits_deep_gemm(self, weight: Weight, dtype: torch.dtype) -> bool:
        """CUTLASS must suit it too. It takes the longer inputs that warm-up leaves out, such as expanded contexts."""
        shape = weight.outputs, weight.inputs
        return self._suits_cutlass(weight) and deep_gemm.should_use_deepgemm_for_fp8_linear(
            dtype, shape, self._has_deep_gemm
        )

    def _by_block(self, backend: Backend, x: Tensor, weight: Weight) -> Tensor:
        """The padding rows are never written. A row's result depends on no other row."""
        assert weight.scales is not None
        assert weight.input_quantization is not None
        (count, inputs), group = x.shape, weight.block[1]
        values, scales = weight.values[0], weight.scales[0].contiguous()
        rows = backend.empty(padded_rows(count), inputs, dtype=FP8)
        row_scales = backend.empty(inputs // group, len(rows), dtype=torch.float32).T
        quantize_by_group(rows[:count], row_scales[:count], x, weight.input_quantization, transposed=True)
        if len(rows) <= self._most_rows and self._suits_deep_gemm(weight, x.dtype):
            out = backend.empty(len(rows), weight.outputs, dtype=x.dtype)
            deep_gemm.fp8_gemm_nt((rows, row_scales), (values, scales), out, is_deep_gemm_e8m0_used=False)
        elif self._suits_cutlass(weight):
            out = ops.cutlass_scaled_mm(rows, values.T, row_scales, scales.T, x.dtype)
        else:
            out = fp8_utils.w8a8_triton_block_scaled_mm(rows, values, row_scales, scales, list(weight.block), x.dtype)
        return out[:count]
