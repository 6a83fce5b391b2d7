"""The `eagle3` proposer. The adapter loads its head, and `taps` carries its inputs through a pipeline."""

from runner_strategies import ModelProposer, ModelTraits


class Eagle3(ModelProposer):
    """Drafts with a head that reads several of the target's layers, and may have a reduced vocabulary."""

    vllm_method = "eagle3"
    vllm_adapter = "runner_plugins.proposers.eagle3.vllm_adapter"

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        width = draft.config.get("target_hidden_size") or draft.hidden_size
        self.require_equal("input's hidden size", width, target.hidden_size)
