"""vLLM's own config parses the settings, and matches their targets to layers."""

from typing import Any, cast

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.config import get_safetensors_params_metadata

from runner_plugins.formats.compressed_tensors.schemes import scheme_for
from runner_strategies import Refusal, WeightScheme, common_scheme, stored_names

TABLES = "lm_head", "embed_tokens"


def _scheme(group: dict[str, Any], default_layout: str) -> WeightScheme:
    if group.get("output_activations"):
        raise Refusal("this compressed-tensors checkpoint rounds its layers' outputs, which the plugin cannot do")
    return scheme_for(group["weights"], group.get("input_activations"), group.get("format") or default_layout)


def _check_cache(scheme: dict[str, Any]) -> None:
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and scheme.get("symmetric", True)
    if not is_fp8 or scheme.get("dynamic") or scheme.get("strategy") not in ("tensor", "attn_head"):
        raise Refusal(f"kv_cache_scheme must be symmetric FP8 with fixed scales by tensor or head, not {scheme}")


class FormatConfig(CompressedTensorsConfig):
    quantized_tables: tuple[str, ...] = ()
    has_cache_scales = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        # With this key, vLLM's attention layers would prepare for its own FP8 kernels.
        if cache := config.pop("kv_cache_scheme", None):
            _check_cache(cache)
        parsed = cast(FormatConfig, super().from_config(config))
        parsed.has_cache_scales = bool(cache)
        if parsed.transform_config:
            raise Refusal("this compressed-tensors checkpoint has a transform_config, which the plugin cannot apply")
        for group in parsed.target_scheme_map.values():
            _scheme(group, parsed.quant_format)  # to refuse before any worker starts
        return parsed

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Settings often leave a 16-bit output layer out of `ignore`, so its tensors decide."""
        stored = get_safetensors_params_metadata(model_name, revision=revision)
        scaled = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
        self.quantized_tables = tuple(name for name in scaled if name.endswith(TABLES))
        cache_scales = " ".join(name for name in stored if name.endswith(".k_scale"))
        for layer in range(hf_config.get_text_config().num_hidden_layers if self.has_cache_scales and stored else 0):
            if f".{layer}." not in cache_scales:
                raise Refusal(f"the checkpoint {model_name} has a kv_cache_scheme, but lacks k_scale for layer {layer}")

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        if isinstance(layer, VocabParallelEmbedding):
            if prefix not in self.quantized_tables:
                return None
            # Targets name the classes that transformers has for these.
            layer = object.__new__(nn.Linear if isinstance(layer, ParallelLMHead) else nn.Embedding)
        is_experts, linear = isinstance(layer, RoutedExperts), object.__new__(nn.Linear)
        names = stored_names(prefix, self.packed_modules_mapping, is_experts=is_experts)
        if is_experts:  # targets name an expert's linear layers, or else vLLM's class
            group = self.get_scheme_dict(linear, names[0]) or self.get_scheme_dict(layer, names[0])
        else:
            group = self.get_scheme_dict(layer, prefix)
        if not group:
            return None
        # vLLM takes the first part's group without a look at the others'.
        common_scheme({name: _scheme(self.get_scheme_dict(linear, name) or group, self.quant_format) for name in names})
        return _scheme(group, self.quant_format)
