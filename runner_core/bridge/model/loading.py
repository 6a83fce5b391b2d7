"""Loading vLLM's model classes, and presenting them to the core."""

from collections.abc import Mapping, Sequence
from functools import partial

from attrs import frozen
from vllm.config import VllmConfig, set_current_vllm_config

from runner_core.bridge.adapters import call_adapters
from runner_core.bridge.config.layout import config_for_layers
from runner_core.bridge.model.checkpoint import load_marked, refuse_missing
from runner_core.bridge.model.classes import Load, load_with_right_class, temporary_registrations
from runner_core.bridge.model.conversion import LayerConverter
from runner_core.bridge.model.drafter import load_drafter
from runner_core.bridge.model.formats import register_formats
from runner_core.bridge.model.mapped_tables import copy_mapped_tables
from runner_core.bridge.model.stages import Stage
from runner_core.bridge.model.vllm_model import VllmModel, bytes_read_in_a_step
from runner_core.bridge.platforms.pending_attention import choose_pending_attention
from runner_core.packing import distinct_bytes
from runner_core.selection import Selection
from runner_strategies import AnyWeight, Origin


@frozen
class Models:
    target: VllmModel
    draft: VllmModel | None
    draft_passes: Sequence[VllmModel]  # the draft model, once for each kind of pass
    weight_bytes: int
    copy_bytes: int  # the part of those that the checkpoints do not have: second layouts, padding and rope tables
    largest_packed: int  # bytes
    origins: Mapping[AnyWeight, Origin | None]  # how each weight in use was made
    own_weights: Sequence[AnyWeight]  # those of the two models, without any that a plugin has loaded for itself


@temporary_registrations()
def load_models(config: VllmConfig, selection: Selection, load: Load = load_marked) -> Models:
    """Builds the target and the draft model, and lets the plugins take their layers."""
    register_formats()
    choose_pending_attention(config)
    call_adapters(selection, "register", config=config)
    config = config_for_layers(config, selection.profile.experts.shared)
    with set_current_vllm_config(config):  # vLLM's loader reads the experts' placement there
        return _load(config, selection, load)


def _load(config: VllmConfig, selection: Selection, load: Load) -> Models:
    module = load_with_right_class(load, config, config.model_config)
    refuse_missing(module, config.model_config.model)
    call_adapters(selection, "adapt_target", target=module, config=config)
    target = VllmModel(
        module, config, selection.attention, bytes_read_in_a_step(module), selection.engine.max_model_len
    )
    draft, passes = load_drafter(config, selection, target, partial(load_with_right_class, load))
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
    own_weights = list(loader.origins)
    selection.hooks.load_weights(loader.prepare)
    weight_bytes = loader.prepared_bytes + _parameter_bytes(models) + buffers
    draft_passes = [] if draft is None else [draft.for_pass(each) for each in passes] or [draft]
    return Models(target, draft, draft_passes, weight_bytes, copies, loader.largest_packed, loader.origins, own_weights)


def _parameter_bytes(models: Sequence[VllmModel]) -> int:
    return distinct_bytes(parameter for model in models for parameter in model.module.parameters())
