"""Loading vLLM's model classes, and presenting them to the core."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
from attrs import define, frozen
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_core.blame import blamed
from runner_core.bridge.config.layout import config_for_layers
from runner_core.bridge.model import formats as quantization
from runner_core.bridge.model.checkpoint import load_marked, refuse_missing
from runner_core.bridge.model.classes import Load, load_with_right_class, temporary_registrations
from runner_core.bridge.model.conversion import LayerMover
from runner_core.bridge.model.operands import VllmLoader
from runner_core.bridge.model.stages import Stage
from runner_core.packing import distinct_bytes
from runner_core.selection import Selection
from runner_strategies import CacheLayer, DraftModule, ModelInputs, ModelOutput, Refusal


@define(eq=False)
class VllmModel:
    module: Any
    config: VllmConfig
    attention: str
    weight_bytes: int
    max_len: int
    layers: Sequence[CacheLayer] = ()
    hidden_input: Tensor | None = None
    features: Callable[[Tensor, list[Tensor]], Tensor] | None = None
    stage: Stage | None = None  # of a target on several pipeline ranks
    is_draft: bool = False

    @property
    def min_tokens(self) -> int:
        """DeepSeek's model tells a rank's slice of the tokens from all of them by its length, which fails for one."""
        return 2 if self.config.parallel_config.use_sequence_parallel_moe else 1

    def forward(self, inputs: ModelInputs) -> ModelOutput:
        with set_forward_context(None, self.config), single_pp_stage() if self.is_draft else nullcontext():
            if self.stage is not None:
                result = self.stage(inputs.token_ids, inputs.positions, inputs.hidden)
            elif inputs.hidden is None:
                result = self.module(inputs.token_ids, inputs.positions)
            else:
                result = self.module(inputs.token_ids, inputs.positions, inputs.hidden)
        hidden, second = result if isinstance(result, tuple) else (result, None)
        if self.features is not None:
            return ModelOutput(hidden, self.features(hidden, second or []))
        return ModelOutput(hidden, hidden if second is None else second)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden)
        return logits.float()


@frozen
class Models:
    target: VllmModel
    draft: VllmModel | None
    weight_bytes: int
    copy_bytes: int  # of those, what the checkpoints do not have: second layouts, padding and rope tables
    largest_packed: int


def _adapter(selection: Selection, name: str | None, function: str) -> Callable[..., Any] | None:
    if name is None or (path := selection.plugins.get(name, selection.backend).vllm_adapter) is None:
        return None
    found = getattr(blamed(name, "its vllm_adapter", import_module, path), function, None)
    return found and partial(blamed, name, function, found)


def _bytes_read_in_a_step(module: nn.Module) -> int:
    return sum(
        parameter.nbytes
        for layer in module.modules()
        if isinstance(layer, ParallelLMHead) or not isinstance(layer, VocabParallelEmbedding)
        for parameter in layer.parameters(recurse=False)
    )


@temporary_registrations()
def load_models(config: VllmConfig, selection: Selection, load: Load = load_marked) -> Models:
    quantization.register()
    config = config_for_layers(config, selection.profile.experts.shared)
    for name in (selection.backend_name, *selection.plugins):
        if register := _adapter(selection, name, "register"):
            register(config=config, backend=selection.backend)
    module = load_with_right_class(load, config, config.model_config)
    refuse_missing(module, config.model_config.model)
    target = VllmModel(
        module, config, selection.attention, _bytes_read_in_a_step(module), selection.engine.max_model_len
    )
    draft = _load_draft(config, selection, target, partial(load_with_right_class, load))
    if (pipeline := selection.ranks.pipeline).size > 1:
        target.stage = Stage(module, pipeline, selection.engine.model.dtype, selection.backend.device)
        target.hidden_input = target.stage.hidden_input

    loader = VllmLoader(selection.backend, selection.packing)
    mover, models = LayerMover(loader, selection.ranks), [target] if draft is None else [target, draft]
    stored = _parameter_bytes(models)
    tables = distinct_bytes(buffer for model in models for buffer in model.module.buffers())  # rope's, above all
    for model in models:
        plugin = selection.plugins[model.attention]
        if (attach := _adapter(selection, model.attention, "attach")) is None:
            raise Refusal(f"the attention plugin '{model.attention}' has no vllm_adapter with an attach function")
        loader.max_len = model.max_len
        model.layers = attach(plugin=plugin, model=model.module, loader=loader, config=config)
        mover.move(model.module)
    weight_bytes = loader.prepared_bytes + _parameter_bytes(models) + tables
    return Models(target, draft, weight_bytes, max(weight_bytes - stored, 0), loader.largest_packed)


def _parameter_bytes(models: Sequence[VllmModel]) -> int:
    return distinct_bytes(parameter for model in models for parameter in model.module.parameters())


def _load_draft(config: VllmConfig, selection: Selection, target: VllmModel, load_model: Load) -> VllmModel | None:
    name = selection.proposer.speculation.method if selection.proposer else None
    if prepare := _adapter(selection, name, "prepare_target"):
        prepare(plugin=selection.proposer, target=target.module, config=config)
    load = _adapter(selection, name, "load_draft") if selection.ranks.pipeline.is_last else None
    if load is None or selection.draft_attention is None or (spec := config.speculative_config) is None:
        return None
    draft_config = spec.draft_model_config
    with single_pp_stage():
        loaded: DraftModule = load(plugin=selection.proposer, target=target.module, config=config, load=load_model)
    refuse_missing(loaded.module, draft_config.model)
    # vLLM extends a head's rope table to the target's length, and then names no limit.
    max_len = min(
        limit for limit in (spec.max_model_len, spec.speculator_config.max_model_len, target.max_len) if limit
    )
    weight_bytes = _bytes_read_in_a_step(loaded.module)
    draft = VllmModel(loaded.module, config, selection.draft_attention, weight_bytes, max_len, is_draft=True)
    if loaded.features is not None:
        target.features = loaded.features
        width, dtype = draft_config.get_hidden_size(), selection.engine.model.dtype
        draft.hidden_input = torch.zeros(0, width, dtype=dtype, device=selection.backend.device)
    return draft
