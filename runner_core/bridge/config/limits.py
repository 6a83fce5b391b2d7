"""Models and engine flags that are refused at start-up."""

from collections.abc import Iterator

from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from runner_core.bridge.config.layout import impossible_sizes, unsupported_parallelism
from runner_core.bridge.config.model_limits import unsupported_model
from runner_core.bridge.config.settings import unsupported_settings
from runner_core.bridge.config.speculation import unsupported_speculation
from runner_core.bridge.platforms.activation import how_to_choose
from runner_strategies import Refusal


def unsupported(config: VllmConfig) -> Iterator[str]:
    """A sentence for each thing that is refused."""
    if not (getattr(current_platform, "is_runner_core", False) or current_platform.is_cuda()):
        yield f"runner-core cannot run on this {current_platform.device_name} platform: {how_to_choose()}"
        return
    model, cache = config.model_config, config.cache_config
    offload, mode = config.offload_config, config.compilation_config.mode
    features = {
        **unsupported_model(model),
        "LoRA (--enable-lora)": config.lora_config,
        "prompt embeddings (--enable-prompt-embeds)": model.enable_prompt_embeds,
        # vLLM adds some for certain models, so the flag may not be the user's.
        f"custom logits processors ({model.logits_processors})": model.logits_processors,
        f"a KV cache in {cache.cache_dtype} (--kv-cache-dtype)": cache.cache_dtype
        not in ("auto", str(model.dtype).removeprefix("torch.")),
        "sleep mode (--enable-sleep-mode)": model.enable_sleep_mode,
        "watermarking (--watermark-config)": config.watermark_config,
        "sampling masks (--return-sampling-mask)": model.return_sampling_mask,
        "returning routed experts": config.aux_output_config.enable_return_routed_experts,
        "weight offloading (--cpu-offload-gb)": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "weight transfer (--weight-transfer-config)": config.weight_transfer_config,
        "torch.compile (--compilation-config)": mode not in (None, CompilationMode.NONE),
        "choosing a kernel with --attention-backend": config.attention_config.backend
        not in (None, AttentionBackendEnum.CUSTOM),
        "a profiler other than torch's (--profiler-config)": config.profiler_config.profiler not in (None, "torch"),
        "encoder-cache connectors (--ec-transfer-config)": config.ec_transfer_config,
        **unsupported_settings(config),
        **unsupported_parallelism(config),
        **unsupported_speculation(config.speculative_config),
    }
    yield from (f"runner-core does not support {name}" for name, asked in features.items() if asked)
    yield from impossible_sizes(config)


def refuse_unsupported(config: VllmConfig) -> None:
    if found := list(unsupported(config)):
        raise Refusal("; ".join(found))
