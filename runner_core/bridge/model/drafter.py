"""Loading the proposer's draft model, through its adapter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import parallel_state

from runner_core.bridge.adapters import adapter_function
from runner_core.bridge.config.speculation import is_on_one_rank
from runner_core.bridge.model.checkpoint import refuse_missing
from runner_core.bridge.model.classes import Load
from runner_core.bridge.model.format_tensors import side_tensors_of
from runner_core.bridge.model.multimodal import language_model
from runner_core.bridge.model.vllm_model import VllmModel, bytes_read_in_a_step
from runner_core.profile.structure import canonical
from runner_core.selection import Selection
from runner_strategies import DraftModule, DraftPass


@contextmanager
def _as_the_only_tensor_rank() -> Iterator[None]:
    """vLLM's layers ask for the group while they are built and loaded, and keep its size."""
    group = parallel_state.get_tp_group()
    alone = copy(group)
    alone.world_size, alone.rank_in_group, alone.ranks = 1, 0, [group.rank]
    parallel_state._TP = alone
    try:
        yield
    finally:
        parallel_state._TP = group


def _load_whole(load: Load, config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
    """Each rank gets all of the model, and so runs it without collectives."""
    config = copy(config)
    config.parallel_config = copy(config.parallel_config)
    config.parallel_config.tensor_parallel_size = 1
    with _as_the_only_tensor_rank():
        return load(config, model_config, prefix)


def _adapted(draft: DraftModule, target: nn.Module, config: VllmConfig, selection: Selection) -> DraftModule:
    method = selection.engine.model.quant_method
    features = [name for name, plugin in selection.plugins.items() if plugin.role == "feature"]
    given = {"target": language_model(target), "tensors": side_tensors_of(target), "config": config}
    for name in [canonical(method), *features] if method else features:
        if adapt := adapter_function(name, plugin := selection.plugins[name], "adapt_draft"):
            draft = adapt(plugin=plugin, draft=draft, **given)
    return draft


def load_drafter(
    config: VllmConfig, selection: Selection, target: VllmModel, load_model: Load
) -> tuple[VllmModel | None, Sequence[DraftPass]]:
    """The draft model, if this rank has one, and the passes that its adapter named."""
    if (proposer := selection.proposer) is None or (spec := config.speculative_config) is None:
        return None, ()
    name = proposer.speculation.method
    if prepare := adapter_function(name, proposer, "prepare_target"):
        prepare(plugin=proposer, target=target.module, config=config)
    load = adapter_function(name, proposer, "load_draft")
    if load is None or selection.draft_attention is None or not selection.ranks.pipeline.is_last:
        return None, ()
    if is_on_one_rank(config):
        load_model = partial(_load_whole, load_model)
    with parallel_state.single_pp_stage():
        loaded = load(plugin=proposer, target=language_model(target.module), config=config, load=load_model)
    refuse_missing(loaded.module, spec.draft_model_config.model)
    loaded = _adapted(loaded, target.module, config, selection)
    # A limit may be None: vLLM gives a head none once it has extended its rope table to the target's length.
    max_len = min(
        limit for limit in (spec.max_model_len, spec.speculator_config.max_model_len, target.max_len) if limit
    )
    weight_bytes = bytes_read_in_a_step(loaded.module)
    draft = VllmModel(loaded.module, config, selection.draft_attention, weight_bytes, max_len, is_draft=True)
    if loaded.features is not None:
        target.features = loaded.features
        width, dtype = spec.draft_model_config.get_hidden_size(), selection.engine.model.dtype
        draft.hidden_input = torch.zeros(0, width, dtype=dtype, device=selection.backend.device)
    return draft, loaded.passes
