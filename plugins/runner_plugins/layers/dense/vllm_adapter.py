"""Converts vLLM's common layers. Its linear layers stay in charge of sharding, and only get a new `quant_method`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GELU, GeluAndMul, GELUTanh, NewGELU, ReLUSquaredActivation, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from runner_graph import all_gather, all_reduce
from runner_plugins.layers.modules import BackendActivation, BackendLinear, BackendNorm, BackendRotary
from runner_strategies import Activation, Backend, Group, Loader, Norm, Plugin

# In these, `act_fn` gets the result of `gate_up_proj` unchanged, and nothing else reads it.
GATED_MLPS = {
    *(f"{family}MLP" for family in ("Llama", "Mistral", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3", "Gemma4")),
    *(f"{family}MLP" for family in ("DeepseekV2", "Granite", "Cohere")),
}
# vLLM puts these in place of the norms in transformers' code.
GATHERING_NORMS = "TPAwareRMSNorm", "TPAwareGemmaRMSNorm"
COHERE_MODULE = "vllm.model_executor.models.commandr"  # by name, as only Cohere's models need to import it
# Each class's activation, and whether it is gated.
ACTIVATIONS: dict[type, tuple[Activation, bool]] = {
    SiluAndMul: (Activation.SILU, True),
    GeluAndMul: (Activation.GELU, True),
    GELU: (Activation.GELU, False),
    GELUTanh: (Activation.GELU_TANH, False),
    NewGELU: (Activation.GELU_TANH, False),
    ReLUSquaredActivation: (Activation.RELU2, False),
}


class LinearMethod(UnquantizedLinearMethod):
    def __init__(self, linear: BackendLinear) -> None:
        self.linear = linear

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear.forward(x, with_bias=bias is not None)


class GatedMethod(LinearMethod):
    """Also applies the gated activation that follows the layer."""

    def __init__(self, linear: BackendLinear, activation: Activation) -> None:
        super().__init__(linear)
        self.activation = activation

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        linear = self.linear
        return linear.backend.gated_linear(x, linear.operand, linear.float_bias, self.activation)


class GatheringMethod(LinearMethod):
    """For a row-parallel layer whose input transform mixes the inputs of all ranks."""

    def __init__(self, linear: BackendLinear, group: Group) -> None:
        super().__init__(linear)
        self.group = group

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().apply(layer, all_gather(x, self.group).movedim(0, -2).flatten(-2), bias)


class VocabularyMethod(UnquantizedEmbeddingMethod):
    def __init__(self, linear: BackendLinear) -> None:
        self.linear = linear

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.linear.forward(x, dtype=torch.float32)
        bias = getattr(layer, "bias", None) if bias is None else bias  # PhiMoE's class loads it and never passes it
        return logits if bias is None else logits.add_(bias)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        rows = self.linear.backend.embed(input_, self.linear.operand)
        dtype = cast(torch.dtype, layer.params_dtype)
        return rows if rows.dtype == dtype else self.linear.backend.cast(rows, dtype)


class WholeRowNorm(BackendNorm):
    """For a norm in transformers' code. If ranks divide its rows, then vLLM's layer gathers and normalises them."""

    def __init__(self, backend: Backend, norm: Norm, original: nn.Module) -> None:
        super().__init__(backend, norm)
        self._original = original.forward

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is not None or x.shape[-1:] != self.norm.gain.shape:
            return cast(Tensor, self._original(x, residual))
        return cast(Tensor, super().forward(x.reshape(-1, x.shape[-1]))).view(x.shape)


class CohereNorm(BackendNorm):
    """For Cohere's norms, which vLLM would compile. They pass the residual on, and may have a gain for each head."""

    def __init__(self, backend: Backend, layer: Any, dtype: torch.dtype) -> None:
        gain, is_by_head = layer.weight.data.float(), layer.weight.dim() > 1
        centred = type(layer).__name__ == "LayerNorm"
        norm = Norm(torch.ones_like(gain[0]) if is_by_head else gain, layer.variance_epsilon, centred=centred)
        super().__init__(backend, norm.prepared_for(torch.float32 if is_by_head else dtype))
        self._head_gains = gain if is_by_head else None

    def forward(self, x: Tensor, residual: Any = None) -> tuple[Tensor, Any]:
        if self._head_gains is None:
            return self.backend.normalize(x, self.norm), residual
        return (self.backend.normalize(x.float(), self.norm) * self._head_gains).to(x.dtype), residual


def _embed_shard(layer: Any, group: Group, ids: Tensor) -> Tensor:
    """The lookup when ranks divide the vocabulary. vLLM's own goes through torch.compile."""
    local_ids = ids - layer.shard_indices.org_vocab_start_index
    clamped = local_ids.clamp(0, max(layer.shard_indices.num_org_elements - 1, 0))
    on_other_rank = (clamped != local_ids) | (layer.shard_indices.num_org_elements == 0)
    rows = layer.quant_method.embedding(layer, clamped).masked_fill_(on_other_rank[..., None], 0)
    return all_reduce(rows, group) if layer.reduce_results else rows


def _router_logits(layer: Any, linear: BackendLinear, x: Tensor) -> Tensor | tuple[Tensor, None]:
    """On a GPU, vLLM's router multiplies by its own weight, which we have taken."""
    logits = linear.forward(x, dtype=layer.out_dtype)
    return (logits, None) if layer.return_bias else logits


