"""Moving a loaded model's layers onto the backend.

Only this model's own modules change; nothing in vLLM does. A layer that is not known here keeps its
plain torch, and becomes callback nodes in a graph.
"""

from functools import partial
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GELU, GeluAndMul, GELUTanh, NewGELU, SiluAndMul
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from runner_core.bridge.experts import BackendExperts
from runner_core.bridge.operands import VllmLoader, is_plain_norm, is_plain_rotary
from runner_graph import all_reduce
from runner_strategies import Activation, AnyWeight, Backend, Group, Norm, Ranks, Rotary


class BackendLinear(nn.Module):
    def __init__(self, backend: Backend, weight: AnyWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.backend = backend
        self.operand = weight
        self.float_bias = None if bias is None else bias.detach().float()

    def forward(self, x: Tensor, *, with_bias: bool = True, dtype: torch.dtype | None = None) -> Tensor:
        return self.backend.linear(x, self.operand, self.float_bias if with_bias else None, dtype)


class LinearMethod(UnquantizedLinearMethod):
    """vLLM's layer stays in charge of sharding, and asks this for the product."""

    def __init__(self, linear: BackendLinear) -> None:
        self.linear = linear

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear.forward(x, with_bias=bias is not None)


class VocabularyMethod(UnquantizedEmbeddingMethod):
    def __init__(self, linear: BackendLinear) -> None:
        self.linear = linear

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.linear.forward(x, dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        return self.linear.backend.embed(input_, self.linear.operand)


def _embed_shard(layer: Any, group: Group, ids: Tensor) -> Tensor:
    """vLLM's own way goes through torch.compile."""
    local = ids - layer.shard_indices.org_vocab_start_index
    own = local.clamp(0, max(layer.shard_indices.num_org_elements - 1, 0))
    elsewhere = (own != local) | (layer.shard_indices.num_org_elements == 0)
    rows = layer.quant_method.embedding(layer, own).masked_fill_(elsewhere[..., None], 0)
    return all_reduce(rows, group) if layer.reduce_results else rows


class BackendNorm(nn.Module):
    def __init__(self, backend: Backend, norm: Norm) -> None:
        super().__init__()
        self.backend = backend
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return self.backend.normalize(x, self.norm)
        return self.backend.add_normalize(x, residual, self.norm)


class BackendActivation(nn.Module):
    def __init__(self, backend: Backend, activation: Activation, gated: bool) -> None:
        super().__init__()
        self.backend = backend
        self.activation = activation
        self.gated = gated

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.activate(x, self.activation, self.gated)


class BackendRotary(nn.Module):
    def __init__(self, backend: Backend, rotary: Rotary, head_size: int) -> None:
        super().__init__()
        self.backend = backend
        self.rotary = rotary
        self.head_size = head_size

    def forward(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for x in (query, key):
            if x is not None:
                self.backend.rotate(x.view(positions.shape[0], -1, self.head_size), positions, self.rotary)
        return query, key


def _activation_of(layer: nn.Module) -> tuple[Activation, bool] | None:
    if type(layer) is GeluAndMul:
        return Activation.GELU_TANH if layer.approximate == "tanh" else Activation.GELU, True
    known: dict[type, tuple[Activation, bool]] = {
        SiluAndMul: (Activation.SILU, True),
        GELU: (Activation.GELU, False),
        GELUTanh: (Activation.GELU_TANH, False),
        NewGELU: (Activation.GELU_TANH, False),
    }
    return known.get(type(layer))


class LayerMover:
    """One mover serves the target and its drafter, which may share layers."""

    def __init__(self, loader: VllmLoader, ranks: Ranks) -> None:
        self._loader = loader
        self._ranks = ranks
        self._backend = loader.backend
        self._tied: dict[nn.Parameter, AnyWeight] = {}

    def move(self, module: nn.Module) -> None:
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = self._moved(child)

    def _linear(self, layer: Any) -> BackendLinear:
        if layer.weight not in self._tied:
            weight = self._loader.take_weight(layer)
            if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
                weight = evolve(weight, use="lookup")
            self._tied[layer.weight] = self._loader.prepare(weight)
        bias = None if isinstance(layer, ParallelLMHead) else getattr(layer, "bias", None)
        return BackendLinear(self._backend, self._tied[layer.weight], bias)

    def _moved(self, layer: nn.Module) -> nn.Module:
        if isinstance(layer, VocabParallelEmbedding):
            layer.quant_method = VocabularyMethod(self._linear(layer))
            if layer.tp_size > 1:
                cast(Any, layer).forward = partial(_embed_shard, layer, self._ranks.tensor)
        elif isinstance(layer, LinearBase):
            if cast(Tensor, layer.weight).numel():  # otherwise a plugin has taken it
                layer.quant_method = LinearMethod(self._linear(layer))
        elif isinstance(layer, LogitsProcessor):
            cast(Any, layer).head_dtype = None  # the head's own method gives float32
        elif isinstance(layer, MoERunner):
            shared = layer.shared_experts and self._moved(layer.shared_experts._layer)
            return BackendExperts(layer, self._loader, self._ranks, layer.gate and self._linear(layer.gate), shared)
        elif type(layer) is nn.Linear:
            return self._linear(layer)
        elif is_plain_norm(layer):
            return BackendNorm(self._backend, self._loader.norm(layer))
        elif is_plain_rotary(layer):
            return BackendRotary(self._backend, self._loader.rotary(layer), int(layer.head_size))  # type: ignore[arg-type]
        elif (activation := _activation_of(layer)) is not None:
            return BackendActivation(self._backend, *activation)
        else:
            self.move(layer)
        return layer
