"""Matches a checkpoint's description to vLLM's layers, and fits draft heads to a rotated model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs
from vllm.transformers_utils.config import get_safetensors_params_metadata

from runner_plugins.formats.modelslim.rotation import rotate_mtp_input, unrotate_for_head
from runner_plugins.formats.modelslim.schemes import scheme_for
from runner_strategies import DraftModule, Refusal, WeightScheme, common_scheme, stored_names

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
MIXTRAL_PROJECTIONS = dict(zip(PROJECTIONS, ("w1", "w3", "w2"), strict=True))
SHAPED = ".weight", ".weight_scale", ".weight_scale_second", ".right_trans"
# vLLM fills in a class's `packed_modules_mapping` only while it builds the target, and not for an MTP layer.
FUSED = {"fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"], "gate_up_proj": ["gate_proj", "up_proj"]}


class FormatConfig(QuantizationConfig):
    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.description = description
        self.shapes: dict[str, list[int]] = {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        return cls(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Also refuses a type that cannot be read, and a side tensor that is absent, before any worker starts."""
        stored = get_safetensors_params_metadata(model_name, revision=revision)
        self.shapes = {name: entry["shape"] for name, entry in stored.items() if name.endswith(SHAPED)}
        kinds = {kind: name for name, kind in self.description.items() if name.endswith(".weight")}
        for name in kinds.values():
            self._scheme(name.removesuffix(".weight"))
        for name in self.description if stored else ():  # memory can be planned without the weights' files
            if name.endswith(("cache_scale", "cache_offset", "fa_k.scale", "rot.weight")) and name not in stored:
                raise Refusal(f"the checkpoint {model_name} lacks the tensor {name}, which its description lists")

    def _scheme(self, layer: str) -> WeightScheme | None:
        """A layer that is not described must be unquantised, or loading names its tensor."""
        kind = self.description.get(f"{layer}.weight", "FLOAT")
        return scheme_for(layer, kind, self.shapes, is_packed="version" in self.description)

    def _names(self, layer: nn.Module, prefix: str) -> list[str]:
        """The checkpoint's names for one of vLLM's layers."""
        prefix = prefix.replace(".mtp_block.", ".").removesuffix(".routed_experts")
        if not isinstance(layer, RoutedExperts):
            is_stored = f"{prefix}.weight" in self.description
            return [prefix] if is_stored else stored_names(prefix, FUSED | self.packed_modules_mapping)
        names = PROJECTIONS if f"{prefix}.0.w1.weight" not in self.description else MIXTRAL_PROJECTIONS.values()
        return [f"{prefix}.0.{name}" for name in names]

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        return common_scheme({name: self._scheme(name) for name in self._names(layer, prefix)})

    def add_parameters(self, model: nn.Module) -> None:
        """Smoothing gives biases to norms, and to the linear layers that read them."""
        for name, layer in model.named_modules():
            if not any(f"{stored}.bias" in self.description for stored in self._names(layer, name)):
                continue
            if getattr(layer, "bias", None) is None and not isinstance(layer, VocabParallelEmbedding):
                _add_bias(layer, name)


def _add_bias(layer: Any, name: str) -> None:
    if type(layer) is RMSNorm:
        layer.bias = nn.Parameter(torch.empty_like(layer.weight, dtype=torch.float32), requires_grad=False)
    elif isinstance(layer, LinearBase):
        outputs = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
        layer.bias = nn.Parameter(next(layer.parameters()).new_empty(outputs, dtype=torch.float32), requires_grad=False)
        set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})
    elif next(layer.parameters(recurse=False), None) is not None:
        raise Refusal(f"the checkpoint adds a bias to {name}, and a {type(layer).__name__} cannot take one")


def adapt_draft(
    draft: DraftModule, target: nn.Module, tensors: Mapping[str, Tensor], config: Any, **_: Any
) -> DraftModule:
    """QuaRot has rotated the target's hidden states. A whole draft model reads none, so it needs nothing."""
    description, spec = config.quant_config.description, config.speculative_config
    if spec.draft_model_config.model == config.model_config.model:
        rotation = next((tensor for name, tensor in tensors.items() if name.endswith("rot.weight")), None)
        return draft if rotation is None else rotate_mtp_input(draft, rotation)
    file = (description.get("optional") or {}).get("quarot", {}).get("rotation_map", {}).get("global_rotation")
    if file is None or draft.features is None:
        return draft
    if not spec.speculator_config.uses_aux_hidden_states:
        raise Refusal(f"QuaRot has changed the target's last hidden state for good, so {spec.model} cannot read it")
    return unrotate_for_head(draft, target, load_file(_downloaded(config.model_config, file))["global_rotation"])


def _downloaded(model: Any, file: str) -> Path:
    path = (
        Path(model.model, file)
        if Path(model.model).is_dir()
        else Path(hf_hub_download(model.model, file, revision=model.revision))
    )
    if not path.is_file():
        raise Refusal(f"the checkpoint {model.model} lacks {file}, which has the rotation that a draft head needs")
    return path
