"""vLLM's own config parses the settings, and finds the layers that they leave out."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_plugins.formats.awq import awq_scheme
from runner_strategies import Refusal, WeightScheme, common_scheme, stored_names


def _is_named(layer: str, names: list[str]) -> bool:
    """A name is some whole parts of a layer's, so `mlp.gate` does not mean `mlp.gate_proj`."""
    return any(f".{name.strip('.')}." in f".{layer}." for name in names)


class FormatConfig(AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AutoAWQConfig:
        layout, bits = str(config.get("version") or "gemm").lower(), config.get("bits", config.get("w_bit"))
        if (layout, bits) != ("gemm", 4):
            raise Refusal(f"this AWQ checkpoint has {bits} bits in the layout {layout}; the plugin reads 4 in gemm")
        return super().from_config(config)

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        scheme = awq_scheme(None if self.group_size < 0 else self.group_size)
        if isinstance(layer, VocabParallelEmbedding):
            return scheme if self.lm_head_quantized and isinstance(layer, ParallelLMHead) else None
        names = stored_names(prefix, self.packed_modules_mapping, is_experts=isinstance(layer, RoutedExperts))
        return common_scheme({name: None if _is_named(name, self.modules_to_not_convert) else scheme for name in names})
