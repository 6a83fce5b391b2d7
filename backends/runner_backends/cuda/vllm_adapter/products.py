"""Linear layers by DeepGEMM, CUTLASS and vLLM's Triton kernel. Their 8-bit products quantise the activations too."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from runner_backends.cuda.vllm_adapter.conditions import (
    FP8,
    HALF_TYPES,
    capability,
    is_8_bit,
    is_by_channel,
    is_unquantized,
)
from runner_strategies import AnyWeight, Backend, Weight

FP8_LARGEST, LEAST_PEAK = 448.0, 1e-10
DEEPSEEK_BLOCK = (128, 128)
LAST_TRITON_CONFIG = 4096  # rows; vLLM's tuned configurations end there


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


def _finished(product: Tensor, x: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    product = product.to(dtype or x.dtype)
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


def _takes_wide_result(x: Tensor, weight: AnyWeight, dtype: torch.dtype | None) -> bool:
    is_plain = isinstance(weight, Weight) and is_unquantized(weight)
    return dtype == torch.float32 and is_plain and x.numel() > 0 and weight.values.dtype == x.dtype in HALF_TYPES


def _wide_linear(
    backend: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """For logits and routers, cuBLAS writes its float32 sums without rounding them."""
    return _finished(torch.mm(x.reshape(-1, x.shape[-1]), weight.values[0].T, out_dtype=torch.float32), x, bias, dtype)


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

    def _takes(self, x: Tensor, weight: AnyWeight) -> bool:
        if not (isinstance(weight, Weight) and is_8_bit(weight, self._capability)):
            return False
        has_type = weight.values.dtype == FP8 or self._capability < 100  # vLLM has no int8 product for Blackwell
        has_sizes = x.numel() > 0 and weight.outputs % 16 == 0 and weight.inputs % 16 == 0
        return has_type and has_sizes and x.dtype in HALF_TYPES and weight.values.is_contiguous()

    def _linear(
        self, backend: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if is_by_channel(weight):
            return _finished(self._by_channel(rows, weight), x, bias, dtype)
        return _finished(self._by_block(backend, rows, weight), x, bias, dtype)

    def _by_channel(self, x: Tensor, weight: Weight) -> Tensor:
        assert weight.scales is not None
        if weight.values.dtype == FP8:
            rows, row_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        else:
            rows, row_scales, _ = ops.scaled_int8_quant(x)
        return ops.cutlass_scaled_mm(rows, weight.values[0].T, row_scales, weight.scales[0].contiguous(), x.dtype)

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
        (count, inputs), group = x.shape, weight.block[1]
        values, scales = weight.values[0], weight.scales[0].contiguous()
        rows = backend.empty(padded_rows(count), inputs, dtype=FP8)
        row_scales = backend.empty(inputs // group, len(rows), dtype=torch.float32).T
        torch.ops._C.per_token_group_fp8_quant(
            x, rows[:count], row_scales[:count], group, LEAST_PEAK, -FP8_LARGEST, FP8_LARGEST, False, True, True
        )
        if len(rows) <= self._most_rows and self._suits_deep_gemm(weight, x.dtype):
            out = backend.empty(len(rows), weight.outputs, dtype=x.dtype)
            deep_gemm.fp8_gemm_nt((rows, row_scales), (values, scales), out, is_deep_gemm_e8m0_used=False)
        elif self._suits_cutlass(weight):
            out = ops.cutlass_scaled_mm(rows, values.T, row_scales, scales.T, x.dtype)
        else:
            out = fp8_utils.w8a8_triton_block_scaled_mm(rows, values, row_scales, scales, list(weight.block), x.dtype)
        return out[:count]
