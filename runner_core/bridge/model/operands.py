"""Reading weights, norms and rope tables out of vLLM's layers."""

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding

from runner_core.bridge.model.formats import EightBitMethod
from runner_core.packing import Packer
from runner_strategies import Norm, Refusal, Rotary, Weight

PLAIN_ROTATIONS = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)


def is_plain_norm(layer: nn.Module) -> bool:
    if type(layer) is RMSNorm:
        return layer.variance_size_override is None
    if type(layer) in (LayerNorm, nn.LayerNorm):
        return isinstance(layer.weight, torch.Tensor) and layer.weight.dim() == 1
    return type(layer) is GemmaRMSNorm


def is_plain_rotary(layer: nn.Module) -> bool:
    """Scaled variants differ only in their table."""
    return isinstance(layer, RotaryEmbeddingBase) and type(layer).forward_native in PLAIN_ROTATIONS


class VllmLoader(Packer):
    max_len = 0  # of the model that is being read

    def take_weight(self, layer: nn.Module, name: str = "weight") -> Weight:
        def take(name: str) -> torch.Tensor:
            parameter = getattr(layer, name)
            data: torch.Tensor = parameter.data
            parameter.data = parameter.new_empty(0)
            return data

        values, method = take(name), getattr(layer, "quant_method", None)
        values = values if values.dim() == 3 else values[None]
        if isinstance(method, EightBitMethod):
            return method.format.weight(values, take(name + method.format.scale_suffix), method.parts[name])
        return Weight(values)

    def norm(self, layer: nn.Module) -> Norm:
        if isinstance(layer, RMSNorm | GemmaRMSNorm):
            gain = layer.weight.data.float()
            return Norm(gain + 1 if isinstance(layer, GemmaRMSNorm) else gain, layer.variance_epsilon)
        if isinstance(layer, LayerNorm | nn.LayerNorm) and layer.weight is not None:
            bias = None if layer.bias is None else layer.bias.data.float()
            return Norm(layer.weight.data.float(), layer.eps, bias, centred=True)
        raise Refusal(f"the norm {type(layer).__name__} is not supported here")

    def rotary(self, layer: nn.Module) -> Rotary:
        if not (isinstance(layer, RotaryEmbeddingBase) and is_plain_rotary(layer)):
            raise Refusal(f"the position embedding {type(layer).__name__} is not supported here")
        if (positions := len(layer.cos_sin_cache)) < self.max_len:
            raise Refusal(f"the model's rope table has {positions} positions; lower --max-model-len to that")
        return Rotary(layer.cos_sin_cache, interleaved=not layer.is_neox_style)
