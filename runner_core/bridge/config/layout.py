"""vLLM's parallel configuration, and which sizes can work."""

from collections.abc import Iterator
from copy import copy
from typing import Final

from attrs import evolve
from vllm.config import EPLBConfig, ModelConfig, ParallelConfig, VllmConfig

from runner_core.bridge.config.features import Feature, Features
from runner_core.bridge.config.model_limits import format_plugin
from runner_core.bridge.config.speculation import has_draft_model, is_on_one_rank
from runner_strategies import Layout

ALL_GATHER: Final = "allgather_reducescatter"
LOCAL_REPLICAS = "runner_local_replicas"  # in additional_config, since vLLM hides it from a dense model's workers


def layout_of(config: VllmConfig) -> Layout:
    parallel = config.parallel_config
    return Layout(
        tensor=parallel.tensor_parallel_size,
        pipeline=parallel.pipeline_parallel_size,
        data=parallel.data_parallel_size if config.model_config.is_moe else 1,
        prefill_context=parallel.prefill_context_parallel_size,
        decode_context=parallel.decode_context_parallel_size,
    )


def config_for_layers(config: VllmConfig, shared_experts: str | None) -> VllmConfig:
    """The configuration from which vLLM's models decide how to shard their layers."""
    config = copy(config)
    parallel = config.parallel_config = copy(config.parallel_config)
    parallel.dcp_q_replicate = False  # some models' default; the dcp plugin gathers queries instead
    # Plugins move tokens and add redundant experts, so vLLM's layers must not prepare for either.
    parallel.all2all_backend, parallel.enable_eplb = ALL_GATHER, False
    parallel.eplb_config = EPLBConfig(num_redundant_experts=0)
    if shared_experts is not None and parallel.tensor_parallel_size > 1:
        # A model keeps its shared experts whole if this property is true, and vLLM has no flag for it.
        choice = {"use_sequence_parallel_moe": shared_experts == "data_parallel"}
        parallel.__class__ = type(ParallelConfig.__name__, (ParallelConfig,), choice)
    return config


def parallel_features(config: VllmConfig) -> Features:
    parallel, spec = config.parallel_config, config.speculative_config
    yield Feature("eplb", "expert load balancing (--enable-eplb)", parallel.enable_eplb)
    yield Feature("micro_batching", "micro-batching (--enable-dbo)", parallel.use_ubatching)
    yield Feature("fault_tolerance", "--enable-fault-tolerance", parallel.enable_fault_tolerance)
    all2all = parallel.all2all_backend
    flag = f"--all2all-backend {all2all} with this backend and profile"
    yield Feature(f"all2all_backend={all2all}", flag, all2all != ALL_GATHER)
    is_external = parallel.distributed_executor_backend == "external_launcher"
    yield Feature("external_launcher", "--distributed-executor-backend external_launcher", is_external)
    yield Feature(
        "draft_tensor_parallel_size",
        "a drafter with experts on fewer tensor-parallel ranks than its target (draft_tensor_parallel_size)",
        spec and has_draft_model(spec) and is_on_one_rank(config) and spec.draft_model_config.is_moe,
    )


def _misfits(model: ModelConfig, parallel: ParallelConfig, layout: Layout) -> Iterator[str]:
    config, tensor, flag = model.hf_text_config, layout.tensor, "--tensor-parallel-size"
    reader = format_plugin(model)
    block = reader.block_size(getattr(config, "quantization_config", None) or {}) if reader else 1

    def indivisible(what: str, ranks: int, flags: str, unit: int = 1) -> Iterator[str]:
        if ranks > 1 and isinstance(size := getattr(config, what, None), int) and size % (ranks * unit):
            whole = f" into whole quantisation blocks of {unit}" if unit > 1 else ""
            yield f"{ranks} ranks ({flags}) do not divide its {what} of {size}{whole}"

    yield from indivisible("num_attention_heads", tensor, flag)
    yield from indivisible("intermediate_size", tensor, flag, block)
    if not model.use_mla and tensor < model.get_total_num_kv_heads():
        yield from indivisible("num_key_value_heads", tensor, flag)
    elif not model.use_mla and (heads := model.get_total_num_kv_heads()) and tensor % heads:
        yield f"{tensor} ranks ({flag}) cannot share its {heads} KV heads evenly"
    if model.is_moe:
        ranks, flags = tensor * layout.data * layout.prefill_context, "tensor x data x prefill context"
        if not parallel.enable_expert_parallel:
            yield from indivisible("moe_intermediate_size", ranks, f"{flags}, without --enable-expert-parallel", block)
        elif model.get_num_experts() < ranks:
            yield f"{ranks} ranks ({flags}) are more than its {model.get_num_experts()} experts"


def impossible_sizes(config: VllmConfig) -> Iterator[str]:
    """Layouts that do not divide the model. vLLM would fail on most of them with a bare assertion while loading."""
    layout, spec, target = layout_of(config), config.speculative_config, config.model_config
    if layout.pipeline > (layers := target.get_total_num_hidden_layers()):
        yield f"--pipeline-parallel-size {layout.pipeline} is more than the {layers} layers of {target.model}"
    models = [(target, layout)]
    if spec is not None and has_draft_model(spec):
        models.append((spec.draft_model_config, evolve(layout, tensor=1) if is_on_one_rank(config) else layout))
    for model, its_layout in models:
        for misfit in _misfits(model, config.parallel_config, its_layout):
            yield f"this layout cannot work for {model.model}: {misfit}"
