"""Puts a plugin's layer behind each of vLLM's `Attention` layers."""

from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, EncoderOnlyAttention

from runner_graph import between_pieces
from runner_plugins.attention.gqa.vllm_adapter.encoders import encoder_site
from runner_strategies import Attention as AttentionPlugin
from runner_strategies import CacheLayer, HeadSite, Loader, Refusal, Scoring


class _Impl:
    """Stands where vLLM's `AttentionImpl` would, and calls the plugin's layer."""

    def __init__(self, layer: Any, pending: object, shared_kv: bool) -> None:
        vars(self).update(vars(pending))  # the sizes, which vLLM reads here
        self._layer = layer
        self._shared_kv = shared_kv
        self.can_store = "given_context" in layer.honours and not shared_kv

    def forward(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, output: Tensor, **___: Any
    ) -> None:
        # Gemma 3n computes keys and values even in a layer that must not store them.
        entries = (None, None) if self._shared_kv else (key, value)
        between_pieces(self._layer.attend, query, *entries, output)

    def store(self, key: Tensor, value: Tensor) -> None:
        between_pieces(self._layer.store, key, value)


def _site(module: Any, plugin: AttentionPlugin, loader: Loader, earlier: dict[str, HeadSite], config: Any) -> HeadSite:
    asked, name, sizes = dict(module.impl.asked), module.layer_name, (module.head_size, module.head_size_v)
    soft_cap, slopes = asked.pop("logits_soft_cap", 0.0), asked.pop("alibi_slopes", None)
    sinks = asked.pop("sinks").data.float() if "sinks" in asked else None
    owner = asked.pop("kv_sharing", None)
    is_encoder = type(module) in (Attention, EncoderOnlyAttention) and module.attn_type == "encoder_only"
    if not is_encoder and (type(module) not in (Attention, ChunkedLocalAttention) or module.attn_type != "decoder"):
        asked[type(module).__name__] = module.attn_type
    # vLLM's layer knows neither of these, so a proposer's adapter sets them.
    causal, given_context = getattr(module, "attends_causally", True), getattr(module, "given_context", False)
    causal = causal and not is_encoder
    if sinks is not None and not causal:
        asked["sinks without a causal mask"] = True
    if asked:
        raise Refusal(f"{name} uses {', '.join(asked)}, which the gqa plugin does not support")
    if slopes is not None:
        slopes = torch.as_tensor(slopes, dtype=torch.float32, device=plugin.backend.device)
    chunk = getattr(module, "attention_chunk_size", 0)
    scoring = Scoring(
        scale=module.impl.scale,
        window=module.sliding_window or 0,
        soft_cap=soft_cap,
        causal=causal,
        chunk=chunk if chunk < plugin.engine.max_model_len else 0,
        alibi_slopes=slopes,
    )
    if is_encoder:
        return encoder_site(module, scoring, earlier, config)
    if owner is None:
        cache_format = loader.cache_format(name, *sizes, heads=module.num_kv_heads)
        return HeadSite(name, *sizes, scoring, cache_format, sinks, given_context=given_context)
    if owner not in earlier:
        raise Refusal(f"{name} shares the KV cache of {owner}, so one attention plugin must take both")
    # The scheduler frees the blocks that the owner has no more use for.
    if (earlier[owner].scoring.window, earlier[owner].scoring.chunk) != (scoring.window, scoring.chunk):
        raise Refusal(f"{name} shares the KV cache of {owner}, which has another window")
    return evolve(earlier[owner], scoring=scoring, sinks=sinks, shared_kv=True)


def _refuse_ignored(site: HeadSite, layer: CacheLayer, name: str, plugin: AttentionPlugin) -> None:
    ignored = sorted(site.extensions.difference(layer.honours))
    if site.sinks is not None and getattr(layer, "sinks", None) is None:
        ignored.append("sinks")
    if ignored:
        raise Refusal(f"{name} uses {', '.join(ignored)}, which {type(plugin).__name__} does not support")


def attach(plugin: AttentionPlugin, model: nn.Module, loader: Loader, config: Any = None, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    sites: dict[str, HeadSite] = {}
    for module in model.modules():
        if not isinstance(module, Attention):
            continue
        sites[module.layer_name] = site = _site(module, plugin, loader, sites, config)
        made = plugin.make_layers(site, loader.prepare)
        _refuse_ignored(site, made[0], module.layer_name, plugin)
        # Chunks and ALiBi depend on positions, which a shard numbers anew. vLLM also frees the blocks of past chunks.
        # A shard's mask is always causal.
        if site.scoring.extensions or isinstance(module, ChunkedLocalAttention) or not site.scoring.causal:
            made[0].can_shard = False
        module.impl = _Impl(made[0], module.impl, site.shared_kv)  # type: ignore[assignment]
        module.use_direct_call = True  # on CUDA, vLLM would otherwise call it through a custom operator
        layers += made
    return layers
