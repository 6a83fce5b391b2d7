"""Replacing a serving model's weights.

The new weights are loaded into a twin, exactly as at start-up. The twin's tensors are then copied over those in use.
So all that is packed or derived comes out as in a fresh engine, graphs stay valid, and a failure changes nothing.
"""

import gc
from collections.abc import Iterable, Sequence
from copy import copy

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from runner_core.bridge.config.traits import choose_plugins
from runner_core.bridge.model.checkpoint import load_marked
from runner_core.bridge.model.loading import Models, load_models
from runner_core.bridge.model.pairing import Pairing
from runner_core.bridge.model.unused_tensors import is_for_this_module
from runner_core.selection import Selection
from runner_strategies import Refusal


def _twin_config(config: VllmConfig, path: str) -> VllmConfig:
    """A copy in which no layer is registered yet, and whose checkpoint is `path`."""
    twin, original = copy(config), config.model_config.model
    compilation = twin.compilation_config = copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    twin.model_config = copy(config.model_config)
    twin.model_config.model = path
    if config.load_config.load_format == "dummy":  # trainers start that way, and then send real weights
        twin.load_config = LoadConfig(use_tqdm_on_load=False)
    if (spec := config.speculative_config) and spec.draft_model_config and spec.draft_model_config.model == original:
        spec = twin.speculative_config = copy(spec)
        spec.draft_model_config = copy(spec.draft_model_config)
        spec.draft_model_config.model = path
    return twin


def _load_twin(config: VllmConfig, selection: Selection, given: Sequence[tuple[str, Tensor]] | None) -> Models:
    def load(own: VllmConfig, model: ModelConfig, prefix: str = "") -> nn.Module:
        if given is None or model.runner_type != "draft":
            return load_marked(own, model, prefix, given)
        # A trainer may leave out the prediction layers of the target's checkpoint. They then come from its files.
        is_given = model.model == config.model_config.model and any(is_for_this_module(n, model, own) for n, _ in given)
        return load_marked(own, model, prefix, given if is_given else None)

    twin = choose_plugins(config)  # the serving plugins must not hear of a second model
    twin.join(selection.ranks)
    return load_models(config, twin, load)


def _copies(models: Models, twin: Models) -> list[tuple[Tensor, Tensor]]:
    pairing = Pairing()
    found: list[tuple[Tensor, Tensor]] = []
    for name in ("target", "draft"):
        if (old := getattr(models, name)) is not None:
            new = getattr(twin, name)
            found += pairing.tensors(old.module, new.module, name)
            found += pairing.tensors(old.layers, new.layers, f"{name}.attention")
    for weight in models.own_weights:
        if id(weight) not in pairing.reached:
            origin = models.origins.get(weight)
            raise Refusal(f"the weight of {origin.layer if origin else 'a layer'} is not held by the model's layers")
    return found


def _distinct(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the axes along which `like` repeats one value, as a copy cannot write those."""
    if 0 not in like.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in like.stride())]


class Reloader:
    """Replaces one worker's weights. All ranks of a replica call it together."""

    def __init__(self, config: VllmConfig, selection: Selection, models: Models) -> None:
        self._config, self._selection, self._models = config, selection, models
        self._path = config.model_config.model  # the last checkpoint that was read from files

    def replace(self, tensors: Iterable[tuple[str, Tensor]] | None, path: str | None = None) -> None:
        """Takes `tensors`, or else the files of `path`, or else those that were read last."""
        try:
            self._copy_from_twin(tensors, path or self._path)
        finally:
            # The twin's modules refer to each other. Its backend, which has the memory, goes only after them.
            gc.collect()
            gc.collect()

    def _copy_from_twin(self, tensors: Iterable[tuple[str, Tensor]] | None, path: str) -> None:
        copies, problem = [], None
        try:
            self._refuse_without_room()
            given = None if tensors is None else list(tensors)
            copies = _copies(self._models, _load_twin(_twin_config(self._config, path), self._selection, given))
        except Exception as error:
            problem = str(error) if isinstance(error, Refusal) else repr(error)
        if problem := self._selection.ranks.first_problem(problem):
            raise Refusal(f"the weights were not replaced: {problem}")
        with torch.inference_mode():
            for old, new in copies:
                _distinct(old, old).copy_(_distinct(new, old))
        self._path = path
        self._selection.hooks.weights_replaced()

    def _refuse_without_room(self) -> None:
        needed, free = self._models.weight_bytes + self._models.largest_packed, self._selection.backend.memory().free
        if needed > free:
            raise Refusal(f"a second copy of them needs {needed >> 20:,} MiB, and {free >> 20:,} MiB are free")
