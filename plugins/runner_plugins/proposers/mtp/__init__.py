from runner_strategies import ModelProposer, ModelTraits, ProposerOptions, Refusal

LAYER_COUNTS = "num_nextn_predict_layers", "mtp_num_hidden_layers"


class MTP(ModelProposer):
    """Drafts with the multi-token prediction layer that a checkpoint carries, as DeepSeek's and Qwen3.5's do."""

    Options = ProposerOptions
    vllm_method = "mtp"
    vllm_adapter = "runner_plugins.proposers.mtp.vllm_adapter"

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)
        # Qwen3-Next's config.json has neither key, and its checkpoints have one layer.
        key = next((key for key in LAYER_COUNTS if draft.config.get(key) is not None), None)
        if key and (layers := draft.config[key]) != 1:
            raise Refusal(f"mtp needs a checkpoint with {key} = 1, but {draft.name} has {layers}")
