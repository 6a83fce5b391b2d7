"""Models and engine flags that are refused at start-up."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from runner_core.bridge.config.connectors import offloading_features
from runner_core.bridge.config.features import Feature, Features
from runner_core.bridge.config.given_flags import noted
from runner_core.bridge.config.layout import impossible_sizes, parallel_features
from runner_core.bridge.config.model_limits import model_features
from runner_core.bridge.config.settings import setting_features
from runner_core.bridge.config.speculation import method_of, speculation_features, too_many_drafts
from runner_core.bridge.platforms.activation import how_to_choose
from runner_core.profile.reading import load_profile
from runner_core.providers import provider_of
from runner_strategies import Refusal


def _flag_features(config: VllmConfig) -> Features:
    model, offload, cache_dtype = config.model_config, config.offload_config, config.cache_config.cache_dtype
    yield Feature("lora", "LoRA (--enable-lora)", config.lora_config)
    yield Feature("prompt_embeds", "prompt embeddings (--enable-prompt-embeds)", model.enable_prompt_embeds)
    # vLLM adds some for certain models, so the flag may not be the user's.
    installed = entry_points(group="vllm.logits_processors") if model.runner_type == "generate" else ()
    processors = [*(model.logits_processors or ()), *(entry.value for entry in installed)]
    yield Feature("logits_processors", f"custom logits processors ({processors})", processors)
    is_quantized = cache_dtype not in ("auto", str(model.dtype).removeprefix("torch."))
    yield Feature(f"kv_cache_dtype={cache_dtype}", f"a KV cache in {cache_dtype} (--kv-cache-dtype)", is_quantized)
    yield Feature("sleep_mode", "sleep mode (--enable-sleep-mode)", model.enable_sleep_mode)
    yield Feature("watermark", "watermarking (--watermark-config)", config.watermark_config)
    yield Feature("sampling_mask", "sampling masks (--return-sampling-mask)", model.return_sampling_mask)
    yield Feature("routed_experts", "returning routed experts", config.aux_output_config.enable_return_routed_experts)
    offloads = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    yield Feature("weight_offloading", "weight offloading (--cpu-offload-gb)", offloads)
    yield Feature("weight_transfer", "weight transfer (--weight-transfer-config)", config.weight_transfer_config)
    compiles = config.compilation_config.mode not in (None, CompilationMode.NONE)
    yield Feature("torch_compile", "torch.compile (--compilation-config)", compiles)
    names_kernel = config.attention_config.backend not in (None, AttentionBackendEnum.CUSTOM)
    yield Feature("attention_backend", "choosing a kernel with --attention-backend", names_kernel)
    other_profiler = config.profiler_config.profiler not in (None, "torch")
    yield Feature("profiler", "a profiler other than torch's (--profiler-config)", other_profiler)
    yield Feature("ec_transfer", "encoder-cache connectors (--ec-transfer-config)", config.ec_transfer_config)


def features_asked_for(config: VllmConfig) -> list[Feature]:
    features = (
        *model_features(config.model_config),
        *_flag_features(config),
        *setting_features(config),
        *parallel_features(config),
        *offloading_features(config),
        *speculation_features(config.speculative_config),
    )
    return list(dict.fromkeys(feature for feature in features if feature.is_asked_for))


def platform_backend() -> str:
    """The backend that `auto` means on vLLM's present platform."""
    return str(getattr(type(current_platform), "runner_backend", current_platform.device_type))


def unsupported(config: VllmConfig) -> Iterator[str]:
    """A sentence for each thing that is refused."""
    if not (hasattr(type(current_platform), "runner_backend") or current_platform.is_cuda()):
        yield f"runner-core cannot run on this {current_platform.device_name} platform: {how_to_choose()}"
        return
    for feature in features_asked_for(config):
        profile = load_profile(noted(config, "runner_profile", None))
        backend = platform_backend() if profile.backend in (None, "auto") else None
        if provider_of(feature.name, profile, [backend, method_of(config.speculative_config)]) is None:
            yield f"runner-core does not support {feature.description}"
    yield from too_many_drafts(config.speculative_config)
    yield from impossible_sizes(config)


def refuse_unsupported(config: VllmConfig) -> None:
    if found := list(unsupported(config)):
        raise Refusal("; ".join(found))
