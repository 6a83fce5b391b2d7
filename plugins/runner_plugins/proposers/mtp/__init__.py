from runner_strategies import ModelProposer, ModelTraits, ProposerOptions, Refusal


class MTP(ModelProposer):
    """Drafts with the multi-token prediction layer that a DeepSeek checkpoint carries."""

    Options = ProposerOptions
    vllm_method = "mtp"
    vllm_adapter = "runner_plugins.proposers.mtp.vllm_adapter"

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)
        if (layers := draft.config.get("num_nextn_predict_layers")) != 1:
            raise Refusal(f"mtp needs a checkpoint with num_nextn_predict_layers = 1, but {draft.name} has {layers}")
