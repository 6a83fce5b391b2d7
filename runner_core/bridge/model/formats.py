"""8-bit checkpoints: block FP8, and compressed-tensors W8A8.

Weights load as they are stored and stay at 8 bits. Activations are not quantised, so a checkpoint
gives the results of its dequantised form.
"""

from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import set_weight_attrs

from runner_strategies import Refusal, Weight

SUPPORTED = "runner-core reads block FP8, and compressed-tensors with symmetric 8-bit weights"
ACTIVATION_TYPES = [torch.bfloat16, torch.float16, torch.float32]


@frozen
class Format:
    dtype: torch.dtype
    strategy: str  # what shares a scale: block, channel or tensor
    block: tuple[int, int] = (1, 1)
    scale_suffix: str = "_scale"
    static_inputs: bool = False  # the checkpoint has scales for activations too

    def scale_shape(self, parts: list[int], inputs: int) -> tuple[int, ...]:
        """For a matrix that joins `parts` outputs."""
        if self.strategy != "block":
            return (sum(parts), 1) if self.strategy == "channel" else (len(parts),)
        if any(part % self.block[0] for part in parts[:-1]):
            raise Refusal(f"scales in blocks of {self.block[0]} do not divide a fused layer's outputs, {parts}")
        return -(-sum(parts) // self.block[0]), -(-inputs // self.block[1])

    def weight(self, values: Tensor, scales: Tensor, parts: list[int]) -> Weight:
        """`values` is [matrices, outputs, inputs]."""
        if self.strategy == "tensor":
            scales = torch.cat(
                [s[:, None].expand(-1, n) for s, n in zip(scales.view(len(values), -1).T, parts, strict=True)], 1
            )[..., None]
        block = self.block if self.strategy == "block" else (1, values.shape[2])
        return Weight(values, scales.view(len(values), *scales.shape[-2:]), block)


def _ignore(layer: nn.Module, *names: str) -> None:
    for name in names:
        layer.register_parameter(name, parameter := nn.Parameter(torch.zeros(1, dtype=torch.int32), False))
        set_weight_attrs(parameter, {"weight_loader": lambda *_, **__: True})


class EightBitMethod:
    """Holds parameters while they load; the layer is then moved to the backend, which does the arithmetic."""

    format: Format
    parts: dict[str, list[int]]  # the outputs that each weight joins

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise RuntimeError("an 8-bit layer was not moved to the backend")


@register_weight_loader_v2_supported_method
class EightBitLinear(EightBitMethod, LinearMethodBase):
    def __init__(self, format: Format) -> None:
        self.format = format

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        kind, loader, parts = self.format, extra["weight_loader"], output_partition_sizes
        self.parts = {"weight": parts}
        layer.logical_widths, layer.orig_dtype = parts, params_dtype
        layer.weight_block_size = list(kind.block) if kind.strategy == "block" else None
        values = torch.empty(sum(parts), input_size_per_partition, dtype=kind.dtype)
        layer.weight = ModelWeightParameter(data=values, input_dim=1, output_dim=0, weight_loader=loader)
        scale_class, axes = {
            "block": (BlockQuantScaleParameter, {"input_dim": 1, "output_dim": 0}),
            "channel": (ChannelQuantScaleParameter, {"output_dim": 0}),
            "tensor": (PerTensorScaleParameter, {}),
        }[kind.strategy]
        scales = torch.empty(kind.scale_shape(parts, input_size_per_partition), dtype=torch.float32)
        layer.register_parameter("weight" + kind.scale_suffix, scale_class(data=scales, weight_loader=loader, **axes))
        if kind.static_inputs:
            _ignore(layer, "input_scale", "input_zero_point")


class EightBitExperts(EightBitMethod, FusedMoEMethodBase):
    def __init__(self, format: Format, layer: RoutedExperts) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self.format = format

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        *_: Any,
        **extra: Any,
    ) -> None:
        kind, inner = self.format, intermediate_size_per_partition
        self.parts = {"w13_weight": [inner, inner], "w2_weight": [hidden_size]}
        for (name, parts), inputs in zip(self.parts.items(), (hidden_size, inner), strict=True):
            values = torch.empty(num_experts, sum(parts), inputs, dtype=kind.dtype)
            scales = torch.empty(num_experts, *kind.scale_shape(parts, inputs), dtype=torch.float32)
            for suffix, data in (("", values), (kind.scale_suffix, scales)):
                layer.register_parameter(name + suffix, parameter := nn.Parameter(data, requires_grad=False))
                set_weight_attrs(parameter, {"weight_loader": extra["weight_loader"], "quant_method": kind.strategy})
        if kind.static_inputs:
            _ignore(layer, "w13_input_scale", "w2_input_scale", "w13_input_zero_point", "w2_input_zero_point")

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels would read it."""


def _method(layer: nn.Module, kind: Format | None) -> Any:
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod() if kind is None else EightBitLinear(kind)
    return EightBitExperts(kind, layer) if isinstance(layer, RoutedExperts) and kind else None


class StoredFormat(QuantizationConfig):
    """What our formats share."""

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return ACTIVATION_TYPES

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """vLLM asks only if config.json names no format, and would then quantise with its CUDA kernels."""
        name = "fp8" if issubclass(cls, Fp8Config) else "compressed-tensors"
        raise Refusal(f"runner-core does not support quantising while loading (--quantization {name})")


class BlockFp8Config(StoredFormat, Fp8Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8Config:
        parsed = super().from_config(config)
        if parsed.weight_block_size is None or parsed.store_dtype not in (None, "fp8"):
            raise Refusal(f"this fp8 checkpoint has per-tensor scales or 4-bit experts; {SUPPORTED}")
        return parsed

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        outputs, inputs = self.weight_block_size or [1, 1]
        skipped = is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping)
        return _method(
            layer, None if skipped else Format(torch.float8_e4m3fn, "block", (outputs, inputs), "_scale_inv")
        )


class W8A8Config(StoredFormat, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        parsed = super().from_config(config)
        if parsed.kv_cache_scheme or parsed.transform_config:
            raise Refusal(f"this compressed-tensors checkpoint has an 8-bit KV cache or transforms; {SUPPORTED}")
        for scheme in parsed.target_scheme_map.values():
            _format_of(scheme, parsed.quant_format)
        return parsed

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):  # a checkpoint's targets name the experts' linear layers
            self._add_fused_moe_to_target_scheme_map()  # type: ignore[no-untyped-call]
            scheme = self.get_scheme_dict(layer, f"{prefix}.0.gate_proj")
        else:
            scheme = self.get_scheme_dict(layer, prefix) if isinstance(layer, LinearBase) else None
        return _method(layer, _format_of(scheme, self.quant_format) if scheme else None)


def _format_of(scheme: dict[str, Any], default_layout: str) -> Format:
    weights, inputs, layout = scheme["weights"], scheme.get("input_activations"), scheme.get("format") or default_layout
    if weights is None:
        raise Refusal(f"this compressed-tensors checkpoint quantises no weights; {SUPPORTED}")
    strategy = str(getattr(weights.strategy, "value", weights.strategy))
    stored_plainly = layout in ("int-quantized", "float-quantized", "naive-quantized")
    if not (weights.num_bits == 8 and weights.symmetric and stored_plainly) or strategy not in (
        "block",
        "channel",
        "tensor",
    ):
        symmetry = "symmetric" if weights.symmetric else "asymmetric"
        found = f"{symmetry} {weights.num_bits}-bit weights, scaled per {strategy} and stored as {layout}"
        raise Refusal(f"this compressed-tensors checkpoint has {found}; {SUPPORTED}")
    outputs, columns = weights.block_structure or (1, 1)
    dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
    return Format(dtype, strategy, (outputs, columns), static_inputs=inputs is not None and not inputs.dynamic)


def register() -> None:
    register_quantization_config("fp8")(BlockFp8Config)
    register_quantization_config("compressed-tensors")(W8A8Config)
