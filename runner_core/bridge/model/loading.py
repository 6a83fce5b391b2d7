"""Loading vLLM's model classes, and presenting them to the core."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from attrs import define, field, frozen
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_core.bridge.adapters import adapter_function, call_adapters
from runner_core.bridge.config.layout import config_for_layers
from runner_core.bridge.model.checkpoint import load_marked, refuse_missing
from runner_core.bridge.model.classes import Load, load_with_right_class, temporary_registrations
from runner_core.bridge.model.conversion import LayerConverter
from runner_core.bridge.model.format_tensors import side_tensors_of
from runner_core.bridge.model.formats import register_formats
from runner_core.bridge.model.mapped_tables import copy_mapped_tables
from runner_core.bridge.model.multimodal import language_model
from runner_core.bridge.model.stages import Stage
from runner_core.bridge.platforms.pending_attention import choose_pending_attention
from runner_core.layer_owners import LayerOwners
from runner_core.packing import distinct_bytes
from runner_core.profile.structure import canonical
from runner_core.selection import Selection
from runner_strategies import AnyWeight, CacheLayer, DraftModule, ModelInputs, ModelOutput, Origin


@define(eq=False)
class VllmModel:
    """One of vLLM's models, as `runner_core.model_path.Model`."""

    module: Any
    config: VllmConfig
    owners: LayerOwners
    weight_bytes: int
    max_len: int
    layers_by_plugin: dict[str, Sequence[CacheLayer]] = field(factory=dict)
    hidden_input: Tensor | None = None
    features: Callable[[Tensor, list[Tensor]], Tensor] | None = None  # for a target with a draft head
    stage: Stage | None = None  # for a target on several pipeline ranks
    is_draft: bool = False

    @property
    def layers(self) -> list[CacheLayer]:
        return [layer for layers in self.layers_by_plugin.values() for layer in layers]

    @property
    def min_tokens(self) -> int:
        """DeepSeek's model decides by a tensor's length whether it is one rank's slice. That fails for one token."""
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
    copy_bytes: int  # the part of those that the checkpoints do not have: second layouts, padding and rope tables
    largest_packed: int  # bytes
    origins: Mapping[AnyWeight, Origin | None]  # how each weight in use was made


@temporary_registrations()
def load_models(config: VllmConfig, selection: Selection, load: Load = load_marked) -> Models:
    """Builds the target and the draft model, and lets the plugins take their layers."""
    register_formats()
    config = config_for_layers(config, selection.profile.experts.shared)
    choose_pending_attention(config)
    call_adapters(selection, "register", config=config)
    module = load_with_right_class(load, config, config.model_config)
    refuse_missing(module, config.model_config.model)
    target = VllmModel(
        module, config, selection.attention, _bytes_read_in_a_step(module), selection.engine.max_model_len
    )
    draft = _load_draft(config, selection, target, partial(load_with_right_class, load))
    if (pipeline := selection.ranks.pipeline).size > 1:
        target.stage = Stage(module, pipeline, selection.engine.model.dtype, selection.backend.device)
        target.hidden_input = target.stage.hidden_input

    loader, models = LayerConverter(selection, config), [target] if draft is None else [target, draft]
    stored = _parameter_bytes(models)
    buffers = distinct_bytes(buffer for model in models for buffer in model.module.buffers())  # mostly rope tables
    for model in models:
        loader.start_model(model.module, model.max_len)
        model.layers_by_plugin = loader.attach_attention(model.module, model.owners)
        loader.convert_children(model.module)
        copy_mapped_tables(model.module)  # those that no plugin took
    copies = max(loader.prepared_bytes + _parameter_bytes(models) + buffers - stored, 0)
    selection.hooks.load_weights(loader.prepare)
    weight_bytes = loader.prepared_bytes + _parameter_bytes(models) + buffers
    return Models(target, draft, weight_bytes, copies, loader.largest_packed, loader.origins)


def _bytes_read_in_a_step(module: nn.Module) -> int:
    """A step reads only a few rows of an embedding."""
    return sum(
        parameter.nbytes
        for layer in module.modules()
        if isinstance(layer, ParallelLMHead) or not isinstance(layer, VocabParallelEmbedding)
        for parameter in layer.parameters(recurse=False)
    )


def _parameter_bytes(models: Sequence[VllmModel]) -> int:
    return distinct_bytes(parameter for model in models for parameter in model.module.parameters())


def _load_draft(config: VllmConfig, selection: Selection, target: VllmModel, load_model: Load) -> VllmModel | None:
    if (proposer := selection.proposer) is None or (spec := config.speculative_config) is None:
        return None
    name = proposer.speculation.method
    if prepare := adapter_function(name, proposer, "prepare_target"):
        prepare(plugin=proposer, target=target.module, config=config)
    load = adapter_function(name, proposer, "load_draft")
    if load is None or selection.draft_attention is None or not selection.ranks.pipeline.is_last:
        return None
    draft_config, text_model = spec.draft_model_config, language_model(target.module)
    with single_pp_stage():
        loaded: DraftModule = load(plugin=proposer, target=text_model, config=config, load=load_model)
    refuse_missing(loaded.module, draft_config.model)
    if method := selection.engine.model.quant_method:
        format = selection.plugins[canonical(method)]
        if adapt := adapter_function(canonical(method), format, "adapt_draft"):
            tensors = side_tensors_of(target.module)
            loaded = adapt(plugin=format, draft=loaded, target=text_model, tensors=tensors, config=config)
    # A limit may be None: vLLM gives a head none once it has extended its rope table to the target's length.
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
