"""Asking the plugins how each layer's cache is stored."""

from collections.abc import Sequence

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index

from runner_core.bridge.model.format_tensors import side_tensors_of, within
from runner_core.selection import Selection
from runner_graph.buffers import map_tensors
from runner_strategies import CacheFormat, CacheLayer, CacheSite, Refusal


class CacheFormats:
    def __init__(self, selection: Selection, config: VllmConfig) -> None:
        self._selection, self._config = selection, config
        self._tensors: dict[str, Tensor] = {}
        self._all_heads = 0
        self._chosen: dict[str, CacheFormat] = {}

    def start_model(self, model: nn.Module, *, is_draft: bool) -> None:
        """Notes the side tensors and the KV heads of the model whose layers come next."""
        spec = self._config.speculative_config
        model_config = spec.draft_model_config if spec and is_draft else self._config.model_config
        self._tensors, self._all_heads = side_tensors_of(model), model_config.get_total_num_kv_heads()

    def _asked(self, name: str) -> str:
        """vLLM's own attention layers have read the flags for single layers already."""
        cache, layer = self._config.cache_config, self._config.compilation_config.static_forward_context.get(name)
        skipped = cache.kv_cache_dtype_skip_layers or ()
        is_skipped = "sliding_window" in skipped and getattr(layer, "sliding_window", None)
        if is_skipped or (skipped and str(extract_layer_index(name)) in skipped):
            return str(self._selection.engine.model.dtype).removeprefix("torch.")
        return str(getattr(layer, "kv_cache_dtype", cache.cache_dtype))

    def choose(self, name: str, key_size: int, value_size: int, heads: int, is_latent: bool) -> CacheFormat | None:
        backend, tensor = self._selection.backend, self._selection.ranks.tensor
        all_heads = heads if is_latent else self._all_heads
        first = tensor.rank * all_heads // tensor.size if all_heads > heads else 0  # ranks may hold copies of a head
        site = CacheSite(
            name=name,
            dtype=self._selection.engine.model.dtype,
            asked=self._asked(name),
            heads=range(first, first + heads),
            all_heads=all_heads,
            key_size=key_size,
            value_size=value_size,
            is_latent=is_latent,
            tensors=within(name.rpartition(".")[0], self._tensors),
        )
        if (format := self._selection.hooks.cache_format(site)) is None:
            return None
        backend.check_cache_format(format)
        self._chosen[name] = map_tensors(format, lambda scale: scale.to(backend.device).contiguous())
        return self._chosen[name]

    def refuse_unused(self, plugin: str, layers: Sequence[CacheLayer]) -> None:
        """A plugin that was written before caches had formats would ignore them."""
        for layer in layers:
            if layer.name in self._chosen and layer.cache_format is None:
                raise Refusal(f"the attention plugin '{plugin}' cannot store the cache of {layer.name} in 8 bits")