def _with_weight(plugin: Plugin, layer: Any, loader: Loader) -> nn.Module | None:
    if (weight := loader.shared_weight(layer)) is None:
        return None
    bias = None if isinstance(layer, ParallelLMHead) else getattr(layer, "bias", None)
    linear = BackendLinear(plugin.backend, weight, bias)
    if type(layer) is nn.Linear:
        return linear
    if not isinstance(layer, LinearBase):
        layer.quant_method = VocabularyMethod(linear)
    elif loader.needs_all_inputs(layer):
        layer.quant_method = GatheringMethod(linear, plugin.ranks.tensor)
    else:
        layer.quant_method = LinearMethod(linear)
    if type(layer).__name__ == "GateLinear" and not layer.skip_bias_add:
        layer.forward = partial(_router_logits, layer, linear)
    if isinstance(layer, VocabParallelEmbedding) and layer.tp_size > 1:
        layer.forward = partial(_embed_shard, layer, plugin.ranks.tensor)  # type: ignore[method-assign]
    converted: nn.Module = layer
    return converted


def _fuse_gate(mlp: Any) -> None:
    """Another plugin may have converted either part, and then the two stay apart.

    transformers has classes of the same names, which may have no `gate_up_proj`.
    """
    method = getattr(getattr(mlp, "gate_up_proj", None), "quant_method", None)
    if type(method) is LinearMethod and isinstance(mlp.act_fn, BackendActivation):
        mlp.gate_up_proj.quant_method = GatedMethod(method.linear, mlp.act_fn.activation)
        mlp.act_fn = nn.Identity()


def _gated_output(backend: Backend, mlp: Callable[[Tensor], Tensor], gate: nn.Module, x: Tensor) -> Tensor:
    return backend.apply_gate(mlp(x), gate(x)[0], sigmoid=True)


def _convert_output_gate(backend: Backend, mlp: Any) -> None:
    """Qwen's shared expert is scaled by the sigmoid of one more linear layer, which its MLP applies in plain torch."""
    if (gate := getattr(mlp, "expert_gate", None)) is not None:
        mlp.expert_gate, mlp.output_gate = None, gate  # it stays a child, under a name that the MLP does not apply
        mlp.forward = partial(_gated_output, backend, mlp.forward, gate)


def _own_norm(plugin: Plugin, layer: Any, loader: Loader) -> nn.Module | None:
    kind, dtype = type(layer), plugin.engine.model.dtype
    if loader.is_norm(layer):
        # vLLM's own RMS norm overwrites its operands on a GPU, so its models do not read them again.
        return BackendNorm(plugin.backend, evolve(loader.norm(layer), in_place=kind is RMSNorm).prepared_for(dtype))
    if kind.__name__ in GATHERING_NORMS:
        return WholeRowNorm(plugin.backend, loader.norm(layer).prepared_for(dtype), layer)
    if kind.__module__ == COHERE_MODULE and kind.__name__ in ("LayerNorm", "RMSNorm"):
        return CohereNorm(plugin.backend, layer, dtype)
    return None


def _as_in_graphs(backend: Backend, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with backend.as_in_graphs():
            return function(*arguments, **keywords)

    return wrapper


def adapt_target(plugin: Plugin, target: nn.Module, **_: Any) -> None:
    """Where eager passes must agree with graphs, so must the plain torch between the layers. It costs some Python."""
    if not (plugin.engine.batch_invariant or plugin.engine.verifies_graphs):
        return
    for name in ("forward", "compute_logits"):
        if hasattr(target, name):
            setattr(target, name, _as_in_graphs(plugin.backend, getattr(target, name)))


def convert_layer(plugin: Plugin, layer: Any, loader: Loader, **_: Any) -> nn.Module | None:
    if isinstance(layer, LinearBase | VocabParallelEmbedding) or type(layer) is nn.Linear:
        return _with_weight(plugin, layer, loader)
    if norm := _own_norm(plugin, layer, loader):
        return norm
    if loader.is_rotary(layer):
        return BackendRotary(plugin.backend, loader.rotary(layer), layer.head_size)
    if type(layer) in ACTIVATIONS:
        activation, gated = ACTIVATIONS[type(layer)]
        if activation.extensions and plugin.backend.overrides(Backend.activate):
            return None  # such a backend predates this activation, and may lack what the portable default needs
        is_tanh = getattr(layer, "approximate", None) == "tanh"
        return BackendActivation(plugin.backend, Activation.GELU_TANH if is_tanh else activation, gated)
    if isinstance(layer, LogitsProcessor):
        layer.head_dtype = None  # type: ignore[assignment]  # `VocabularyMethod` already gives float32
    elif getattr(layer, "use_fused_qk_norm_rope_gate", False):  # on CUDA, Qwen3.5 would go around its norms and rope
        layer.use_fused_qk_norm_rope_gate = False
        loader.convert_children(layer)
    elif type(layer).__name__ in GATED_MLPS:
        loader.convert_children(layer)
        _fuse_gate(layer)
        _convert_output_gate(plugin.backend, layer)
    else:
        return None
    changed_in_place: nn.Module = layer
    return changed_in_place
