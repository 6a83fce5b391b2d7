"""Puts a `GQALayer` behind each of vLLM's `Attention` layers."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from runner_graph import between_pieces
from runner_plugins.gqa import GQA, GQALayer
from runner_strategies import CacheLayer, Refusal, Scoring


class _Impl:
    def __init__(self, layer: GQALayer, pending: object) -> None:
        vars(self).update(vars(pending))  # the sizes, which vLLM reads here
        self._layer = layer

    def forward(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, output: Tensor, **___: Any
    ) -> None:
        between_pieces(self._layer.attend, query, key, value, output)


def attach(plugin: GQA, model: nn.Module, **_: Any) -> list[CacheLayer]:
    layers: list[CacheLayer] = []
    for module in model.modules():
        if not isinstance(module, Attention):
            continue
        asked = dict(module.impl.asked)  # type: ignore[attr-defined]
        soft_cap = asked.pop("logits_soft_cap", 0.0)
        if type(module) is not Attention or module.attn_type != "decoder":
            asked[type(module).__name__] = module.attn_type
        if asked:
            raise Refusal(f"{module.layer_name} uses {', '.join(asked)}, which the gqa plugin does not support")
        scoring = Scoring(scale=module.impl.scale, window=module.sliding_window or 0, soft_cap=soft_cap)
        layer = GQALayer(module.layer_name, plugin.backend, module.head_size, module.head_size_v, scoring)
        module.impl = _Impl(layer, module.impl)  # type: ignore[assignment]
        layers.append(layer)
    return layers
