"""The tensors of a quantised checkpoint that vLLM's model class cannot take as they are."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ReplicatedLinear

from runner_core.bridge.model.formats import ReadByPlugin
from runner_core.bridge.model.stored_matrix import StoredMatrix
from runner_core.bridge.model.stored_weights import converted
from runner_core.bridge.model.unused_tensors import NamedTensors, mark_used
from runner_strategies import WeightScheme

FROM_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+\..*)")


def layer_key(name: str) -> str:
    """What a checkpoint's name and vLLM's have in common: the decoder layer's index, and the path within it."""
    found = FROM_LAYER.search(name)
    return found[1].replace(".mtp_block.", ".") if found else name


def config_of(model: nn.Module) -> ReadByPlugin | None:
    """The format with which the model was built. A drafter may have its target's, or one of its own."""
    configs = (getattr(layer, "quant_config", None) for layer in model.modules())
    return next((config for config in configs if isinstance(config, ReadByPlugin)), None)


def side_tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """What `holding_side_tensors` has kept, by the checkpoint's names."""
    tensors: dict[str, Tensor] = vars(model).setdefault("side_tensors", {})
    return tensors


def within(module: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that belong to a module of vLLM's, by their names within it."""
    prefix = layer_key(module) + "."
    return {key.removeprefix(prefix): tensors[name] for name in tensors if (key := layer_key(name)).startswith(prefix)}


def holding_side_tensors(model: nn.Module, config: ReadByPlugin, tensors: NamedTensors) -> NamedTensors:
    """Keeps the format's side tensors from vLLM, which has no parameters for them."""
    pattern = config.plugin().side_tensors
    for name, tensor in tensors:
        if pattern and re.search(pattern, name):
            side_tensors_of(model)[name] = tensor.clone()
        else:
            yield name, tensor


def read_side_tensors(model: nn.Module, checkpoint: str) -> None:
    """For a model that is built but not loaded, since they decide its cache. Nothing is downloaded for this."""
    if (config := config_of(model)) is None or not (pattern := config.plugin().side_tensors):
        return
    for path in Path(checkpoint).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = filter(re.compile(pattern).search, file.keys())
            side_tensors_of(model).update({name: file.get_tensor(name) for name in names})


def _restored(scheme: WeightScheme, stored: Mapping[str, Tensor], layer: Any) -> Tensor | None:
    """The layer's weight in float32, or None while some of its tensors are still to come."""
    outputs, inputs = shape = layer.weight.shape
    matrix = StoredMatrix(scheme=scheme, parts=(outputs,), inputs=inputs)
    tensors = {name: stored[name].float() for name in scheme.whole if name in stored}
    for source in stored.keys() - tensors.keys():
        found = converted(scheme, source, stored[source], shape)
        tensors |= {name: matrix.fitted(name, tensor, shape).contiguous() for name, tensor in found.items()}
    if tensors.keys() < set(matrix.parameters):
        return None
    if scheme.bias and layer.bias is None and (bias := scheme.bias(matrix.tensors(tensors))) is not None:
        layer.bias = nn.Parameter(bias.to(layer.weight.device), requires_grad=False)
    return matrix.read(tensors).as_matrix()


def restoring_plain_layers(model: nn.Module, config: ReadByPlugin, tensors: NamedTensors) -> NamedTensors:
    """Dequantises the small layers that vLLM builds unquantised whatever the checkpoint has, such as a router."""
    plain = {
        layer_key(name): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | ReplicatedLinear) and config.is_never_quantized(layer, name)
    }
    waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    done = set()
    for name, tensor in tensors:
        module, _, last = name.rpartition(".")
        layer, is_float = plain.get(layer_key(module)), tensor.is_floating_point() and tensor.itemsize > 1
        scheme = None if layer is None or (last == "weight" and is_float) else config.checked_scheme(layer, module)
        if scheme is None or last not in (*scheme.tensors, *scheme.converters, *scheme.ignored, *scheme.whole):
            yield name, tensor
        elif module not in done:
            waiting[module][last] = tensor.clone()
            if (weight := _restored(scheme, waiting[module], layer)) is not None:
                done.add(module)
                del waiting[module]
                yield f"{module}.weight", weight
        else:
            mark_used(tensor)  # one that the scheme ignores
