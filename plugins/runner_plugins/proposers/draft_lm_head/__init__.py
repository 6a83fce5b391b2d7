"""The `draft_lm_head` plugin. The adapter does all its work."""

from runner_strategies import Plugin


class DraftLMHead(Plugin):
    """Gives the drafter an FP8 or NVFP4 copy of its output layer, for `draft_lm_head_quantization`."""

    role = "feature"
    vllm_adapter = "runner_plugins.proposers.draft_lm_head.vllm_adapter"

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "speculative_config.draft_lm_head_quantization"
