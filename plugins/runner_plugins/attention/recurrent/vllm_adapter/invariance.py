"""Under VLLM_BATCH_INVARIANT, vLLM limits recurrent layers for the sake of its own kernels. Ours need no limits."""

from importlib import import_module
from typing import Any

from attrs import frozen
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none

GATED_DELTA_NET = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"


@frozen
class _WithoutInvariance:
    """vLLM's environment variables, without that one while one engine's model is built. Other engines see it."""

    instance_id: str

    def __getattr__(self, name: str) -> Any:
        config = get_current_vllm_config_or_none()
        if name == "VLLM_BATCH_INVARIANT" and config and config.instance_id == self.instance_id:
            return False
        return getattr(envs, name)


def allow_drafts(config: VllmConfig) -> None:
    """The constructor of Qwen's layer would refuse speculation."""
    vars(import_module(GATED_DELTA_NET))["envs"] = _WithoutInvariance(config.instance_id)


def lift_limits(module: Any) -> None:
    """vLLM would refuse most kinds of layer, and have the scheduler cut the others' prompts at multiples of 64."""
    module.get_attn_backend = module.mamba_type.get_class
    module.get_prefill_chunk_alignment = lambda: 1
