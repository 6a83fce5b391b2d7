"""vLLM's own config parses the settings, and matches their targets to layers."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

from runner_plugins.formats.eight_bit import BY_CHANNEL, BY_TENSOR, eight_bit_scheme
from runner_strategies import Refusal, WeightScheme

UNPACKED_LAYOUTS = ("int-quantized", "float-quantized", "naive-quantized")


def _refusal(what: str) -> Refusal:
    supported = "the compressed_tensors plugin reads symmetric 8-bit weights"
    return Refusal(f"this compressed-tensors checkpoint {what}; {supported}")


def _scheme(group: dict[str, Any], default_layout: str) -> WeightScheme:
    """For one of the checkpoint's `config_groups`."""
    weights, inputs, layout = group["weights"], group.get("input_activations"), group.get("format") or default_layout
    if weights is None:
        raise _refusal("quantises no weights")
    strategy = str(getattr(weights.strategy, "value", weights.strategy))
    blocks: dict[str, Any] = {"block": weights.block_structure, "channel": BY_CHANNEL, "tensor": BY_TENSOR}
    if not (weights.num_bits == 8 and weights.symmetric and layout in UNPACKED_LAYOUTS and strategy in blocks):
        symmetry = "symmetric" if weights.symmetric else "asymmetric"
        raise _refusal(f"has {symmetry} {weights.num_bits}-bit weights, scaled per {strategy} and stored as {layout}")
    dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
    has_input_scales = inputs is not None and not inputs.dynamic
    ignored = ("input_scale", "input_zero_point") if has_input_scales else ()
    return eight_bit_scheme(dtype, blocks[strategy], "weight_scale", ignored)


class FormatConfig(CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        parsed = super().from_config(config)
        if parsed.kv_cache_scheme or parsed.transform_config:
            raise _refusal("has an 8-bit KV cache or transforms")
        for group in parsed.target_scheme_map.values():
            _scheme(group, parsed.quant_format)  # to refuse before any worker starts
        return parsed

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        if isinstance(layer, RoutedExperts):  # a checkpoint's targets name the experts' linear layers
            self._add_fused_moe_to_target_scheme_map()  # type: ignore[no-untyped-call]
            prefix += ".0.gate_proj"
        group = self.get_scheme_dict(layer, prefix)
        return _scheme(group, self.quant_format) if group else None
