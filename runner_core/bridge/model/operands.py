"""Reading weights, norms and rope tables out of vLLM's layers."""

from collections.abc import Mapping
from functools import partial

from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding, RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_core.bridge.model.mapped_tables import copy_mapped_tables, is_mapped
from runner_core.bridge.model.stored_weights import StoredMethod
from runner_core.hooks import Hooks
from runner_core.packing import Packer
from runner_core.profile.structure import canonical
from runner_core.selection import Selection
from runner_strategies import AnyWeight, Norm, Origin, Refusal, Rotary, Weight

# Scaled variants of rope share these, and differ only in their table. M-RoPE's axes are equal for text.
STANDARD_ROTATIONS = tuple(
    kind.forward_native for kind in (RotaryEmbedding, DeepseekScalingRotaryEmbedding, MRotaryEmbedding)
)


def _read_unquantized(parameters: Mapping[str, Tensor]) -> Weight:
    [values] = parameters.values()
    return Weight(values if values.dim() == 3 else values[None])


class VllmLoader(Packer):
    """The part of `runner_strategies.Loader` that reads operands. One serves the target and its drafter."""

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection.backend, selection.packing)
        self._selection = selection
        # A format that only the drafter has must not change the target's tables.
        own = canonical(selection.engine.model.quant_method or "")
        self._hooks = Hooks({name: p for name, p in selection.plugins.items() if p.role != "format" or name == own})
        self._activations = selection.profile.weights.activations or "auto"
        self.names: dict[nn.Module, str] = {}
        self._max_len = 0
        self._taken: set[nn.Parameter] = set()
        self._gathering: set[nn.Module] = set()
        self._shared: dict[nn.Parameter, AnyWeight] = {}

    def start_model(self, model: nn.Module, max_len: int) -> None:
        if self.names:  # the target comes first
            self._hooks = self._selection.hooks
        self.names = {layer: name for name, layer in model.named_modules()}
        self._max_len = max_len

    def _origin(self, layer: nn.Module, name: str) -> Origin:
        where = self.names.get(layer, type(layer).__name__)
        if isinstance(method := getattr(layer, "quant_method", None), StoredMethod):
            matrix = method.matrices[name]
            return Origin(layer=where, parameters=matrix.parameters, read=matrix.read)
        return Origin(layer=where, parameters=(name,), read=_read_unquantized)

    def take_weight(self, layer: nn.Module, name: str = "weight") -> Weight:
        copy_mapped_tables(layer)  # the caller may keep the weight as it is
        return self._take(layer, name)

    def _take(self, layer: nn.Module, name: str) -> Weight:
        origin, tensors = self._origin(layer, name), {}
        for key in origin.parameters:
            if (parameter := getattr(layer, key)) in self._taken:
                raise Refusal(f"two plugins want {origin.layer}.{key}, and the first has taken it")
            self._taken.add(parameter)
            tensors[key], parameter.data = parameter.data, parameter.new_empty(0)
        weight = origin.rebuild(tensors)
        if weight.input_transform and weight.input_transform.inputs > weight.inputs:
            self._gathering.add(layer)
        if isinstance(layer, VocabParallelEmbedding) and weight.scales is None:
            weight = weight.derive(self._converted_table)
        if weight.input_quantization is not None and self._activations != "checkpoint":
            return weight.derive(self._with_chosen_rounding)
        return weight

    def _with_chosen_rounding(self, weight: Weight) -> Weight:
        rounding = None if self._activations == "none" else self.backend.input_rounding(weight)
        return evolve(weight, input_quantization=rounding)

    def _converted_table(self, weight: Weight) -> Weight:
        return self._hooks.convert_table(weight) or weight

    def shared_weight(self, layer: nn.Module) -> AnyWeight | None:
        parameter = getattr(layer, self._origin(layer, "weight").parameters[0])
        if parameter not in self._taken:
            file = parameter.untyped_storage() if is_mapped(parameter) else None
            weight = self._take(layer, "weight")
            if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
                weight = weight.derive(partial(evolve, use="lookup"))
            prepared = self.prepare(weight)
            if any(tensor.untyped_storage() is file for tensor in prepared.tensors):  # neither rounded nor packed
                prepared = self.prepare(evolve(weight, values=weight.values.clone()).with_origin(weight.origin))
            self._shared[parameter] = prepared
        return self._shared.get(parameter)

    def needs_all_inputs(self, layer: nn.Module) -> bool:
        return layer in self._gathering

    def is_norm(self, layer: nn.Module) -> bool:
        if type(layer) is RMSNorm:
            return layer.variance_size_override is None
        if type(layer) in (LayerNorm, nn.LayerNorm):
            return isinstance(layer.weight, Tensor) and layer.weight.dim() == 1
        return type(layer) is GemmaRMSNorm

    def norm(self, layer: nn.Module) -> Norm:
        if isinstance(layer, RMSNorm | GemmaRMSNorm):
            gain, bias = layer.weight.data.float(), getattr(layer, "bias", None)  # a format may add a bias
            gain = gain + 1 if isinstance(layer, GemmaRMSNorm) else gain
            return Norm(gain, layer.variance_epsilon, None if bias is None else bias.data.float())
        if isinstance(layer, LayerNorm | nn.LayerNorm) and layer.weight is not None:
            bias = None if layer.bias is None else layer.bias.data.float()
            return Norm(layer.weight.data.float(), layer.eps, bias, centred=True)
        raise Refusal(f"the norm {type(layer).__name__} is not supported here")

    def is_rotary(self, layer: nn.Module) -> bool:
        return isinstance(layer, RotaryEmbeddingBase) and type(layer).forward_native in STANDARD_ROTATIONS

    def rotary(self, layer: nn.Module) -> Rotary:
        if not (isinstance(layer, RotaryEmbeddingBase) and self.is_rotary(layer)):
            raise Refusal(f"the position embedding {type(layer).__name__} is not supported here")
        if (positions := len(layer.cos_sin_cache)) < self._max_len:
            raise Refusal(f"the model's rope table has {positions} positions; lower --max-model-len to that")
        return Rotary(layer.cos_sin_cache, interleaved=not layer.is_neox_style)
