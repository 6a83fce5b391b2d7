"""Loading a checkpoint, and noticing the tensors that it lacks.

vLLM's own check skips linear layers and experts, and misses one absent part of a fused weight.
So we write a marker into every row before loading. A row that still has it afterwards was not loaded.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model_loader

from runner_core.bridge.model.format_tensors import config_of, holding_side_tensors, restoring_plain_layers
from runner_core.bridge.model.mapped_tables import mapping_tables
from runner_core.bridge.model.multimodal import outside_towers
from runner_core.bridge.model.stored_shapes import check_unquantized
from runner_core.bridge.model.stored_weights import StoredLinear, StoredMethod
from runner_core.bridge.model.tensor_names import with_vllms_names
from runner_core.bridge.model.truncation import damage_in
from runner_core.bridge.model.unused_tensors import NamedTensors, TensorUse, listed, report_unused
from runner_strategies import Refusal

MARKED_COLUMNS = 16
# In every 16- and 32-bit float type, these bytes form a signalling NaN. No real weight is one.
MARK = (0xA5, 0x7F)
BIASES = "bias", "w13_bias", "w2_bias", "e_score_correction_bias"


def _required(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each tensor that a checkpoint must fill, with its layer and its name there."""
    for layer in model.modules():
        if isinstance(layer, Attention):  # its parameters are optional scales
            continue
        is_stored = isinstance(getattr(layer, "quant_method", None), StoredMethod)  # it counts its tensors itself
        for name, parameter in layer.named_parameters(recurse=False):
            if is_stored and name not in BIASES:
                continue
            if not parameter.is_meta and (parameter.is_floating_point() or parameter.dim() > 1):
                yield layer, name, parameter
        bias = layer._buffers.get("e_score_correction_bias")  # transformers' routers keep it as a buffer
        if bias is not None and not bias.is_meta:
            yield layer, "e_score_correction_bias", bias


def _marked_bytes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The first bytes of each row, and the mark for them."""
    rows = tensor.data[..., :MARKED_COLUMNS] if tensor.dim() > 1 else tensor.data.view(-1, 1)
    found = rows.view(torch.uint8)
    width = found.shape[-1]
    return found, torch.tensor(MARK * width, dtype=torch.uint8, device=tensor.device)[:width]


def _note_missing(model: nn.Module) -> None:
    """Records missing tensors on their layer. It does not refuse yet, as a draft head may use its target's layer."""
    for layer, name, tensor in _required(model):
        found, mark = _marked_bytes(tensor)
        rows = (found == mark).all(-1)
        if not tensor.is_floating_point() and len(mark) < MARKED_COLUMNS:  # real integers may equal so short a mark
            rows = rows.unfold(-1, min(MARKED_COLUMNS // len(mark), rows.shape[-1]), 1).all(-1)
        if rows.any():
            note = name if rows.all() else f"{name} (from index {rows.nonzero()[0].tolist()})"
            vars(layer).setdefault("missing_tensors", []).append(note)
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), StoredMethod):
            if missing := list(method.missing(layer)):
                vars(layer).setdefault("missing_tensors", []).extend(missing)
            elif isinstance(method, StoredLinear):
                method.add_bias(layer)


def _prepare(model: nn.Module) -> None:
    """Readies a model that has just been built for its checkpoint."""
    if format := config_of(model):
        format.before_loading(model)
    for layer in model.modules():
        if not isinstance(getattr(layer, "quant_method", None), StoredMethod):
            check_unquantized(layer)
    for _, _, tensor in _required(model):
        first_bytes, mark = _marked_bytes(tensor)
        first_bytes.copy_(mark)


def _taking_head_bias(model: Any, tensors: NamedTensors) -> NamedTensors:
    """Gives an Eagle head's `fc` the checkpoint's bias. vLLM's class has none, and would drop it."""
    fc = getattr(getattr(model, "model", None), "fc", None)
    for name, tensor in tensors:
        if name == "fc.bias" and isinstance(fc, ReplicatedLinear) and fc.bias is None:
            assert tensor.shape == (fc.output_size,)
            fc.bias = nn.Parameter(tensor.to(fc.weight.device, fc.params_dtype, copy=True), requires_grad=False)
        else:
            yield name, tensor


def load_marked(
    config: VllmConfig, model_config: ModelConfig, prefix: str = "", given: Iterable[tuple[str, Tensor]] | None = None
) -> nn.Module:
    """Builds and loads a model with vLLM's loader, and notes missing and unused tensors.

    `given` takes the place of the checkpoint's files.
    """
    loader = get_model_loader(config.load_config)
    use = TensorUse()

    class Marking(type(loader)):  # type: ignore[misc]
        def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> NamedTensors:
            tensors = use.watch(super().get_all_weights(model_config, model) if given is None else iter(given))
            tensors = with_vllms_names(model, model_config.hf_text_config, tensors)
            if format := config_of(model):
                tensors = restoring_plain_layers(model, format, holding_side_tensors(model, format, tensors))
            return _taking_head_bias(model, tensors)

        def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
            _prepare(model)
            self.enable_weights_track = False  # vLLM's own check, which also fails on a parameter with two names
            try:
                with use, mapping_tables(model, config.load_config.load_format):
                    super().load_weights(model, model_config)
            except SafetensorError as error:
                raise Refusal(damage_in(model_config) or f"{model_config.model} cannot be read: {error}") from error
            except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
                if use.current is None:  # otherwise the tensor that was being loaded has a wrong shape or name
                    raise
                cause = str(error).partition(". The available parameters")[0] or "it has another shape"
                misfit = f"the weights of {model_config.model} do not fit its config.json at {use.current}: {cause}"
                raise Refusal(misfit) from error
            _note_missing(model)

    if config.load_config.load_format != "dummy":
        loader = Marking(config.load_config)
    model: nn.Module = loader.load_model(vllm_config=config, model_config=model_config, prefix=prefix)
    report_unused(outside_towers(model, use.unused()), model_config, config)
    return model


def refuse_missing(model: nn.Module, checkpoint: str) -> None:
    missing = [
        f"{name}.{note}" for name, layer in model.named_modules() for note in vars(layer).get("missing_tensors", ())
    ]
    if missing:
        raise Refusal(f"the checkpoint {checkpoint} lacks tensors for {listed(missing)}")
