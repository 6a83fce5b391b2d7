"""Reading weights, norms and rope tables out of vLLM's layers."""

from weakref import WeakSet

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding

from runner_strategies import AnyWeight, Backend, Norm, Packing, Refusal, Rotary, Weight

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


class VllmLoader:
    def __init__(self, backend: Backend, packing: Packing) -> None:
        self.backend = backend
        self._packing = packing
        self._prepared: WeakSet[AnyWeight] = WeakSet()

    @property
    def prepared_bytes(self) -> int:
        tensors = {t.data_ptr(): t for w in self._prepared for t in (w.values, w.scales) if t is not None}
        return sum(tensor.nbytes for tensor in tensors.values())

    def take_weight(self, layer: nn.Module, name: str = "weight") -> Weight:
        parameter = getattr(layer, name)
        values, parameter.data = parameter.data, parameter.new_empty(0)
        return Weight(values if values.dim() == 3 else values[None])

    def prepare(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        wanted = self._packing == "always" or (self._packing == "quantized" and weight.scales is not None)
        prepared = self.backend.pack(weight) if wanted or always_pack else weight
        self._prepared.add(prepared)
        return prepared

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
        return Rotary(layer.cos_sin_cache, interleaved=not layer.is_neox_style)
