"""vLLM's own config parses the settings, and applies their `dynamic` rules."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_plugins.formats.gptq import gptq_scheme
from runner_strategies import Refusal, WeightScheme, common_scheme, stored_names


def _refuse_unreadable(settings: dict[str, Any], what: str) -> None:
    bits, is_symmetric = settings.get("bits"), settings.get("sym", True)
    if bits not in (4, 8) or not is_symmetric:
        kind = f"{'symmetric' if is_symmetric else 'asymmetric'} {bits}-bit"
        raise Refusal(f"{what} has {kind} weights; as in vLLM, GPTQ's must be symmetric and have 4 or 8 bits")


class FormatConfig(AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AutoGPTQConfig:
        _refuse_unreadable(config, "this checkpoint")
        if (layout := config.get("checkpoint_format") or "gptq") not in ("gptq", "gptq_v2"):
            raise Refusal(f"this GPTQ checkpoint is stored as {layout}; the plugin reads gptq and gptq_v2")
        return super().from_config(config)

    def _scheme(self, name: str) -> WeightScheme | None:
        if (rule := get_dynamic_override(self, name)) is False:
            return None
        settings = self.full_config | (rule if isinstance(rule, dict) else {})
        _refuse_unreadable(settings, name)
        return gptq_scheme(settings["bits"], None if settings["group_size"] < 0 else settings["group_size"])

    def _is_listed(self, name: str) -> bool:
        listed = self.modules_in_block_to_quantize
        return not listed or name in listed or any(f".{name}".endswith(f".{ending}") for ending in listed)

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        if isinstance(layer, VocabParallelEmbedding):
            return self._scheme(prefix) if self.lm_head_quantized and isinstance(layer, ParallelLMHead) else None
        names = stored_names(prefix, self.packed_modules_mapping, is_experts=isinstance(layer, RoutedExperts))
        if self._is_listed(prefix) and not any(map(self._is_listed, names)):  # the checkpoint has them fused already
            return self._scheme(prefix)
        return common_scheme({name: self._scheme(name) if self._is_listed(name) else None for name in names})
