"""Finds the tensors of a checkpoint that nothing loads. vLLM silently skips some, such as an unexpected bias."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AutoModel, AutoModelForCausalLM
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices

from runner_core.notices import warn
from runner_strategies import Refusal

NamedTensors = Iterator[tuple[str, Tensor]]

LISTED = 5
# These may go unused: rope tables, GPT-2's masks, the inverse of Eagle 3's vocabulary map, and scales that
# a format's settings do not call for.
NOT_NEEDED = re.compile(r"inv_freq|_cached$|attn\.(masked_)?bias$|^t2d$|\b(input|[qkv])_(scale|zero_point)$")
LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
EXPERT = re.compile(r"(?<=experts\.)\d+")
READS_WITHOUT_A_RESULT = ("__setitem__", "__set__", "item", "tolist")


def listed(names: Sequence[str]) -> str:
    """Joins the first few names for a message, and counts the rest."""
    more = f" and {len(names) - LISTED} more" if len(names) > LISTED else ""
    return ", ".join(names[:LISTED]) + more


class TensorUse(TorchFunctionMode):
    """A context that records which of a checkpoint's tensors are read.

    A view of a watched tensor is watched under the same name. A tensor counts as used once an operation reads its
    values, which shows as a result in other memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.current: str | None = None  # the tensor that is being loaded
        self._watched: list[str] = []
        self._used: set[str] = set()
        self._names = WeakIdKeyDictionary()

    def watch(self, tensors: NamedTensors) -> NamedTensors:
        """Passes a checkpoint's tensors through, and starts to watch each one."""
        for name, tensor in tensors:
            self._watched.append(name)
            self.current = self._names[tensor] = name
            yield name, tensor
            self.current = None

    def unused(self) -> list[str]:
        """Returns the names of the tensors that were never read.

        A rank may hold only some experts. So an expert's tensor counts as used if the same tensor of any expert was.
        """
        used = {EXPERT.sub("", name) for name in self._used}
        return [name for name in self._watched if EXPERT.sub("", name) not in used]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for source in _tensors((args, kwargs)):
            if (name := self._names.get(source)) is None:
                continue
            if func.__name__ in READS_WITHOUT_A_RESULT:
                self._used.add(name)
            for output in _tensors(result):
                if output.untyped_storage() is source.untyped_storage():
                    self._names[output] = name
                else:
                    self._used.add(name)
        return result


def mark_used(tensor: Tensor) -> None:
    """For a tensor that is mapped, or left out on purpose. It copies one value, which `TensorUse` counts as a use."""
    tensor.flatten()[:1].clone()


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def is_for_this_module(name: str, model: ModelConfig, config: VllmConfig) -> bool:
    """Whether the model that is being loaded should have used this tensor.

    A checkpoint also holds the layers of other pipeline stages, and may hold both a target and its MTP head.
    """
    target, stages = config.model_config, get_pp_group()
    layer = int(found[1]) if (found := LAYER.search(name)) else None
    count = target.get_total_num_hidden_layers()
    mtp_layers = range(count, count + (getattr(target.hf_text_config, "num_nextn_predict_layers", 0) or 0))
    if name.startswith(("mtp", "model.mtp")):
        return model.runner_type == "draft"
    if model.runner_type == "draft":
        return model.model != target.model or layer == count
    if stages.world_size > 1:
        return layer in range(*get_pp_indices(count, stages.rank_in_group, stages.world_size))
    return layer not in mtp_layers


def _from_layer(name: str) -> str:
    """A multimodal checkpoint's names begin in many ways, so they are compared from the decoder layer on."""
    return name[found.start(1) :] if (found := LAYER.search(name)) else name


def _used_in_transformers(names: Sequence[str], model: ModelConfig) -> list[str]:
    """Returns the names that are parameters of transformers' own class for this text model, if it has one."""
    settings = model.hf_text_config
    builder: Any = AutoModelForCausalLM if type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    if builder is AutoModel and type(settings) not in MODEL_MAPPING:
        return []
    with torch.device("meta"):
        parameters = {_from_layer(name) for name, _ in builder.from_config(deepcopy(settings)).named_parameters()}
    return sorted(name for name in names if _from_layer(name) in parameters)


def report_unused(unused: Sequence[str], model: ModelConfig, config: VllmConfig) -> None:
    """Raises `Refusal` for an unused tensor that transformers would compute with, and warns of any other."""
    unused = [name for name in unused if not NOT_NEEDED.search(name) and is_for_this_module(name, model, config)]
    if getattr(model.hf_config, "tie_word_embeddings", False):
        unused = [name for name in unused if not name.endswith("lm_head.weight")]
    if not unused:
        return
    # A mistake in a draft model cannot change the output, so it gets only the warning.
    if model.runner_type != "draft" and (needed := _used_in_transformers(unused, model)):
        raise Refusal(f"vLLM's class for {model.architecture} would drop {listed(needed)} of {model.model}")
    warn(f"the model has no place for these tensors of {model.model}, so they are unused: {listed(unused)}")
