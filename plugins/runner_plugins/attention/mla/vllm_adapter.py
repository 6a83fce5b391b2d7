"""Takes the place of vLLM's latent attention wrapper, which is handed all of a layer's projections."""

from collections.abc import Iterator, Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

from runner_graph import between_pieces
from runner_strategies import Attention, CacheLayer, LatentAdapters, LatentSite, LatentSizes, Loader, Refusal, Rotary

logger = init_logger("vllm.runner_plugins.attention.mla")


def bias_of(layer: Any) -> Tensor | None:
    """The models have none here, but a quantiser's smoothing may add one."""
    return None if layer.bias is None else cast(Tensor, layer.bias.data.float())


_unrotated_tables: WeakValueDictionary[tuple[Attention, int], Tensor] = WeakValueDictionary()


def _no_rotation(size: int, plugin: Attention) -> Rotary:
    """Kimi Linear has the rope part of each key, and does not rotate it. A table of zero angles says that."""
    if (table := _unrotated_tables.get((plugin, size))) is None:
        engine = plugin.engine
        table = torch.zeros(engine.max_model_len, size, dtype=engine.model.dtype, device=plugin.backend.device)
        table[:, : size // 2] = 1
        _unrotated_tables[plugin, size] = table
    return Rotary(table, interleaved=True)


class LatentCache(AttentionLayerBase):
    """Asks vLLM's planner for one entry of `size` for each token."""

    def __init__(self, name: str, size: int, config: VllmConfig) -> None:
        self._size = size
        self._dtype = cast(torch.dtype, config.model_config.dtype)
        self._backend = get_attn_backend(size, self._dtype, "auto", use_mla=True)
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[AttentionBackend]:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        block_size = vllm_config.cache_config.block_size
        spec = MLAAttentionSpec(
            block_size=block_size, num_kv_heads=1, max_tp_shards=1, head_size=self._size, dtype=self._dtype
        )
        return FullAttentionManager.layer_config(spec)


class LatentAttention(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: object = None,
        quant_config: object = None,
        prefix: str = "",
        skip_topk: bool = False,
        **_: Any,
    ) -> None:
        nn.Module.__init__(self)
        if mla_modules.g_proj is not None or getattr(
            get_current_vllm_config().model_config.hf_text_config, "mla_use_output_gate", False
        ):
            raise Refusal(f"{prefix} has an output gate, which the mla plugin does not support")
        self.sizes = LatentSizes(
            heads=num_heads, rank=kv_lora_rank, nope=qk_nope_head_dim, rope=qk_rope_head_dim, value=v_head_dim
        )
        self.scale = scale
        self.parts: Any = mla_modules  # they stay children of the model's own attention module
        self.cache_name = f"{prefix}.attn"
        self.shares_index = skip_topk
        self.selection: Tensor | None = mla_modules.topk_indices_buffer  # what the last pass attended to
        self.given_selection: Tensor | None = None  # a drafter sets it for a pass that skips the indexer
        self.layers: Sequence[Any] = ()  # the plugin's
        LatentCache(self.cache_name, kv_lora_rank + qk_rope_head_dim, get_current_vllm_config())

    def take_site(self, plugin: Attention, loader: Loader, config: VllmConfig) -> LatentSite:
        """Takes the weights out of vLLM's layers."""
        parts, rope_name = self.parts, None
        # Beside recurrent layers, vLLM would put the two parts into cache groups with different block tables.
        if plugin.backend.rope_apart and not config.model_config.is_hybrid:
            LatentCache(self.cache_name, self.sizes.rank, config)
            LatentCache(rope_name := f"{self.cache_name}.rope", self.sizes.rope, config)
        if parts.kv_b_proj.bias is not None:
            raise Refusal(f"the kv_b_proj of {self.cache_name} has a bias, which absorbed attention cannot add")
        down, query_up = parts.fused_qkv_a_proj or parts.kv_a_proj_with_mqa, parts.q_b_proj or parts.q_proj
        adapters = [getattr(layer, "adapters", None) for layer in (down, query_up, parts.kv_b_proj)]
        return LatentSite(
            adapters=LatentAdapters(*adapters) if any(adapters) else None,
            name=self.cache_name,
            rope_name=rope_name,
            sizes=self.sizes,
            dtype=plugin.engine.model.dtype,
            scale=self.scale,
            down=loader.take_weight(down),
            down_bias=bias_of(down),
            query_norm=parts.q_a_layernorm and loader.norm(parts.q_a_layernorm),
            query_up=loader.take_weight(query_up),
            query_up_bias=bias_of(query_up),
            latent_norm=loader.norm(parts.kv_a_layernorm),
            latent_up=loader.take_weight(parts.kv_b_proj),
            rotary=loader.rotary(parts.rotary_emb) if parts.rotary_emb else _no_rotation(self.sizes.rope, plugin),
            cache_format=loader.cache_format(self.cache_name, self.sizes.rope, self.sizes.rank, is_latent=True),
        )

    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None, skip_o_proj: bool = False
    ) -> Tensor:
        if llama_4_scaling is not None:
            raise Refusal("the mla plugin does not support llama_4_scaling")
        out = hidden_states.new_empty(len(hidden_states), self.sizes.heads, self.sizes.value)
        given = () if self.given_selection is None else (self.given_selection,)
        between_pieces(self.layers[0].attend, hidden_states, positions, out, *given)
        result: Tensor = out.flatten(1) if skip_o_proj else self.parts.o_proj(out.flatten(1))[0]
        return result


def register(config: VllmConfig, **_: Any) -> None:
    if config.model_config.architecture == "KimiLinearForCausalLM":
        from vllm.models.kimi_k3.xpu.mla import KimiK3MultiHeadLatentAttentionWrapper as Wrapper

        if maybe_get_oot_by_class(Wrapper) is Wrapper:  # vLLM looks a replacement up by the exact class
            Wrapper.register_oot(type("KimiLatentAttention", (LatentAttention, Wrapper), {}))
    if maybe_get_oot_by_class(MultiHeadLatentAttentionWrapper) is not LatentAttention:
        MultiHeadLatentAttentionWrapper.register_oot(LatentAttention)


def latent_modules(model: nn.Module) -> Iterator[LatentAttention]:
    return (module for module in model.modules() if isinstance(module, LatentAttention))


def attach(plugin: Attention, model: nn.Module, loader: Loader, config: VllmConfig, **_: Any) -> list[CacheLayer]:
    for module in latent_modules(model):
        if not module.layers:
            module.layers = plugin.make_layers(module.take_site(plugin, loader, config), loader.prepare)
    if released := plugin.stats().get("released_bytes"):
        logger.info("This node only decodes, so %d bytes of prefill weights were released.", released)
    return [layer for module in latent_modules(model) for layer in module.layers]
