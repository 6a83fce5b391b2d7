from attrs import frozen

from runner_plugins.mla.metadata import MLAMetadata
from runner_strategies import ModelTraits, Plugin, Sequences, hookimpl


@frozen
class SFAOptions:
    fused_prolog: bool = True


class SFA(Plugin):
    """DeepSeek's sparse attention: latent attention over the tokens that an indexer selects."""

    role = "attention"
    Options = SFAOptions
    vllm_adapter = "runner_plugins.sfa.vllm_adapter"

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        count = model.config.get("index_topk")
        return f"{model.architecture} has an indexer that selects {count} tokens" if count else None

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> MLAMetadata:
        """Each token has keys of its own, so there is nothing to gain by expanding them, even in prefill."""
        return MLAMetadata(sequences)
