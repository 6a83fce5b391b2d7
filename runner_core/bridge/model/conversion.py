"""Moving a loaded model's layers onto the backend.

Only this model's own modules change; nothing in vLLM does. A layer that is not known here keeps its
plain torch, and becomes callback nodes in a graph.
"""

from functools import partial
from typing import Any, cast

from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GELU, GeluAndMul, GELUTanh, NewGELU, SiluAndMul
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from runner_core.bridge.model.experts import backend_experts
from runner_core.bridge.model.layers import (
    BackendActivation,
    BackendLinear,
    BackendNorm,
    BackendRotary,
    GatedMethod,
    LinearMethod,
    VocabularyMethod,
)
from runner_core.bridge.model.operands import VllmLoader, is_plain_norm, is_plain_rotary
from runner_graph import all_reduce
from runner_strategies import Activation, AnyWeight, Group, Ranks

# In these, `act_fn` gets the result of `gate_up_proj` unchanged, and nothing else reads it.
GATED_MLPS = {f"{family}MLP" for family in ("Llama", "Mistral", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3", "DeepseekV2")}


def _embed_shard(layer: Any, group: Group, ids: Tensor) -> Tensor:
    """vLLM's own way goes through torch.compile."""
    local = ids - layer.shard_indices.org_vocab_start_index
    own = local.clamp(0, max(layer.shard_indices.num_org_elements - 1, 0))
    elsewhere = (own != local) | (layer.shard_indices.num_org_elements == 0)
    rows = layer.quant_method.embedding(layer, own).masked_fill_(elsewhere[..., None], 0)
    return all_reduce(rows, group) if layer.reduce_results else rows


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


def _fuse_gate(mlp: Any) -> None:
    if isinstance(mlp.act_fn, BackendActivation):
        mlp.gate_up_proj.quant_method = GatedMethod(mlp.gate_up_proj.quant_method.linear, mlp.act_fn.activation)
        mlp.act_fn = nn.Identity()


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
            return backend_experts(layer, self._loader, self._ranks, layer.gate and self._linear(layer.gate), shared)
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
            if type(layer).__name__ in GATED_MLPS:
                _fuse_gate(layer)
        return layer
