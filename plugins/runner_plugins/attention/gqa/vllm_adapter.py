"""Puts a plugin's layer behind each of vLLM's `Attention` layers."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from runner_graph import between_pieces
from runner_strategies import Attention as AttentionPlugin
from runner_strategies import CacheLayer, HeadSite, Loader, Refusal, Scoring


class _Impl:
    """Stands where vLLM's `AttentionImpl` would, and calls the plugin's layer."""

    def __init__(self, layer: Any, pending: object) -> None:
        vars(self).update(vars(pending))  # the sizes, which vLLM reads here
        self._layer = layer

    def forward(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, output: Tensor, **___: Any
    ) -> None:
        between_pieces(self._layer.attend, query, key, value, output)


def attach(plugin: AttentionPlugin, model: nn.Module, loader: Loader, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    for module in model.modules():
        if not isinstance(module, Attention):
            continue
        asked = dict(module.impl.asked)  # type: ignore[attr-defined]
        soft_cap = asked.pop("logits_soft_cap", 0.0)
        sinks = asked.pop("sinks").data.float() if "sinks" in asked else None
        if type(module) is not Attention or module.attn_type != "decoder":
            asked[type(module).__name__] = module.attn_type
        if asked:
            raise Refusal(f"{module.layer_name} uses {', '.join(asked)}, which the gqa plugin does not support")
        scoring = Scoring(scale=module.impl.scale, window=module.sliding_window or 0, soft_cap=soft_cap)
        name, sizes = module.layer_name, (module.head_size, module.head_size_v)
        cache_format = loader.cache_format(name, *sizes, heads=module.num_kv_heads)
        made = plugin.make_layers(HeadSite(name, *sizes, scoring, cache_format, sinks), loader.prepare)
        if sinks is not None and getattr(made[0], "sinks", None) is None:
            raise Refusal(f"{name} uses sinks, which {type(plugin).__name__} does not support")
        module.impl = _Impl(made[0], module.impl)  # type: ignore[assignment]
        module.use_direct_call = True  # on CUDA, vLLM would otherwise call it through a custom operator
        layers += made
    return layers
