"""What start-up would decide, from a model's configuration alone. The model is built without memory for weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from attrs import define, evolve, field
from vllm import EngineArgs
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.network_utils import get_file_store_init_method
from vllm.utils.torch_utils import set_default_torch_dtype

from runner_core.bridge.config.formats import settle_formats
from runner_core.bridge.config.limits import unsupported
from runner_core.bridge.config.settings import warn_of_settings
from runner_core.bridge.config.speculation import restore_target_length
from runner_core.bridge.config.traits import choose_plugins
from runner_core.bridge.model.classes import refusing_a_failed_first_pass
from runner_core.bridge.model.format_tensors import read_side_tensors
from runner_core.bridge.model.loading import load_models
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.bridge.ranks.groups import join_groups
from runner_core.bridge.step import cache
from runner_core.memory import Needs, measure_needs
from runner_core.profile.schema import Name
from runner_core.runner import Runner
from runner_core.selection import Selection
from runner_strategies import Backend, Layout, Refusal

# A step uses these, but the passes that are recorded here do not.
SAMPLER_OPERATIONS: tuple[Callable[..., Any], ...] = Backend.peaks, Backend.truncate, Backend.pick


@define
class Plan:
    """What `runner-core explain` prints."""

    refusals: list[str] = field(factory=list)
    selection: Selection | None = None
    needs: Needs | None = None  # of one rank
    kv_bytes: int = 0
    kv_tokens: int = 0
    loading_excess: int = 0
    portable_operations: dict[str, str] = field(factory=dict)  # each with the reason why no kernel runs it

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.refusals.append(str(refusal))


def plan(arguments: dict[str, Any]) -> Plan:
    # With our worker's name, the platform would stop at its first refusal.
    config = EngineArgs(**{**arguments, "worker_cls": "none"}).create_engine_config()
    restore_target_length(config)
    cuda_platform.adopt(config)
    warn_of_settings(config)
    result = Plan()
    with result.noting_refusal():
        settle_formats(config)
    result.refusals += unsupported(config)
    with result.noting_refusal():
        result.selection = choose_plugins(config)
    if result.selection and not result.refusals:
        with result.noting_refusal():
            _plan_memory(config, result.selection, result)
    return result


def _rank_share(model: torch.nn.Module, layout: Layout) -> float:
    """About how much of the whole model's weights one rank holds."""

    def ranks(layer: torch.nn.Module) -> int:
        if isinstance(layer, RoutedExperts):
            return layout.tensor * layout.data * layout.prefill_context
        whole = isinstance(layer, ReplicatedLinear) or getattr(layer, "disable_tp", False)
        return layout.tensor if isinstance(layer, LinearBase | VocabParallelEmbedding) and not whole else 1

    sizes = {tensor: ranks(layer) for layer in model.modules() for tensor in layer.parameters(recurse=False)}
    return sum(t.nbytes / count for t, count in sizes.items()) / sum(t.nbytes for t in sizes) / layout.pipeline


def _portable_operations(backend: Backend, dry_run: Backend) -> dict[str, str]:
    """If a stand-in ran the passes, all that is known of the real backend is whether it has any kernel for each."""
    found = {}
    for operation in {*dry_run.portable_operations, *SAMPLER_OPERATIONS}:
        if not backend.has_kernel(operation):
            found[operation.__name__] = "the backend has no kernel for it"
        elif backend is dry_run and operation in backend.portable_operations:
            found[operation.__name__] = "the backend's kernel does not take some of this model's operands"
    return dict(sorted(found.items()))


def _plan_memory(config: VllmConfig, selection: Selection, result: Plan) -> None:
    """Measures the whole model on one rank, and divides weights and cache among the real ones."""
    layout, backend = selection.engine.layout, selection.backend
    shares: list[float] = []  # a rank's share of each model that is built; the target's comes first
    if backend.device.type != "cpu":  # a device's own graphs cannot record weights that have no memory
        stand_in = evolve(selection.profile, backend=Name("reference"))
        selection = Selection(stand_in, selection.engine, enforce_eager=config.model_config.enforce_eager)

    def build(config: VllmConfig, model: Any, prefix: str = "") -> torch.nn.Module:
        with set_default_torch_dtype(model.dtype), torch.device("meta"):
            module: torch.nn.Module = initialize_model(config, model_config=model, prefix=prefix)
        read_side_tensors(module, model.model)
        shares.append(_rank_share(module, layout))
        return module

    alone = copy(config)
    alone.parallel_config = ParallelConfig()
    try:
        selection.join(join_groups(alone, 0, 0, get_file_store_init_method()))
        with set_current_vllm_config(alone), torch.inference_mode():
            models = load_models(alone, selection, build)
            layers = cache.layer_configs(alone, models)
            runner = Runner(selection, models.target, models.draft_passes)
            runner.bind(cache.one_block(layers, selection.backend, alone))
            weights, copies = (int(size * shares[0]) for size in (models.weight_bytes, models.copy_bytes))
            with refusing_a_failed_first_pass(config.model_config):
                needs = measure_needs(runner, weights, copies, has_weights=False)
    finally:
        _ROPE_DICT.clear()  # or a later model in this process would get a table without memory
        cleanup_dist_env_and_memory()
    result.needs = needs
    result.portable_operations = _portable_operations(backend, dry_run=selection.backend)
    model = config.model_config
    head_shares = 1 if model.use_mla else min(layout.tensor, model.get_total_num_kv_heads())
    kv_share = 1 / (head_shares * layout.decode_context * layout.pipeline)
    memory = backend.memory()
    memory = evolve(memory, free=max(memory.free - needs.weights, 0))
    result.kv_bytes = cache.size(layers, needs, memory, alone, kv_share)
    result.loading_excess = needs.loading_excess(int(models.largest_packed * shares[0]), result.kv_bytes)
    per_token = sum(layer.spec.page_size_bytes / layer.spec.block_size for layer in layers.values())
    result.kv_tokens = int(result.kv_bytes / (per_token * kv_share))
