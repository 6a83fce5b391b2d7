"""What vLLM's `Attention` layers hold from their construction until an attention plugin takes them over."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


class PendingAttention(AttentionImpl[Any]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        asked = {
            "logits_soft_cap": logits_soft_cap,
            "alibi_slopes": alibi_slopes,
            "kv_sharing": kv_sharing_target_layer_name,
            **extras,
        }
        # vLLM's layer does not keep these settings. The plugin's adapter must honour or refuse each.
        self.asked = {name: value for name, value in asked.items() if value is not None}

    def forward(self, *_: Any, **__: Any) -> torch.Tensor:
        raise RuntimeError("no attention plugin took this layer")


class PendingAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def validate_configuration(cls, *_: Any, **__: Any) -> list[str]:
        """The plugin that takes a layer over judges it."""
        return []

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PendingAttention]:
        return PendingAttention

    @staticmethod
    def get_builder_cls() -> type:
        """It is never used. Some of vLLM's layers subclass it, and they must be built before we can refuse them."""
        return AttentionMetadataBuilder


def choose_pending_attention(config: VllmConfig) -> None:
    """Names our backend in the configuration. Without that, CUDA's platform and some models choose a kernel."""
    if config.attention_config.backend in (None, AttentionBackendEnum.CUSTOM):  # another is refused
        register_backend(AttentionBackendEnum.CUSTOM)(PendingAttentionBackend)
        config.attention_config.backend = AttentionBackendEnum.CUSTOM
