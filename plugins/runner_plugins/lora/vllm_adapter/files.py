"""Reads an adapter that PEFT has saved, and finds the layer for each of its matrices."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path, parse_fine_tuned_lora_name
from vllm.model_executor.models.utils import is_pp_missing_parameter
from vllm.model_executor.utils import get_packed_modules_mapping

from runner_plugins.lora.layers import AdaptedLayer
from runner_plugins.lora.store import Adapter
from runner_strategies import Refusal

NO_PLACE = (
    "it changes {}, for which this engine has no place. Adapters can change the linear layers of the decoder that "
    "--lora-target-modules allows, but not embeddings, routers, routed experts, indexers or towers"
)


def _tensors(folder: Path) -> dict[str, Tensor]:
    if (path := folder / "adapter_model.safetensors").exists():
        return load_file(path)
    if (path := folder / "adapter_model.bin").exists():
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    raise Refusal(f"{folder} has neither adapter_model.safetensors nor adapter_model.bin")


def _places(layers: Mapping[str, AdaptedLayer], model: nn.Module) -> dict[str, tuple[str, int, int]]:
    """By a module's name in a checkpoint: vLLM's layer, the module's index there, and how many that layer fuses."""
    places: dict[str, tuple[str, int, int]] = {}
    fused = get_packed_modules_mapping(model)
    for name in (name for name, layer in layers.items() if layer.adapters.are_applied):
        parent, _, own = name.rpartition(".")
        modules = fused.get(own, [])
        places |= {f"{parent}.{module}": (name, index, len(modules)) for index, module in enumerate(modules)}
        places[name] = name, 0, 1
    return places


def read_adapter(request: LoRARequest, layers: Mapping[str, AdaptedLayer], model: nn.Module, settings: Any) -> Adapter:
    folder = Path(get_adapter_absolute_path(request.lora_path))
    peft = PEFTHelper.from_local_dir(str(folder), None)
    peft.validate_legal(settings)
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    pairs: dict[str, dict[bool, Tensor]] = defaultdict(dict)
    for key, tensor in _tensors(folder).items():
        if not key.endswith((".lora_A.weight", ".lora_B.weight")):
            raise Refusal(NO_PLACE.format(key))
        name, is_a = parse_fine_tuned_lora_name(key, mapper and mapper.get_rename_mapper())
        scale = 1.0 if is_a else peft.get_rank_and_scaling(parse_fine_tuned_lora_name(key)[0])[1]
        pairs[name][is_a] = tensor.float() * scale
    if not pairs:
        raise Refusal("its file has no tensors")
    places = _places(layers, model)
    matrices: dict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    for name, pair in pairs.items():
        if is_pp_missing_parameter(name, model) and any(map(str.isdecimal, name.split("."))):
            continue
        # An adapter of an embedding model may have been trained without the outer module.
        if (place := places.get(name) or places.get(f"model.{name}")) is None:
            raise Refusal(NO_PLACE.format(name))
        if len(pair) < 2:
            raise Refusal(f"{name} has only one of lora_A and lora_B")
        layer, index, modules = place
        matrices[layer].update(layers[layer].share_of(name, pair[True], pair[False], index, modules))
    return Adapter(request.lora_int_id, dict(matrices))
